"""Block floating point: segments of a signal as 16-bit samples with one exponent, and sums across them.

The C is in templates/pipeline/segments.c.j2 and energy.c.j2.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinyforest.common.arrays import Ints, Rows
from tinyforest.features.fixed_point import count_bits

LOG_STEPS = 256  # of a logarithmic feature, for each doubling
MAX_NORM = 31000  # of a segment's normalized samples
GAIN_BITS, MIN_GAIN_SHIFT, MAX_GAIN_SHIFT = 8, 3, 15  # the normalizing gain is 2^shift in Q8
EXPONENT_BIAS = 2 * (MAX_GAIN_SHIFT - GAIN_BITS)  # keeps the exponent of an energy at 0 or more
MIN_NORMALIZED_ENERGY = 3 << 28
MANTISSA_BITS, MANTISSA_STEP = 16, 4
LOG_CURVATURE = 88  # log2(1 + f) is within 0.008 of f + 88 / 256 f (1 - f)


def compute_log2(values: Ints, exponents: Ints) -> Ints:
    """LOG_STEPS x log2(`values` x 2^`exponents`), within 4 steps, for positive `values` below 2^32."""
    bit_counts = count_bits(values)
    fractions = (values << 9 >> bit_counts) - LOG_STEPS
    curvature = (fractions * (LOG_STEPS - fractions) * LOG_CURVATURE + (1 << 15)) >> 16
    return (bit_counts - 1 + exponents) * LOG_STEPS + fractions + curvature


def compute_reciprocal(length: int) -> int:
    """1 / `length` in Q19, since small cores cannot divide."""
    return (1 << 19) // length


@dataclass(frozen=True)
class Segments:
    """The segments of one signal. `values` (length x segments, int32) are ordered by window, then by time."""

    values: Rows
    segment_count: int  # in each window

    @cached_property
    def _buffered(self) -> tuple[Rows, Ints]:
        """The differences from each segment's first value in 16 bits, and the right shift that fits them."""
        differences = self.values - self.values[0]
        shifts = (count_bits(np.maximum(differences.max(axis=0), ~differences.min(axis=0))) - 15).clip(0)
        return differences >> shifts.astype(np.int32), shifts

    @property
    def samples(self) -> Rows:
        return self._buffered[0]

    @cached_property
    def _gain_shifts(self) -> Ints:
        # 288 times this sum bounds the energy of the samples, whatever bits the shift drops.
        energies = np.square(self.samples >> 4).sum(axis=0, dtype=np.int64) + 8 * len(self.values)
        doublings = (count_bits((MIN_NORMALIZED_ENERGY - 1) // energies) + 1) // 2
        return MIN_GAIN_SHIFT + doublings

    @cached_property
    def normalized(self) -> Rows:
        """The samples less their mean, scaled by a power of two to a norm of at most MAX_NORM."""
        gains = (1 << self._gain_shifts).astype(np.int32)
        sums = self.samples.sum(axis=0, dtype=np.int32)
        offsets = ((sums * gains >> 12) * compute_reciprocal(len(self.values)) >> 7) - (1 << GAIN_BITS - 1)
        return (self.samples * gains - offsets) >> GAIN_BITS

    @cached_property
    def exponents(self) -> Ints:
        """For each segment, a squared normalized sample is 2^(exponent - EXPONENT_BIAS) squared values."""
        return 2 * (self._buffered[1] + MAX_GAIN_SHIFT - self._gain_shifts)

    def get_maxima(self, values: Ints) -> Ints:
        """For each window, the largest of `values` (segments,)."""
        return values.reshape(-1, self.segment_count).max(axis=1)

    def compute_log_sums(self, terms: Ints, exponents: Ints) -> Ints:
        """For each window, `compute_log2` of the sum of `terms` (..., segments) x 2^`exponents`."""
        terms, exponents = (
            each.reshape(*each.shape[:-1], -1, self.segment_count) for each in (terms, exponents)
        )
        mantissas, sum_exponents = np.zeros((2, *terms.shape[:-1]), np.int64)
        for index in range(self.segment_count):
            common = np.maximum(sum_exponents, exponents[..., index])
            mantissas = (mantissas >> common - sum_exponents) + (
                terms[..., index] >> common - exponents[..., index]
            )
            shifts = -(-(count_bits(mantissas) - MANTISSA_BITS).clip(0) // MANTISSA_STEP) * MANTISSA_STEP
            mantissas, sum_exponents = mantissas >> shifts, common + shifts
        return compute_log2(mantissas, sum_exponents)
