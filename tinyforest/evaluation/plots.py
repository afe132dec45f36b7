"""The report's plots of detection quality."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.units import format_percent
from tinyforest.data.batch import FAULT
from tinyforest.evaluation.charts import Axis, Chart
from tinyforest.evaluation.metrics import ScoreCounts, choose_normal_label
from tinyforest.model.metrics import (
    MIN_EXPECTED_ALARM_COUNT,
    QUANTILE_LEVELS,
    FlashCurve,
    ScoreDistribution,
    TreeRanking,
    ValidationMetrics,
)
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.training.metrics import ScoreHistogram

BIN_COUNT = 40
MIN_HISTOGRAM_WIDTH = 3000  # in raw scores
FALSE_ALARM_RATES = (0.001, 0.003, 0.01, 0.03, 0.1)
PERCENT_FORMAT = "{:.0%}".format
PRECISION_AXIS = Axis("average precision", 0, 1)


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float  # a score from 0 to 1
    false_alarm_rate: float
    recall: float | None


@dataclass(frozen=True)
class ClassScores:
    """The scores of normal rows and of faults, in cross-validation or in the user's log."""

    normals: ScoreDistribution | None
    faults: ScoreDistribution | None
    curve_recall: Floats | None = None
    curve_precision: Floats | None = None

    @classmethod
    def from_metrics(cls, metrics: ValidationMetrics) -> Self:
        if detection := metrics.detection:
            return cls(
                metrics.normal_scores, detection.scores, detection.curve_recall, detection.curve_precision
            )
        return cls(metrics.normal_scores, None)

    @classmethod
    def from_counts(cls, counts: ScoreCounts) -> Self:
        scores, table = counts.to_table()
        normal_counts, fault_counts = table[:, choose_normal_label(table)], table[:, FAULT]
        distributions = (
            _create_distribution(scores, normal_counts),
            _create_distribution(scores, fault_counts),
        )
        if not all(distributions):
            return cls(*distributions)
        histogram = ScoreHistogram(fault_counts.astype(float), normal_counts.astype(float))
        precision, recall = histogram.compute_precision_recall()
        return cls(*distributions, recall, precision)

    def plot_histograms(self, threshold: int, normal_label: str = "normal") -> Chart:
        """Histograms with a bin edge at the raw `threshold`. Invalid rows get a separate bar on the right."""
        classes = [(self.normals, "normal", normal_label), (self.faults, "fault", "faults")]
        present = [(distribution, style, label) for distribution, style, label in classes if distribution]
        distributions = [distribution for distribution, _, _ in present]
        scores = np.concatenate([distribution.quantiles for distribution in distributions])
        scores = np.append(scores[scores < INVALID_SCORE], threshold)
        width = max(float(np.ptp(scores)), MIN_HISTOGRAM_WIDTH) / BIN_COUNT
        first, last = (scores.min() - threshold) // width - 1, (scores.max() - threshold) // width + 2
        edges = threshold + width * np.arange(min(first, last - BIN_COUNT), last + 1)
        invalid_fractions = [
            1 - _compute_cdf(each, np.array([INVALID_SCORE - 1]))[0] for each in distributions
        ]
        heights = np.diff([_compute_cdf(distribution, edges) for distribution in distributions])
        if shows_invalid := max(invalid_fractions) >= 0.005:
            edges = np.append(edges, edges[-1] + width * np.array([3, 5]))
            heights = np.column_stack([heights, np.zeros(len(present)), invalid_fractions])
        edges = edges / INVALID_SCORE
        y_axis = Axis("fraction of each class", 0, max(np.max(heights), 0.05) * 1.12, PERCENT_FORMAT, 0.01)
        chart = Chart("Histograms of the scores", Axis("score", edges[0], edges[-1]), y_axis, 620)
        for (distribution, style, label), class_heights in zip(present, heights, strict=True):
            chart.add_bars(edges, class_heights, style, f"{label}: {distribution.row_count:,}")
        if shows_invalid:
            chart.add_caption(edges[-1], heights[:, -1].max(), "invalid input")
        chart.add_vertical_line(threshold / INVALID_SCORE, f"alarms above {threshold / INVALID_SCORE:.3f}")
        return chart

    def list_operating_points(self) -> list[OperatingPoint]:
        """The approximate thresholds for FALSE_ALARM_RATES, in descending order."""
        if not self.normals:
            return []
        rates = [
            rate for rate in FALSE_ALARM_RATES if rate * self.normals.row_count >= MIN_EXPECTED_ALARM_COUNT
        ]
        thresholds = np.unique([self.normals.get_quantile(1 - rate) for rate in rates])[::-1]
        thresholds = thresholds[thresholds < INVALID_SCORE - 1]  # invalid rows alarm at every threshold
        alarm_rates = 1 - _compute_cdf(self.normals, thresholds)
        recalls = 1 - _compute_cdf(self.faults, thresholds) if self.faults else [None] * len(thresholds)
        return list(map(OperatingPoint, thresholds / INVALID_SCORE, alarm_rates, recalls, strict=True))

    def plot_precision_recall(self, recall: float | None) -> Chart | None:
        """The precision-recall curve, marked at the `recall` of the model's threshold."""
        if self.curve_recall is None or self.curve_precision is None or recall is None:
            return None
        x_axis = Axis("faults detected (recall)", 0, 1, PERCENT_FORMAT)
        y_axis = Axis("alarms that are faults (precision)", 0, 1, PERCENT_FORMAT)
        chart = Chart("Precision against recall", x_axis, y_axis)
        steps = np.repeat(np.append(0, self.curve_recall), 2)[1:-1]
        chart.add_line(steps, np.repeat(self.curve_precision, 2), "normal")
        chart.add_vertical_line(recall, f"the threshold detects {format_percent(recall)}")
        return chart


