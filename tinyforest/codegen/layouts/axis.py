"""The two layouts of axis-aligned trees: a byte stream for size, and nested branches for speed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tinyforest.codegen.layouts.base import Layout
from tinyforest.codegen.layouts.range_table import RangeTable, UnrolledRangeTable
from tinyforest.codegen.layouts.stream import HEADER_PAYLOAD_BITS, StreamLayout
from tinyforest.common.arrays import Bools, Ints, NumberType
from tinyforest.features.fixed_point import count_bits
from tinyforest.quantization.axis import (
    BYTE_BITS,
    HALF_WORD_BITS,
    AxisIntegerModel,
    fits_dtype,
    keys_to_ordered_bits,
)

SCALING_CODE_BYTES = 120  # approximate size of the loop that applies a ScaleTable
MAX_CODE_COLUMNS = 32  # beyond this, copying every reading to a 16-bit code costs too much time and stack

SPLITS_PER_FUNCTION = 600  # compile time grows steeply in longer functions
MAX_EXIT_COUNT, MIN_SPLITS_PER_EXIT = 24, 12  # each early exit adds a comparison to name_score()
MAX_REGISTER_COLUMNS = 9  # of 16 bits; wider readings would spill on an AVR
MIN_BYTE_SPLIT_RATIO = 4  # at least one split in this many
MIN_COMPARISONS_PER_REGISTER = 4  # per function, averaged over the training rows


@dataclass(frozen=True)
class ScaleTable:
    """Maps a reading's ordered bits to a code: 0 below the base, else ((bits - base) >> shift) + 1."""

    columns: Ints
    bases: Ints
    shifts: Ints
    column_bytes: int
    base_bytes: int

    @property
    def entry_bytes(self) -> int:
        return self.column_bytes + self.base_bytes + 1

    @property
    def entries(self) -> list[bytes]:
        return [
            column.to_bytes(self.column_bytes, "little")
            + base.to_bytes(self.base_bytes, "little", signed=True)
            + bytes([shift])
            for column, base, shift in np.column_stack([self.columns, self.bases, self.shifts]).tolist()
        ]


@dataclass(frozen=True)
class ThresholdEncoding:
    """Split i goes right when the reading, or the code, at `indices[i]` is at least `thresholds[i]`."""

    form: Literal["direct", "upper", "scaled"]  # "upper" compares the upper 16 bits of a float
    dtype: str  # of a stored threshold
    indices: Ints
    thresholds: Ints
    scales: ScaleTable | None = None
    fixed_header_bytes: int | None = None

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.dtype).itemsize

    @property
    def header_bytes(self) -> int:
        return self.fixed_header_bytes or (1 if self.indices.max(initial=0) < 1 << HEADER_PAYLOAD_BITS else 2)

    @property
    def split_bytes(self) -> int:
        return self.header_bytes + self.bits // 8

    @property
    def code_count(self) -> int:
        return len(self.scales.columns) if self.scales else 0

    @property
    def table_bytes(self) -> int:
        return self.code_count * self.scales.entry_bytes if self.scales else 0


def select_encoding(number_type: NumberType, columns: Ints, thresholds: Ints) -> ThresholdEncoding:
    """Return the smallest exact encoding of `columns` (splits,) and `thresholds` (splits,; ordered bits)."""
    direct = _encode_direct(number_type, columns, thresholds)
    max_saved_bytes = len(columns) * (direct.split_bytes - 2)
    if max_saved_bytes > SCALING_CODE_BYTES and (scaled := _encode_scaled(number_type, columns, thresholds)):
        saved_bytes = len(columns) * (direct.split_bytes - scaled.split_bytes)
        if saved_bytes > scaled.table_bytes + SCALING_CODE_BYTES:
            return scaled
    return direct


def _encode_direct(number_type: NumberType, columns: Ints, thresholds: Ints) -> ThresholdEncoding:
    if number_type.name != "float":
        dtype = next(dtype for dtype in ("uint8", "int8", "int16", "int32") if fits_dtype(thresholds, dtype))
        return ThresholdEncoding("direct", dtype, columns, thresholds)
    if _fits_upper_half(thresholds):
        return ThresholdEncoding("upper", "int16", columns, thresholds >> HALF_WORD_BITS)
    return ThresholdEncoding("direct", "int32", columns, thresholds)


