"""Builds the tables with which firmware/host/axis.c scores a standard forest."""

import numpy as np

from tinyforest.common.arrays import Ints, Rows
from tinyforest.inference.native.library import NativeLibrary, allocate_aligned, to_c_array
from tinyforest.quantization.axis import AxisIntegerModel
from tinyforest.quantization.integer_model import INVALID_SCORE

MIN_KEY, MAX_KEY = -(2**31), 2**31 - 1


class AxisScorer:
    """Its methods return the same values as those of `AxisIntegerModel`."""

    library_name = "axis"

    def __init__(self, integer_model: AxisIntegerModel, library: NativeLibrary) -> None:
        symbols, topology, ranges = (
            library.symbols,
            integer_model.forest.topology,
            integer_model.schema.ranges,
        )
        splits = np.flatnonzero(topology.is_split)
        column, keys = integer_model.splits.feature[splits], integer_model.threshold_keys[splits]
        thresholds, counts, rank = _rank_thresholds(column, np.minimum(keys, MAX_KEY), len(ranges.names))
        lane_counts = -(-counts // symbols.THRESHOLDS_PER_LANE)
        lane_offset, rank_in_lane = np.divmod(rank, symbols.THRESHOLDS_PER_LANE)
        lane, limit = _compute_offsets(lane_counts)[column] + lane_offset, rank_in_lane - 128

        split_index = symbols.LEAF_COUNT + _compute_offsets(topology.is_split)
        node_index = np.where(topology.is_split, split_index, integer_model.node_values)
        left = topology.left[splits]
        right = left + (keys <= MAX_KEY)  # no value reaches a threshold above the type's range
        leaves = np.outer(np.arange(symbols.LEAF_COUNT, dtype=np.int32), np.array([0, 0, 1, 1], np.int32))
        low, high = np.full(len(counts), MIN_KEY), np.full(len(counts), MAX_KEY)
        checked = integer_model.computed_features
        low[checked], high[checked] = integer_model.ranges.low_keys, integer_model.ranges.high_keys

        self._forest = library.create_struct(
            "axis_forest_t",
            tree_count=topology.tree_count,
            column_count=len(counts),
            trees=_pack_structs(node_index[topology.roots], topology.node_counts // 2, topology.heights),
            columns=_pack_structs(low, high, counts),
            nodes=np.vstack([leaves, _pack_structs(lane, limit, node_index[left], node_index[right])]),
            thresholds=to_c_array(thresholds),
        )
        buffer_count = symbols.LEAF_COUNT + symbols.MAX_BOTTOM_UP_SPLITS + int(lane_counts.sum())
        self._scratch_bytes = symbols.BLOCK_ROWS * buffer_count
        self._integer_model, self._library = integer_model, library

    def compute_raw_scores(self, rows: Rows) -> Ints:
        totals = self._sum_trees(rows, self._library.ffi.NULL)
        scores = self._integer_model.score_table.interpolate(self._to_sums(totals))
        return np.where(totals < 0, INVALID_SCORE, scores)

    def compute_sums(self, rows: Rows) -> Ints:
        """A row that fails the range check gives 0."""
        return self._to_sums(self._sum_trees(rows, self._library.ffi.NULL))

    def compute_tree_values(self, rows: Rows) -> Rows:
        values = np.empty((self._integer_model.forest.tree_count, len(rows)), np.uint8)
        self._sum_trees(rows, self._library.get_pointer(values))
        return values

    def _to_sums(self, totals: Rows) -> Ints:
        return np.maximum(totals - np.int64(self._integer_model.min_total), 0)

    def _sum_trees(self, rows: Rows, tree_values: object) -> Rows:
        library = self._library
        matrix = library.create_rows_struct(rows, self._integer_model.ranges.type_name)
        scratch, totals = allocate_aligned(self._scratch_bytes), np.empty(len(rows), np.int32)
        library.symbols.sum_axis_trees(
            self._forest, matrix, library.get_pointer(scratch), library.get_pointer(totals), tree_values
        )
        return totals


def _rank_thresholds(column: Ints, keys: Ints, column_count: int) -> tuple[Ints, Ints, Ints]:
    """Each column's sorted distinct keys, their count per column, and each split's rank in its column."""
    pairs, inverse = np.unique(column << 32 | keys - MIN_KEY, return_inverse=True)
    counts = np.bincount(pairs >> 32, minlength=column_count)
    return (pairs & 0xFFFFFFFF) + MIN_KEY, counts, inverse - _compute_offsets(counts)[column]


def _compute_offsets(counts: Rows) -> Ints:
    return np.cumsum(counts) - counts


def _pack_structs(*fields: Ints) -> Rows:
    return np.stack(fields, axis=1, dtype=np.int32)
