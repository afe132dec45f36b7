"""A sparse pass over the log that measures each signal's healthy spectrum, and how far its level moves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Floats
from tinyforest.common.limits import MAX_COLUMNS
from tinyforest.data.batch import FAULT
from tinyforest.data.sample import Sample
from tinyforest.features.bands import has_spectral_peak
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.settings import MAX_ROW_INTERVAL
from tinyforest.features.spectrum import Band, Spectrum, get_fft_length
from tinyforest.features.window_request import list_segment_lengths

MIN_SURVEY_WINDOW_COUNT = 512  # where the log holds that many
MAX_DRIFT_RATIO = 1  # the deviation of a steady level, over the RMS about it
LOUD_WINDOW_QUANTILE = 0.95


def thin_windows(pipeline: FeaturePipeline, readings: Sample) -> FeaturePipeline:
    """Return `pipeline` with a hop that leaves enough healthy windows of the log that `readings` sample."""
    settings = pipeline.settings
    healthy_count = readings.weights[readings.labels != FAULT].sum()
    hop = max(settings.hop_length, settings.window_length // 2, int(healthy_count) // MIN_SURVEY_WINDOW_COUNT)
    return pipeline.replace(settings=settings.replace(hop=min(hop, MAX_ROW_INTERVAL)))


def create_survey_pipeline(pipeline: FeaturePipeline) -> FeaturePipeline | None:
    """Return `pipeline` with each signal's mean, power and FFT bins as its features, or None if too many."""
    signal_count = len(pipeline.signal_names)
    for length in list_segment_lengths(pipeline.settings.window_length):
        bin_count = get_fft_length(length) // 2
        if signal_count * (bin_count + 2) <= MAX_COLUMNS:
            bins = tuple(Band(str(index), index, index) for index in range(1, bin_count + 1))
            survey = pipeline.with_spectrum(Spectrum(length, ("power",), (bins,) * signal_count), ("mean",))
            if (activity := survey.activity) and not set(activity.feature_names) <= set(survey.feature_names):
                return survey.replace(activity=activity.replace(window_condition=()))
            return survey
    return None


@dataclass(frozen=True)
class WindowSurvey:
    """Each array has one row per signal, in the signal's units."""

    spectra: Floats  # signals x bins: the mean power
    rms: Floats  # the median, within a window
    drifts: Floats  # the standard deviation of the windows' means
    segment_count: int  # in the mean spectra

    @classmethod
    def from_features(cls, features: Floats, pipeline: FeaturePipeline) -> Self:
        """Summarize the healthy `features` (windows, features) of a `create_survey_pipeline`."""
        windowing = pipeline.windowing
        assert windowing
        assert windowing.spectrum
        scales, offsets = windowing.feature_scales
        physical = (features * scales + offsets).reshape(len(features), len(pipeline.signal_names), -1)
        means, decibels = physical[..., 0], physical[..., len(windowing.statistic_names)]
        powers = 10 ** (physical[..., -len(windowing.spectrum.bands[0]) :] / 10)
        # One impact or start-up has more power than all other windows together.
        limits = np.quantile(powers, LOUD_WINDOW_QUANTILE, axis=0)
        segment_count = len(features) * (windowing.length // windowing.spectrum.segment_length)
        rms = 10 ** (np.median(decibels, axis=0) / 20)
        return cls(np.minimum(powers, limits).mean(axis=0), rms, means.std(axis=0), segment_count)

    @cached_property
    def has_peak(self) -> Bools:
        return np.array([has_spectral_peak(powers, self.segment_count) for powers in self.spectra])

    @property
    def is_drifting(self) -> Bools:
        return self.drifts > MAX_DRIFT_RATIO * self.rms

    @property
    def is_oscillating(self) -> Bools:
        """Whether the signal has a tone or a resonance about a steady level."""
        return self.has_peak & ~self.is_drifting

    @property
    def is_slow(self) -> Bools:
        """Whether the signal is only a level that moves."""
        return self.is_drifting & ~self.has_peak
