"""TiWS as published: Barbariol and Susto, "TiWS-iForest", Information Sciences, 2022."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from tinyforest.common.arrays import Floats, Ints, Rows
from tinyforest.data.batch import FAULT, UNLABELLED
from tinyforest.data.sample import Sample
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.training.context import Selection, SelectionContext, compute_compact_tree_values, take_prefix
from tinyforest.training.metrics import ScoreHistogram

PRECISION_DECIMALS = 12  # average precisions that differ only by rounding error are tied


class TreeEvaluator:
    """Measures the average precision of the trees of `integer_model` on the labelled rows of `sample`."""

    def __init__(self, integer_model: IntegerModel, sample: Sample) -> None:
        is_labelled = sample.labels != UNLABELLED
        self._path_lengths = compute_compact_tree_values(integer_model, sample.values[is_labelled])
        self._is_fault, self._weights = sample.labels[is_labelled] == FAULT, sample.weights[is_labelled]

    def evaluate_trees(self) -> Floats:
        """Return the average precision of each tree alone."""
        return self._compute_precisions(self._path_lengths)

    def rank_trees(self) -> Ints:
        """Return the tree indices in descending order of average precision."""
        return np.argsort(-self.evaluate_trees(), kind="stable")

    def evaluate_prefixes(self, order: Ints) -> Floats:
        """Return the average precision of the first 1, 2, ... trees in `order`."""
        return self._compute_precisions(
            accumulate(self._path_lengths[tree].astype(np.int64) for tree in order)
        )

    def _compute_precisions(self, path_lengths: Iterable[Rows]) -> Floats:
        histograms = (ScoreHistogram.from_scores(-row, self._is_fault, self._weights) for row in path_lengths)
        return np.round([histogram.average_precision for histogram in histograms], PRECISION_DECIMALS)


def select_best_prefix(context: SelectionContext) -> Selection:
    """Rank the trees and select the prefix with the highest average precision that fits the budget."""
    forest = context.build_unsupervised_forest()
    evaluator = TreeEvaluator(context.quantize_forest(forest), context.sample)
    order = evaluator.rank_trees()
    ranked = forest.take_trees(order)
    precisions = evaluator.evaluate_prefixes(order[: context.count_fitting_trees(ranked)])
    tree_counts = len(precisions) - np.argsort(-precisions[::-1], kind="stable")  # on a tie, longest first
    prefixes = (take_prefix(ranked, tree_count) for tree_count in tree_counts)
    return Selection(
        context, next(filter(context.fits_budget, prefixes), take_prefix(ranked, 1)), lambda: ranked
    )
