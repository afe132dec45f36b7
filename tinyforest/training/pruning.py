"""Cost-complexity pruning of candidate trees against a budget, and fitting of their leaf values."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tinyforest.common.arrays import EPSILON, Floats, Ints, Rows
from tinyforest.distance.coding import PACKED_LEAF_BITS
from tinyforest.forest.forest import Forest
from tinyforest.training.boosting_dataset import Gradients
from tinyforest.training.context import SelectionContext

FLASH, RAM, CYCLES = range(3)
MAX_FLASH_SCALE = 4096  # bytes: flash is priced as if the budget were at most this
NEW_FEATURE_COST_FRACTION = 0.25  # charged to a feature's first split, since later splits reuse the feature
MIN_TREE_COST = 1e-9
MIN_RELATIVE_GAIN = 0.05  # a split needs this fraction of the round's best gain per cost

L2_REGULARIZATION = 0.05  # in labelled faults
MAX_LOGIT_STEP = 1.5
UNITS_PER_LOGIT = 42  # of integer path length
PACKED_UNITS_PER_LOGIT = int(((1 << PACKED_LEAF_BITS) - 1) / (2 * MAX_LOGIT_STEP))
NEAREST_UNITS_PER_LOGIT = 21  # lower, so that the distance to a leaf's samples has more weight


@dataclass(frozen=True)
class MarginalCosts:
    """Flash, RAM and cycles as one cost: the fraction of the budget that a tree and each split add."""

    per_tree: float
    per_node: Floats  # infinite for a split whose new features exceed the remaining budget


class BudgetTracker:
    """The budget use of `forest`, the trees selected so far. Arrays are indexed by FLASH, RAM and CYCLES."""

    def __init__(self, context: SelectionContext, forest: Forest | None = None) -> None:
        self.context, self.forest, budget = context, forest, context.budget
        limits = budget.flash, budget.ram, budget.cycles
        self.limits = np.array([np.inf if limit is None else limit for limit in limits])
        self.used_features = context.quantize_forest(
            forest or Forest.create_empty(context.sample.values.shape[1])
        ).used_features
        self.usage = np.zeros(3)
        if forest and context.has_budget:
            cost = context.estimate_cost(forest)
            self.usage[:] = cost.flash, cost.ram, cost.cycles

    @property
    def used_fraction(self) -> Floats:
        return self.usage / self.limits

    def estimate_marginal_costs(self, candidates: Forest) -> MarginalCosts:
        """Return the cost of adding a tree, and of each node of `candidates`."""
        context = self.context
        costs = context.budget.estimate_linear_costs(context.quantize_forest(candidates), self.used_features)
        base, per_tree = np.array([(cost.base, cost.per_tree) for cost in costs]).T
        per_node = np.column_stack([cost.per_node for cost in costs])
        per_node[:, CYCLES] /= 2.0**candidates.topology.depth  # a row follows only one path of a tree
        per_feature = np.column_stack([cost.per_feature for cost in costs])
        per_feature[self.used_features] = 0
        new_features = per_feature[candidates.splits.features].sum(axis=1)

        remaining = (self.limits - np.maximum(self.usage, base)).clip(0)
        if self.used_fraction[FLASH] > 1:  # boosting past the budget, for the flash curve
            remaining[FLASH] = np.inf
        weights = 1 / np.minimum(self.limits - base, [MAX_FLASH_SCALE, np.inf, np.inf]).clip(1)
        node_costs = ((per_node + NEW_FEATURE_COST_FRACTION * new_features) * weights).sum(axis=1)
        node_costs = np.where((new_features <= remaining).all(axis=1), node_costs, np.inf)
        return MarginalCosts((per_tree * weights).sum() + MIN_TREE_COST, node_costs)


@dataclass(frozen=True)
class NodeGradients:
    """Residuals and hessians, summed over the rows that reach each node."""

    residual: Floats
    hessian: Floats

    @classmethod
    def from_leaves(cls, forest: Forest, leaves: Ints, gradients: Gradients) -> Self:
        """Sum the per-row `gradients`; `leaves` (trees, rows) holds each row's leaf in `forest`."""
        topology = forest.topology
        sums = np.array(
            [
                np.bincount(leaves.ravel(), np.tile(values, len(leaves)), topology.node_count)
                for values in (gradients.residual, gradients.hessian)
            ]
        )
        for splits in _list_splits_bottom_up(forest):
            sums[:, splits] = sums[:, topology.left[splits]] + sums[:, topology.left[splits] + 1]
        return cls(*sums)

    @property
    def newton_step(self) -> Floats:
        """The logit change that minimizes the loss of each node's rows."""
        return self.residual / (self.hessian + L2_REGULARIZATION)

    @property
    def gain(self) -> Floats:
        """The loss reduction from `newton_step`."""
        return self.residual * self.newton_step / 2


