"""Ranking metrics from integer scores. Tied scores count as one threshold."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Rows


@dataclass(frozen=True)
class ScoreHistogram:
    """The total weight of faults and of normal rows at each score, in ascending order of score."""

    fault_weights: Floats
    normal_weights: Floats

    @classmethod
    def from_scores(cls, scores: Rows, is_fault: Bools, weights: Floats | None = None) -> Self:
        """Count integer `scores`, where higher is more anomalous. Each array has shape (rows,)."""
        low, high = (int(scores.min()), int(scores.max())) if len(scores) else (0, 0)
        bins = 2 * (scores - low) + is_fault
        counts = np.asarray(np.bincount(bins, weights, 2 * (high - low + 1)), np.float64)
        return cls(counts[1::2], counts[::2])

    def compute_precision_recall(self) -> tuple[Floats, Floats]:
        """Return the precision and the recall at each score that a fault has, highest score first."""
        faults, normals = self.fault_weights[::-1], self.normal_weights[::-1]
        steps = np.flatnonzero(faults > 0)
        true_positives = faults[steps].cumsum()
        false_positives = normals[: steps.max(initial=0) + 1].cumsum()[steps]
        return true_positives / (true_positives + false_positives), true_positives / true_positives[-1:]

    @property
    def average_precision(self) -> float:
        """Zero when there is no fault."""
        precision, recall_steps = self.compute_precision_recall()
        recall_steps[1:] -= recall_steps[:-1]
        return float((precision * recall_steps).sum())

    @property
    def auroc(self) -> float:
        """The area under the ROC curve. Requires both faults and normal rows."""
        faults, normals = self.fault_weights, self.normal_weights
        normals_below = normals.cumsum() - normals / 2
        return float((faults * normals_below).sum() / (faults.sum() * normals.sum()))
