"""The default selector: a distance term, and boosted trees on what it leaves of the budget."""

from dataclasses import replace

import numpy as np

from tinyforest.codegen.budget import Budget
from tinyforest.codegen.cost import Cost
from tinyforest.common.arrays import Ints
from tinyforest.data.batch import FAULT
from tinyforest.distance.fitting import HealthyData, fit_distance_term
from tinyforest.distance.term import FEW_PROTOTYPES, LOG_DISTANCE_GAIN, MIN_GAIN, DistanceTerm
from tinyforest.forest.forest import Forest
from tinyforest.forest.kinds import grow_forest
from tinyforest.training.context import Selection, SelectionContext
from tinyforest.training.feature_selection import choose_distance_features
from tinyforest.training.greedy import select_by_boosting
from tinyforest.training.healthy_rows import collect_healthy_data

TYPICAL_SCORE = 26214  # 0.4, as in an unsupervised forest
CENTERING_ROW_COUNT = 1000
USEFUL_DIMENSION_COUNT, USEFUL_PROTOTYPE_COUNT = 16, 4
USEFUL_TREE_BYTES = 128
MIN_TABLE_BYTES_FOR_GAINS = 512
DISTANCE_FRACTION = 0.55  # of the free budget, when trees share it

# With labelled faults in a table.
MIN_DIMENSION_LIMIT, FLASH_PER_DIMENSION = 6, 320
MIN_JOINT_DIMENSION_COUNT, MIN_JOINT_SPLIT_COUNT = 4, 12  # together they detect more than trees alone
# Otherwise: the part of a pure forest's flash for trees that the codes must leave.
MIN_TREE_FLASH_FRACTION = 0.5


def select_with_distance(context: SelectionContext) -> Selection:
    """Fit a distance term and, where they add to it, trees. A budget too small for it gets only trees."""
    if not context.uses_distance_term:
        return select_by_boosting(context)
    rng = np.random.default_rng(context.forest_settings.seed)
    data, empty = collect_healthy_data(context, rng), Forest.create_empty(context.sample.values.shape[1])
    # A learner needs at least one dimension.
    smallest = context.with_distance(
        data.create_placeholder(np.flatnonzero(data.deviation)[: bool(context.learning)])
    )
    if capacity := context.schema.capacity:  # the firmware holds a term, so a pure forest is no fallback
        context.budget.check_array_sizes(smallest.quantize_forest(empty))
    elif not smallest.fits_budget(empty):
        return select_by_boosting(context)

    # On healthy data alone, trees add nothing to what the same bytes of prototypes detect.
    needs_trees = FAULT in context.sample.labels or context.requests_trees
    if (capacity is None or capacity.has_trees) and (needs_trees or context.contamination):
        if boosted := _select_term_and_trees(context, smallest, data, rng):
            return _center_scores(boosted, data)
        if needs_trees and not capacity:
            return select_by_boosting(context)
    term = _fit_within(context, data, empty, rng)
    if not term.dimension_count and data.deviation.any():
        return select_by_boosting(context)
    return _center_scores(Selection(context.with_distance(term), empty, lambda: empty), data)


def estimate_useful_cost(context: SelectionContext, dimension_count: int = USEFUL_DIMENSION_COUNT) -> Cost:
    """Return the cost of a distance term of a few prototypes on up to `dimension_count` features."""
    data = collect_healthy_data(context, np.random.default_rng(context.forest_settings.seed))
    features = choose_distance_features(context, data, lambda chosen, _: len(chosen) <= dimension_count)
    term = data.create_placeholder(features, USEFUL_PROTOTYPE_COUNT)
    return context.with_distance(term).estimate_cost(Forest.create_empty(len(data.center)))


def estimate_useful_flash(context: SelectionContext) -> int:
    """Return the least flash, in bytes, that holds a few prototypes or, with labels, about 30 splits."""
    if FAULT not in context.sample.labels and not context.requests_trees:
        return estimate_useful_cost(context).flash
    data = collect_healthy_data(context, np.random.default_rng(context.forest_settings.seed))
    return context.estimate_cost(_create_stump(context, data)).flash + USEFUL_TREE_BYTES


def _select_term_and_trees(
    context: SelectionContext, smallest: SelectionContext, data: HealthyData, rng: np.random.Generator
) -> Selection | None:
    """Fit a term in part of the budget, and boost trees beside it. None if the budget is too small for both.

    `smallest` is `context` with the smallest possible term.
    """
    stump, dimension_limit = _create_stump(smallest, data), limit_dimension_count(context)
    joint = _estimate_joint_cost(context, data) if dimension_limit else None
    base, flash = joint or smallest.estimate_cost(stump), context.budget.flash
    is_tight = flash and flash - base.flash <= MIN_TREE_FLASH_FRACTION * (
        flash - context.estimate_cost(stump).flash
    )
    if context.budget.optimize == "speed" and dimension_limit:  # the term takes most of a verdict's cycles
        is_worthwhile = joint and not is_tight
    else:
        is_worthwhile = joint or not is_tight
    if not (is_worthwhile or context.schema.capacity or context.learning):
        return None
    term_context = replace(context, budget=_get_term_budget(context.budget, base))
    term = _fit_within(term_context, data, stump, rng, dimension_limit)
    boosted = select_by_boosting(context.with_distance(term))
    return boosted if boosted.context.fits_budget(boosted.forest) else None


