"""Validation metrics. Models and exports save them, so they hold summaries and no rows."""

from typing import Self

import numpy as np

from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require
from tinyforest.distance.term import (
    DISTANCE_FLOOR,
    GAIN_SHIFT,
    LOG_DISTANCE_GAIN,
    OUT_OF_RANGE_SCORE,
    compute_log2,
)
from tinyforest.model.options import parse_threshold
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel

# Every percent, and finer in the upper tail, where thresholds lie.
QUANTILE_LEVELS = np.concatenate(
    [np.arange(99) / 100, *(1 - np.arange(10, 1, -1) / 10**exponent for exponent in (3, 4, 5)), [1]]
)
HEADER_RATES = (0.1, 0.01, 0.001)  # the false-alarm rates whose thresholds an export lists
MIN_EXPECTED_ALARM_COUNT = 3  # the rule of three: fewer expected alarms cannot confirm a rate


def compute_weighted_quantiles(raw: Ints, weights: Floats, levels: Floats) -> Ints:
    """Per level, the lowest `raw` score with at least that fraction of `weights` at or below it."""
    order = np.argsort(raw, kind="stable")
    cumulative = weights[order].cumsum()
    return raw[order[np.searchsorted(cumulative, levels * cumulative[-1] * (1 - 1e-12))]]


class ScoreDistribution(Record, frozen=True):
    """The raw scores of `row_count` rows, as their quantiles at QUANTILE_LEVELS."""

    row_count: int
    quantiles: Ints

    def __post_init__(self) -> None:
        in_range = (self.quantiles >= 0) & (self.quantiles <= INVALID_SCORE)
        require(
            self.quantiles.shape == QUANTILE_LEVELS.shape and in_range.all(),
            f"quantiles must be {len(QUANTILE_LEVELS)} scores from 0 to {INVALID_SCORE}",
        )

    @classmethod
    def from_scores(cls, raw: Ints, weights: Floats) -> Self:
        """Summarize `raw` scores with their sample `weights`, both of shape (rows,)."""
        return cls(len(raw), compute_weighted_quantiles(raw, weights, QUANTILE_LEVELS))

    def get_quantile(self, level: float) -> int:
        """The raw threshold with the fraction `level` of the scores at or below it; below INVALID_SCORE."""
        return min(round(np.interp(level, QUANTILE_LEVELS, self.quantiles)), INVALID_SCORE - 1)

    def get_fraction_above(self, threshold: int) -> float:
        """The interpolated fraction of the scores above the raw `threshold`."""
        index = int(np.searchsorted(self.quantiles, threshold, "right"))
        segment = slice(max(index - 1, 0), index + 1)
        return 1 - float(np.interp(threshold, self.quantiles[segment], QUANTILE_LEVELS[segment]))


class DetectionMetrics(Record, frozen=True):
    """Metrics of the labelled faults, under trees selected without them."""

    scores: ScoreDistribution
    recall: float  # at the model's threshold
    average_precision: float
    auroc: float
    curve_recall: Floats  # the precision-recall curve, by increasing recall
    curve_precision: Floats


class FlashCurve(Record, frozen=True):
    """Held-out average precision as trees are added in selection order, up to the budget and beyond."""

    synthetic: bool  # measured on synthetic faults, because none were labelled
    tree_counts: Ints
    flash: Ints  # estimated bytes
    average_precision: Floats
    unit: str = "trees"  # what `tree_counts` counts: "prototypes" in a detector without trees


class TreeRanking(Record, frozen=True):
    """The TiWS paper's curves for a plain forest: ranked on some labelled rows, measured on the others."""

    per_tree: Floats  # each tree's average precision
    best_first: Floats  # the average precision of the first 1, 2, ... trees together
    worst_first: Floats
    random_order: Floats


class ValidationMetrics(Record, frozen=True):
    """What training measured. All but `training_scores` is measured on held-out rows."""

    method: str
    training_scores: ScoreDistribution  # of the final trees, without rows that fail the range check
    normal_scores: ScoreDistribution
    false_alarm_rate: float = 0.0  # includes failed range checks
    worst_block_rate: float | None = None  # the false-alarm rate of the worst block of the log
    detection: DetectionMetrics | None = None
    flash_curve: FlashCurve | None = None
    tree_ranking: TreeRanking | None = None
    notes: tuple[str, ...] = ()
    rate_thresholds: tuple[int, ...] = ()  # what --false-alarms gives for each of HEADER_RATES

    def get_supported_thresholds(self) -> dict[float, int]:
        """The raw threshold for each of HEADER_RATES that there were enough normal rows to measure."""
        scores = self.normal_scores
        thresholds = self.rate_thresholds or [scores.get_quantile(1 - rate) for rate in HEADER_RATES]
        return {
            rate: threshold
            for rate, threshold in zip(HEADER_RATES, thresholds, strict=False)
            if rate * scores.row_count >= MIN_EXPECTED_ALARM_COUNT
        }

    def with_threshold(self, threshold: int) -> Self:
        """The metrics at another raw `threshold`, interpolated from the saved quantiles."""
        detection = self.detection and self.detection.replace(
            recall=self.detection.scores.get_fraction_above(threshold)
        )
        false_alarm_rate = self.normal_scores.get_fraction_above(threshold)
        return self.replace(false_alarm_rate=false_alarm_rate, worst_block_rate=None, detection=detection)


def resolve_threshold(text: str, integer_model: IntegerModel, metrics: ValidationMetrics | None) -> int:
    """The raw threshold for the `--threshold` value `text`. INVALID_SCORE always exceeds it."""
    value, unit = parse_threshold(text)
    if unit == "%":
        if metrics is None:
            raise TinyforestError(
                "an imported or learnt model has no training scores: give a score, or run select first"
            )
        return metrics.training_scores.get_quantile(value)
    min_score = _compute_min_score(integer_model) if unit == "s" else 0
    return min(int(INVALID_SCORE * (min_score + value * (1 - min_score))), INVALID_SCORE - 1)


def _compute_min_score(integer_model: IntegerModel) -> float:
    """The score, 0 to 1, of a row with the longest path in every tree that also lies on a prototype."""
    if not (term := integer_model.distance):
        return integer_model.forest.min_score
    if integer_model.profile:
        return LOG_DISTANCE_GAIN * int(compute_log2(np.array(DISTANCE_FLOOR))) / INVALID_SCORE
    raw = term.offset - term.tree_gain * integer_model.max_sum
    if term.dimension_count:
        raw += LOG_DISTANCE_GAIN * int(compute_log2(DISTANCE_FLOOR * term.gains >> GAIN_SHIFT).min())
    return min(max(raw, 0), OUT_OF_RANGE_SCORE - 1) / INVALID_SCORE