class PrunedTree(NamedTuple):
    candidate_index: int
    tree: Forest


def prune_best_tree(candidates: Forest, gradients: NodeGradients, costs: MarginalCosts) -> PrunedTree | None:
    """Prune `candidates` by gain minus cost and return the best, or None if no split is worth its cost."""
    topology, leaf_gain = candidates.topology, gradients.gain
    left, splits = topology.left, np.flatnonzero(topology.is_split)
    split_gain = leaf_gain[left[splits]] + leaf_gain[left[splits] + 1] - leaf_gain[splits]
    penalty = MIN_RELATIVE_GAIN * (split_gain / (costs.per_node[splits] + costs.per_tree)).max(initial=0)
    if penalty <= 0:
        return None
    net_gain = leaf_gain.copy()
    for level in _list_splits_bottom_up(candidates):
        subtree_gain = net_gain[left[level]] + net_gain[left[level] + 1] - penalty * costs.per_node[level]
        net_gain[level] = np.maximum(leaf_gain[level], subtree_gain)
    best = int((net_gain - leaf_gain)[topology.roots].argmax())
    is_leaf = (net_gain == leaf_gain)[topology.tree_index == best]
    return None if is_leaf[0] else PrunedTree(best, candidates.take_trees([best]).prune(is_leaf))


def get_units_per_logit(context: SelectionContext) -> int:
    """Return the scale of fitted leaves. Later rounds correct the rounding of those that are packed."""
    is_packed = context.distance and not context.given_forest and context.forest_settings.kind == "standard"
    return PACKED_UNITS_PER_LOGIT if is_packed else UNITS_PER_LOGIT


def fit_leaf_values(
    context: SelectionContext, tree: Forest, rows: Rows, gradients: Gradients
) -> tuple[Forest, Floats]:
    """Return `tree` with path lengths fitted to `gradients`, and the logit that it adds to each of `rows`."""
    integer_model = context.quantize_forest(tree)
    leaves, units = integer_model.find_leaves(rows), get_units_per_logit(context)
    distance_term = np.zeros(len(rows))
    if not integer_model.has_constant_leaves:  # fit only the residual of the nearest-neighbour term
        units = NEAREST_UNITS_PER_LOGIT
        distance_term = (integer_model.compute_tree_values(rows) - integer_model.node_values[leaves])[
            0
        ] / units
        distance_term -= np.average(distance_term, weights=gradients.hessian + EPSILON)
        gradients = Gradients(gradients.residual + gradients.hessian * distance_term, gradients.hessian)
    step = NodeGradients.from_leaves(tree, leaves, gradients).newton_step.clip(
        -MAX_LOGIT_STEP, MAX_LOGIT_STEP
    )
    values = np.rint((step.max() - step) * units)
    logit_change = step.max() - values[leaves[0]] / units - distance_term
    return tree.replace(path_length=values / tree.leaf_scale), logit_change


def _list_splits_bottom_up(forest: Forest) -> list[Ints]:
    """Return the split nodes of each depth, deepest first."""
    return [level[forest.topology.is_split[level]] for level in forest.topology.iterate_levels()][::-1]
