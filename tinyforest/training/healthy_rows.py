"""Picks the rows that the distance term is fitted to. A fault among them would get its own prototype."""

import numpy as np

from tinyforest.common.arrays import EPSILON, Bools, Floats, Ints
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.data.sample import MIN_STATE_ROW_COUNT
from tinyforest.distance.clustering import compute_squared_distances
from tinyforest.distance.fitting import HealthyData
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.training.boosting_dataset import estimate_coverage
from tinyforest.training.context import SelectionContext
from tinyforest.training.time_series import compute_correlation_times, estimate_drift

MAX_FITTED_ROW_COUNT, MAX_RARE_ROW_COUNT, MAX_REFERENCE_COUNT = 4000, 200, 500
MIN_NORMAL_COUNT = 20  # labelled normal rows that can stand for the class
REFERENCES_PER_FAULT = 5
MIN_TRIM_FRACTION, MAX_TRIM_FRACTION = 0.03, 0.5
SPOT_CHECKED_TRIM_FRACTION, SPOT_CHECK_DISTANCE = 0.3, 20  # the latter in rows
MAX_CORRELATION_TIME = 4  # rows; a longer one may come from long stays in a few states, which need prototypes
MAX_RARE_FRACTION = 0.01  # a more frequent state raises the threshold if it has no prototype
TOLERANCE_DEVIATION = 2  # tolerances per deviation, so that a tolerated change hardly adds to a distance
MAX_DRIFT_MARGIN = 1  # spans that a slow feature's range gains; it already reaches one beyond the rows


def collect_healthy_data(context: SelectionContext, rng: np.random.Generator) -> HealthyData:
    """Return the rows of `context` that are probably healthy, their expected drift and their range."""
    sample, ranges = context.sample, context.schema.ranges
    is_inlier = context.valid_mask & (sample.labels != FAULT)
    is_rare = _find_rare_normals(context, is_inlier)  # added below, since a subsample can miss them
    indices = np.flatnonzero(is_inlier & sample.uniform_mask & ~is_rare)
    indices = indices if len(indices) else np.flatnonzero(is_inlier)
    indices = np.sort(rng.permutation(indices)[: 2 * MAX_FITTED_ROW_COUNT])
    indices = indices[~_find_suspects(context, indices, rng)]
    ordered = sample.values[indices].astype(np.float64)
    rows = ordered[rng.permutation(len(ordered))[:MAX_FITTED_ROW_COUNT]]

    # The rows' own scatter, magnified, stands for the drift: columns that move together go on doing so.
    sources, times = context.source_features, compute_correlation_times(ordered)
    noise = ((rows - rows.mean(axis=0)) * estimate_drift(ordered, times)).take(sources, axis=1)
    margin = np.minimum(noise.std(axis=0), MAX_DRIFT_MARGIN * (ranges.high - ranges.low) / 3)
    jitter = context.tolerances
    if ranges.tolerance is not None:  # a wider jitter of every band's gain would hide weak faults
        jitter = np.maximum(jitter, TOLERANCE_DEVIATION * ranges.tolerance)
    noise += jitter[sources] * rng.choice([-1, 1], noise.shape)
    max_time = MAX_CORRELATION_TIME + 2 * (context.schema.pipeline.settings.smooth or 0)  # that of an average
    time = min(times.mean() * len(rows) / len(ordered), max_time)
    rare_rows = rng.permutation(sample.values[is_rare])[:MAX_RARE_ROW_COUNT]
    low, high = ranges.low - margin, ranges.high + margin
    is_spectral = bool((windowing := context.schema.pipeline.windowing) and windowing.spectrum)
    return HealthyData(
        np.vstack([rows, rare_rows]), noise, low, high, max(time, 1), len(rare_rows), is_spectral
    )


