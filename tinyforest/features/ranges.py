"""The valid range of each column, and the statistics of its normal values."""

from typing import Self

import numpy as np

from tinyforest.common.arrays import NUMBER_TYPES, Bools, Floats, FloatType, Ints, NumberType, Rows, TypeName
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require
from tinyforest.data.sample import Extrema

# A float bound whose sort key is a multiple of this can be checked on the float's upper 16 bits.
COARSE_KEY_STEP = 1 << 17
MAX_COARSE_WIDENING = 1 / 12  # of the valid range, so a quarter of a span
SPANS_PER_RANGE = 3  # the training range, and one span on each side
MAX_HEADROOM_SPANS = 64  # about as far as the codes of a distance term reach
MAX_DIGITS = 17  # these tell any two doubles apart

BASELINE_QUANTILES = (0.5, 0.15, 0.85)
ROWS_PER_BASELINE = 5
BIN_COUNT = 16
RARITY_PER_WEIGHT = 32  # a bin's weight is the fullest bin's count over this many times its own
MAX_BIN_WEIGHT = 255
MAX_HISTOGRAM_CELLS = 1 << 17
MIN_HISTOGRAM_ROWS = 2048


class FeatureStatistics(Record, frozen=True):
    """Each feature's typical values and the rarity of its other values, for feature attribution."""

    baseline_values: Floats  # BASELINE_QUANTILES x features
    histogram_range: Floats  # 2 x features; bounds the equally wide inner bins, with an outer bin beyond each
    bin_weights: Ints  # BIN_COUNT x features; higher where values are rare

    def __post_init__(self) -> None:
        shapes = [self.baseline_values.shape, self.histogram_range.shape, self.bin_weights.shape]
        expected = [(row_count, *shapes[0][1:]) for row_count in (len(BASELINE_QUANTILES), 2, BIN_COUNT)]
        require(shapes == expected, f"feature statistics must have shapes {expected}, got {shapes}")
        in_range = (self.bin_weights > 0) & (self.bin_weights <= MAX_BIN_WEIGHT)
        require(in_range.all(), f"bin_weights must be 1 to {MAX_BIN_WEIGHT}")

    @classmethod
    def from_rows(cls, normal_rows: Rows) -> Self:
        """Compute the statistics from an evenly spaced subset of `normal_rows` (rows x features)."""
        row_count, feature_count = normal_rows.shape
        stride = 1 + row_count // max(MAX_HISTOGRAM_CELLS // feature_count, MIN_HISTOGRAM_ROWS)
        rows = np.sort(normal_rows[::stride], axis=0)
        # Where all columns rise together, their exact quantiles would be training rows.
        size = min(ROWS_PER_BASELINE, len(rows))
        starts = np.rint(np.multiply(BASELINE_QUANTILES, len(rows) - size)).astype(int)
        baseline_values = rows[np.add.outer(starts, np.arange(size))].mean(axis=1, dtype=np.float64)
        histogram_range = np.array(Extrema.from_rows(rows).get_robust_range())
        columns = zip(rows.T, _compute_bin_edges(histogram_range).T, strict=True)
        cumulative_counts = [np.searchsorted(column, edges) for column, edges in columns]
        counts = 1 + np.diff(cumulative_counts, prepend=0, append=len(rows)).T
        weights = np.clip(counts.max(axis=0) // (RARITY_PER_WEIGHT * counts), 1, MAX_BIN_WEIGHT)
        return cls(baseline_values, histogram_range, weights)

    @property
    def bin_edges(self) -> Floats:
        """The lower edge of each bin but the first: (BIN_COUNT - 1) x features."""
        return _compute_bin_edges(self.histogram_range)


def _compute_bin_edges(histogram_range: Floats) -> Floats:
    low, high = histogram_range
    return low + (high - low) * (np.arange(BIN_COUNT - 1) / (BIN_COUNT - 2))[:, None]


def compute_spans(bounds: Floats) -> Floats:
    """The width of each column's training range, given `bounds` (2 x columns) one span beyond it."""
    return (bounds[1] - bounds[0]) / SPANS_PER_RANGE


def widen_bounds(bounds: Floats, span_count: float) -> Floats:
    """`bounds` (2 x columns), one span beyond the training range, moved out to `span_count` spans."""
    margins = (span_count - 1) * (bounds[1] - bounds[0]) / SPANS_PER_RANGE
    return (bounds + np.outer([-1, 1], margins)).clip(FloatType.min_value, FloatType.max_value)


class ValidRanges(Record, frozen=True):
    """Named columns of one number type. A value outside its column's range makes the row invalid."""

    names: tuple[str, ...]
    type_name: TypeName
    low: Floats  # both bounds are inclusive, and exact in the number type
    high: Floats
    statistics: FeatureStatistics | None = None  # an imported forest has none
    tolerance: Floats | None = None  # per column: the largest change that is never a reason to alarm
    sensor_range: Floats | None = None  # 2 x columns, from --range; infinite for an open end
    nominal_range: Floats | None = None  # 2 x columns: `low` and `high` before `widen`

    def __post_init__(self) -> None:
        shape, number_type = (len(self.names),), self.number_type
        require(
            self.names and self.low.shape == self.high.shape == shape, "each column needs one valid range"
        )
        in_type = (self.low >= number_type.min_value) & (self.high <= number_type.max_value)
        require(
            (in_type & (self.low <= self.high)).all(), f"a valid range is empty or exceeds {self.type_name}"
        )
        if self.statistics:
            require(self.statistics.baseline_values.shape[1:] == shape, "each column needs its statistics")
        if (tolerance := self.tolerance) is not None:
            is_valid = tolerance.shape == shape and (np.isfinite(tolerance) & (tolerance >= 0)).all()
            require(is_valid, "each column needs one finite tolerance of 0 or more")
        for bounds in (self.sensor_range, self.nominal_range):
            is_ordered = bounds is None or (bounds.shape == (2, *shape) and (bounds[0] <= bounds[1]).all())
            require(is_ordered, "sensor_range and nominal_range need ordered bounds for each column")

    @classmethod
    def unbounded(cls, names: tuple[str, ...], type_name: TypeName = "float") -> Self:
        """Ranges that accept every finite value of `type_name`, for an unknown training range."""
        number_type = NUMBER_TYPES[type_name]
        low, high = (np.full(len(names), bound) for bound in (number_type.min_value, number_type.max_value))
        return cls(names, type_name, low, high)

    @classmethod
    def fit(cls, names: tuple[str, ...], extrema: Extrema, type_name: TypeName | None = None) -> Self:
        """Ranges one span beyond the training `extrema`. `type_name` defaults to the narrowest that fits."""
        return cls.from_bounds(names, *extrema.get_valid_range(), type_name or find_narrowest_type(extrema))

    @classmethod
    def from_bounds(cls, names: tuple[str, ...], low: Floats, high: Floats, type_name: TypeName) -> Self:
        """Ranges from the bounds `low` and `high` of each column, rounded to values of `type_name`."""
        number_type = NUMBER_TYPES[type_name]
        # The generated setters saturate to an integer type's limits, so those limits must stay invalid.
        is_integer = number_type.dtype.kind == "i"
        bounds = np.clip([low, high], number_type.min_value + is_integer, number_type.max_value - is_integer)
        ranges = cls(names, type_name, *number_type.cast(bounds).astype(np.float64))
        return ranges if is_integer else ranges._coarsen_bounds()

    @property
    def number_type(self) -> NumberType:
        return NUMBER_TYPES[self.type_name]

    @property
    def bounds(self) -> Floats:
        """`low` and `high` as 2 x columns."""
        return np.array([self.low, self.high])

    @property
    def low_keys(self) -> Ints:
        return self.number_type.ceil_to_keys(self.low)

    @property
    def high_keys(self) -> Ints:
        return self.number_type.ceil_to_keys(self.high)

    @property
    def has_headroom(self) -> bool:
        return self.nominal_range is not None

    @property
    def is_unbounded(self) -> bool:
        number_type = self.number_type
        return bool(((self.low == number_type.min_value) & (self.high == number_type.max_value)).all())

    def with_type(self, type_name: TypeName) -> Self:
        """The same ranges for values of `type_name`."""
        if type_name == self.type_name:
            return self
        if self.is_unbounded:
            return self._replace_bounds(self.unbounded(self.names, type_name))
        return self._replace_bounds(self.from_bounds(self.names, self.low, self.high, type_name))

    def with_sensor_range(self, sensor_range: Floats | None) -> Self:
        """These ranges, narrowed to `sensor_range` (2 x columns), which later changes also stay within."""
        if sensor_range is None:
            return self.replace(sensor_range=None)
        if self.type_name == "float":  # to nearest, as a reading that equals the bound is rounded
            low, high = self.number_type.cast(sensor_range).astype(np.float64)
        else:
            low, high = np.ceil(sensor_range[0]), np.floor(sensor_range[1])
        low, high = np.maximum(low, self.low), np.minimum(high, self.high)
        for column in np.flatnonzero(low > high)[:1]:
            raise TinyforestError(
                f"no normal {self.type_name} reading of {self.names[column]} is in its --range: correct it"
            )
        return self.replace(low=low, high=high, sensor_range=sensor_range)

    def widen(self, span_count: float = MAX_HEADROOM_SPANS) -> Self:
        """Ranges `span_count` spans beyond the training range, not just one.

        The result stays within the number type and `sensor_range`. `narrow` reverses it.
        """
        bounds = self.narrow().bounds
        low, high = widen_bounds(bounds, span_count)
        wide = self.from_bounds(self.names, low, high, self.type_name)
        low, high = np.where((span_count > 1) & (bounds[0] < bounds[1]), wide.bounds, bounds)
        return self._replace_bounds(wide.replace(low=low, high=high)).replace(nominal_range=bounds)

    def narrow(self) -> Self:
        """The ranges before `widen`: about one span beyond the training range."""
        if self.nominal_range is None:
            return self
        low, high = self.number_type.cast(self.nominal_range.clip(self.low, self.high)).astype(np.float64)
        return self.replace(low=low, high=high, nominal_range=None)

    def select_columns(self, indices: Ints) -> Self:
        """The ranges of the columns at the sorted, distinct `indices`. A proper subset has no statistics."""
        if len(indices) == len(self.names):
            return self
        names = tuple(self.names[index] for index in indices)
        return type(self)(names, self.type_name, self.low[indices], self.high[indices])

    def find_violations(self, rows: Rows) -> Bools:
        """Which cells of `rows` (rows x columns, cast to the number type) are NaN or out of range."""
        return ~((rows >= self.low.astype(rows.dtype)) & (rows <= self.high.astype(rows.dtype)))

    def describe_violation(self, column: int, reading: float) -> str:
        """A message that says why `reading` is invalid for the column at index `column`."""
        name, low, high = self.names[column], self.low[column], self.high[column]
        if not np.isfinite(reading):
            return f"{name} is {'not a number' if np.isnan(reading) else 'infinite'}"
        if low == high:
            return f"{name} is {' but was always '.join(format_distinct(reading, low))}"
        is_saturated = (reading > high == self.number_type.max_value - 1) or (
            reading < low == self.number_type.min_value + 1
        )
        if is_saturated and self.type_name != "float":
            wider_type = "int32" if self.type_name == "int16" else "float"
            return (
                f"{name} is {reading:.10g}: saturated (clipped) at the limit of {self.type_name}; "
                f"reduce the gain or train with --input {wider_type}"
            )
        actual_text, low_text, high_text = format_distinct(reading, low, high)
        return f"{name} is {actual_text}: outside {low_text} to {high_text}"

    def _replace_bounds(self, other: Self) -> Self:
        replaced = self.replace(type_name=other.type_name, low=other.low, high=other.high)
        return replaced.with_sensor_range(self.sensor_range)

    def _coarsen_bounds(self) -> Self:
        """Round float bounds outward to 16 bits, which halves their flash, where that widens them little."""
        steps = np.array([self.low_keys // COARSE_KEY_STEP, -(-self.high_keys // COARSE_KEY_STEP)])
        low, high = self.number_type.from_keys(steps * COARSE_KEY_STEP).astype(np.float64)
        tolerance = (self.high - self.low) * MAX_COARSE_WIDENING
        is_close = (self.low - low <= tolerance) & (high - self.high <= tolerance)
        return self.replace(low=np.where(is_close, low, self.low), high=np.where(is_close, high, self.high))


def format_distinct(*values: float, min_digits: int = 7) -> list[str]:
    """Format `values` with `min_digits` significant digits, or as many as tell different ones apart."""
    for digits in range(min_digits, MAX_DIGITS + 1):
        texts = [f"{value:.{digits}g}" for value in values]
        if len(set(texts)) >= len(set(values)):
            break
    return texts


def find_narrowest_type(extrema: Extrema) -> TypeName:
    """The narrowest integer type that holds the readings and valid ranges of `extrema`, or else float."""
    low, high = extrema.get_valid_range()
    for number_type in (NUMBER_TYPES["int16"], NUMBER_TYPES["int32"]):
        if (
            extrema.is_integer.all()
            and number_type.min_value < low.min() <= high.max() < number_type.max_value
        ):
            return number_type.name
    return "float"
