"""Converts signals to 30-bit fixed point before windowing, and applies the high-pass filter.

The filter's C is templates/pipeline/helpers/highpass.c.j2.
"""

import math
from itertools import pairwise
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints
from tinyforest.common.records import Record, require
from tinyforest.features.fixed_point import EXPONENTS, MAX_VALUE, choose_exponent, scale_to_integers

COEFFICIENT_BITS = 15
HIGHPASS_GUARD_BITS = 3  # each of the two stages can double a value, and the second takes a difference
MIN_HIGHPASS, MAX_HIGHPASS = 1 / 20_000, 1 / 4  # cycles per sample
UNIT_BIAS = 1.5 * 2**52  # the doubles around it are 1 apart


def design_highpass(cutoff: float) -> int:
    """The Q15 coefficient of two first-order stages that together lose 3 dB at `cutoff` cycles per sample."""
    tangent = math.tan(math.pi * cutoff) * math.sqrt(math.sqrt(2) - 1)
    return round(2 * tangent / (1 + tangent) * 2**COEFFICIENT_BITS)


class Conditioning(Record, frozen=True):
    """A value is a signal in units of 2^exponent. Each array has one entry per signal."""

    exponents: Ints
    low: Ints  # the valid values, inclusive
    high: Ints
    highpass: int = 0  # the filter's coefficient, or 0 for no filter

    def __post_init__(self) -> None:
        shapes = {array.shape for array in (self.exponents, self.low, self.high)}
        require(shapes == {(self.exponents.size,)}, "each signal needs one exponent and one range of values")
        require(0 <= self.highpass < 1 << COEFFICIENT_BITS, "the high-pass coefficient is out of range")
        limit = MAX_VALUE >> HIGHPASS_GUARD_BITS * bool(self.highpass)
        fits = (self.low >= -limit) & (self.low <= self.high) & (self.high <= limit)
        fits &= (self.exponents >= EXPONENTS.start) & (self.exponents < 128)
        require(fits.all(), "a signal's values can overflow")

    @classmethod
    def fit(cls, bounds: Floats, min_exponents: Ints, highpass: int) -> Self:
        """Choose the finest scales, down to `min_exponents`, that hold `bounds` (2 x signals)."""
        magnitudes = abs(bounds).max(axis=0) * 2.0 ** (HIGHPASS_GUARD_BITS * bool(highpass))
        exponents = np.maximum([choose_exponent(magnitude) for magnitude in magnitudes], min_exponents)
        low, high = scale_to_integers(bounds, -exponents)
        return cls(exponents, low, high, highpass)

    @property
    def bounds(self) -> Floats:
        """The valid range of each signal in its own units: 2 x signals."""
        return np.ldexp([self.low, self.high], self.exponents)

    def quantize_signals(self, signals: Floats) -> tuple[Ints, Bools]:
        """The values of `signals` (rows x signals), and which of them were clipped to the valid range."""
        scaled = np.trunc(signals * np.ldexp(1.0, -self.exponents))
        clipped = scaled.clip(self.low, self.high)
        return clipped.astype(np.int64), clipped != scaled


class HighpassFilter:
    """Two stages for each signal, each of which subtracts a level that follows its input."""

    def __init__(self, conditioning: Conditioning) -> None:
        self._coefficient = conditioning.highpass
        self._levels: dict[int, list[int]] = {}  # by signal, once the recording has had a valid value

    def filter_values(self, values: Ints, is_valid: Bools, is_start: Bools) -> Ints:
        """Filter `values` (rows x signals). One that is not `is_valid` gives 0 and changes no level.

        The filter restarts at each row in `is_start`, settled at the next valid value.
        """
        filtered = np.zeros_like(values)
        for start, stop in pairwise(np.union1d(np.flatnonzero(is_start), [0, len(values)])):
            if is_start[start]:
                self._levels.clear()
            for signal in range(values.shape[1]):
                if len(rows := start + np.flatnonzero(is_valid[start:stop, signal])):
                    filtered[rows, signal] = self._filter_signal(signal, values[rows, signal])
        return filtered

    def _filter_signal(self, signal: int, values: Ints) -> Ints:
        levels = self._levels.setdefault(signal, [int(values[0]), 0])
        for stage, level in enumerate(levels):
            history = _track_level(values, level, self._coefficient)
            values, levels[stage] = values - ((history[:-1] + history[1:]) >> 1), int(history[-1])
        return values


def _track_level(values: Ints, level: int, coefficient: int) -> Ints:
    """`level`, then the level after each of `values`. The rounding makes this recursion sequential."""
    # Python's floats are faster than its integers. Each product is exact, and a sum near UNIT_BIAS rounds to
    # an integer: downward, and with no tie, once `half` is subtracted.
    gain, half = coefficient / 2**COEFFICIENT_BITS, 0.5 - 0.5 / 2**COEFFICIENT_BITS
    history = [biased := level + UNIT_BIAS]
    history += [
        biased := biased + ((value - biased) * gain - half) for value in (values + UNIT_BIAS).tolist()
    ]
    return (np.fromiter(history, np.float64, len(history)) - UNIT_BIAS).astype(np.int64)
