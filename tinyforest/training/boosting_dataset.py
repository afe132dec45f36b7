"""The weighted rows and the logistic loss that greedy selection fits.

A row has positive weight if it is a labelled fault, a jittered copy of one, a synthetic sensor fault or an
outlier to an unsupervised reference forest. The unit of weight is one labelled fault, so the reference forest
dominates when there are no labels and matters less with each one. Inliers are rows not labelled as faults.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import EPSILON, Floats, Rows
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.data.sample import Extrema, Sample
from tinyforest.distance.term import LOG_DISTANCE_GAIN, LOG_FRACTION_BITS
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.training.context import SelectionContext

MAX_FAULT_COUNT, MAX_NORMAL_COUNT, MAX_UNLABELLED_COUNT = 1000, 3000, 4000
JITTERED_FAULT_COUNT, SYNTHETIC_FAULT_COUNT = 500, 1500

# Total weights.
SYNTHETIC_WEIGHT, SYNTHETIC_WEIGHT_PER_FAULT = 2.5, 0.1
OUTLIER_WEIGHT = 10.0  # divided by 1 + the number of labelled faults
MIN_UNLABELLED_WEIGHT, UNLABELLED_WEIGHT_PER_FAULT = 100, 10

REFERENCE_SLOPE, REFERENCE_MIDPOINT = 2.0, 1.3  # in standard deviations of the reference path length
MIN_TRIM_FRACTION, MAX_TRIM_FRACTION = 0.05, 0.9
TRIM_INTERCEPT, TRIM_SLOPE = 0.4, 1.5  # against the fraction of labelled rows that are faults
HALF_COVERAGE_COUNT = 50  # labelled normal rows

SEVERITY_MARGIN = 5.0  # log-odds per unit of log(1 + severity)
MIN_CENTROID_COUNT = 6  # labelled normal rows
COVARIANCE_SHRINKAGE = 1.0
MAX_COVARIANCE_FEATURES = 512  # above this, features are treated as independent

MAX_CORRUPTED_FRACTION = 0.5  # of a synthetic fault's features
OVERSHOOT_FRACTION, MAX_OVERSHOOT_FEATURES = 0.3, 3  # a fault in so few features may exceed their range
JITTER_SCALE = 0.25
LOGITS_PER_OCTAVE = 1.0  # of the distance term's squared distance


def sigmoid(logits: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(logits / 2)


@dataclass(frozen=True)
class Gradients:
    """Per-row derivatives of the loss with respect to the logit."""

    residual: Floats  # the negative gradient
    hessian: Floats

    @cached_property
    def sampling_probabilities(self) -> Floats:
        """Importance sampling probabilities, which favour misranked rows."""
        importance = np.abs(self.residual) + self.hessian + EPSILON
        return importance / importance.sum()

    def estimate_gain(self, logit_change: Floats) -> float:
        """Return the second-order estimate of the loss reduction from `logit_change` (rows,)."""
        return float((self.residual * logit_change - self.hessian * logit_change**2 / 2).sum())


@dataclass(frozen=True)
class BoostingDataset:
    rows: Rows  # in order: unlabelled, normal, faults, jittered faults, synthetic faults
    unlabelled_count: int
    inlier_count: int
    fault_count: int
    positive_weights: Floats  # each row's weight as a fault
    negative_weights: Floats  # and as a normal row
    initial_logits: Floats
    trim_fraction: float  # of the unlabelled rows: the highest-scoring ones get no negative weight
    logits_per_score: float  # what one unit of the distance term's raw score adds to `initial_logits`

    @classmethod
    def from_context(cls, context: SelectionContext, rng: np.random.Generator) -> Self:
        """Subsample the rows of `context`, add generated faults and compute the weights."""
        unlabelled, normals, faults = _subsample_rows(context, rng)
        inliers, fault_count = np.vstack([unlabelled, normals]), len(faults)
        positives = faults
        if 0 < fault_count < JITTERED_FAULT_COUNT:
            positives = np.vstack([faults, _jitter_faults(faults, inliers, JITTERED_FAULT_COUNT, rng)])
        faults = positives[:fault_count]
        synthetic = generate_synthetic_faults(
            inliers, np.vstack([inliers, faults]), SYNTHETIC_FAULT_COUNT, rng
        )
        ranges = context.schema.ranges
        rows = ranges.number_type.cast(
            np.vstack([inliers, positives, synthetic]).clip(ranges.low, ranges.high)
        )

        # The trees imitate an unsupervised forest, with a weight that falls with each labelled fault.
        prior, unlabelled_scores = (
            1 / (1 + fault_count),
            _compute_reference_scores(context, inliers)[: len(unlabelled)],
        )
        # A distance term detects sensor faults already, so the trees then need fewer examples of them.
        has_dimensions = bool(context.distance and context.distance.dimension_count)
        synthetic_weight = SYNTHETIC_WEIGHT + (
            0 if has_dimensions else SYNTHETIC_WEIGHT_PER_FAULT * fault_count
        )
        unlabelled_weight = max(
            MIN_UNLABELLED_WEIGHT, len(normals), UNLABELLED_WEIGHT_PER_FAULT * fault_count
        )
        positive_weights = np.concatenate(
            [
                _scale_to_sum(unlabelled_scores, prior * OUTLIER_WEIGHT),
                np.zeros(len(normals)),
                _scale_to_sum(np.ones(len(positives)), fault_count),
                _scale_to_sum(np.ones(len(synthetic)), synthetic_weight),
            ]
        )
        negative_weights = np.concatenate(
            [
                _scale_to_sum(1 - prior * unlabelled_scores, unlabelled_weight),
                np.ones(len(normals)),
                np.zeros(len(positives) + len(synthetic)),
            ]
        )
        logits = np.full(len(rows), np.log(positive_weights.sum() / negative_weights.sum()))
        if fault_count:
            # Severe faults need a larger margin, so scores keep rising beyond the boundary of the normal
            # rows. A milder fault of another kind then also ranks above those rows.
            baseline = normals if len(normals) >= MIN_CENTROID_COUNT else inliers
            severity = _compute_severity(rows[len(inliers) :], inliers, baseline, faults)
            logits[len(inliers) :] -= SEVERITY_MARGIN * np.log1p(severity.clip(0))
        counts, trim_fraction = (
            (len(unlabelled), len(inliers), fault_count),
            _choose_trim_fraction(context.sample),
        )
        slope = LOGITS_PER_OCTAVE / (LOG_DISTANCE_GAIN << LOG_FRACTION_BITS)
        if term := context.distance:
            scores = LOG_DISTANCE_GAIN * term.compute_log_distances(term.coding.encode(rows))
            logits += slope * (scores - np.quantile(scores[: len(inliers)], 0.9))
        return cls(rows, *counts, positive_weights, negative_weights, logits, trim_fraction, slope)

    @property
    def inliers(self) -> Rows:
        return self.rows[: self.inlier_count]

    def refit_intercept(self, logits: Floats) -> Floats:
        """Shift all `logits` (rows,) by one Newton step, which changes no ranking."""
        gradients = self.compute_gradients(logits)
        return logits + np.clip(gradients.residual.sum() / (gradients.hessian.sum() + EPSILON), -1, 1)

    def compute_gradients(self, logits: Floats) -> Gradients:
        """Return the derivatives of the loss at `logits` (rows,)."""
        weights, probability = self.positive_weights + self.negative_weights, sigmoid(logits)
        if self.trim_fraction and self.unlabelled_count:
            # The highest-scoring unlabelled rows are probably faults, so they are not used as negatives.
            unlabelled = logits[: self.unlabelled_count]
            rank = int(self.unlabelled_count * (1 - self.trim_fraction))
            trimmed = np.flatnonzero(unlabelled > np.partition(unlabelled, rank)[rank])
            weights[trimmed] = self.positive_weights[trimmed]
        residual = self.positive_weights - weights * probability
        return Gradients(residual, weights * probability * (1 - probability))


def generate_synthetic_faults(
    normals: Rows, range_rows: Rows, count: int, rng: np.random.Generator
) -> Floats:
    """Return `count` rows of `normals`, each with some features redrawn over the range of `range_rows`."""
    rows = normals[rng.integers(len(normals), size=count)]
    corrupted = rng.random(rows.shape) < rng.uniform(0, MAX_CORRUPTED_FRACTION, (count, 1))
    corrupted[np.arange(count), rng.integers(rows.shape[1], size=count)] = True
    low, high = Extrema.from_rows(range_rows).get_robust_range()
    margin = (
        OVERSHOOT_FRACTION * (high - low) * (corrupted.sum(axis=1, keepdims=True) <= MAX_OVERSHOOT_FEATURES)
    )
    return np.where(corrupted, rng.uniform(low - margin, high + margin), rows)


def _jitter_faults(faults: Rows, inliers: Rows, count: int, rng: np.random.Generator) -> Floats:
    """Add scaled differences of `inliers` to `faults`. The scale shrinks as a kernel bandwidth does."""
    first, second = inliers[rng.integers(len(inliers), size=(2, count))].astype(np.float64)
    scale = rng.exponential(JITTER_SCALE * len(faults) ** -0.2, (count, 1))
    return faults[np.arange(count) % len(faults)] + scale * (first - second)


def _subsample_rows(context: SelectionContext, rng: np.random.Generator) -> tuple[Rows, Rows, Rows]:
    """Return unlabelled, normal and fault rows. Inliers that fail the range check are omitted."""
    sample, labels = context.sample, context.sample.labels
    is_usable = (labels == FAULT) | context.valid_mask
    if (labels == NORMAL).all():  # only the reference score can rank these rows
        labels = np.full(len(labels), UNLABELLED)

    def draw_rows(label: int, max_count: int) -> Rows:
        return sample.values[rng.permutation(np.flatnonzero(is_usable & (labels == label)))[:max_count]]

    return (
        draw_rows(UNLABELLED, MAX_UNLABELLED_COUNT),
        draw_rows(NORMAL, MAX_NORMAL_COUNT),
        draw_rows(FAULT, MAX_FAULT_COUNT),
    )


def _compute_reference_scores(context: SelectionContext, inliers: Rows) -> Floats:
    """Return how much of an outlier each of `inliers` is to the reference forest, from 0 to 1."""
    rows = context.schema.ranges.number_type.cast(inliers)
    log_scores = np.log(compute_raw_scores(context.build_reference_model(), rows) + 1)
    z_scores = (log_scores - np.median(log_scores)) / max(log_scores.std(), EPSILON)
    return sigmoid(REFERENCE_SLOPE * (z_scores - REFERENCE_MIDPOINT))


def _compute_severity(rows: Rows, inliers: Rows, normals: Rows, faults: Rows) -> Floats:
    """Project `rows` on Fisher's discriminant: 0 at the mean of `normals`, 1 at the mean of `faults`."""
    centroid, deviation = normals.mean(axis=0, dtype=np.float64), inliers.std(axis=0, dtype=np.float64)
    scale = (deviation > 0) / deviation.clip(EPSILON)
    direction = mean_shift = (faults.mean(axis=0, dtype=np.float64) - centroid) * scale
    if len(mean_shift) <= MAX_COVARIANCE_FEATURES:
        standardized = (normals - centroid) * scale
        covariance = standardized.T @ standardized / len(standardized)
        direction = np.linalg.solve(covariance + COVARIANCE_SHRINKAGE * np.eye(len(mean_shift)), mean_shift)
    return (rows - centroid) @ (direction * scale) / max(direction @ mean_shift, EPSILON)


def _choose_trim_fraction(sample: Sample) -> float:
    """Trimming is safe only as far as labelled normal rows cover the region of the trimmed ones."""
    fault_weight, normal_weight = (sample.weights[sample.labels == label].sum() for label in (FAULT, NORMAL))
    if not fault_weight:
        return 0
    fraction = TRIM_INTERCEPT + TRIM_SLOPE * fault_weight / (fault_weight + normal_weight)
    return min(MAX_TRIM_FRACTION, MIN_TRIM_FRACTION + fraction * estimate_coverage(normal_weight))


def estimate_coverage(normal_count: float) -> float:
    """Return how well `normal_count` labelled rows represent the normal class, from 0 to 1."""
    return normal_count / (normal_count + HALF_COVERAGE_COUNT)


def _scale_to_sum(weights: Floats, total: float) -> Floats:
    return weights * (total / max(weights.sum(), EPSILON))
