"""Quantizes signals to small integer samples, and computes their window features."""

import math
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows
from tinyforest.common.records import Record, require
from tinyforest.data.sample import Extrema
from tinyforest.features.conditioning import Conditioning
from tinyforest.features.fixed_point import (
    EXPONENTS,
    MAX_SHIFT,
    MAX_VALUE,
    choose_exponent,
    scale_to_integers,
)
from tinyforest.features.ranges import widen_bounds
from tinyforest.features.spectrum import Spectrum
from tinyforest.features.window_statistics import (
    MAX_FEATURE,
    STATISTICS,
    SignalWindows,
    WindowStatistic,
    choose_statistics,
    compute_max_sample,
    compute_repeat_limit,
)

NO_FLOOR = -32768
MIN_MARGIN_DECIBELS = 6  # a steady tone spans under 1 dB in training, and moves by more with the load
RELIABLE_WINDOW_COUNT = 64  # fewer independent windows underestimate a feature's range

WINDOW_HEADROOM_SPANS = 64  # beyond the training range, within which a value is valid for the distance term
MIN_SPAN_STEPS = 1024  # of a sample across the training range, before a power of two halves them at worst


def _merge_bounds(first: Floats, second: Floats) -> Floats:
    low, high = np.minimum(first[0], second[0]), np.maximum(first[1], second[1])
    return np.array([low, high])


