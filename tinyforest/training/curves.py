"""Held-out detection metrics, and the curves that the report draws."""

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows, space_indices
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.data.sample import Sample
from tinyforest.distance.term import LOG_DISTANCE_GAIN, compute_log2
from tinyforest.forest.forest import Forest
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.model.metrics import DetectionMetrics, FlashCurve, ScoreDistribution, TreeRanking
from tinyforest.training.boosting_dataset import generate_synthetic_faults
from tinyforest.training.context import (
    Selection,
    SelectionContext,
    compute_compact_tree_values,
    take_prefix,
)
from tinyforest.training.cross_validation import Fold
from tinyforest.training.metrics import ScoreHistogram
from tinyforest.training.threshold import NormalScores
from tinyforest.training.tiws import TreeEvaluator

RECALL_POINT_COUNT, FLASH_POINT_COUNT = 50, 16
MAX_CURVE_ROWS, MAX_RANKED_TREES = 2000, 100
MIN_SYNTHETIC_FAULTS, SYNTHETIC_FAULT_RATIO = 100, 0.05

type LabelledRows = tuple[Rows, Bools, Floats]  # features, is_fault, weights


def measure_detection(
    sample: Sample, raw: Ints, normals: NormalScores, threshold: int
) -> DetectionMetrics | None:
    """Measure the held-out `raw` scores (rows,) against the labels, or return None if no row is a fault."""
    is_fault = sample.labels == FAULT
    if not is_fault.any():
        return None
    histogram = ScoreHistogram.from_scores(raw, is_fault, _get_evaluation_weights(sample, normals))
    precision, recall = histogram.compute_precision_recall()
    points = space_indices(len(recall), RECALL_POINT_COUNT)
    return DetectionMetrics(
        scores=ScoreDistribution.from_scores(raw[is_fault], sample.weights[is_fault]),
        recall=float(np.average(raw[is_fault] > threshold, weights=sample.weights[is_fault])),
        average_precision=histogram.average_precision,
        auroc=histogram.auroc,
        curve_recall=recall[points],
        curve_precision=precision[points],
    )


def measure_flash_curve(
    context: SelectionContext, selection: Selection, folds: list[Fold], normals: NormalScores
) -> FlashCurve:
    """Pair the flash of prefixes of `selection` with the held-out precision of equally long fold prefixes."""
    sample, weights = context.sample, _get_evaluation_weights(context.sample, normals)
    term, extended = selection.context.distance, selection.get_extended_forest()
    if term and term.dimension_count and not selection.forest.split_count:
        unit, counts = "prototypes", _space_counts(len(term.gains), len(term.gains))
        contexts = (context.with_distance(term.take_prototypes(np.arange(count))) for count in counts)
        flash = np.array([each.estimate_cost(extended).flash for each in contexts])
        evaluate = _evaluate_prototypes
    else:
        unit, counts = "trees", _space_counts(extended.tree_count, selection.forest.tree_count)
        flash = _interpolate_flash(selection.context, counts, extended, selection.forest)
        evaluate = _evaluate_trees
    fault_counts = [np.sum(sample.labels[fold.test_indices] == FAULT) for fold in folds]
    if any(fault_counts):
        curves = [evaluate(fold.selection, counts, _get_test_rows(sample, fold, weights)) for fold in folds]
        precision = np.average(curves, axis=0, weights=fault_counts)
    else:
        precision = evaluate(folds[0].selection, counts, _generate_test_rows(context, folds[0]))
    return FlashCurve(not any(fault_counts), counts, flash, precision, unit)


def measure_tree_ranking(context: SelectionContext, folds: list[Fold]) -> TreeRanking | None:
    """Compute the TiWS curves on the first of `folds` that has both labels in training and test rows."""
    for fold in folds:
        train, test = context.take_rows(fold.train_indices), context.take_rows(fold.test_indices)
        if train.has_both_labels and test.has_both_labels:
            forest = train.build_unsupervised_forest()
            integer_model = context.quantize_forest(
                take_prefix(forest, min(forest.tree_count, MAX_RANKED_TREES))
            )
            ranking = TreeEvaluator(integer_model, train.sample).rank_trees()
            shuffled = np.random.default_rng(context.forest_settings.seed).permutation(ranking)
            evaluator = TreeEvaluator(integer_model, test.sample)
            curves = map(evaluator.evaluate_prefixes, (ranking, ranking[::-1], shuffled))
            return TreeRanking(evaluator.evaluate_trees(), *curves)
    return None


