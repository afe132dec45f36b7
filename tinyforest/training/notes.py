"""The notes that training prints about a detector's labels, false-alarm rate and budget."""

import numpy as np

from tinyforest.common.arrays import Ints
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.data.names import format_names
from tinyforest.data.sample import Sample
from tinyforest.model.metrics import MIN_EXPECTED_ALARM_COUNT
from tinyforest.model.options import SelectionSettings
from tinyforest.training.combined import FLASH_PER_DIMENSION, estimate_useful_cost, limit_dimension_count
from tinyforest.training.context import Selection, SelectionContext
from tinyforest.training.cross_validation import Fold
from tinyforest.training.threshold import NormalScores
from tinyforest.training.time_series import estimate_drift

MAX_DRIFT_ROW_COUNT = 4000
MAX_MISLABELLED_FRACTION = 0.15  # if more normal rows look like faults, the classes just overlap


def list_label_notes(sample: Sample, settings: SelectionSettings, method: str) -> list[str]:
    """Say how the labels of `sample` were used by the selector `method`."""
    has_faults, has_normals, has_unlabelled = (
        label in sample.labels for label in (FAULT, NORMAL, UNLABELLED)
    )
    notes = []
    if settings.method not in (None, method):
        notes.append(f"{settings.method} needs labelled faults and normal rows, so {method} was used.")
    if has_normals and not has_faults:
        notes.append("No row is labelled as a fault, so detection could not be measured.")
    if has_faults and not has_normals:
        notes.append("Only faults are labelled.")
    uses_default_threshold = settings.threshold is None and settings.contamination is None
    if has_unlabelled and not has_faults and uses_default_threshold:
        notes.append("Unlabelled rows were taken as normal: if some are faults, give --contamination.")
    return notes


def list_detection_notes(sample: Sample, folds: list[Fold], raw: Ints, threshold: int) -> list[str]:
    """Say what limits the detection that was measured from the held-out `raw` scores (rows,)."""
    is_fault = sample.labels == FAULT
    if is_fault.sum() == 1:
        return ["Only one row is labelled as a fault: label more to measure detection."]
    if is_fault.any() and not all(is_fault[fold.train_indices].any() for fold in folds):
        return [
            "The labelled faults lie in one time block, so a fold was trained without them and detection "
            "may be underestimated: evaluate on another log."
        ]
    is_normal = sample.labels == NORMAL
    if not (is_fault.any() and is_normal.any()) or (level := np.quantile(raw[is_fault], 0.25)) > threshold:
        return []
    count = sample.weights[is_normal & (raw >= level)].sum()
    if not 0 < count <= MAX_MISLABELLED_FRACTION * sample.weights[is_normal].sum():
        return []
    return [
        f"{round(count):,} rows labelled normal look like the labelled faults, and raise the threshold. "
        "If they are faults too, label them so, or leave the label empty in every unchecked row."
    ]


def list_rate_notes(
    normals: NormalScores,
    later: NormalScores | None,
    settings: SelectionSettings,
    threshold: int,
    score_limit: int,
) -> list[str]:
    """Say why the false-alarm rate may not hold. A raw score of `score_limit` or more is out of range."""
    if settings.threshold is not None:
        return []
    rate, row_count, notes = settings.false_alarms, len(normals.raw), []
    if row_count * rate < MIN_EXPECTED_ALARM_COUNT:
        notes.append(
            f"{row_count:,} normal rows are too few to support a false-alarm rate of {100 * rate:.3g}%: "
            f"it may be as high as {min(100, 100 * (rate + MIN_EXPECTED_ALARM_COUNT / row_count)):.3g}%. "
            "Give more of them."
        )
    if (invalid_rate := normals.compute_alarm_rate(score_limit - 1)) > rate:
        notes.append(
            f"The range checks alone reject {100 * invalid_rate:.3g}% of the normal rows: look for glitches."
        )
    elif later and (later_rate := later.compute_alarm_rate(threshold)) > 2 * rate + 1 / len(later.raw):
        notes.append(
            f"The end of the log differs from its start: {100 * later_rate:.3g}% of the later rows alarm "
            "under a detector trained on the earlier ones. Record until the log holds every normal state."
        )
    return notes


def list_distance_notes(context: SelectionContext, selection: Selection) -> list[str]:
    """Name the slow features, or say what the budget of `context` left out of `selection`."""
    if not context.uses_distance_term:
        return []
    term, names, notes = selection.context.distance, context.schema.ranges.names, []
    if not term:
        return [
            "The budget is too small for the distance term, so this is a pure forest, which misses far more: "
            f"allow {estimate_useful_cost(context).flash:,} B of flash, and enough RAM and cycles."
        ]
    varying = np.flatnonzero((context.inlier_rows != context.inlier_rows[0]).any(axis=0))
    unwatched = [names[index] for index in np.setdiff1d(varying, term.used_features)]
    if unwatched and limit_dimension_count(context) == term.dimension_count:
        notes.append(
            f"The distance term watches {len(varying) - len(unwatched)} of {len(varying)} columns, to keep "
            f"verdicts fast: a new kind of fault in {format_names(unwatched)} alone must be large to alarm. "
            f"Give --flash {FLASH_PER_DIMENSION * len(varying)} to watch them all."
        )
    sample = context.sample
    indices = np.flatnonzero(context.valid_mask & sample.uniform_mask & (sample.labels != FAULT))
    # Only a column that varies over a large part of the log is named, and decimation preserves that.
    rows = sample.values[indices[:: 1 + len(indices) // MAX_DRIFT_ROW_COUNT]]
    slow = np.intersect1d(np.flatnonzero(estimate_drift(rows) >= 1), context.source_features)
    if len(slow := np.intersect1d(slow, selection.integer_model.computed_features)):
        notes.append(
            f"The log is too short to show the range of {format_names([names[index] for index in slow])}: "
            "only a large change there will alarm. Record for longer to detect a smaller one."
        )
    return notes


def list_capacity_notes(context: SelectionContext) -> list[str]:
    """Say when the firmware of --compatible-with cannot use the labelled faults of `context`."""
    capacity = context.schema.capacity
    if capacity and not capacity.has_trees and FAULT in context.sample.labels:
        return [
            "The --compatible-with firmware has no code for trees, so labelled faults are only left out: "
            "train with --loadable and flash that to learn from them."
        ]
    return []
