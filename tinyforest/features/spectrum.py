"""Window features from buffered segments: band powers by Welch's method, moments and an envelope.

Each but `flat` is a logarithm, LOG_STEPS for each doubling of power, and is shown in decibels.
"""

import math
from functools import cached_property

import numpy as np

from tinyforest.common.arrays import Floats, Ints, Rows
from tinyforest.common.records import Record, require
from tinyforest.features.envelope import FRACTION_BITS, Envelope, get_settling_count
from tinyforest.features.fft import Taper, compute_bin_powers, compute_taper
from tinyforest.features.segments import EXPONENT_BIAS, LOG_STEPS, Segments, compute_log2

MIN_SEGMENT_LENGTH, MAX_SEGMENT_LENGTH = 8, 256
MAX_BAND_COUNT = 255  # for each signal
SPECTRUM_STATISTICS = ("power", "kurtosis", "envelope", "impulsiveness", "flat")  # in feature order
ENVELOPE_STATISTICS = frozenset({"envelope", "impulsiveness"})
DECIBELS_PER_STEP = 10 * math.log10(2) / LOG_STEPS
SAMPLES_PER_CHUNK = 1 << 17  # overlapping windows multiply the samples
SQUARE_SHIFT = 15  # of a squared sample, before it is squared again


def get_fft_length(segment_length: int) -> int:
    """The power of two to which a segment of `segment_length` samples is zero-padded."""
    return 1 << (segment_length - 1).bit_length()


class Band(Record, frozen=True, eq=True):
    """The FFT bins from `first_bin` to `last_bin`, inclusive. Bin k is at k / fft_length of the rate."""

    name: str
    first_bin: int
    last_bin: int


