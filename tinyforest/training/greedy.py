"""Greedy selection: gradient boosting whose weak learners are isolation trees.

Each round prunes the candidate with the best gain for its cost and fits its path lengths, until the
budget is used or the loss stops falling.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Protocol

import numpy as np

from tinyforest.codegen.layouts.range_table import align_ranges
from tinyforest.common import limits
from tinyforest.common.arrays import Floats, Ints
from tinyforest.forest.forest import Forest
from tinyforest.forest.kinds import grow_forest
from tinyforest.quantization.axis import AxisIntegerModel
from tinyforest.training.boosting_dataset import BoostingDataset, Gradients
from tinyforest.training.context import Selection, SelectionContext, take_prefix
from tinyforest.training.pruning import (
    CYCLES,
    FLASH,
    RAM,
    BudgetTracker,
    NodeGradients,
    fit_leaf_values,
    get_units_per_logit,
    prune_best_tree,
)

AXIS_CANDIDATE_COUNT, HYPERPLANE_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT = 160, 40, 256  # per round
CANDIDATE_SAMPLE_COUNT, CANDIDATE_DEPTH = 16, 3
SNAPPING_ROW_COUNT = 2000

MAX_ROUNDS = 100
EARLY_STOPPING_ROUNDS = 3
# The fraction of the positive weight that a round must gain, at a learning rate of 1. Beside a distance
# term, weaker trees add cycles and outweigh the distance, without finding more of the labelled faults.
MIN_ROUND_GAIN, MIN_ROUND_GAIN_BESIDE_TERM = 0.012, 0.25
GRADIENT_ROW_COUNT = 1000
MAX_UNROLLING_FRACTION = 0.5  # of the flash that is free for trees
EXTENDED_FLASH_FRACTION = 1.5  # the flash curve continues to this multiple of the budget

MIN_LEARNING_RATE, LEARNING_RATE_BESIDE_TERM = 0.5, 0.6
# The learning rate reaches 1 if the budget holds so few splits, or so many faults are labelled.
FULL_RATE_SPLIT_COUNT, FULL_RATE_FAULT_COUNT = 25, 256
TYPICAL_SPLITS_PER_TREE = 6

INLIER_SCORE_EXPONENT = 1.3  # an inlier scores about 2^-1.3 = 0.4, as in an unsupervised forest
NORMALIZATION_ROW_COUNT = 256


class CandidateSource(Protocol):
    max_tree_count: int

    def propose_trees(self, probabilities: Floats) -> Forest:
        """Return one round's candidates. `probabilities` holds each dataset row's sampling probability."""

    def remove_tree(self, index: int) -> None:
        """Exclude tree `index` of the last proposal from later rounds."""


class GrownCandidates:
    """Small isolation trees, grown in each round on the rows that are still misranked."""

    max_tree_count = limits.MAX_TREES

    def __init__(self, context: SelectionContext, dataset: BoostingDataset, rng: np.random.Generator) -> None:
        self._context, self._rows, self._rng = context, dataset.rows, rng
        self._snapping_rows = rng.permutation(dataset.rows)[:SNAPPING_ROW_COUNT]

    def propose_trees(self, probabilities: Floats) -> Forest:
        settings = self._context.forest_settings
        default_count = AXIS_CANDIDATE_COUNT if settings.kind == "standard" else HYPERPLANE_CANDIDATE_COUNT
        tree_count = min(settings.trees or default_count, MAX_CANDIDATE_COUNT)
        settings = settings.replace(trees=tree_count, seed=int(self._rng.integers(1 << 31)))
        if settings.stores_samples:  # rows near a stored sample score as normal, so none may be a fault
            inliers = self._context.inlier_rows
            if isinstance(settings.samples, int):  # a fold's count is a share of all rows, faults included
                settings = settings.replace(samples=min(settings.samples, max(2, len(inliers))))
            forest = grow_forest(inliers, settings)
        else:
            settings = settings.replace(samples=CANDIDATE_SAMPLE_COUNT)
            forest = grow_forest(self._rows, settings, CANDIDATE_DEPTH, probabilities)
        context = self._context
        snapped = context.quantize_forest(
            context.quantize_forest(forest).snap_thresholds(self._snapping_rows)
        )
        has_branches = context.budget.optimize == "speed" and not context.distance
        if (
            has_branches
            and isinstance(snapped, AxisIntegerModel)
            and context.schema.ranges.type_name == "int16"
        ):
            return snapped.snap_to_upper_bytes(self._snapping_rows)
        return snapped.forest

    def remove_tree(self, index: int) -> None:
        """No tree is proposed twice."""


class GivenCandidates:
    """The trees of a saved or imported forest. Each can be selected once."""

    def __init__(self, forest: Forest, rng: np.random.Generator) -> None:
        self._forest, self._rng, self.max_tree_count = forest, rng, forest.tree_count
        self._remaining = np.arange(forest.tree_count)

    def propose_trees(self, probabilities: Floats) -> Forest:
        self._remaining = self._rng.permutation(self._remaining)
        return self._forest.take_trees(self._remaining[:MAX_CANDIDATE_COUNT])

    def remove_tree(self, index: int) -> None:
        self._remaining = np.delete(self._remaining, index)


def select_by_boosting(context: SelectionContext) -> Selection:
    """Boost within the budget of `context`. If nothing fits, the result is the smallest detector."""
    booster = _Booster(context)
    stump = booster.normalize_scores(booster.fit_smallest_stump())
    if not context.fits_budget(stump):
        return Selection(context, stump, lambda: stump)

    if aligned := _align_range_check(context, stump):
        context = booster.context = aligned
    learning_rate = booster.choose_learning_rate(stump)
    if context.distance:  # the gain decides the width of a product, and so the cost
        tree_gain = learning_rate / (get_units_per_logit(context) * booster.dataset.logits_per_score)
        context = booster.context = context.with_distance(
            context.distance.replace(tree_gain=round(tree_gain))
        )
    rounds = booster.run_rounds(learning_rate)
    forest = _boost_until(rounds, stump, 1)
    extend = cache(lambda: booster.normalize_scores(_boost_until(rounds, forest, EXTENDED_FLASH_FRACTION)))
    return Selection(context, booster.truncate_to_budget(forest) or stump, extend)


def _align_range_check(context: SelectionContext, stump: Forest) -> SelectionContext | None:
    """Return `context` with ranges that the speed layout checks faster, if the flash allows it."""
    schema, budget = context.schema, context.budget
    if (
        budget.optimize != "speed"
        or context.distance
        or context.given_forest
        or not schema.pipeline.is_identity
    ):
        return None
    aligned = replace(context, schema=schema.replace(ranges=align_ranges(schema.ranges)))
    before, after = context.estimate_cost(stump), aligned.estimate_cost(stump)
    free_flash = (budget.flash or np.inf) - before.flash
    is_affordable = after.flash - before.flash <= MAX_UNROLLING_FRACTION * free_flash
    return aligned if is_affordable and after.cycles < before.cycles and aligned.fits_budget(stump) else None


def _boost_until(rounds: Iterator[tuple[Forest, float]], forest: Forest, max_flash_fraction: float) -> Forest:
    """Return the first forest above `max_flash_fraction` of the budget, or the last if `rounds` ends."""
    for forest, flash_fraction in rounds:
        if flash_fraction > max_flash_fraction:
            return forest
    return forest


class _Booster:
    def __init__(self, context: SelectionContext) -> None:
        self.context, self.rng = context, np.random.default_rng(context.forest_settings.seed)
        self.dataset = BoostingDataset.from_context(context, self.rng)
        self.candidates: CandidateSource = (
            GivenCandidates(context.given_forest, self.rng)
            if context.given_forest
            else GrownCandidates(context, self.dataset, self.rng)
        )

    def fit_smallest_stump(self) -> Forest:
        """Fit the smallest detector. It is independent of the budget, so an error can report its size."""
        context, gradients = self.context, self.dataset.compute_gradients(self.dataset.initial_logits)
        candidates = self.candidates.propose_trees(gradients.sampling_probabilities)
        stumps = candidates.prune(candidates.topology.depth > 0)
        roots = stumps.topology.roots
        gains = np.add.reduceat(self._sample_node_gradients(stumps, gradients, 0.5).gain, roots)
        feature_flash = context.budget.estimate_linear_costs(
            context.quantize_forest(stumps)
        ).flash.per_feature
        flash = feature_flash[stumps.splits.features[roots]].sum(axis=1)
        best = np.lexsort((-gains, flash, -stumps.topology.node_counts))[0]
        return fit_leaf_values(context, stumps.take_trees([best]), self.dataset.rows, gradients)[0]

    def choose_learning_rate(self, stump: Forest) -> float:
        """A low rate averages out noise but needs more trees, so it suits few labels and a large budget."""
        if self.context.distance:
            return LEARNING_RATE_BESIDE_TERM
        costs = BudgetTracker(self.context, stump).estimate_marginal_costs(stump)
        split_cost = costs.per_node[0] + costs.per_tree / TYPICAL_SPLITS_PER_TREE
        squared_rate = max(
            FULL_RATE_SPLIT_COUNT * split_cost, self.dataset.fault_count / FULL_RATE_FAULT_COUNT
        )
        return float(np.clip(np.sqrt(squared_rate), MIN_LEARNING_RATE, 1))

    def run_rounds(self, learning_rate: float) -> Iterator[tuple[Forest, float]]:
        """Yield the forest and its fraction of the flash budget after each round that gains enough."""
        context, dataset = self.context, self.dataset
        # A learnt profile counts only tree scores above those of healthy rows, which takes finer scores.
        is_beside_term = context.distance and context.distance.dimension_count and not context.learning
        min_gain = MIN_ROUND_GAIN_BESIDE_TERM if is_beside_term and dataset.fault_count else MIN_ROUND_GAIN
        min_gain *= learning_rate**2 * dataset.positive_weights.sum()
        tracker, logits, last_improvement = BudgetTracker(context), dataset.initial_logits, -1
        round_count = min(context.forest_settings.trees or MAX_ROUNDS, self.candidates.max_tree_count)
        for round_index in range(round_count):
            if round_index > last_improvement + EARLY_STOPPING_ROUNDS:
                return
            gradients = dataset.compute_gradients(logits)
            candidates = self.candidates.propose_trees(gradients.sampling_probabilities)
            node_gradients = self._sample_node_gradients(candidates, gradients, self.rng.random())
            pruned = prune_best_tree(candidates, node_gradients, tracker.estimate_marginal_costs(candidates))
            if pruned is None:
                continue
            tree, logit_change = fit_leaf_values(context, pruned.tree, dataset.rows, gradients)
            forest = Forest.concatenate([tracker.forest, tree]) if tracker.forest else tree
            if (next_tracker := BudgetTracker(context, forest)).used_fraction[[RAM, CYCLES]].max() > 1:
                continue
            self.candidates.remove_tree(pruned.candidate_index)
            tracker, logits = next_tracker, dataset.refit_intercept(logits + learning_rate * logit_change)
            if gradients.estimate_gain(learning_rate * logit_change) > min_gain or forest is tree:
                last_improvement = round_index
                yield forest, tracker.used_fraction[FLASH]

    def normalize_scores(self, forest: Forest) -> Forest:
        """Fitted path lengths have an arbitrary scale: set it so that inliers score about 0.4."""
        rows = self.dataset.inliers[:NORMALIZATION_ROW_COUNT]
        mean_value = float(self.context.quantize_forest(forest).compute_tree_values(rows).mean())
        return forest.replace(normaliser=max(mean_value, 1) / forest.leaf_scale / INLIER_SCORE_EXPONENT)

    def truncate_to_budget(self, forest: Forest) -> Forest | None:
        """Keep as many splits of `forest` as fit the budget, in the order of their selection."""
        topology, splits = forest.topology, np.flatnonzero(forest.topology.is_split).tolist()

        def truncate_after(split: int) -> Forest:
            pruned = forest.prune(np.arange(topology.node_count) > split)
            return self.normalize_scores(take_prefix(pruned, topology.tree_index[split] + 1))

        def exceeds_budget(split: int) -> bool:
            return not self.context.fits_budget(truncate_after(split))

        if splits and exceeds_budget(splits[-1]):
            splits = splits[: bisect_left(splits[:-1], True, key=exceeds_budget)]
        return truncate_after(splits[-1]) if splits else None

    def _sample_node_gradients(self, forest: Forest, gradients: Gradients, offset: float) -> NodeGradients:
        """Estimate the node sums by systematic importance sampling, starting at `offset` in [0, 1)."""
        expected_counts = gradients.sampling_probabilities * GRADIENT_ROW_COUNT
        rows: Ints = np.flatnonzero(np.diff(np.floor(expected_counts.cumsum() + offset), prepend=0))
        weights: Floats = np.maximum(1, 1 / expected_counts[rows])
        sampled = Gradients(gradients.residual[rows] * weights, gradients.hessian[rows] * weights)
        leaves = self.context.quantize_forest(forest).find_leaves(self.dataset.rows[rows])
        return NodeGradients.from_leaves(forest, leaves, sampled)
