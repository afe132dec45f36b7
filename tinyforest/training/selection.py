"""From a sample to one detector: its trees, its threshold and its validation metrics."""

from dataclasses import replace

import numpy as np

from tinyforest.codegen.budget import Budget
from tinyforest.codegen.cost import Cost
from tinyforest.codegen.layouts.loadable import LOADABLE_LAYOUT
from tinyforest.common.arrays import Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import FAULT, UNLABELLED
from tinyforest.model.metrics import HEADER_RATES, ScoreDistribution, ValidationMetrics, resolve_threshold
from tinyforest.model.options import SelectionSettings
from tinyforest.model.schema import CategoryModel
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel
from tinyforest.training.combined import estimate_useful_cost, estimate_useful_flash, select_with_distance
from tinyforest.training.context import Selection, SelectionContext, Selector, take_prefix
from tinyforest.training.cross_validation import (
    BLOCK_COUNT,
    assign_time_blocks,
    compute_held_out_scores,
    fit_folds,
    score_sample,
    split_by_time,
    split_forward,
)
from tinyforest.training.curves import measure_detection, measure_flash_curve, measure_tree_ranking
from tinyforest.training.healthy_rows import MAX_FITTED_ROW_COUNT
from tinyforest.training.learning_settings import fit_learning_settings
from tinyforest.training.notes import (
    list_capacity_notes,
    list_detection_notes,
    list_distance_notes,
    list_label_notes,
    list_rate_notes,
)
from tinyforest.training.threshold import NormalScores
from tinyforest.training.time_series import find_correlated_columns
from tinyforest.training.tiws import select_best_prefix

SUFFICIENT_ROWS_PER_PARAMETER = 20
ALWAYS_USEFUL_FLASH = 1024  # bytes
PURGES_PER_BLOCK = 8
ONLY_FAULTS_MESSAGE = "every row is labelled as a fault: add normal or unlabelled rows"


def select_first_trees(context: SelectionContext) -> Selection:
    """Keep the unsupervised forest, truncated only to fit the budget."""
    forest = context.build_unsupervised_forest()
    return Selection(context, take_prefix(forest, context.count_fitting_trees(forest)), lambda: forest)


SELECTORS: dict[str, Selector] = {
    "greedy": select_with_distance,
    "tiws": select_best_prefix,
    "none": select_first_trees,
}


class BudgetTooSmallError(TinyforestError):
    def __init__(self, budget: Budget, minimum_cost: Cost) -> None:
        limits = (
            ("--flash", budget.flash, minimum_cost.flash),
            ("--ram", budget.ram, minimum_cost.ram),
            ("--max-cycles", budget.cycles, minimum_cost.cycles),
        )
        exceeded = [(flag, limit, cost) for flag, limit, cost in limits if limit is not None and limit < cost]
        requested = " ".join(f"{flag} {limit}" for flag, limit, _ in exceeded)
        required = " ".join(f"{flag} {cost}" for flag, _, cost in exceeded)
        super().__init__(f"no useful detector fits {requested}: the smallest that works is {required}")
        self.minimum_cost = minimum_cost


