"""The 16-bit code of each feature, shared by the range check, the trees and the distance term."""

from typing import Self

import numpy as np

from tinyforest.common.arrays import Floats, Ints, NumberType, Rows, get_key_limits
from tinyforest.common.records import Record, require

MAX_CODE = 32767  # a feature whose code is larger in magnitude is invalid
MAX_CENTER = 1 << 30
MIN_EXPONENT, MAX_EXPONENT = -120, 100  # a subnormal float scales to 0
LIMIT_STEP, MAX_LIMIT = 16, 4064  # a range limit is stored as a byte of steps
MIN_LIMIT = 512  # of the wider side of a new range
ZERO_REACH = 1 / 32  # a feature that was always 0 resolves 2^-14, and 1 still has a code
CODES_PER_DEVIATION = 32  # at least, where the range allows it
MIN_CODES_PER_DEVIATION = 16  # accepted in return for 2-byte centers

# The thresholds that a signed byte t holds: t * |t| / 4, rounded up. They are finest where most rows lie.
MIN_GRID_ROOT = -128
_ROOTS = np.arange(MIN_GRID_ROOT, -MIN_GRID_ROOT)
GRID_THRESHOLDS = -(-_ROOTS * abs(_ROOTS) // 4)
PACKED_LEAF_BITS = 4  # of a leaf of the trees on that grid


class FeatureCoding(Record, frozen=True):
    """code = trunc(feature * 2^exponent) - center. Each array has shape (features,).

    A code below `low` or above `high` is outside the alarm limits.
    """

    exponents: Ints
    centers: Ints
    low: Ints
    high: Ints

    def __post_init__(self) -> None:
        shapes = {array.shape for array in (self.exponents, self.centers, self.low, self.high)}
        require(shapes == {(self.exponents.size,)}, "each feature needs one coding")
        in_range = (self.exponents >= MIN_EXPONENT) & (self.exponents <= MAX_EXPONENT)
        in_range &= (self.centers >= -MAX_CENTER) & (self.centers <= MAX_CENTER)
        require(in_range.all(), "a coding's exponent or center is out of range")
        limits = np.array([-self.low, self.high])
        is_valid = (limits >= 0) & (limits <= MAX_LIMIT) & (limits % LIMIT_STEP == 0)
        require(is_valid.all(), f"a coding's limits must be multiples of {LIMIT_STEP} up to {MAX_LIMIT}")

    @classmethod
    def fit(cls, center: Floats, low: Floats, high: Floats, deviation: Floats) -> Self:
        """Code the range `low` to `high` around `center`, finely enough to resolve `deviation`.

        Each array has shape (features,), in the units of the features.
        """
        reach = np.maximum(center - low, high - center)
        # A constant feature has no scale of its own, so it takes one from its value.
        reach = np.where(reach > 0, reach, np.where(center != 0, abs(center) / 256, ZERO_REACH))
        resolution = np.log2(CODES_PER_DEVIATION / np.where(deviation > 0, deviation, np.inf).clip(max=reach))
        required = np.maximum(resolution, np.log2(MIN_LIMIT / reach))
        max_scale = np.minimum((MAX_LIMIT - 1) / reach, MAX_CENTER / (abs(center) + reach))
        allowed = np.floor(np.log2(max_scale))
        preferred = np.minimum(np.ceil(required), allowed)
        # Centers that all fit 2 bytes save flash and time. A constant integer must still resolve 1.
        with np.errstate(divide="ignore"):
            narrow = np.minimum(preferred, np.floor(np.log2(MAX_CODE / abs(center))))
        is_enough = np.where(
            high > low,
            np.exp2(narrow) * deviation >= MIN_CODES_PER_DEVIATION,
            (narrow >= 0) | (center % 1 != 0),
        )
        if (is_enough | (narrow == preferred)).all():
            preferred = narrow
        exponents = preferred.clip(MIN_EXPONENT, MAX_EXPONENT).astype(np.int64)
        low, centers, high = np.trunc(np.ldexp([low, center, high], exponents)).astype(np.int64)
        below, above = (-(-np.array([centers - low, high - centers]) // LIMIT_STEP) * LIMIT_STEP).clip(
            0, MAX_LIMIT
        )
        return cls(exponents, centers, -below, above)

    def encode(self, rows: Rows) -> Ints:
        """Return the codes of `rows` (rows, features). NaN, and a code beyond MAX_CODE, gives +-32768."""
        with np.errstate(invalid="ignore", over="ignore"):
            codes = np.trunc(rows * np.ldexp(1.0, self.exponents)) - self.centers
            codes = np.fmax(codes, -MAX_CODE - 1)
            return np.fmin(codes, MAX_CODE + 1).astype(np.int64)

    def decode(self, codes: Rows) -> Floats:
        """Return a feature value for each of `codes` (..., features): the one nearest to zero."""
        return np.ldexp(codes + self.centers.astype(np.float64), -self.exponents)

    def find_first_keys(self, number_type: NumberType, features: Ints, codes: Ints) -> Ints:
        """Return the sort key of the lowest value of each of `features` whose code is at least `codes`."""
        fixed = (codes + self.centers[features]).astype(np.float64)
        # Truncation rounds a negative value up, so its cell starts just above the previous integer.
        bounds = np.ldexp(np.where(fixed > 0, fixed, np.nextafter(fixed - 1, 0)), -self.exponents[features])
        return number_type.ceil_to_keys(bounds)

    def get_scale_keys(self, number_type: NumberType) -> tuple[Ints, Ints]:
        """Return the sort keys of each feature's lowest and highest finite value that has a valid code."""
        features, limit = np.arange(len(self.centers)), np.full(len(self.centers), MAX_CODE)
        ends = get_key_limits(number_type)
        low, high = (self.find_first_keys(number_type, features, codes) for codes in (-limit, limit + 1))
        return low.clip(*ends), (high - 1).clip(*ends)

    def compute_overshoot(self, codes: Ints) -> Ints:
        """Return how far each of `codes` (rows, features) lies out of its range, in codes."""
        return np.maximum(codes - self.high, self.low - codes).clip(0)