class Spectrum(Record, frozen=True):
    """A window holds as many segments as fit before its end. Each signal has statistics, then bands."""

    segment_length: int  # zero-padded to a power of two
    statistic_names: tuple[str, ...]
    bands: tuple[tuple[Band, ...], ...]  # equally many for each signal; they may overlap
    envelopes: tuple[Envelope, ...] = ()  # one for each signal, if a statistic needs it
    taper: Taper = "sine"

    def __post_init__(self) -> None:
        length, names = self.segment_length, self.statistic_names
        require(
            MIN_SEGMENT_LENGTH <= length <= MAX_SEGMENT_LENGTH,
            f"segment_length must be 8 to 256, got {length}",
        )
        ordered = tuple(name for name in SPECTRUM_STATISTICS if name in names)
        require(names == ordered, f"a spectrum's statistic_names must be in {SPECTRUM_STATISTICS}, in order")
        require(len(set(map(len, self.bands))) == 1, "each signal needs the same number of bands")
        require(self.feature_count and len(self.bands[0]) <= MAX_BAND_COUNT, "a signal needs 1 to 255 bands")
        in_range = (
            1 <= b.first_bin <= b.last_bin <= self.fft_length // 2 for bands in self.bands for b in bands
        )
        require(all(in_range), f"a band's bins must be 1 to {self.fft_length // 2}")
        if self.envelopes or ENVELOPE_STATISTICS & set(names):
            require(len(self.envelopes) == len(self.bands), "each signal needs one envelope")
        bounds = (envelope.compute_output_bound(length) for envelope in self.envelopes)
        require(max(bounds, default=0) < 1 << 15, "an envelope's filter can overflow")

    @property
    def fft_length(self) -> int:
        return get_fft_length(self.segment_length)

    @property
    def feature_count(self) -> int:
        """For each signal."""
        return len(self.statistic_names) + len(self.bands[0])

    def get_feature_names(self, signal: int) -> tuple[str, ...]:
        names = (
            name + self.envelopes[signal].name if name in ENVELOPE_STATISTICS else name
            for name in self.statistic_names
        )
        return (*names, *(band.name for band in self.bands[signal]))

    @cached_property
    def _taper_weights(self) -> Rows:
        return compute_taper(self.segment_length, self.taper).astype(np.int32)[:, None]

    def split_windows(self, values: Ints, starts: Ints, length: int) -> Segments:
        """The segments of the windows of `length` of one signal's fixed-point `values`, from `starts`."""
        offsets = np.arange(length % self.segment_length, length, self.segment_length)
        views = np.lib.stride_tricks.sliding_window_view(values.astype(np.int32), self.segment_length)
        return Segments(np.ascontiguousarray(views[np.add.outer(starts, offsets).ravel()].T), len(offsets))

    def compute_powers(self, segments: Segments) -> Rows:
        """Bins 1 to fft_length / 2 x segments, each plus 1: a floor at about the rounding noise."""
        tapered = np.zeros((self.fft_length, segments.values.shape[1]), np.int32)
        tapered[: self.segment_length] = (segments.normalized * self._taper_weights + (1 << 14)) >> 15
        return compute_bin_powers(tapered) + 1

    def compute_features(self, signal: int, values: Ints, starts: Ints, length: int) -> Ints:
        """Features x windows, for the windows of `length` `values` from `starts`, of the index `signal`."""
        chunks = np.array_split(starts, min(1 + len(starts) * length // SAMPLES_PER_CHUNK, len(starts)))
        return np.hstack(
            [self._analyze_segments(signal, self.split_windows(values, each, length)) for each in chunks]
        )

    def _analyze_segments(self, signal: int, segments: Segments) -> Ints:
        exponents, squares = segments.exponents, np.square(segments.normalized)
        power = segments.compute_log_sums(squares.sum(axis=0, dtype=np.int64) + 1, exponents)
        statistics = {"power": power}
        if "kurtosis" in self.statistic_names:
            fourth_powers = np.square(squares >> SQUARE_SHIFT).sum(axis=0, dtype=np.int64) + 1
            statistics["kurtosis"] = segments.compute_log_sums(fourth_powers, 2 * exponents) - 2 * power
        if ENVELOPE_STATISTICS & set(self.statistic_names):
            sums, peaks = self.envelopes[signal].measure_segments(segments.normalized)
            level = segments.compute_log_sums(sums, exponents // 2)
            peak = segments.get_maxima(compute_log2(peaks, exponents // 2))
            statistics |= {"envelope": level, "impulsiveness": peak - level}
        if "flat" in self.statistic_names:
            statistics["flat"] = segments.get_maxima(_count_max_repeats(segments.samples))
        features = [statistics[name] for name in self.statistic_names]
        if bands := self.bands[signal]:
            totals = np.cumulative_sum(self.compute_powers(segments), axis=0, include_initial=True)
            sums = totals[[band.last_bin for band in bands]] - totals[[band.first_bin - 1 for band in bands]]
            features.extend(segments.compute_log_sums(sums, exponents))
        return np.array(features)

    def get_feature_scales(self, value_exponent: int, length: int) -> tuple[Floats, Floats]:
        """One signal's scales and offsets to decibels, for values in units of 2^`value_exponent`.

        0 dB is a mean square of 1 in the signal's units, a mean envelope of 1, or a ratio of 1.
        """
        segment_count, unit = length // self.segment_length, 2.0 ** (2 * value_exponent - EXPONENT_BIAS)
        sample_count = segment_count * self.segment_length
        settled_count = sample_count - segment_count * get_settling_count(self.segment_length)
        factors = {  # the power of two that one doubling stands for, and the constant factor
            "power": (1, unit / sample_count),
            "kurtosis": (1, 4.0**SQUARE_SHIFT * sample_count),
            "envelope": (2, unit / (settled_count << FRACTION_BITS) ** 2),
            "impulsiveness": (2, settled_count**2),
            "flat": (1, 1),
        }
        band = 1, unit / (segment_count * np.square(self._taper_weights / 2**15).sum())
        rows = np.array([*(factors[name] for name in self.statistic_names), *[band] * len(self.bands[0])])
        is_count = np.array(self.get_feature_names(0)) == "flat"
        return np.where(is_count, 1, rows[:, 0] * DECIBELS_PER_STEP), 10 * np.log10(rows[:, 1])


def _count_max_repeats(samples: Rows) -> Ints:
    """For each segment of `samples` (length x segments), the most consecutive samples equal to the last."""
    indices = np.arange(1, len(samples), dtype=np.uint8)[:, None]
    run_starts = np.maximum.accumulate(indices * (samples[1:] != samples[:-1]), axis=0)
    return (indices - run_starts).max(axis=0).astype(np.int64)
