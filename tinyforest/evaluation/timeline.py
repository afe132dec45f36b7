"""The score over time, for a log of any length in bounded memory."""

import numpy as np

from tinyforest.common.arrays import Bools, Floats
from tinyforest.data.batch import FAULT
from tinyforest.evaluation.charts import Axis, Chart
from tinyforest.inference.predictor import CategoryPredictions
from tinyforest.quantization.integer_model import INVALID_SCORE

BUCKET_COUNT = 1024  # about one for each pixel
MIN_SCORE_SPAN = 0.05
TIME_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60))
MIN_UNIT_COUNT = 3  # a log must last this many of a time unit to be shown in it


class ScoreTimeline:
    """Statistics of the predictions in each bucket of `bucket_width` rows, which doubles as the log grows."""

    def __init__(self) -> None:
        self.bucket_width = 1
        self.minima, self.maxima = np.full(BUCKET_COUNT, INVALID_SCORE), np.zeros(BUCKET_COUNT, np.int64)
        self._totals = np.zeros((5, BUCKET_COUNT))  # predictions, valid ones, their scores, faults, alarms

    def add_predictions(self, predictions: CategoryPredictions) -> None:
        features, raw = predictions.features, predictions.raw
        while features.positions.max(initial=0) >= self.bucket_width * BUCKET_COUNT:
            self._merge_buckets()
        buckets, is_valid = features.positions // self.bucket_width, raw < INVALID_SCORE
        np.minimum.at(self.minima, buckets, raw)
        np.maximum.at(self.maxima, buckets, raw * is_valid)
        terms = (None, is_valid, raw * is_valid, features.labels == FAULT, predictions.anomaly)
        self._totals += [np.bincount(buckets, weights, BUCKET_COUNT) for weights in terms]

    def plot_scores(self, threshold: int, rate: float | None) -> Chart:
        """The chart with the raw `threshold`, against time if `rate` (rows per second) is known."""
        is_used = self._totals[0] > 0
        counts, valid_counts, sums, fault_counts, alarm_counts = self._totals[:, is_used]
        ends = (np.flatnonzero(is_used) + 1.0) * self.bucket_width
        title, rows_per_unit = _choose_time_unit(ends[-1], rate)
        edges = np.append(max(2 * ends[0] - ends[:2][-1], 0) * (len(ends) > 1), ends) / rows_per_unit
        xs, has_valid = (edges[:-1] + edges[1:]) / 2, valid_counts > 0
        minima, maxima = (values[is_used] / INVALID_SCORE for values in (self.minima, self.maxima))
        level = threshold / INVALID_SCORE
        low, high = min(minima.min(), level), max(maxima.max(), level)
        margin = max(high - low, MIN_SCORE_SPAN) / 12
        y_axis = Axis("score", low - margin, high + margin)
        chart = Chart("The score over time", Axis(title, edges[0], edges[-1]), y_axis, 960)

        chart.add_rectangles(_find_runs(fault_counts > 0, edges, y_axis), "labelled", "labelled faults")
        has_spread = (valid_counts > 1).any()
        if has_spread:
            chart.add_band(xs, np.where(has_valid, minima, np.nan), maxima, "normal", "lowest to highest")
        means = sums / np.where(has_valid, valid_counts, np.nan) / INVALID_SCORE
        chart.add_line(xs, means, "normal thin", "mean score" if has_spread else "score")
        has_alarm, has_invalid = (alarm_counts > 0) & (maxima > level), valid_counts < counts
        chart.add_points(xs[has_alarm], maxima[has_alarm], "fault small", "alarm")
        chart.add_points(xs[has_invalid], np.full(has_invalid.sum(), y_axis.high), "plain", "invalid input")
        chart.add_line(edges[[0, -1]], [level, level], "rule", f"threshold {level:.3f}")
        return chart

    def _merge_buckets(self) -> None:
        half = BUCKET_COUNT // 2
        self.minima = np.append(self.minima.reshape(half, 2).min(axis=1), np.full(half, INVALID_SCORE))
        self.maxima = np.pad(self.maxima.reshape(half, 2).max(axis=1), (0, half))
        self._totals = np.pad(self._totals.reshape(-1, half, 2).sum(axis=2), ((0, 0), (0, half)))
        self.bucket_width *= 2


def _choose_time_unit(row_count: float, rate: float | None) -> tuple[str, float]:
    """The axis title, and the rows in one unit of it."""
    if not rate:
        return "row of the log", 1
    units = ((name, seconds * rate) for name, seconds in TIME_UNITS)
    name, rows_per_unit = next(
        (unit for unit in units if row_count >= MIN_UNIT_COUNT * unit[1]), ("seconds", rate)
    )
    return f"{name} of recording", rows_per_unit


def _find_runs(flags: Bools, edges: Floats, y_axis: Axis) -> Floats:
    """A rectangle as high as `y_axis` for each run of true `flags`, whose intervals `edges` bound."""
    spans = edges[np.diff(flags, prepend=False, append=False)].reshape(-1, 2)
    return np.hstack([spans, np.tile([y_axis.low, y_axis.high], (len(spans), 1))])
