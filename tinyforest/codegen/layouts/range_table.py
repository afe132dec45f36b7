"""The smallest exact encoding of the valid ranges. docs/format.md specifies each form."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from tinyforest.common.arrays import Bools, Ints, get_key_limits
from tinyforest.features.ranges import COARSE_KEY_STEP, MAX_COARSE_WIDENING, ValidRanges
from tinyforest.quantization.axis import (
    HALF_WORD_BITS,
    fits_dtype,
    keys_to_ordered_bits,
    ordered_bits_to_keys,
)

MIXED_FORM_CODE_BYTES = 90  # approximate extra code for a table of both coarse and exact bounds
MAX_CODE = 32767
MAX_WIDE_COLUMN_FRACTION = 1 / 4  # in the "codes" form, each wide column has its own comparison
UPPER_MAGNITUDE_MASK = 0x7FFF
EXACT_BOUNDS_TAG = 1  # coarse bounds are always even

type RangeForm = Literal["none", "finite", "codes", "narrow", "coarse", "mixed", "wide", "unrolled"]


@dataclass(frozen=True)
class RangeTable:
    """The table that c/range_check.c.j2 reads."""

    ranges: ValidRanges
    fills_codes: bool = False  # the check also stores a 16-bit code of each reading in `codes`
    is_omitted: bool = False  # a distance term checks the ranges instead

    @cached_property
    def _bound_keys(self) -> Ints:
        return np.column_stack([self.ranges.low_keys, self.ranges.high_keys])

    @cached_property
    def exact_bounds(self) -> Ints:
        """Per column, the inclusive lower and upper bound as ordered bits."""
        to_exclusive = np.array([0, 1])
        return keys_to_ordered_bits(self.ranges.number_type, self._bound_keys + to_exclusive) - to_exclusive

    @cached_property
    def is_aligned(self) -> Bools:
        """Per column, whether the upper half of a reading's bits decides if it is valid."""
        low, high = self.exact_bounds.T
        return np.asarray((low | high + 1) % _get_half_step(self.ranges) == 0)

    @cached_property
    def needs_exact_bounds(self) -> Bools:
        """Per column, whether the upper 16 bits of a float cannot represent its bounds."""
        return (self._bound_keys % COARSE_KEY_STEP).sum(axis=1) > 0

    @cached_property
    def wide_columns(self) -> Ints:
        """The indices of the integer columns in which a valid reading can saturate its 16-bit code."""
        return np.flatnonzero(np.abs(self._bound_keys).max(axis=1) >= MAX_CODE)

    @cached_property
    def form(self) -> RangeForm:
        is_float, column_count = self.ranges.type_name == "float", len(self._bound_keys)
        if self.is_omitted:
            return "none"
        if self.ranges.is_unbounded:
            return "finite" if is_float else "none"
        if not is_float:
            if self.fills_codes and len(self.wide_columns) <= MAX_WIDE_COLUMN_FRACTION * column_count:
                return "codes"
            return "narrow" if fits_dtype(self._bound_keys, "int16") else "wide"
        if not self.needs_exact_bounds.any():
            return "coarse"
        return "mixed" if self._mixed_form_bytes + MIXED_FORM_CODE_BYTES < 8 * column_count else "wide"

    @property
    def _mixed_form_bytes(self) -> int:
        return 4 * len(self._bound_keys) + 6 * int(self.needs_exact_bounds.sum())

    @property
    def bits(self) -> int:
        """The width of a table element, or 0 if there is no table."""
        return {"none": 0, "finite": 0, "unrolled": 0, "wide": 32}.get(self.form, 16)

    @property
    def entries(self) -> list[list[int]]:
        """Per column, the table elements that encode its inclusive lower and upper bound."""
        exact = self.exact_bounds
        if self.form == "codes":
            return exact.clip(-MAX_CODE - 1, MAX_CODE).tolist()
        if self.form in ("narrow", "wide"):
            return exact.tolist()
        half_words, coarse = exact.astype("<i4").view("<i2"), self._bound_keys >> HALF_WORD_BITS
        return [
            [EXACT_BOUNDS_TAG, *half_words[column].tolist()] if is_exact else coarse[column].tolist()
            for column, is_exact in enumerate(self.needs_exact_bounds)
        ]

    @property
    def table_bytes(self) -> int:
        return self._mixed_form_bytes if self.form == "mixed" else len(self._bound_keys) * 2 * self.bits // 8

    @property
    def helpers(self) -> frozenset[str]:
        """The float helpers of c/library.c.j2 that the check calls."""
        is_called = {
            "get_upper_bits": self.form not in ("none", "wide"),
            "get_ordered_bits": self.form in ("mixed", "wide"),
            "get_upper_ordered_bits": self.fills_codes,
        }
        return frozenset(filter(is_called.get, is_called) if self.ranges.type_name == "float" else ())


class RangeTest(NamedTuple):
    """The valid bit patterns of one column, as unsigned numbers from `first` up to `last`.

    "upper" compares the upper half of a reading and "full" all of it, a float as ordered bits. "signed" is
    for a float range across zero: `first` and `last` are the highest negative and positive upper halves.
    """

    form: Literal["upper", "signed", "full"]
    first: int
    last: int


class UnrolledRangeTable(RangeTable):
    """One comparison per column, in c/unrolled_range_check.c.j2: faster than a table, but larger."""

    @cached_property
    def form(self) -> RangeForm:
        return "unrolled"

    @cached_property
    def tests(self) -> list[RangeTest]:
        number_type = self.ranges.number_type
        bits, tests = 8 * number_type.dtype.itemsize, []
        for (low, high), is_aligned in zip(self.exact_bounds.tolist(), self.is_aligned, strict=True):
            if not is_aligned:
                tests.append(RangeTest("full", low % (1 << bits), high % (1 << bits)))
                continue
            first, last = ((bound >> bits // 2) % (1 << bits // 2) for bound in (low, high))
            if number_type.name != "float" or low >= 0:
                tests.append(RangeTest("upper", first, last))
            elif high >= 0:
                tests.append(RangeTest("signed", first ^ UPPER_MAGNITUDE_MASK, last))
            else:  # a negative float's bits fall as it rises
                tests.append(RangeTest("upper", last ^ UPPER_MAGNITUDE_MASK, first ^ UPPER_MAGNITUDE_MASK))
        return tests

    @property
    def helpers(self) -> frozenset[str]:
        names = ("get_ordered_bits" if test.form == "full" else "get_upper_bits" for test in self.tests)
        return frozenset(names if self.ranges.type_name == "float" else ())


def align_ranges(ranges: ValidRanges) -> ValidRanges:
    """Round the bounds outward to the upper half of their bits, where that widens them little.

    The speed layout unrolls the check of such ranges.
    """
    number_type, step = ranges.number_type, _get_half_step(ranges)
    low, high = RangeTable(ranges).exact_bounds.T
    keys = ordered_bits_to_keys(number_type, np.array([low // step * step, high | step - 1]))
    min_key, max_key = get_key_limits(number_type)  # an integer's are invalid
    bounds = number_type.from_keys(keys.clip(min_key, max_key)).astype(np.float64)
    is_close = abs(bounds - [ranges.low, ranges.high]) <= (ranges.high - ranges.low) * MAX_COARSE_WIDENING
    is_close &= (keys > min_key) & (keys < max_key)
    low, high = np.where(is_close.all(axis=0), bounds, [ranges.low, ranges.high])
    return ranges.replace(low=low, high=high).with_sensor_range(ranges.sensor_range)


def _get_half_step(ranges: ValidRanges) -> int:
    return 1 << 4 * ranges.number_type.dtype.itemsize