def select_detector(context: SelectionContext, settings: SelectionSettings) -> CategoryModel:
    """Run the selector, cross-validate it and set the threshold. The result has no category value."""
    sample = context.sample
    if (sample.labels == FAULT).all():
        raise TinyforestError(ONLY_FAULTS_MESSAGE)
    method = _resolve_method(context, settings.method)
    selector = SELECTORS[method]
    selection = selector(context)
    if context.budget.optimize == LOADABLE_LAYOUT and (context.schema.capacity or context.has_budget):
        context.budget.check_array_sizes(selection.integer_model)  # no budget changes what a blob can hold
    _require_useful(context, selector, selection)

    integer_model, training_raw = selection.integer_model, score_sample(context, selection)
    if context.learning:
        integer_model = _add_learning_settings(context, integer_model, settings.false_alarms)
    overlap = settings.overlap
    if integer_model.distance:
        context = replace(context, prototypes_per_row=len(integer_model.distance.gains) / len(sample.labels))
        # Purging must leave the folds enough rows. Forward validation purges in full.
        overlap = min(overlap, int(np.ptp(sample.positions)) // (PURGES_PER_BLOCK * BLOCK_COUNT))
    folds = fit_folds(context, selector, split_by_time(sample, overlap, _choose_fold_count(selection)))
    held_out_raw = compute_held_out_scores(selection.context, folds, training_raw)
    normals, later = NormalScores.from_sample(sample, held_out_raw, settings), None
    if integer_model.distance and len(find_correlated_columns(context.inlier_rows)):
        later = _validate_forward(context, selection, selector, settings, training_raw, normals)
    is_valid = (training_raw < INVALID_SCORE) | (training_raw == INVALID_SCORE).all()
    metrics = ValidationMetrics(
        method,
        training_scores=ScoreDistribution.from_scores(training_raw[is_valid], sample.weights[is_valid]),
        normal_scores=ScoreDistribution.from_scores(normals.raw, normals.weights),
    )

    def find_threshold(false_alarm_rate: float) -> int:
        threshold = normals.find_threshold(false_alarm_rate)
        if len(normals.raw) * false_alarm_rate < 1:  # then no training row may alarm either
            in_sample = replace(normals, raw=training_raw[normals.row_indices])
            threshold = max(threshold, in_sample.find_threshold(false_alarm_rate))
        if later:
            threshold = later.raise_threshold(threshold, false_alarm_rate)
        return min(threshold, selection.context.score_limit - 1)

    if settings.threshold is None:
        threshold = find_threshold(settings.false_alarms)
    else:
        threshold = resolve_threshold(settings.threshold, integer_model, metrics)

    # The printed rate is that of the less favourable validation.
    worst = max(filter(None, (normals, later)), key=lambda scores: scores.compute_alarm_rate(threshold))
    blocks = assign_time_blocks(sample)
    metrics = metrics.replace(
        normal_scores=ScoreDistribution.from_scores(worst.raw, worst.weights),
        rate_thresholds=tuple(map(find_threshold, HEADER_RATES)),
        false_alarm_rate=worst.compute_alarm_rate(threshold),
        worst_block_rate=max(each.compute_worst_block_rate(threshold, blocks) for each in (normals, worst)),
        detection=measure_detection(sample, held_out_raw, normals, threshold) if folds else None,
        notes=(
            *list_label_notes(sample, settings, method),
            *list_detection_notes(sample, folds, held_out_raw, threshold),
            *list_rate_notes(normals, later, settings, threshold, selection.context.score_limit),
            *list_capacity_notes(context),
            *(list_distance_notes(context, selection) if method == "greedy" else ()),
        ),
    )
    if folds and settings.compute_curves:
        metrics = metrics.replace(
            flash_curve=measure_flash_curve(context, selection, folds, normals),
            tree_ranking=measure_tree_ranking(context, folds),
        )
    return CategoryModel(
        category=(),
        schema=integer_model.schema,
        forest=integer_model.forest,
        distance=integer_model.distance,
        threshold=threshold,
        metrics=metrics,
    )


def _require_useful(context: SelectionContext, selector: Selector, selection: Selection) -> None:
    """Refuse a budget that `selection` exceeds, or that holds only a few splits of the default selector."""
    flash, fits = context.budget.flash, selection.context.fits_budget(selection.forest)
    useful_flash = 0
    # A window pipeline is planned for its budget, so no one size is the least.
    is_checked = flash is not None and not (
        fits and (flash >= ALWAYS_USEFUL_FLASH or context.schema.pipeline.windowing)
    )
    is_checked &= not context.schema.capacity  # that budget is not the user's to change
    if is_checked and selector is select_with_distance and context.uses_distance_term:
        useful_flash = estimate_useful_flash(context)
    if not fits or (flash or 0) < useful_flash:
        cost = _find_minimum_cost(context, selector, selection)
        raise BudgetTooSmallError(context.budget, replace(cost, flash=max(cost.flash, useful_flash)))


def _choose_fold_count(selection: Selection) -> int:
    """A distance term with few rows per parameter overfits, so its folds must see nearly as many rows."""
    term, row_count = selection.context.distance, len(selection.context.sample.labels)
    # A term is fitted to MAX_FITTED_ROW_COUNT rows at most, so half of a long log is as good as all of it.
    if not term or selection.forest.split_count or row_count >= 2 * MAX_FITTED_ROW_COUNT:
        return 2
    parameter_count = term.prototypes.size + int(np.count_nonzero(term.term_weights))
    return 2 if row_count >= SUFFICIENT_ROWS_PER_PARAMETER * parameter_count else 4


def _add_learning_settings(
    context: SelectionContext, integer_model: IntegerModel, false_alarm_rate: float
) -> IntegerModel:
    if not (integer_model.distance and integer_model.learning):
        if (context.inlier_rows == context.inlier_rows[0]).all():
            raise TinyforestError("--learn-on-device needs a log whose readings vary: check the sensors")
        cost = estimate_useful_cost(context)
        cycles = f" --max-cycles {cost.cycles}" if context.budget.cycles else ""
        trees = ", and more flash for trees" if integer_model.forest.split_count else ""
        raise TinyforestError(
            f"the budget is too small for --learn-on-device: "
            f"give --flash {cost.flash} --ram {cost.ram}{cycles}{trees}"
        )
    learning = fit_learning_settings(integer_model, context.inlier_rows, false_alarm_rate)
    return replace(integer_model, distance=integer_model.distance.replace(learning=learning))


def _validate_forward(
    context: SelectionContext,
    selection: Selection,
    selector: Selector,
    settings: SelectionSettings,
    training_raw: Ints,
    normals: NormalScores,
) -> NormalScores | None:
    """Score the `normals` of the log's second half by detectors that saw only earlier rows."""
    folds = fit_folds(context, selector, split_forward(context.sample, settings.overlap))
    is_later = np.isin(normals.row_indices, np.concatenate([[], *(fold.test_indices for fold in folds)]))
    if not is_later.any():
        return None
    indices, raw = (
        normals.row_indices[is_later],
        compute_held_out_scores(selection.context, folds, training_raw),
    )
    return NormalScores(indices, raw[indices], normals.weights[is_later])


def _resolve_method(context: SelectionContext, requested: str | None) -> str:
    if requested is not None and requested not in SELECTORS:
        raise TinyforestError(f"there is no selector {requested!r}: choose {', '.join(SELECTORS)}")
    if requested and (requested != "tiws" or context.has_both_labels):
        return requested
    return (
        "greedy"
        if context.uses_distance_term or context.has_budget or (context.sample.labels != UNLABELLED).any()
        else "none"
    )


def _find_minimum_cost(context: SelectionContext, selector: Selector, selection: Selection) -> Cost:
    """Return a cost that works as a budget. It is retried, since a larger budget can grow other trees."""
    while True:
        cost, budget = selection.context.estimate_cost(selection.forest), context.budget
        limits = {
            name: max(limit, getattr(cost, name))
            for name in ("flash", "ram", "cycles")
            if (limit := getattr(budget, name)) is not None
        }
        context = replace(context, budget=budget.replace(**limits))
        selection = selector(context)
        if selection.context.fits_budget(selection.forest):
            return cost
