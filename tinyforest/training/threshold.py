"""Weights the rows that count as normal, and finds the threshold for a false-alarm rate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tinyforest.common.arrays import Floats, Ints
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.data.sample import Sample
from tinyforest.model.metrics import compute_weighted_quantiles
from tinyforest.model.options import SelectionSettings
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.training.boosting_dataset import sigmoid

SUFFICIENT_ALARM_COUNT = 10  # labelled normal rows suffice when this many of them are expected to alarm
FAULT_QUANTILES = (0.5, 0.7, 0.85)
L2_REGULARIZATION = 0.1
ITERATION_COUNT = 25
MAX_FORWARD_RAISE = 4096  # twice the distance
SEPARATION_QUANTILE, MAX_SEPARATION_RATIO, MAX_SEPARATE_FRACTION = 0.2, 2.0, 0.2


@dataclass(frozen=True)
class NormalScores:
    """The held-out raw scores and the weights of the sample rows that count as normal."""

    row_indices: Ints
    raw: Ints
    weights: Floats

    @classmethod
    def from_sample(cls, sample: Sample, raw: Ints, settings: SelectionSettings) -> Self:
        """Weight the rows of `sample`, given their `raw` scores, excluding probable unlabelled faults.

        Those would otherwise raise the threshold into the range of the fault scores.
        """
        labels, weights = sample.labels, sample.weights * (sample.labels != FAULT)
        is_unlabelled, normal_count = labels == UNLABELLED, np.sum(labels == NORMAL)
        if not is_unlabelled.any():
            pass
        elif settings.contamination is not None or (FAULT in labels and not normal_count):
            fraction = settings.contamination
            if fraction is None:
                fraction = _estimate_separate_fraction(sample, raw)
            descending = np.flatnonzero(is_unlabelled)[np.argsort(-raw[is_unlabelled], kind="stable")]
            cumulative_fraction = weights[descending].cumsum() / weights[descending].sum()
            weights[descending[cumulative_fraction <= fraction]] = 0
        elif normal_count * settings.false_alarms >= SUFFICIENT_ALARM_COUNT:
            weights[is_unlabelled] = 0
        elif normal_count and FAULT in labels:
            weights[is_unlabelled] *= 1 - _estimate_fault_probabilities(sample, raw)
        row_indices = np.flatnonzero(weights)
        return cls(row_indices, raw[row_indices], weights[row_indices])

    def find_threshold(self, false_alarm_rate: float) -> int:
        """Return the raw threshold for `false_alarm_rate`. Ties do not alarm; invalid rows do."""
        # A new row exceeds the k-th highest of n rows with probability k / (n + 1): half a row centres that.
        level = min(1, 1 - false_alarm_rate + 0.5 / len(self.raw))
        quantile = compute_weighted_quantiles(self.raw, self.weights, np.array([level]))[0]
        return int(min(quantile, self.raw[self.raw < INVALID_SCORE].max(initial=0) or INVALID_SCORE - 1))

    def raise_threshold(self, threshold: int, false_alarm_rate: float) -> int:
        """Return the raw `threshold`, raised until `false_alarm_rate` holds on these rows too.

        The rise is limited: a state that first appears in these rows must not cost all sensitivity.
        """
        return min(max(self.find_threshold(false_alarm_rate), threshold), threshold + MAX_FORWARD_RAISE)

    def compute_alarm_rate(self, threshold: int) -> float:
        """Return the weighted fraction of scores above the raw `threshold`."""
        return float(np.average(self.raw > threshold, weights=self.weights))

    def compute_worst_block_rate(self, threshold: int, blocks: Ints) -> float:
        """Return the highest alarm rate of any block. `blocks` holds each sample row's block index."""
        totals = np.bincount(blocks[self.row_indices], self.weights)
        alarms = np.bincount(blocks[self.row_indices], self.weights * (self.raw > threshold))
        return float((alarms[totals > 0] / totals[totals > 0]).max())


def _estimate_fault_probabilities(sample: Sample, raw: Ints) -> Floats:
    """Return each unlabelled row's fault probability, by logistic regression on the labelled rows' scores."""
    clipped = np.minimum(raw, raw[raw < INVALID_SCORE].max(initial=0))
    scores = (clipped - clipped.mean()) / max(clipped.std(), 1)
    is_labelled = sample.labels != UNLABELLED
    x, is_fault = scores[is_labelled], sample.labels[is_labelled] == FAULT
    weights = sample.weights[is_labelled] / sample.weights[is_labelled].mean()
    labelled_prior = np.average(is_fault, weights=weights)
    slope, intercept = 0.0, _logit(labelled_prior)
    for _ in range(ITERATION_COUNT):  # Newton's method, with x centred to make the hessian diagonal
        probability = sigmoid(intercept + slope * x)
        residual, hessian = (
            weights * (is_fault - probability),
            weights * probability * (1 - probability) + 1e-9,
        )
        mean = np.average(x, weights=hessian)
        slope_step = ((residual * (x - mean)).sum() - L2_REGULARIZATION * slope) / (
            (hessian * (x - mean) ** 2).sum() + L2_REGULARIZATION
        )
        slope_step, intercept_step = np.clip([slope_step, residual.sum() / hessian.sum()], -2, 2)
        slope, intercept = slope + slope_step, intercept + intercept_step - slope_step * mean

    # Faults are often labelled more completely than normal rows, so re-estimate the prior by EM.
    log_likelihood_ratio = intercept + slope * scores[~is_labelled] - _logit(labelled_prior)
    prior = labelled_prior
    for _ in range(ITERATION_COUNT):
        probability = sigmoid(log_likelihood_ratio + _logit(prior))
        prior = np.clip(np.average(probability, weights=sample.weights[~is_labelled]), 1e-9, labelled_prior)
    if prior < labelled_prior / 2:  # the labels no longer constrain the prior, and EM overestimates it
        probability *= min(1, _bound_fault_fraction(sample, raw) / prior)
    return probability


def _estimate_separate_fraction(sample: Sample, raw: Ints) -> float:
    """Return the unlabelled rows' fault fraction if their high scores are distributed like the faults', or 0.

    Normal rows thin out toward high scores, so with those the bound rises steeply as its cutoff falls.
    """
    low, median = (_bound_fault_fraction(sample, raw, (level,)) for level in (SEPARATION_QUANTILE, 0.5))
    return min(low, median) if low <= min(MAX_SEPARATION_RATIO * median, MAX_SEPARATE_FRACTION) else 0


def _bound_fault_fraction(sample: Sample, raw: Ints, levels: tuple[float, ...] = FAULT_QUANTILES) -> float:
    """Return an upper bound on the unlabelled rows' fault fraction, from the upper tail of their scores."""
    fault_scores, is_unlabelled = raw[sample.labels == FAULT], sample.labels == UNLABELLED
    cutoffs = np.quantile(fault_scores, levels, method="lower")[:, None]
    tail_fractions = np.average(raw[is_unlabelled] >= cutoffs, axis=1, weights=sample.weights[is_unlabelled])
    return float(np.min(tail_fractions / np.mean(fault_scores >= cutoffs, axis=1)))


def _logit(probability: float) -> float:
    return float(np.log(probability / (1 - probability)))