def limit_dimension_count(context: SelectionContext) -> int | None:
    """Return how many dimensions serve beside trees for labelled faults, or None for all.

    Every verdict computes every dimension, but seldom reaches the prototypes that could replace them.
    """
    is_table = context.schema.pipeline.is_identity and not context.learning
    if not (is_table and FAULT in context.sample.labels and context.budget.flash):
        return None
    return max(MIN_DIMENSION_LIMIT, context.budget.flash // FLASH_PER_DIMENSION)


def _estimate_joint_cost(context: SelectionContext, data: HealthyData) -> Cost | None:
    """Return the cost of a stump and a few dimensions, or None if a few more splits would not fit."""
    joint = context.with_distance(
        data.create_placeholder(np.flatnonzero(data.deviation)[:MIN_JOINT_DIMENSION_COUNT])
    )
    stump = _create_stump(joint, data)
    return (
        joint.estimate_cost(stump)
        if joint.fits_budget(stump.take_trees([0] * MIN_JOINT_SPLIT_COUNT))
        else None
    )


def _create_stump(context: SelectionContext, data: HealthyData) -> Forest:
    """Return a tree of one split, to find out what the code for trees costs."""
    settings = context.forest_settings.replace(trees=1, samples=None)
    rows = context.schema.ranges.number_type.cast(np.array([data.low, data.center, data.high]))
    forest = context.given_forest or context.quantize_forest(grow_forest(rows, settings)).snap_thresholds(
        rows
    )
    tree = forest.take_trees([0])
    stump = tree.prune(tree.topology.depth > 0)
    return stump.replace(path_length=np.arange(stump.topology.node_count) / stump.leaf_scale)


def _get_term_budget(budget: Budget, base: Cost) -> Budget:
    """Return the budget of the term and a stump: their `base` cost, and a fraction of the rest."""
    limits = {
        name: int(getattr(base, name) + DISTANCE_FRACTION * max(limit - getattr(base, name), 0))
        for name in ("flash", "cycles")
        if (limit := getattr(budget, name)) is not None
    }
    return budget.replace(**limits)


def _fit_within(
    context: SelectionContext,
    data: HealthyData,
    forest: Forest,
    rng: np.random.Generator,
    dimension_limit: int | None = None,
) -> DistanceTerm:
    """Fit a term that fits the budget of `context` together with `forest`, a stump or an empty one."""

    def fits_exactly(term: DistanceTerm) -> bool:
        joint, trees = context.with_distance(term), forest
        if forest.split_count and not context.given_forest:  # a grown tree is on the grid of the term's codes
            trees = joint.quantize_forest(forest).snap_thresholds(context.inlier_rows)
        return joint.fits_budget(trees)

    def drop_gains(term: DistanceTerm) -> DistanceTerm:
        """The code for gains takes the bytes of several prototypes."""
        is_small = is_tight or (dimension_limit and len(term.gains) <= FEW_PROTOTYPES)
        return term.replace(gains=np.full_like(term.gains, MIN_GAIN)) if is_small else term

    def fits_budget(term: DistanceTerm) -> bool:
        return fits_exactly(drop_gains(term))

    def fits_features(features: Ints, prototype_count: int) -> bool:
        return fits_budget(data.create_placeholder(features[:dimension_limit], prototype_count))

    is_tight = not forest.split_count and _has_few_table_bytes(context, data)
    density = context.prototypes_per_row
    count = None if density is None else max(1, round(density * len(context.sample.labels)))
    features = choose_distance_features(context, data, fits_features)
    term = fit_distance_term(data, features, fits_budget, rng, count, dimension_limit)
    return drop_gains(term) if (is_tight or dimension_limit) and not fits_exactly(term) else term


def _has_few_table_bytes(context: SelectionContext, data: HealthyData) -> bool:
    """Whether a table's term has so little flash that more prototypes detect more than their gains do."""
    schema, flash = context.schema, context.budget.flash
    if (
        not flash
        or data.rare_row_count
        or context.learning
        or schema.capacity
        or not schema.pipeline.is_identity
    ):
        return False  # a rare state needs its low gain; the others have far more code than the gains add
    term = data.create_placeholder(np.flatnonzero(data.deviation)[:1])
    cost = context.with_distance(term).estimate_cost(Forest.create_empty(len(data.center)))
    return flash - cost.flash < MIN_TABLE_BYTES_FOR_GAINS


def _center_scores(selection: Selection, data: HealthyData) -> Selection:
    """Set the offset that gives the median healthy row TYPICAL_SCORE."""
    integer_model, term = selection.integer_model, selection.context.distance
    assert term
    rows = integer_model.schema.ranges.number_type.cast(data.rows[:CENTERING_ROW_COUNT])
    scores = LOG_DISTANCE_GAIN * term.compute_log_distances(term.coding.encode(rows))
    scores -= term.tree_gain * integer_model.compute_sums(rows)
    term = term.replace(offset=TYPICAL_SCORE - int(np.median(scores)))
    return replace(selection, context=selection.context.with_distance(term))
