"""Cross-validation in blocks of time, and forward in time.

The final detector uses all rows. The selector runs again with blocks of time held out, and the scores of the
held-out rows estimate how it will score new rows.
"""

from dataclasses import dataclass

import numpy as np

from tinyforest.common import progress
from tinyforest.common.arrays import Floats, Ints
from tinyforest.data.batch import FAULT
from tinyforest.data.sample import Sample
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.training.context import (
    Selection,
    SelectionContext,
    Selector,
)

BLOCK_COUNT = 12
MIN_TRAINING_ROWS = 4


@dataclass(frozen=True)
class Fold:
    train_indices: Ints
    test_indices: Ints
    selection: Selection


def assign_time_blocks(sample: Sample) -> Ints:
    """Return each row's block index. Inliers are divided equally, without counting the faults."""

    def divide_weight(weights: Floats) -> Ints:
        return ((weights.cumsum() - weights) * BLOCK_COUNT / weights.sum()).astype(np.int64)

    is_fault = sample.labels == FAULT
    return np.where(is_fault, divide_weight(sample.weights), divide_weight(sample.weights * ~is_fault))


def split_by_time(sample: Sample, overlap: int, min_fold_count: int = 2) -> list[tuple[Ints, Ints]]:
    """Return each fold's training and test indices, or no folds if `sample` has too few rows.

    Training rows within `overlap` positions of a test row are purged.
    """
    blocks = assign_time_blocks(sample)
    fault_counts = np.bincount(blocks, sample.labels == FAULT, BLOCK_COUNT)
    # Labelled faults are scarce, so each fold trains on more.
    fold_count = max(min_fold_count, 3 if fault_counts.any() else 2)
    fold_of_row = (np.argsort(np.argsort(-fault_counts, kind="stable")) % fold_count)[blocks]
    splits = []
    for fold in np.unique(fold_of_row):
        is_test = fold_of_row == fold
        test_positions = sample.positions[is_test]
        first_overlapping = np.searchsorted(test_positions, sample.positions - overlap)
        is_train = first_overlapping == np.searchsorted(test_positions, sample.positions + overlap + 1)
        if (sample.uniform_mask & (sample.labels != FAULT))[is_train].sum() < MIN_TRAINING_ROWS:
            return []
        splits.append((np.flatnonzero(is_train), np.flatnonzero(is_test)))
    return splits


def split_forward(sample: Sample, overlap: int) -> list[tuple[Ints, Ints]]:
    """Return folds that train on the start of the log and test on what follows: its last two quarters."""
    quarters, splits = assign_time_blocks(sample) * 4 // BLOCK_COUNT, []
    for quarter in (2, 3):
        if len(test := np.flatnonzero(quarters == quarter)):
            train = np.flatnonzero(sample.positions < sample.positions[test[0]] - overlap)
            if (sample.uniform_mask & (sample.labels != FAULT))[train].sum() >= MIN_TRAINING_ROWS:
                splits.append((train, test))
    return splits


def fit_folds(context: SelectionContext, selector: Selector, splits: list[tuple[Ints, Ints]]) -> list[Fold]:
    """Run `selector` on the training rows of each of `splits`."""
    folds = []
    with progress.track_task("Measuring on held-out rows", len(splits)) as advance:
        for train_indices, test_indices in splits:
            folds.append(Fold(train_indices, test_indices, selector(context.take_rows(train_indices))))
            advance(1)
    return folds


def score_sample(context: SelectionContext, selection: Selection) -> Ints:
    """Return the raw score of each sample row, at its worst over a change of the tolerance either way."""
    integer_model, rows, tolerances = selection.integer_model, context.sample.values, context.tolerances
    variants = (rows, rows - tolerances, rows + tolerances) if tolerances.any() else (rows,)
    return np.max([compute_raw_scores(integer_model, variant) for variant in variants], axis=0)


def compute_held_out_scores(context: SelectionContext, folds: list[Fold], final_raw: Ints) -> Ints:
    """Return each row's out-of-fold raw score, on the scale of the final trees' scores `final_raw` (rows,).

    The scales are quantile-matched on the fold's training rows, which preserves any gap between training
    and test scores from overfitting or drift.
    """
    held_out, limit = final_raw.copy(), context.score_limit
    # Small forests produce many ties. Dithering spreads a tied group over the ranks that it covers.
    dither = np.random.default_rng(context.forest_settings.seed).random(len(final_raw)) / 2
    for fold in folds:
        raw = score_sample(context, fold.selection)
        valid = fold.train_indices[np.maximum(raw, final_raw)[fold.train_indices] < limit]
        if len(valid):
            source, target = np.sort(raw[valid] + dither[valid]), np.sort(final_raw[valid])
            test = (raw + dither)[fold.test_indices]
            matched = np.interp(test, source, target) + test - test.clip(source[0], source[-1])
            held_out[fold.test_indices] = np.rint(matched).clip(0, limit - 1)
    return np.where(final_raw >= limit, final_raw, held_out)