def plot_flash_curve(curve: FlashCurve, tree_count: int, flash_budget: int | None) -> Chart:
    """Average precision against flash, marked at the model's `tree_count` and `flash_budget` in bytes."""
    flash, precision = curve.flash, curve.average_precision
    max_flash = max(int(flash.max()), min(flash_budget or 0, 4 * int(flash.max())))
    y_axis = replace(PRECISION_AXIS, high=min(1, max(0.1, 1.2 * precision.max())))
    x_axis = Axis("flash in bytes, estimated", 0, max_flash * 1.05)
    chart = Chart("Average precision against flash", x_axis, y_axis, 620)
    chart.add_line(flash, precision, "normal")
    chart.add_points(flash, precision, "normal")
    nearest = int(np.abs(curve.tree_counts - tree_count).argmin())
    chart.add_points([flash[nearest]], [precision[nearest]], "chosen", "about this detector's size")
    if flash_budget and flash_budget <= max_flash:
        chart.add_vertical_line(flash_budget, f"budget {flash_budget:,} B")
    return chart


def plot_tree_ranking(ranking: TreeRanking) -> tuple[Chart, Chart]:
    """From `ranking`: the average precision of single trees, and of the forest as trees are added."""
    counts, edges = np.histogram(ranking.per_tree, 20, (0, 1))
    count_axis = Axis("trees", 0, counts.max() * 1.1, min_step=1)
    histogram = Chart("Average precision of single trees", PRECISION_AXIS, count_axis)
    histogram.add_bars(edges, counts, "normal")
    tree_counts = np.arange(len(ranking.best_first)) + 1
    tree_axis = Axis("trees", 0, len(tree_counts), min_step=1)
    curves = Chart("Average precision as trees are added", tree_axis, PRECISION_AXIS)
    curves.add_line(tree_counts, ranking.best_first, "normal", "best first")
    curves.add_line(tree_counts, ranking.random_order, "plain", "random order")
    curves.add_line(tree_counts, ranking.worst_first, "fault", "worst first")
    return histogram, curves


def _create_distribution(scores: Ints, counts: Ints) -> ScoreDistribution | None:
    if not counts.any():
        return None
    distribution = ScoreDistribution.from_scores(scores[counts > 0], counts[counts > 0].astype(float))
    return distribution.replace(row_count=int(counts.sum()))


def _compute_cdf(distribution: ScoreDistribution, raw: Floats | Ints) -> Floats:
    """The fraction of rows at or below each of `raw`, interpolated between the valid quantiles only."""
    is_valid = distribution.quantiles < INVALID_SCORE
    if not is_valid.any():
        return np.zeros(len(raw))
    return np.interp(raw, distribution.quantiles[is_valid], QUANTILE_LEVELS[is_valid], left=0)
