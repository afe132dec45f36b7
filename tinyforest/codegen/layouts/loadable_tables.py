"""The tables of the other layouts, with the field widths that a Capacity fixes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tinyforest.codegen.layouts.axis import AxisStreamLayout, ThresholdEncoding
from tinyforest.codegen.layouts.code_trees import CodeStreamLayout
from tinyforest.codegen.layouts.coding_table import BoundsTable, CodingTable
from tinyforest.codegen.layouts.range_table import RangeTable
from tinyforest.codegen.layouts.stream import HEADER_PAYLOAD_BITS, get_uint_bytes
from tinyforest.common.arrays import Ints
from tinyforest.common.capacity import Capacity
from tinyforest.features.ranges import ValidRanges


def get_index_bytes(capacity: Capacity) -> int:
    """Return the size of a stored feature index."""
    return get_uint_bytes(len(capacity.features) - 1)


def get_header_bytes(capacity: Capacity) -> int:
    """Return the size of the flags and the operand index of a split."""
    return 1 if len(capacity.features) <= 1 << HEADER_PAYLOAD_BITS else 2


def get_code_offset_bytes(capacity: Capacity) -> int:
    """Return the size of the byte offset of a code, in a whitening term."""
    return get_uint_bytes(2 * len(capacity.features) - 1)


@dataclass(frozen=True)
class FullBoundsTable(BoundsTable):
    """The range check of a pure forest: one row for every feature."""

    ranges: ValidRanges

    @cached_property
    def bounded_columns(self) -> Ints:
        return np.arange(len(self.ranges.names))


@dataclass(frozen=True)
class FixedCodingTable(CodingTable):
    capacity: Capacity

    @cached_property
    def center_bytes(self) -> int:
        return self.capacity.center_bytes

    @property
    def exponent_bytes(self) -> int:
        return self.capacity.exponent_bytes

    @property
    def has_multipliers(self) -> bool:
        return False  # a later blob may need longer shifts

    @property
    def has_left_shift(self) -> bool:
        return not self.is_float

    @property
    def has_right_shift(self) -> bool:
        return not self.is_float

    @cached_property
    def rejects_extremes(self) -> bool:
        return self.capacity.rejects_extremes

    @property
    def has_bounds(self) -> bool:
        return self.capacity.has_bounds

    @property
    def column_bytes(self) -> int:
        return get_index_bytes(self.capacity)


@dataclass(frozen=True)
class FixedStreamLayout(AxisStreamLayout):
    """Trees on the features, whose thresholds have the features' full width."""

    capacity: Capacity

    @cached_property
    def encoding(self) -> ThresholdEncoding:
        splits, dtype = self.trees.split_nodes, f"int{8 * self.number_type.dtype.itemsize}"
        indices, thresholds = self.node_columns[splits], self.node_thresholds[splits]
        return ThresholdEncoding("direct", dtype, indices, thresholds, None, get_header_bytes(self.capacity))

    @cached_property
    def range_table(self) -> RangeTable:
        return RangeTable(self.integer_model.ranges, is_omitted=True)

    @cached_property
    def jump_bytes(self) -> int:
        return self.capacity.length_bytes

    @cached_property
    def length_bytes(self) -> int:
        return self.capacity.length_bytes

    @property
    def is_far(self) -> bool:
        return False


@dataclass(frozen=True)
class FixedCodeStreamLayout(FixedStreamLayout, CodeStreamLayout):
    """Trees on the codes."""

    @cached_property
    def encoding(self) -> ThresholdEncoding:
        encoding = CodeStreamLayout(self.integer_model).encoding
        return replace(encoding, fixed_header_bytes=get_header_bytes(self.capacity))
