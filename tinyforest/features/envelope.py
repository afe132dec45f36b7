"""The envelope of a frequency band: band-pass, rectify, low-pass. Its C is in pipeline/segments.c.j2."""

import math
from typing import Self

import numpy as np

from tinyforest.common.arrays import Ints, Rows
from tinyforest.common.records import Record, require
from tinyforest.features.segments import MAX_NORM

COEFFICIENT_BITS = 14
FRACTION_BITS = 4  # of the envelope, below a normalized sample's
MAX_SMOOTHING_SHIFT = 4
MIN_BANDWIDTH = MIN_FREQUENCY = 1 / 256  # cycles per sample: the resolution of the longest segment


def get_settling_count(segment_length: int) -> int:
    """The samples that are left out at the start of a segment, where the filters start from rest."""
    return segment_length // 8


class Envelope(Record, frozen=True, eq=True):
    """The band-pass is (1 - a2) / 2 x (1 - z^-2) / (1 + a1 z^-1 + a2 z^-2), whose peak gain is 1."""

    a1: int  # Q14
    a2: int
    smoothing_shift: int  # the low-pass has a time constant of 2^shift samples
    name: str = ""  # of its band: the suffix of its features' names

    def __post_init__(self) -> None:
        one = 1 << COEFFICIENT_BITS
        require(abs(self.a1) - one < self.a2 < one, "an envelope's filter is unstable")
        require(
            0 <= self.smoothing_shift <= MAX_SMOOTHING_SHIFT, "an envelope's smoothing_shift is out of range"
        )

    @classmethod
    def design(cls, low: float, high: float) -> Self:
        """The Butterworth filter from `low` to `high` cycles per sample, moved to within its limits."""
        low = min(max(low, MIN_FREQUENCY), 0.5 - MIN_FREQUENCY - MIN_BANDWIDTH)
        high = min(max(high, low + MIN_BANDWIDTH), 0.5 - MIN_FREQUENCY)
        width = math.tan(math.pi * (high - low))
        a2 = (1 - width) / (1 + width)
        a1 = -(1 + a2) * math.cos(math.pi * (high + low)) / math.cos(math.pi * (high - low))
        smoothing_shift = min(round(-math.log2(2 * (high - low))), MAX_SMOOTHING_SHIFT)
        return cls(round(a1 * 2**COEFFICIENT_BITS), round(a2 * 2**COEFFICIENT_BITS), smoothing_shift)

    @property
    def gain(self) -> int:
        return ((1 << COEFFICIENT_BITS) - self.a2) >> 1

    def compute_output_bound(self, segment_length: int) -> float:
        """The largest band-pass output: the norm of a segment, plus the filtered rounding errors."""
        response = [0.0, 1.0]
        for _ in range(segment_length):
            response.append(-(self.a1 * response[-1] + self.a2 * response[-2]) / 2**COEFFICIENT_BITS)
        return MAX_NORM + sum(map(abs, response)) / 2

    def measure_segments(self, normalized: Rows) -> tuple[Ints, Ints]:
        """The envelope's sum and peak, each plus 1, in each of `normalized` (length x segments)."""
        inputs = normalized.copy()
        inputs[2:] -= normalized[:-2]
        envelopes = inputs * self.gain + (1 << COEFFICIENT_BITS - 1)
        last = second_last = envelope = np.zeros_like(normalized[0])
        # The loop is bound by call overhead, which is lower for an array operand than for a Python integer.
        a1, a2, coefficient_bits, fraction_bits, shift = (
            np.array(value, normalized.dtype)
            for value in (self.a1, self.a2, COEFFICIENT_BITS, FRACTION_BITS, self.smoothing_shift)
        )
        for row in envelopes:
            last, second_last = (row - a1 * last - a2 * second_last) >> coefficient_bits, last
            envelope = np.add(envelope, ((abs(last) << fraction_bits) - envelope) >> shift, out=row)
        settled = envelopes[get_settling_count(len(normalized)) :]
        return settled.sum(axis=0, dtype=np.int64) + 1, settled.max(axis=0).astype(np.int64) + 1