class Windowing(Record, frozen=True):
    """A sample is a signal's value in units of 2^exponent, minus its offset.

    Each array has one entry per signal. Features are ordered by signal: its running sums, then its spectrum.
    With `conditioning`, that decides which values are valid, and a sample beyond its span saturates.
    """

    length: int
    statistic_names: tuple[str, ...]  # those from running sums
    exponents: Ints
    offsets: Ints
    spans: Ints  # the largest valid sample
    centers: Ints  # the mean sample in training
    conditioning: Conditioning | None = None
    spectrum: Spectrum | None = None
    oscillating_signals: tuple[int, ...] = ()  # the distance term does not watch their level
    slow_signals: tuple[int, ...] = ()  # nor the bands of these
    floors: Ints | None = None  # per feature: a lower value is raised to this

    def __post_init__(self) -> None:
        shapes = {array.shape for array in (self.exponents, self.offsets, self.spans, self.centers)}
        require(shapes == {(self.offsets.size,)}, "each signal needs one exponent, offset, span and center")
        require(self.length > 1, f"window length must be 2 or more, got {self.length}")
        expected = choose_statistics(self.statistic_names, self.length)
        is_spectral = self.spectrum and not self.statistic_names
        require(is_spectral or self.statistic_names == expected, f"statistic_names must be {expected}")
        fits = (self.centers >= 0) & (self.centers <= self.spans)
        fits &= self.spans <= compute_max_sample(self.length)
        fits &= (self.exponents >= EXPONENTS.start) & (self.exponents < 128)
        fits &= (self.offsets >= -MAX_VALUE) & (self.offsets <= MAX_VALUE - self.spans)
        require(fits.all(), "a window's sums can overflow")
        if self.conditioning:
            require(
                self.conditioning.exponents.shape == self.exponents.shape, "each signal needs conditioning"
            )
            require(is_spectral or (self.sample_shifts >= 0).all(), "samples cannot be finer than values")
        if self.spectrum:
            require(self.conditioning, "a spectrum needs conditioning")
            require(len(self.spectrum.bands) == len(self.exponents), "each signal needs its bands")
            require(self.spectrum.segment_length <= self.length, "a segment cannot be longer than its window")
            names = map(self.get_feature_names, range(len(self.exponents)))
            require(all(len(set(each)) == len(each) for each in names), "two window features share a name")
        is_signal = {*self.oscillating_signals, *self.slow_signals} <= set(range(len(self.exponents)))
        require(is_signal, "the index of an oscillating or slow signal is out of range")
        if self.floors is not None:
            in_range = ((self.floors >= NO_FLOOR) & (self.floors <= MAX_FEATURE)).all()
            require(
                in_range and self.floors.shape == self.max_repeats.shape, "each feature needs an int16 floor"
            )

    @classmethod
    def fit(
        cls,
        length: int,
        statistic_names: tuple[str, ...],
        bounds: Floats,
        min_exponents: Ints,
        signals: Floats,
    ) -> Self:
        """Choose the finest scales, down to `min_exponents`, that hold `bounds` (2 x signals).

        `signals` (rows x signals) is a sample of training values, which gives the centers.
        """
        widths = np.maximum(bounds[1] - bounds[0], np.finfo(np.float64).tiny)
        width_exponents = np.frexp(widths / (compute_max_sample(length) - 1))[1]
        magnitude_exponents = [choose_exponent(magnitude) for magnitude in abs(bounds).max(axis=0)]
        exponents = np.maximum(np.maximum(width_exponents, magnitude_exponents), min_exponents)
        low, high = scale_to_integers(bounds, -exponents)
        means = np.ceil(scale_to_integers(signals.clip(*bounds), -exponents).mean(axis=0)).astype(np.int64)
        return cls(
            length, choose_statistics(statistic_names, length), exponents, low, high - low, means - low
        )

    def with_conditioning(self, conditioning: Conditioning, span_count: float = 1) -> Self:
        """Add `conditioning`, and widen the samples from one span beyond the training range to `span_count`.

        They widen less where the training range would get under MIN_SPAN_STEPS.
        """
        span_count = min(span_count, max(compute_max_sample(self.length) / MIN_SPAN_STEPS - 1, 2) / 2)
        bounds, centers = self.sample_bounds, self.dequantize_samples(self.centers[None])
        if conditioning.highpass:
            bounds, centers = bounds - bounds.mean(axis=0), np.zeros_like(centers)
        bounds = widen_bounds(bounds, span_count)
        fitted = self.fit(self.length, self.statistic_names, bounds, conditioning.exponents, centers)
        return fitted.replace(conditioning=conditioning)

    def merge_scales(self, other: Self) -> Self:
        """These features, on scales that also hold the signals of `other`, which has the same settings."""
        bounds = _merge_bounds(self.sample_bounds, other.sample_bounds)
        centers = self.dequantize_samples(self.centers[None])  # kept, so that `crossings` keeps its meaning
        min_exponents, conditioning = np.maximum(self.exponents, other.exponents), self.conditioning
        if conditioning and other.conditioning:
            limits = _merge_bounds(conditioning.bounds, other.conditioning.bounds)
            exponents = np.maximum(conditioning.exponents, other.conditioning.exponents)
            conditioning = Conditioning.fit(limits, exponents, conditioning.highpass)
            min_exponents = np.maximum(min_exponents, conditioning.exponents)
        fitted = self.fit(self.length, self.statistic_names, bounds, min_exponents, centers)
        merged = fitted.replace(
            statistic_names=self.statistic_names,
            conditioning=conditioning,
            spectrum=self.spectrum,
            oscillating_signals=self.oscillating_signals,
            slow_signals=self.slow_signals,
        )
        if self.floors is None:
            return merged
        (scales, offsets), (new_scales, new_offsets) = self.feature_scales, merged.feature_scales
        floors = np.rint((self.floors * scales + offsets - new_offsets) / new_scales).astype(np.int64)
        return merged.replace(floors=np.where(self.floors == NO_FLOOR, NO_FLOOR, floors))

    @property
    def sample_bounds(self) -> Floats:
        """The lowest and highest sample in the units of each signal: 2 x signals."""
        return self.dequantize_samples(np.outer([0, 1], self.spans))

    @property
    def statistics(self) -> list[WindowStatistic]:
        return [STATISTICS[name] for name in self.statistic_names]

    def get_feature_names(self, signal: int) -> tuple[str, ...]:
        """The features of the signal at index `signal`, without its name."""
        return self.statistic_names + (self.spectrum.get_feature_names(signal) if self.spectrum else ())

    @cached_property
    def max_repeats(self) -> Ints:
        """For each feature that detects a stuck sensor, its value for a constant signal; 0 for the others."""
        repeats = [(name == "flat") * (self.length - 1) for name in self.statistic_names]
        if spectrum := self.spectrum:
            repeats += [(name == "flat") * (spectrum.segment_length - 1) for name in spectrum.statistic_names]
            repeats += [0] * len(spectrum.bands[0])
        return np.tile(repeats, len(self.exponents))

    @property
    def sample_shifts(self) -> Ints:
        """Each signal's right shift from conditioned values to samples."""
        assert self.conditioning
        return (self.exponents - self.conditioning.exponents).clip(max=MAX_SHIFT)

    def quantize_signals(self, signals: Floats) -> tuple[Ints, Bools]:
        """The samples or conditioned values of `signals` (rows x signals), and which of them are invalid."""
        if self.conditioning:
            return self.conditioning.quantize_signals(signals)
        limits = np.ldexp(2.0 * MAX_VALUE, self.exponents)
        samples = scale_to_integers(signals.clip(-limits, limits), -self.exponents) - self.offsets
        clipped = samples.clip(0, self.spans)
        return clipped, clipped != samples

    def dequantize_samples(self, samples: Ints) -> Floats:
        """`samples` (rows x signals) in the units of the signals."""
        return np.ldexp(samples + self.offsets, self.exponents)

    def compute_features(self, samples: Ints, starts: Ints) -> Rows:
        """Windows x features, for the windows at the row indices `starts`.

        `samples` (rows x signals) come from `quantize_signals`, through the high-pass filter if there is one.
        """
        features: list[Ints] = []
        for signal, column in enumerate(np.ascontiguousarray(samples.T)):
            if self.statistic_names:
                windows = self._create_signal_windows(signal, column, starts)
                features += [statistic.compute(windows) for statistic in self.statistics]
            if self.spectrum:
                features.extend(self.spectrum.compute_features(signal, column, starts, self.length))
        values = np.array(features, np.float32).T
        return values if self.floors is None else np.maximum(values, self.floors, dtype=np.float32)

    def _create_signal_windows(self, signal: int, column: Ints, starts: Ints) -> SignalWindows:
        if not self.conditioning:
            return SignalWindows(column, starts, self.length, self.centers[signal])
        limits = 0, int(self.spans[signal])
        samples = ((column >> self.sample_shifts[signal]) - self.offsets[signal]).clip(*limits)
        return SignalWindows(samples, starts, self.length, self.centers[signal], limits)

    @cached_property
    def feature_scales(self) -> tuple[Floats, Floats]:
        """Each feature's scale and offset: its integer x scale + offset is in the units of its signal."""
        sample_scales, statistics = np.ldexp(1.0, self.exponents)[:, None], self.statistics
        is_dimensionless = [each.is_dimensionless for each in statistics]
        scales = np.where(is_dimensionless, 1, sample_scales) * [
            each.get_scale(self.length) for each in statistics
        ]
        offsets = sample_scales * self.offsets[:, None] * [each.has_offset for each in statistics]
        if self.spectrum and self.conditioning:
            exponents = self.conditioning.exponents.tolist()
            decibels = np.array([self.spectrum.get_feature_scales(each, self.length) for each in exponents])
            scales, offsets = np.hstack([scales, decibels[:, 0]]), np.hstack([offsets, decibels[:, 1]])
        return scales.ravel(), offsets.ravel()

    @cached_property
    def decibel_steps(self) -> Floats:
        """For each feature, its integer steps in 1 dB; 0 if it is not logarithmic."""
        is_logarithmic = [bool(self.get_unit(feature)) for feature in range(len(self.max_repeats))]
        return is_logarithmic / self.feature_scales[0]

    def get_unit(self, feature: int) -> str:
        """The suffix of the physical value of the feature at index `feature`: " dB", or none."""
        is_spectral = feature % (len(self.max_repeats) // len(self.exponents)) >= len(self.statistic_names)
        return " dB" if is_spectral and not self.max_repeats[feature] else ""

    def compute_feature_bounds(self, extrema: Extrema, overlap_count: int) -> tuple[Floats, Floats]:
        """Each feature's valid range: a span beyond its training `extrema`, or more after few windows.

        Each training window shares samples with the next `overlap_count`.
        """
        minimum, maximum = extrema.get_robust_range()
        factor = max(1, math.sqrt(RELIABLE_WINDOW_COUNT * (overlap_count + 1) / extrema.row_count))
        margin = np.ceil(np.where(maximum > minimum, factor * (maximum - minimum), abs(maximum) / 8)) + 2
        margin = np.maximum(margin, np.ceil(MIN_MARGIN_DECIBELS * self.decibel_steps))
        low, high = minimum - margin, maximum + margin
        for feature in np.flatnonzero(self.max_repeats):
            low[feature], high[feature] = (
                0,
                compute_repeat_limit(maximum[feature], self.max_repeats[feature] + 1),
            )
        if self.floors is not None:  # a quieter signal repeats more, so only a constant one is stuck
            high = np.maximum(high, np.where(self.max_repeats, self.max_repeats - 1, high))
        return low.clip(min=-MAX_FEATURE), high.clip(max=MAX_FEATURE)