def _encode_scaled(number_type: NumberType, columns: Ints, thresholds: Ints) -> ThresholdEncoding | None:
    used_columns, indices = np.unique(columns, return_inverse=True)
    bases = np.full(len(used_columns), thresholds.max())
    max_offsets, offset_masks = np.zeros((2, len(used_columns)), np.int64)
    np.minimum.at(bases, indices, thresholds)
    offsets = thresholds - bases[indices]
    np.maximum.at(max_offsets, indices, offsets)
    np.bitwise_or.at(offset_masks, indices, offsets)
    for dtype in ("uint8", "uint16"):
        shifts = count_bits(max_offsets // np.iinfo(dtype).max)  # the minimum that reserves code 0
        if not (offset_masks % (1 << shifts)).any():
            column_bytes = 1 if fits_dtype(used_columns, "uint8") else 2
            scales = ScaleTable(used_columns, bases, shifts, column_bytes, number_type.dtype.itemsize)
            return ThresholdEncoding("scaled", dtype, indices, (offsets >> shifts[indices]) + 1, scales)
    return None


def _fits_upper_half(thresholds: Ints) -> bool:
    return not (thresholds % (1 << HALF_WORD_BITS)).any()


@dataclass(frozen=True)
class AxisLayout(Layout):
    """The operands of each split, as the C compares them."""

    integer_model: AxisIntegerModel

    @property
    def number_type(self) -> NumberType:
        return self.integer_model.ranges.number_type

    @cached_property
    def node_columns(self) -> Ints:
        """Per node, the index of its feature in the kernel's input array."""
        return np.searchsorted(self.integer_model.computed_features, self.integer_model.splits.feature)

    @cached_property
    def node_thresholds(self) -> Ints:
        """Per node, its threshold as ordered bits."""
        return keys_to_ordered_bits(self.number_type, self.integer_model.threshold_keys)


class AxisStreamLayout(AxisLayout, StreamLayout):
    """The size layout. A split's record is a column index and a threshold."""

    template = "c/axis_stream.c.j2"

    @cached_property
    def encoding(self) -> ThresholdEncoding:
        splits = self.trees.split_nodes
        return select_encoding(self.number_type, self.node_columns[splits], self.node_thresholds[splits])

    @cached_property
    def range_table(self) -> RangeTable:
        encoding, ranges = self.encoding, self.integer_model.ranges
        table = super().range_table
        if encoding.scales or ranges.type_name == "int16" or table.form not in ("narrow", "coarse", "wide"):
            return table
        # A reading below the 16-bit range saturates to INT16_MIN, so that value must not be a threshold.
        thresholds_fit = encoding.bits <= HALF_WORD_BITS and fits_dtype(encoding.thresholds - 1, "int16")
        return RangeTable(ranges, fills_codes=thresholds_fit and len(ranges.names) <= MAX_CODE_COLUMNS)

    @property
    def split_bytes(self) -> int:
        return self.encoding.split_bytes

    def encode_splits(self) -> list[bytes]:
        encoding = self.encoding
        threshold_dtype = np.dtype(encoding.dtype).newbyteorder("<")
        dtype = np.dtype([("header", f">u{encoding.header_bytes}"), ("threshold", threshold_dtype)])
        records = np.empty(len(encoding.indices), dtype)
        records["header"], records["threshold"] = encoding.indices, encoding.thresholds
        return [record.tobytes() for record in records]

    @property
    def max_read_bytes(self) -> int:
        base_bytes = self.encoding.scales.base_bytes if self.encoding.scales else 0
        return max(super().max_read_bytes, self.encoding.bits // 8, base_bytes)

    @property
    def table_bytes(self) -> int:
        return super().table_bytes + self.encoding.table_bytes

    @property
    def buffer_bytes(self) -> int:
        if self.range_table.fills_codes:
            return 2 * len(self.integer_model.computed_features)
        return self.encoding.code_count * self.encoding.bits // 8

    @property
    def helpers(self) -> frozenset[str]:
        if self.number_type.name != "float":
            return super().helpers
        return super().helpers | {
            "get_upper_ordered_bits" if self.encoding.form == "upper" else "get_ordered_bits"
        }


class BranchLayout(AxisLayout):
    """The speed layout. Each tree is nested if and else, with the more probable child first."""

    template = "c/branches.c.j2"

    @cached_property
    def range_table(self) -> RangeTable:
        table = super().range_table
        is_unrolled = table.bits > 0 and 2 * table.is_aligned.sum() > len(table.is_aligned)
        return UnrolledRangeTable(table.ranges) if is_unrolled else table

    @cached_property
    def comparison_bits(self) -> int:
        """The number of most significant bits of a reading that the splits compare."""
        if self.number_type.name == "float" and _fits_upper_half(
            self.node_thresholds[self.trees.split_nodes]
        ):
            return HALF_WORD_BITS
        return 8 * self.number_type.dtype.itemsize

    @cached_property
    def compares_byte(self) -> Bools:
        """Per node, whether it compares only the upper byte of an int16, as every split on its column can."""
        splits, columns = self.trees.split_nodes, self.node_columns
        is_byte = ~np.isin(columns, columns[splits[self.node_thresholds[splits] % (1 << BYTE_BITS) != 0]])
        # A few such thresholds are chance, and do not repay the registers that the others would lose.
        return (
            is_byte
            & (self.number_type.name == "int16")
            & (MIN_BYTE_SPLIT_RATIO * is_byte[splits].sum() > len(splits))
        )

    @cached_property
    def node_constants(self) -> Ints:
        """Per node, the most significant bits of its threshold that it compares."""
        dropped_bits = 8 * self.number_type.dtype.itemsize - self.comparison_bits
        return self.node_thresholds >> dropped_bits + BYTE_BITS * self.compares_byte

    @property
    def sum_bits(self) -> int:
        """The accumulator width. It counts down past zero, so it is signed."""
        return 16 if self.integer_model.max_sum < 0x7FFF else 32

    @cached_property
    def is_right_first(self) -> Bools:
        """Per node, whether the `if` tests for the right child. A zero leaf goes last, to omit the `else`."""
        trees = self.trees
        priority = np.where(trees.is_split | (trees.leaf_values > 0), trees.sample_counts, -1)
        return priority[trees.right] > priority[trees.left]

    @cached_property
    def subtree_split_counts(self) -> Ints:
        return self.trees.sum_subtrees(self.trees.is_split.astype(np.int64))

    @cached_property
    def function_roots(self) -> list[Ints]:
        """Per generated function, the roots of its trees."""
        group_ends = np.flatnonzero(self._mark_group_ends(SPLITS_PER_FUNCTION))
        return np.split(self.trees.evaluation_order, group_ends + 1)

    @cached_property
    def is_exit_candidate(self) -> Bools:
        """Per tree in evaluation order, whether an early exit may follow it, for any threshold."""
        return self._mark_group_ends(max(MIN_SPLITS_PER_EXIT, self.trees.split_count // MAX_EXIT_COUNT))

    @property
    def exit_roots(self) -> Ints:
        """The roots of the exit candidates by which the sum can have reached the model's `exit_sum`."""
        trees, roots = self.trees, self.trees.evaluation_order
        max_sums = trees.get_max_path_sums(trees.leaf_values * ~trees.is_split)[roots].cumsum()
        return roots[self.is_exit_candidate & (trees.constant_sum + max_sums >= self.integer_model.exit_sum)]

    @cached_property
    def register_columns(self) -> Ints:
        """The indices of the columns that each function loads once into local variables."""
        splits, sample_counts = self.trees.split_nodes, self.trees.sample_counts
        row_count = sample_counts[self.trees.roots].max(initial=1)
        comparisons = np.bincount(self.node_columns[splits], sample_counts[splits]) / row_count
        register_count = (
            MAX_REGISTER_COLUMNS
            if self.comparison_bits == HALF_WORD_BITS and not self.compares_byte.any()
            else 0
        )
        candidates = np.argsort(-comparisons, kind="stable")[:register_count]
        min_comparisons = MIN_COMPARISONS_PER_REGISTER * len(self.function_roots)
        columns = np.sort(candidates[comparisons[candidates] >= min_comparisons])
        # Unless they cover most comparisons, they take registers that the other columns need.
        return columns if 2 * comparisons[columns].sum() > comparisons.sum() else columns[:0]

    @property
    def reads_input_array(self) -> bool:
        """Whether any split compares a column that is not in `register_columns`."""
        return not np.isin(self.node_columns[self.trees.split_nodes], self.register_columns).all()

    @property
    def helpers(self) -> frozenset[str]:
        return super().helpers | {"get_bits"} if self.number_type.name == "float" else super().helpers

    def _mark_group_ends(self, group_split_count: int) -> Bools:
        """Mark the trees, in evaluation order and except the last, that end a group of that many splits."""
        cumulative_counts = self.subtree_split_counts[self.trees.evaluation_order].cumsum()
        is_group_end = np.diff(cumulative_counts // group_split_count, prepend=0) > 0
        is_group_end[-1:] = False
        return is_group_end
