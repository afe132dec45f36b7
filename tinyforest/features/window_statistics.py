"""The integer statistics of a window of samples.

Their C is in templates/pipeline/statistics.c.j2, under the same names.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tinyforest.common.arrays import Ints, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.features.fixed_point import isqrt

MAX_FEATURE = 32766  # the limits of int16 mark an invalid window
CREST_SCALE = 256  # the feature's value for a crest factor of 1
BAND_COUNT, DEFAULT_BAND_COUNT = 8, 4


def compute_max_sample(length: int) -> int:
    """The largest sample for which the squared differences of `length` / 2 pairs sum within 32 bits."""
    return min(MAX_FEATURE // 2, math.isqrt((2 * MAX_FEATURE) ** 2 // (length // 2)))


def _compute_shift(magnitude: int, limit: int = MAX_FEATURE) -> int:
    """The right shift that keeps integers up to `magnitude`, of either sign, within `limit`."""
    return ((magnitude - 1) // limit).bit_length()


def compute_mean_shift(length: int) -> int:
    """The right shift from the sum of `length` samples to the `mean` feature."""
    return _compute_shift(length * compute_max_sample(length))


def compute_crest_gain(length: int) -> int:
    """The factor that scales the peak over the `rms` feature of `length` samples to CREST_SCALE."""
    return math.isqrt(length * (CREST_SCALE // 2) ** 2)


def compute_slope_shifts(length: int) -> tuple[int, int]:
    """For `length` samples, the right shifts of each sample and of their 32-bit weighted sum."""
    max_sum = length**2 // 4 * compute_max_sample(length)
    sample_shift = _compute_shift(max_sum, 2**31 - 1)
    return sample_shift, _compute_shift(max_sum >> sample_shift)


@dataclass(frozen=True)
class SignalWindows:
    """The windows of one signal: `length` of its `samples` from each index in `starts`."""

    samples: Ints
    starts: Ints
    length: int
    center: int  # the mean sample in training
    saturation_values: tuple[int, ...] = ()  # samples that stand for any value beyond them

    def sum_terms(self, terms: Rows, term_count: int, stride: int = 1) -> Ints:
        """For each window, the sum of `term_count` of the `terms`, `stride` apart, from its start."""
        padded = np.zeros((len(terms) // stride + 2, stride), np.int64)
        padded.ravel()[stride : stride + len(terms)] = terms
        prefix_sums = padded.cumsum(axis=0).ravel()
        return prefix_sums[self.starts + term_count * stride] - prefix_sums[self.starts]

    def reduce_terms(self, function: np.ufunc, terms: Ints, starts: Ints) -> Ints:
        """For each window, reduce the 16-bit `terms` with `function`, from `starts` to the window's end."""
        bounds = np.column_stack([starts, self.starts + self.length]).ravel()
        padded = np.append(terms, 0).astype(np.int16)
        return function.reduceat(padded, bounds)[::2].astype(np.int64)

    @cached_property
    def sum(self) -> Ints:
        return self.sum_terms(self.samples, self.length)

    @cached_property
    def mean(self) -> Ints:
        return (self.sum + self.length // 2) // self.length

    @cached_property
    def min(self) -> Ints:
        return self.reduce_terms(np.minimum, self.samples, self.starts)

    @cached_property
    def max(self) -> Ints:
        return self.reduce_terms(np.maximum, self.samples, self.starts)


@dataclass(frozen=True)
class Accumulator:
    """State that the generated C updates with each sample, for each signal and window."""

    name: str
    fields: dict[str, str]  # name -> C type
    helpers: tuple[str, ...] = ()


@dataclass(frozen=True)
class WindowStatistic:
    name: str
    compute: Callable[[SignalWindows], Ints]
    accumulators: tuple[Accumulator, ...]
    helpers: tuple[str, ...] = ()  # in templates/pipeline/helpers, each after those that it calls
    # window length -> the value of one integer step: in sample steps, unless it is dimensionless
    get_scale: Callable[[int], float] = lambda length: 1
    has_offset: bool = False  # it moves with the signal's DC offset
    is_dimensionless: bool = False
    min_length: int = 2
    is_default: bool = True


def _compute_rms(windows: SignalWindows) -> Ints:
    sum_squares = windows.sum_terms(windows.samples**2, windows.length)
    return isqrt(sum_squares - windows.mean * (2 * windows.sum - windows.mean * windows.length)) >> 1


def _compute_crest(windows: SignalWindows) -> Ints:
    peak = np.maximum(windows.max - windows.mean, windows.mean - windows.min)
    return peak * compute_crest_gain(windows.length) // (_compute_rms(windows) + 1)


def _compute_slope(windows: SignalWindows) -> Ints:
    """The least-squares slope: the sum of the samples weighted by 1 - length, 3 - length, ... length - 1."""
    length, (sample_shift, sum_shift) = windows.length, compute_slope_shifts(windows.length)
    samples = windows.samples >> sample_shift
    moment = windows.sum_terms(samples * np.arange(len(samples)), length)
    return (2 * moment - (2 * windows.starts + length - 1) * windows.sum_terms(samples, length)) >> sum_shift


def _count_crossings(windows: SignalWindows) -> Ints:
    """Crossings of the training mean. Those of the window's own mean would need a buffer of its samples."""
    is_above = windows.samples >= windows.center
    return windows.sum_terms(is_above[1:] != is_above[:-1], windows.length - 1)


def _compute_band_rms(band: int, windows: SignalWindows) -> Ints:
    """The RMS from 1/2^(band+1) to 1/2^band of the sampling rate, by the Haar wavelet."""
    means, lag = windows.samples, 1 << band - 1
    for distance in (1 << level for level in range(band - 1)):
        means = (means[:-distance] + means[distance:]) >> 1
    details = means[lag:] - means[:-lag]
    return isqrt(windows.sum_terms(details**2, windows.length >> band, 2 * lag)) >> 1


def _count_max_repeats(windows: SignalWindows) -> Ints:
    """The most consecutive samples that equal their predecessor, which reveals a stuck sensor."""
    samples, starts, length = windows.samples, windows.starts, windows.length
    is_change = (np.diff(samples, prepend=-1) != 0) | np.isin(samples, windows.saturation_values)
    run_indices, run_starts = np.cumsum(is_change) - 1, np.append(np.flatnonzero(is_change), len(samples))
    repeats = np.arange(len(samples)) - run_starts[run_indices]
    # A window's first run may start before the window, so it is counted separately.
    second_starts, stops = run_starts[run_indices[starts] + 1], starts + length
    later_max = windows.reduce_terms(
        np.maximum, repeats.clip(max=length), np.minimum(second_starts, stops - 1)
    )
    return np.where(second_starts >= stops, length - 1, np.maximum(second_starts - 1 - starts, later_max))


def compute_repeat_limit(training_max: float, length: int) -> float:
    """The largest `flat` of `length` samples at which a sensor is not stuck, given its `training_max`."""
    # Random run lengths have a long tail, but a constant window is stuck unless training came near one.
    return min(2 * training_max + 3, length - 2 if 2 * training_max < length - 1 else length - 1)


SUM = Accumulator("sum", {"sum": "uint32_t"})
SUM_SQUARES = Accumulator("sum_squares", {"sum_squares": "uint32_t"})
MIN = Accumulator("min", {"minimum": "uint16_t"})
MAX = Accumulator("max", {"maximum": "uint16_t"})
WEIGHTED_SUM = Accumulator("weighted_sum", {"weighted_sum": "int32_t"})
CROSSINGS = Accumulator("crossings", {"crossings": "uint16_t"}, ("center",))
REPEATS = Accumulator("repeats", {"previous": "uint16_t", "repeats": "uint16_t", "max_repeats": "uint16_t"})
OCTAVES = tuple(
    Accumulator(f"octave{band}", {f"energy{band}": "uint32_t", f"lowpass{band}": "uint16_t"}, ("haar_step",))
    for band in range(1, BAND_COUNT + 1)
)


def _create_band_statistic(band: int) -> WindowStatistic:
    return WindowStatistic(
        f"band{band}",
        partial(_compute_band_rms, band),
        OCTAVES[:band],
        ("isqrt",),
        get_scale=lambda length: 1 / math.sqrt(length >> band),
        min_length=1 << band,
        is_default=band <= DEFAULT_BAND_COUNT,
    )


# Saved models depend on this order, which is the order of each signal's features.
STATISTICS = {
    statistic.name: statistic
    for statistic in (
        WindowStatistic(
            "mean",
            lambda windows: windows.sum >> compute_mean_shift(windows.length),
            (SUM,),
            get_scale=lambda length: 2 ** compute_mean_shift(length) / length,
            has_offset=True,
        ),
        WindowStatistic(
            "rms",
            _compute_rms,
            (SUM, SUM_SQUARES),
            ("isqrt", "rms"),
            get_scale=lambda length: 2 / math.sqrt(length),
        ),
        WindowStatistic(
            "crest",
            _compute_crest,
            (SUM, SUM_SQUARES, MIN, MAX),
            ("isqrt", "rms", "crest"),
            get_scale=lambda _: 1 / CREST_SCALE,
            is_dimensionless=True,
        ),
        WindowStatistic("min", lambda windows: windows.min, (MIN,), has_offset=True),
        WindowStatistic("max", lambda windows: windows.max, (MAX,), has_offset=True),
        WindowStatistic("p2p", lambda windows: windows.max - windows.min, (MIN, MAX)),
        WindowStatistic(
            "slope",
            _compute_slope,
            (WEIGHTED_SUM,),
            get_scale=lambda length: 6 * 2 ** sum(compute_slope_shifts(length)) / (length**3 - length),
        ),
        WindowStatistic("crossings", _count_crossings, (CROSSINGS,), is_dimensionless=True),
        *map(_create_band_statistic, range(1, BAND_COUNT + 1)),
        WindowStatistic(
            "flat",
            _count_max_repeats,
            (REPEATS,),
            is_dimensionless=True,
            min_length=4,
        ),
    )
}


def choose_statistics(names: tuple[str, ...], length: int) -> tuple[str, ...]:
    """`names`, or if it is empty the defaults that a window of `length` samples allows, in feature order."""
    for name in names:
        if name not in STATISTICS:
            raise TinyforestError(f"{name!r} is not a window feature: choose from {', '.join(STATISTICS)}")
        if length < (min_length := STATISTICS[name].min_length):
            raise TinyforestError(f"{name} needs a longer window: give --window {min_length} or more")
    defaults = [name for name, each in STATISTICS.items() if each.is_default and length >= each.min_length]
    return tuple(name for name in STATISTICS if name in (names or defaults))
