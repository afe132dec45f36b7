"""The tables from which the C validates the features and computes their codes. See docs/format.md."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinyforest.codegen.layouts.stream import get_uint_bytes
from tinyforest.common.arrays import Ints, Rows, to_little_endian
from tinyforest.distance.coding import LIMIT_STEP, MAX_CODE, FeatureCoding
from tinyforest.features.ranges import ValidRanges
from tinyforest.quantization.axis import keys_to_ordered_bits

FLOAT_EXPONENT_BIAS, FLOAT_SPECIAL_EXPONENT = 127, 255  # the latter marks infinity and NaN
LEADING_MANTISSA_BITS = {2: 15, 3: 23, 4: 30}  # the index of an unshifted mantissa's top bit, by center_bytes
CODE_BIAS = 0x8000
MAX_MULTIPLIER_SHIFT = 7
MAX_INTEGER_SHIFT = 32  # every longer shift has the same result


class BoundsTable(ABC):
    """The valid ranges that distance/bounds.c.j2 checks."""

    ranges: ValidRanges

    @cached_property
    @abstractmethod
    def bounded_columns(self) -> Ints:
        """The indices of the features that have a row."""

    @property
    def has_bounds(self) -> bool:
        return len(self.bounded_columns) > 0

    @property
    def is_float(self) -> bool:
        return self.ranges.type_name == "float"

    @property
    def column_bytes(self) -> int:
        """The size of a stored element of `bounded_columns`."""
        return get_uint_bytes(self.bounded_columns.max(initial=0))

    @property
    def bound_bytes(self) -> int:
        return self.ranges.number_type.dtype.itemsize

    @property
    def bound_entries(self) -> Rows:
        """Per bounded column, the bytes of its index, and of its lower bound and span as ordered bits."""
        ranges, columns = self.ranges, self.bounded_columns
        keys = np.array([ranges.low_keys, ranges.high_keys + 1])[:, columns]
        low, end = keys_to_ordered_bits(ranges.number_type, keys)
        bounds = (to_little_endian(values, self.bound_bytes) for values in (low, end - 1 - low))
        return np.hstack([to_little_endian(columns, self.column_bytes), *bounds])


@dataclass(frozen=True)
class CodingTable(BoundsTable):
    """`coding` and `ranges` have one element per feature that the C computes."""

    coding: FeatureCoding
    ranges: ValidRanges

    @property
    def feature_count(self) -> int:
        return len(self.ranges.names)

    @cached_property
    def center_bytes(self) -> int:
        """The size of a stored center: 2, 3 or 4."""
        max_center = int(np.abs(self.coding.centers).max())
        return 2 if max_center <= MAX_CODE else 3 if max_center < (1 << 23) - 2 * CODE_BIAS else 4

    @property
    def center_bias(self) -> int:
        """The table holds this minus each center, which is unsigned."""
        return CODE_BIAS | 1 << 8 * self.center_bytes - 1

    @property
    def magnitude_bits(self) -> int:
        """The width of the unsigned arithmetic on |feature * 2^exponent|."""
        return 16 if self.center_bytes == 2 and self.ranges.type_name != "int32" else 32

    @property
    def has_assembly(self) -> bool:
        """Whether distance/encode_avr.c.j2 can read this table."""
        return self.center_bytes < 4 and self.exponent_bytes == 1

    @cached_property
    def exponents(self) -> Ints:
        """As stored. For a float, the largest biased exponent whose scaled magnitude can be valid."""
        if self.is_float:
            return FLOAT_EXPONENT_BIAS + LEADING_MANTISSA_BITS[self.center_bytes] - self.coding.exponents
        exponents = self.coding.exponents.clip(-MAX_INTEGER_SHIFT, MAX_INTEGER_SHIFT)
        if self.has_multipliers:
            return np.where(exponents < 0, 0x100 >> abs(exponents), 2 * exponents + 1)
        return exponents

    @property
    def has_multipliers(self) -> bool:
        """Whether a right shift is stored as a Q0.8 factor, which is even, and a left shift as an odd number.

        An AVR shifts by one bit at a time, but multiplies bytes in two cycles.
        """
        is_narrow = self.ranges.type_name == "int16" and self.center_bytes == 2
        return is_narrow and -MAX_MULTIPLIER_SHIFT <= int(self.coding.exponents.min()) < 0

    @property
    def exponent_bytes(self) -> int:
        """2 if a float's scale reaches so far that the stored exponent does not exclude infinity and NaN."""
        return 2 if self.exponents.max() >= FLOAT_SPECIAL_EXPONENT else 1

    @property
    def entries(self) -> Rows:
        """Per feature, the bytes of its exponent, center and two limits."""
        coding = self.coding
        exponents = to_little_endian(self.exponents, self.exponent_bytes)
        centers = to_little_endian(self.center_bias - coding.centers, self.center_bytes)
        limits = np.column_stack([-coding.low, coding.high]) // LIMIT_STEP
        return np.hstack([exponents, centers, limits.astype(np.uint8)])

    @cached_property
    def _scale_keys(self) -> tuple[Ints, Ints]:
        return self.coding.get_scale_keys(self.ranges.number_type)

    @cached_property
    def rejects_extremes(self) -> bool:
        """Whether the C tests for an integer type's two extremes, to which the setters saturate."""
        number_type, (low, high) = self.ranges.number_type, self._scale_keys
        if self.is_float or not (low.min() == number_type.min_value or high.max() == number_type.max_value):
            return False
        return self.excludes_extremes

    @property
    def excludes_extremes(self) -> bool:
        """Whether the features are integers, and the type's two extremes are invalid for all of them."""
        number_type, low, high = self.ranges.number_type, self.ranges.low.min(), self.ranges.high.max()
        return not self.is_float and bool(low > number_type.min_value and high < number_type.max_value)

    @property
    def has_right_shift(self) -> bool:
        return bool(self.coding.exponents.min() < 0)

    @property
    def has_left_shift(self) -> bool:
        """Whether the C has that loop. Beside multipliers it also serves an exponent of 0."""
        return not self.has_multipliers or bool(self.coding.exponents.max() >= 0)

    @cached_property
    def bounded_columns(self) -> Ints:
        """The indices of the features whose valid range is narrower than the scale of their code."""
        number_type, (low, high) = self.ranges.number_type, self._scale_keys
        if self.rejects_extremes:
            low, high = np.clip([low, high], int(number_type.min_value) + 1, int(number_type.max_value) - 1)
        return np.flatnonzero((self.ranges.low_keys > low) | (self.ranges.high_keys < high))

    @property
    def array_sizes(self) -> list[int]:
        """The bytes of `entries` and of `bound_entries`."""
        return [
            self.feature_count * (self.exponent_bytes + self.center_bytes + 2),
            len(self.bounded_columns) * (self.column_bytes + 2 * self.bound_bytes),
        ]

    @property
    def max_read_bytes(self) -> int:
        return max(4 if self.center_bytes == 4 else 2, self.bound_bytes * self.has_bounds)

    @property
    def helpers(self) -> frozenset[str]:
        """The float helpers of c/library.c.j2 that distance/encode.c.j2 calls."""
        if not self.is_float:
            return frozenset()
        return frozenset({"get_bits", "get_ordered_bits"} if self.has_bounds else {"get_bits"})
