"""The integer model of a forest with axis-aligned splits, and the rounding of its thresholds."""

from functools import cached_property

import numpy as np

from tinyforest.common.arrays import Bools, Ints, NumberType, Rows, get_key_limits
from tinyforest.distance.coding import GRID_THRESHOLDS, FeatureCoding
from tinyforest.features.fixed_point import count_bits
from tinyforest.features.ranges import ValidRanges
from tinyforest.forest.forest import Forest
from tinyforest.forest.splits import AxisSplits, gather_columns
from tinyforest.quantization.integer_model import IntegerModel

BYTE_BITS, HALF_WORD_BITS = 8, 16
SNAP_SAMPLE_COUNT = 256
MIN_QUANTILE_GAP = 1 / 32  # two values this far apart in rank collide if they share a grid cell
MIN_BYTE_QUANTILE_GAP = 1 / 8  # enough for boosted trees, which correct each other
MAX_COLLISION_RATE = 1 / 10


class AxisIntegerModel(IntegerModel):
    @property
    def splits(self) -> AxisSplits:
        assert isinstance(self.forest.splits, AxisSplits)
        return self.forest.splits

    @cached_property
    def threshold_keys(self) -> Ints:
        """A row goes right when its feature's sort key is at least the node's."""
        return self.schema.ranges.number_type.ceil_to_keys(self.splits.threshold)

    @property
    def forced_child(self) -> Ints:
        """Every threshold outside the input type's range is forced, so the remaining keys fit that type."""
        ranges, feature, keys = self.schema.ranges, self.splits.feature, self.threshold_keys
        is_left, is_right = keys > ranges.high_keys[feature], keys <= ranges.low_keys[feature]
        return np.select([is_left, is_right], [0, 1], -1)

    def find_leaves(self, rows: Rows) -> Ints:
        feature, keys = self.splits.feature, self.threshold_keys
        return self.forest.topology.find_leaves(
            self.schema.ranges.number_type.to_keys(rows),
            lambda chunk, nodes: gather_columns(chunk, feature.take(nodes)) >= keys.take(nodes),
        )

    def snap_thresholds(self, rows: Rows) -> Forest:
        """Round each threshold onto the one-byte grid of the distance term's codes or, without that term,
        onto a per-feature 16-bit grid where that still separates `rows`.
        """
        number_type = self.schema.ranges.number_type
        keys = self._snap_to_codes(self.distance.coding) if self.distance else self._snap_to_half_words(rows)
        threshold = number_type.from_keys(keys.clip(*get_key_limits(number_type))).astype(np.float64)
        return self.forest.replace(splits=self.splits.replace(threshold=threshold))

    def snap_to_upper_bytes(self, rows: Rows) -> Forest:
        """Round the thresholds on int16 features to multiples of 256, where that still separates `rows`."""
        bits = _sample_ordered_bits(rows, self.schema.ranges)
        is_exact = _is_too_coarse(bits, BYTE_BITS, MIN_BYTE_QUANTILE_GAP)[self.splits.feature]
        rounded = np.rint(self.threshold_keys / 256).clip(-127, 127) * 256
        return self.forest.replace(
            splits=self.splits.replace(threshold=np.where(is_exact, self.splits.threshold, rounded))
        )

    def _snap_to_codes(self, coding: FeatureCoding) -> Ints:
        feature = self.splits.feature
        codes = np.ldexp(self.splits.threshold, coding.exponents[feature]) - coding.centers[feature]
        nearest = np.searchsorted((GRID_THRESHOLDS[1:] + GRID_THRESHOLDS[:-1]) / 2, codes)
        return coding.find_first_keys(self.schema.ranges.number_type, feature, GRID_THRESHOLDS[nearest])

    def _snap_to_half_words(self, rows: Rows) -> Ints:
        number_type = self.schema.ranges.number_type
        step = 1 << _choose_grid_shifts(rows, self.schema.ranges)[self.splits.feature]
        bits = keys_to_ordered_bits(number_type, self.threshold_keys)
        rounds_down = (bits < 0) & (number_type.name == "float")
        return ordered_bits_to_keys(number_type, (bits + np.where(rounds_down, 0, step - 1)) // step * step)


def keys_to_ordered_bits(number_type: NumberType, keys: Ints) -> Ints:
    """Return the smallest value that the generated C compares for a reading with each of the sort `keys`.

    For a float that is its bits, with the magnitude inverted if the sign is set: the key, minus 1 at and
    below -0.0. No carry is involved, so the upper half depends only on the float's upper half.
    """
    return keys - (keys <= 0) if number_type.name == "float" else keys


def ordered_bits_to_keys(number_type: NumberType, ordered_bits: Ints) -> Ints:
    return ordered_bits + (ordered_bits < 0) if number_type.name == "float" else ordered_bits


def fits_dtype(values: Ints, dtype: str) -> bool:
    limits = np.iinfo(dtype)
    return bool(((values >= limits.min) & (values <= limits.max)).all())


def _choose_grid_shifts(rows: Rows, ranges: ValidRanges) -> Ints:
    """Per feature, the number of low bits that its thresholds can drop."""
    number_type = ranges.number_type
    if number_type.dtype.itemsize * 8 <= HALF_WORD_BITS:
        return np.zeros(len(ranges.names), np.int64)
    bits = _sample_ordered_bits(rows, ranges)

    # The trees may have grown on other rows, but those lie in the middle third of the valid range.
    third = ranges.high / 3 - ranges.low / 3
    low, high = number_type.ceil_to_keys(ranges.low + third), number_type.ceil_to_keys(ranges.high - third)
    span = np.maximum(high, bits[-1]) - np.minimum(low, bits[0])
    min_shift = np.maximum(count_bits(span + span // 2) - HALF_WORD_BITS, 0).clip(max=HALF_WORD_BITS)
    shift = np.where(_is_too_coarse(bits, min_shift), 0, min_shift)
    return (
        np.where(_is_too_coarse(bits, HALF_WORD_BITS), shift, HALF_WORD_BITS)
        if number_type.name == "float"
        else shift
    )


def _sample_ordered_bits(rows: Rows, ranges: ValidRanges) -> Ints:
    """Return the ordered bits of a subset of `rows`, sorted within each column."""
    number_type, subset = (
        ranges.number_type,
        rows[:: -(-len(rows) // SNAP_SAMPLE_COUNT)].clip(ranges.low, ranges.high),
    )
    sorted_keys = np.sort(number_type.to_keys(number_type.cast(subset)), axis=0).astype(np.int64)
    return keys_to_ordered_bits(number_type, sorted_keys)


def _is_too_coarse(sorted_bits: Ints, shift: Ints | int, quantile_gap: float = MIN_QUANTILE_GAP) -> Bools:
    """Per column, whether values `quantile_gap` apart in rank often become equal without `shift` low bits."""
    lag = max(1, int(len(sorted_bits) * quantile_gap))
    lower, upper = sorted_bits[:-lag], sorted_bits[lag:]
    collisions = (lower != upper) & (lower >> shift == upper >> shift)
    return collisions.sum(axis=0) > MAX_COLLISION_RATE * (lower != upper).sum(axis=0)