def _get_evaluation_weights(sample: Sample, normals: NormalScores) -> Floats:
    """The negatives are the labelled normal rows or, if there are none, the rows of `normals`."""
    if (sample.labels == NORMAL).any():
        return sample.weights * (sample.labels != UNLABELLED)
    weights = sample.weights * (sample.labels == FAULT)
    weights[normals.row_indices] = normals.weights
    return weights


def _interpolate_flash(context: SelectionContext, tree_counts: Ints, extended: Forest, final: Forest) -> Ints:
    """Estimate the flash of `final` and of three prefixes, and interpolate by node count between them."""
    prefixes = {
        count: take_prefix(extended, count) for count in (1, 1 + final.tree_count // 8, extended.tree_count)
    }
    anchor_counts, forests = zip(*sorted((prefixes | {final.tree_count: final}).items()), strict=True)
    flash = [context.estimate_cost(forest).flash for forest in forests]
    node_counts = extended.topology.node_counts.cumsum()
    anchors = node_counts[np.array(anchor_counts) - 1]
    return np.interp(node_counts[tree_counts - 1], anchors, flash).round().astype(np.int64)


def _get_test_rows(sample: Sample, fold: Fold, weights: Floats) -> LabelledRows:
    indices = fold.test_indices[weights[fold.test_indices] > 0]
    return sample.values[indices], sample.labels[indices] == FAULT, weights[indices]


def _generate_test_rows(context: SelectionContext, fold: Fold) -> LabelledRows:
    normals = context.sample.values[fold.test_indices[space_indices(len(fold.test_indices), MAX_CURVE_ROWS)]]
    fault_count = max(MIN_SYNTHETIC_FAULTS, len(normals) // 4)
    rng = np.random.default_rng([context.forest_settings.seed, 1])
    faults = context.schema.ranges.number_type.cast(
        generate_synthetic_faults(normals, normals, fault_count, rng)
    )
    is_fault = np.repeat([False, True], [len(normals), fault_count])
    weights = np.where(is_fault, SYNTHETIC_FAULT_RATIO * len(normals) / fault_count, 1)
    return np.vstack([normals, faults]), is_fault, weights


def _evaluate_trees(selection: Selection, counts: Ints, test: LabelledRows) -> Floats:
    integer_model, rows = selection.context.quantize_forest(selection.get_extended_forest()), test[0]
    path_lengths, is_outside = (
        compute_compact_tree_values(integer_model, rows),
        _find_outside(selection, rows),
    )
    base, gain = np.zeros(len(rows), np.int64), 1
    if term := integer_model.distance:
        base, gain = LOG_DISTANCE_GAIN * term.compute_log_distances(term.coding.encode(rows)), term.tree_gain
    scores = (base - gain * path_lengths[:count].sum(axis=0) for count in counts)
    return np.array([_compute_average_precision(score, is_outside, test) for score in scores])


def _evaluate_prototypes(selection: Selection, counts: Ints, test: LabelledRows) -> Floats:
    term, rows = selection.context.distance, test[0]
    if not (term and term.dimension_count):
        return _evaluate_trees(selection, np.full_like(counts, selection.forest.tree_count), test)
    whitened = term.whiten(term.coding.encode(rows).clip(term.coding.low, term.coding.high))
    distances, is_outside = term.compute_prototype_distances(whitened), _find_outside(selection, rows)
    scores = (compute_log2(distances[:, :count].min(axis=1).astype(np.int64)) for count in counts)
    return np.array([_compute_average_precision(score, is_outside, test) for score in scores])


def _find_outside(selection: Selection, rows: Rows) -> Bools:
    """The rows that alarm whatever the trees and prototypes say."""
    return compute_raw_scores(selection.integer_model, rows) >= selection.context.score_limit


def _compute_average_precision(scores: Ints, is_outside: Bools, test: LabelledRows) -> float:
    ranked = np.where(is_outside, scores.max(initial=0) + 1, scores)
    return ScoreHistogram.from_scores(ranked, *test[1:]).average_precision


def _space_counts(max_count: int, selected_count: int) -> Ints:
    return np.union1d(np.geomspace(1, max_count, FLASH_POINT_COUNT).round().astype(np.int64), selected_count)
