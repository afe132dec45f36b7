"""The healthy spectrum beside that of the alarms, from the band features."""

from dataclasses import dataclass

import numpy as np

from tinyforest.common.arrays import Floats, Rows
from tinyforest.evaluation.charts import Axis, Chart
from tinyforest.features.ranges import BASELINE_QUANTILES
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.spectrum import Band

MAX_SIGNAL_COUNT = 6
MARGIN_DECIBELS = 3


@dataclass(frozen=True)
class SignalSpectra:
    """Power densities in dB, with one column per band."""

    signal_name: str
    edges: Floats  # 2 x bands: the lowest and highest frequency
    frequency_unit: str
    healthy: Floats  # 3 x bands: the median, and the 15th and 85th percentiles
    alarms: Floats | None  # the same

    @property
    def max_difference(self) -> float:
        return 0 if self.alarms is None else float(abs(self.alarms - self.healthy).max())

    def plot_bands(self) -> Chart:
        levels = self.healthy if self.alarms is None else np.vstack([self.healthy, self.alarms])
        y_axis = Axis("power density in dB", levels.min() - MARGIN_DECIBELS, levels.max() + MARGIN_DECIBELS)
        x_axis = Axis(f"frequency in {self.frequency_unit}", 0, self.edges.max())
        chart, xs = Chart(f"The spectrum of {self.signal_name}", x_axis, y_axis), self.edges.T.ravel()
        series = (
            (self.healthy, "normal", "healthy, in training"),
            (self.alarms, "fault", "alarms in your log"),
        )
        for quantiles, style, label in series:
            if quantiles is not None:
                median, low, high = np.repeat(quantiles, 2, axis=1)
                chart.add_band(xs, low, high, style)
                chart.add_line(xs, median, style, label)
        return chart


def compare_spectra(schema: FeatureSchema, alarms: Rows | None, rate: float | None) -> list[SignalSpectra]:
    """The spectra of the signals that changed most; none if `schema` has no bands.

    `alarms` holds features (windows, features); `rate` is in samples per second.
    """
    windowing, statistics = schema.pipeline.windowing, schema.ranges.statistics
    if not (windowing and statistics and (spectrum := windowing.spectrum) and spectrum.bands[0]):
        return []
    values = statistics.baseline_values
    if alarms is not None:
        values = np.vstack([values, np.quantile(alarms, BASELINE_QUANTILES, axis=0)])
    (scales, offsets), bin_width = windowing.feature_scales, (rate or 1) / spectrum.fft_length
    results = []
    for signal, (name, bands) in enumerate(zip(schema.pipeline.signal_names, spectrum.bands, strict=True)):
        indices = np.array(_select_disjoint_bands(bands))
        # A signal's bands are its last features.
        features = (signal + 1) * len(windowing.get_feature_names(signal)) - len(bands) + indices
        edges = (
            np.array([(band.first_bin - 0.5, band.last_bin + 0.5) for band in bands])[indices].T * bin_width
        )
        levels = (
            values[:, features] * scales[features] + offsets[features] - 10 * np.log10(edges[1] - edges[0])
        )
        if not np.ptp(levels, axis=0).any():  # a constant signal has no spectrum
            continue
        unit = "Hz" if rate else "cycles per sample"
        results.append(SignalSpectra(name, edges, unit, levels[:3], None if alarms is None else levels[3:]))
    return sorted(results, key=lambda each: -each.max_difference)[:MAX_SIGNAL_COUNT]


def _select_disjoint_bands(bands: tuple[Band, ...]) -> list[int]:
    """The indices of as many `bands` as do not overlap, by frequency. One from --band can overlap others."""
    selected: list[int] = []
    for index in sorted(range(len(bands)), key=lambda index: (bands[index].last_bin, bands[index].first_bin)):
        if not selected or bands[index].first_bin > bands[selected[-1]].last_bin:
            selected.append(index)
    return selected
