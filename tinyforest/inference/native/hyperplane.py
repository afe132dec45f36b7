"""Builds the tables with which firmware/host/hyperplane.c scores extended and pairwise forests."""

from typing import Any

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Rows, concatenate_ranges
from tinyforest.inference.native.library import NativeLibrary, to_c_array
from tinyforest.quantization.hyperplane import HyperplaneIntegerModel
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.quantization.pairwise import MAX_DENSITY_RATIO, NearestNeighborLeaves, PairwiseIntegerModel

DENSE_TERMS_PER_SPARSE = 24  # SIMD adds this many dense terms in the time of one gathered term


class HyperplaneScorer:
    """Its methods return the same values as those of `HyperplaneIntegerModel`."""

    library_name = "hyperplane"

    def __init__(
        self,
        integer_model: HyperplaneIntegerModel,
        library: NativeLibrary,
        nearest: NearestNeighborLeaves | None = None,
    ) -> None:
        hyperplanes, topology = integer_model.hyperplanes, integer_model.forest.topology
        feature_count, group_size = integer_model.forest.feature_count, library.symbols.GROUP_SIZE
        max_dense_features = max(group_size, DENSE_TERMS_PER_SPARSE * (hyperplanes.weights.shape[1] - 1))
        is_dense = not integer_model.quantizer.wide and feature_count <= max_dense_features
        self._padding = -feature_count % group_size if is_dense else 0
        self._code_dtype = np.int16 if is_dense else np.int32
        weights = self._pad_columns(integer_model.dense_weights if is_dense else hyperplanes.weights)
        self._forest = library.create_struct(
            "hyperplane_forest_t",
            tree_count=topology.tree_count,
            code_count=feature_count,
            term_count=weights.shape[1],
            roots=to_c_array(topology.roots),
            heights=to_c_array(topology.heights),
            left=to_c_array(topology.left),
            value=to_c_array(integer_model.node_values),
            offset=np.where(topology.is_split, hyperplanes.offset, np.iinfo(np.int64).max),
            weights=weights,
            columns=library.ffi.NULL if is_dense else to_c_array(hyperplanes.features),
        )
        self._integer_model, self._library, self._nearest = integer_model, library, nearest
        self._quantizer = _create_quantizer_struct(integer_model, library)
        self._leaves = (
            _create_nearest_struct(nearest, topology.is_split, library) if nearest else library.ffi.NULL
        )

    def compute_raw_scores(self, rows: Rows) -> Ints:
        sums, is_invalid = self._sum_trees(rows)
        return np.where(is_invalid, INVALID_SCORE, self._integer_model.score_table.interpolate(sums))

    def compute_sums(self, rows: Rows) -> Ints:
        return self._sum_trees(rows)[0]

    def _sum_trees(self, rows: Rows) -> tuple[Ints, Bools]:
        library, get_pointer = self._library, self._library.get_pointer
        with np.errstate(invalid="ignore"):  # a signaling NaN
            values = to_c_array(rows, np.float64)
        codes, is_invalid = np.empty(rows.shape, np.int32), np.empty(len(rows), bool)
        library.symbols.encode_rows(
            self._quantizer, get_pointer(values), len(rows), get_pointer(codes), get_pointer(is_invalid)
        )
        padded, sums = self._pad_columns(codes), np.full(len(rows), -self._integer_model.min_total, np.int64)
        fields = {"count": len(rows), "row_stride": padded[:1].nbytes, "codes": padded}
        if self._nearest:
            fields["points"] = to_c_array(codes[:, self._nearest.features] >> self._nearest.shift, np.int16)
        encoded_rows = library.create_struct("encoded_rows_t", **fields)
        library.symbols.sum_hyperplane_trees(self._forest, self._leaves, encoded_rows, get_pointer(sums))
        return sums, is_invalid

    def _pad_columns(self, values: Rows) -> Rows:
        values = to_c_array(values, self._code_dtype)
        return np.pad(values, ((0, 0), (0, self._padding))) if self._padding else values


class PairwiseScorer(HyperplaneScorer):
    _integer_model: PairwiseIntegerModel

    def __init__(self, integer_model: PairwiseIntegerModel, library: NativeLibrary) -> None:
        super().__init__(integer_model, library, integer_model.nearest)

    def compute_raw_scores(self, rows: Rows) -> Ints:
        return self._integer_model.apply_decay(super().compute_raw_scores(rows), rows)


def _create_quantizer_struct(integer_model: HyperplaneIntegerModel, library: NativeLibrary) -> Any:
    quantizer, ranges = integer_model.quantizer, integer_model.schema.ranges
    return library.create_struct(
        "quantizer_t",
        column_count=len(ranges.names),
        wide=quantizer.wide,
        is_checked=to_c_array(np.bincount(integer_model.computed_features, minlength=len(ranges.names))),
        low=to_c_array(ranges.low, np.float64),
        high=to_c_array(ranges.high, np.float64),
        scale=2.0**quantizer.exponent,
        origin=to_c_array(quantizer.origin),
        gain=to_c_array(quantizer.gain),
        shift=to_c_array(quantizer.shift),
    )


def _create_nearest_struct(nearest: NearestNeighborLeaves, is_split: Bools, library: NativeLibrary) -> Any:
    """Copy each leaf's points out of the pool, repeating the last one to fill a group."""
    group_size, count = library.symbols.GROUP_SIZE, np.where(is_split, 0, nearest.count)
    group_counts = -(-count // group_size)
    padded_counts = group_counts * group_size
    last = np.repeat(nearest.start + count - 1, padded_counts)
    indices = nearest.indices[np.minimum(concatenate_ranges(nearest.start, padded_counts), last)]
    groups = nearest.pool.astype(np.int16)[indices.reshape(-1, group_size)].transpose(0, 2, 1)
    increments = nearest.step_thresholds.searchsorted(np.arange(MAX_DENSITY_RATIO * count.max() + 1), "right")
    return library.create_struct(
        "nearest_t",
        column_count=len(nearest.features),
        distance_shift=nearest.distance_shift,
        half_spacing=nearest.half_spacing,
        min_distance=nearest.min_distance,
        max_squared_distance=nearest.max_squared_distance,
        count=to_c_array(count),
        first_group=to_c_array(np.cumsum(group_counts) - group_counts),
        groups=to_c_array(groups, np.int16),
        increments=to_c_array(increments, np.uint8),
    )