def _find_rare_normals(context: SelectionContext, is_inlier: Bools) -> Bools:
    """Return which sample rows are labelled normal, and form a state more than a span from the usual rows."""
    values, is_normal = context.sample.values, is_inlier & (context.sample.labels == NORMAL)
    if np.count_nonzero(is_normal) < MIN_STATE_ROW_COUNT:
        return np.zeros(len(values), bool)
    rows = values[is_inlier].astype(np.float64)
    low, high = np.quantile(rows, [MAX_RARE_FRACTION, 1 - MAX_RARE_FRACTION], axis=0)
    while True:  # a tail without a gap belongs to the usual rows
        is_below, is_above = rows < 2 * low - high, rows > 2 * high - low
        near = np.where(is_below | is_above, low, rows)
        if (near >= low).all() and (near <= high).all():
            break
        low, high = np.minimum(low, near.min(axis=0)), np.maximum(high, near.max(axis=0))
    is_far = np.hstack([is_below, is_above])[is_normal[is_inlier]]
    is_normal[is_normal] = is_far[:, is_far.sum(axis=0) >= MIN_STATE_ROW_COUNT].any(axis=1)
    return is_normal


def _find_suspects(context: SelectionContext, indices: Ints, rng: np.random.Generator) -> Bools:
    """Return which of the sample rows at `indices` are unlabelled and probably faults."""
    sample, fraction = context.sample, context.contamination or 0.0
    is_unlabelled = sample.labels[indices] == UNLABELLED
    faults, normals = (
        sample.values[rng.permutation(np.flatnonzero(sample.labels == label))[:MAX_REFERENCE_COUNT]]
        for label in (FAULT, NORMAL)
    )
    is_suspect = np.zeros(len(indices), bool)
    if not (is_unlabelled.any() and (fraction or len(faults))):
        return is_suspect
    rows = sample.values[indices]
    center, scale = rows.mean(axis=0, dtype=np.float64), 1 / (rows.std(axis=0, dtype=np.float64) + EPSILON)

    def measure_distances(references: Floats) -> Floats:
        return compute_squared_distances((rows - center) * scale, (references - center) * scale).min(axis=1)

    normal_count = len(normals)
    has_normals = normal_count >= MIN_NORMAL_COUNT
    if not has_normals:  # then a few rows of the log stand in: so few that hardly any is a fault
        count = np.clip(REFERENCES_PER_FAULT * len(faults), MIN_NORMAL_COUNT, MAX_REFERENCE_COUNT)
        normals = rng.permutation(rows)[: min(int(count), 1 + len(rows) // REFERENCES_PER_FAULT)]
    normal_distances = measure_distances(normals)
    if len(faults):
        is_suspect = measure_distances(faults) < normal_distances
        if context.contamination is None:  # the log holds faults, and perhaps kinds that nobody labelled
            fraction = MIN_TRIM_FRACTION + float(np.mean(is_suspect))
    outlier_scores = (
        normal_distances if has_normals else compute_raw_scores(context.build_reference_model(), rows)
    )
    fractions = np.array([fraction, fraction + SPOT_CHECKED_TRIM_FRACTION * estimate_coverage(normal_count)])
    cutoffs = np.quantile(outlier_scores[is_unlabelled], 1 - fractions.clip(max=MAX_TRIM_FRACTION))
    # Where normal labels are scattered among the rows, they show every normal state, so more can be trimmed.
    is_spot_checked = has_normals & _is_near(sample.labels[indices] == NORMAL) & (len(faults) > 0)
    is_suspect = (is_suspect | (outlier_scores > cutoffs[is_spot_checked.astype(int)])) & is_unlabelled
    return is_suspect & ~is_suspect.all()


def _is_near(is_marked: Bools) -> Bools:
    """Return which rows have a marked row within SPOT_CHECK_DISTANCE rows, both before and after them."""
    counts, indices = np.append(0, is_marked.cumsum()), np.arange(len(is_marked))
    starts, ends = (
        (indices - SPOT_CHECK_DISTANCE).clip(0),
        (indices + SPOT_CHECK_DISTANCE).clip(max=len(indices)),
    )
    return (counts[indices] > counts[starts]) & (counts[ends] > counts[indices])
