"""Tests whether a batch has drifted from a model's training rows. docs/fleets.md defines the test."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import FAULT, Batch
from tinyforest.data.sample import Sample
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.inference.routing import route_batches
from tinyforest.model.schema import CategoryModel, Model, format_category
from tinyforest.quantization.alarm_limits import find_range_alarms
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.training.sampling import sample_categories
from tinyforest.training.time_series import (
    VALUES_PER_CHUNK,
    compute_correlation_times,
    compute_first_autocorrelations,
)

TAIL_FRACTION = 0.2
SIGNIFICANCE_LEVEL = 0.01  # family-wise; the actual rate stays under 5% where the variances are inexact
MIN_ROW_COUNT = 20
AUTOCORRELATION_Z_THRESHOLD = 2
SHORT_LOG_BIAS = 6


@dataclass(frozen=True)
class ColumnShift:
    column: str
    direction: str  # up, down, wider or narrower


@dataclass(frozen=True)
class Drift:
    category: str
    rows: int
    verdict: str  # moved, steady, too few rows, or unknown
    high_share: float | None = None  # of the batch, above the training rows' 80th percentile of scores
    expected_share: float | None = None
    columns: tuple[ColumnShift, ...] = ()
    broken_rows: int = 0
    idle_rows: int = 0


def measure_drift(model: Model, batches: Iterable[Batch]) -> list[Drift]:
    """The drift of each category in `batches` (readings) from the reservoir that `model` stores for it."""
    if not all(entry.reservoir for entry in model.categories):
        raise TinyforestError(
            "drift needs the training rows, which imports and exports lack: use train's model"
        )
    reservoirs = sample_categories(route_batches(batches, model.options, model.pipelines), model.options)
    if not any(each.received_count for each in reservoirs.values()):
        unit = "whole window" if model.options.window else "rows"
        raise TinyforestError(f"the batch has no {unit} to compare: check the file, and what writes it")
    results = []
    for category, reservoir in reservoirs.items():
        entry = model.by_category.get(category)
        if isinstance(entry, CategoryModel) and entry.reservoir:
            drift = _compare_samples(entry, entry.reservoir.to_sample(), reservoir.to_sample())
            if reservoir.rows_left_out > max(reservoir.rows_seen, MIN_ROW_COUNT):
                drift = replace(drift, verdict="moved")
        else:
            drift = Drift(format_category(category), reservoir.rows_seen, "unknown")
        results.append(replace(drift, broken_rows=reservoir.rows_left_out, idle_rows=reservoir.rows_idle))
    return results


def _compare_samples(category_model: CategoryModel, training: Sample, batch: Sample) -> Drift:
    """Compare tail fractions: the score's upper tail, then each feature's upper tail, then each lower one."""
    integer_model, category = category_model.integer_model, format_category(category_model.category)
    row_count = round(batch.weights.sum())
    old, new = _score_normal_rows(integer_model, training), _score_normal_rows(integer_model, batch)
    if min(len(old), len(new)) < MIN_ROW_COUNT:
        return Drift(category, row_count, "too few rows")

    low, high = np.quantile(old, [TAIL_FRACTION, 1 - TAIL_FRACTION], axis=0, method="nearest")
    old_tails, new_tails = (np.hstack([values > high, values[:, 1:] < low[1:]]) for values in (old, new))
    if metrics := category_model.metrics:  # trees score their training rows lower than held-out ones
        new_tails[:, 0] &= new[:, 0] > metrics.normal_scores.get_quantile(1 - TAIL_FRACTION)
    variance = _estimate_variance(old, new, training.weights.sum(), row_count)
    critical_z = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / new_tails.shape[1] / 2)
    margins = np.sqrt(np.append(variance, variance[1:])) * critical_z
    effects = (
        _transform_fractions(new_tails) - _transform_fractions(old_tails)
    ) / margins  # 1 is significant
    # A feature that is mostly outside its alarm limits has moved, however autocorrelated the log is.
    chunks = np.array_split(new[:, 1:], 1 + new.size // VALUES_PER_CHUNK)
    outside_counts = sum(find_range_alarms(integer_model, chunk).sum(axis=0) for chunk in chunks)
    is_outside = np.append(False, outside_counts > len(new) / 2)
    signs = np.sign(effects) * ((abs(effects) > 1) | np.append(is_outside, is_outside[1:]) & (effects > 0))

    feature_signs, feature_effects = signs[1:].reshape(2, -1).T, abs(effects[1:]).reshape(2, -1).max(axis=0)
    shifts = tuple(
        ColumnShift(integer_model.schema.ranges.names[feature], _describe_direction(*feature_signs[feature]))
        for feature in np.argsort(-feature_effects, kind="stable")
        if feature_signs[feature].any()
    )
    lacks_power = (np.pi - _transform_fractions(old_tails) < margins).all()  # a batch all in one tail passes
    verdict = "moved" if shifts or signs[0] > 0 else "too few rows" if lacks_power else "steady"
    return Drift(category, row_count, verdict, new_tails[:, 0].mean(), old_tails[:, 0].mean(), shifts)


def _score_normal_rows(integer_model: IntegerModel, sample: Sample) -> Rows:
    """The raw score, then the features, of each uniformly sampled row that is not a labelled fault."""
    values = sample.values[sample.uniform_mask & (sample.labels != FAULT)]
    rows = integer_model.schema.ranges.number_type.cast(values)
    columns = np.empty((1 + rows.shape[1], len(rows)))  # contiguous, since each is sorted
    columns[0], columns[1:] = compute_raw_scores(integer_model, rows), rows.T
    return columns.T


def _describe_direction(upper_tail_sign: float, lower_tail_sign: float) -> str:
    if upper_tail_sign == lower_tail_sign:
        return "wider" if upper_tail_sign > 0 else "narrower"
    return "up" if upper_tail_sign > lower_tail_sign else "down"


def _transform_fractions(flags: Bools) -> Floats:
    """The arcsine transform of each column's true fraction: its variance is 1/n for n independent rows."""
    return 2 * np.arcsin(np.sqrt((flags.sum(axis=0) + 3 / 8) / (len(flags) + 3 / 4)))


def _estimate_variance(old: Rows, new: Rows, old_population: float, new_population: float) -> Floats:
    """Each column's variance of the difference in transformed fractions, inflated for autocorrelation."""
    old_inflation = compute_correlation_times(_rank_columns(old), AUTOCORRELATION_Z_THRESHOLD) - 1
    old_inflation /= np.maximum(
        1 - SHORT_LOG_BIAS * old_inflation / len(old), 1e-3
    )  # short logs understate it
    # Only lag 1 of the batch is used, so that a step inside it is not mistaken for autocorrelation.
    correlations = compute_first_autocorrelations(_rank_columns(new))
    correlations[correlations <= AUTOCORRELATION_Z_THRESHOLD / np.sqrt(len(new))] = 0
    new_inflation = 2 * correlations / (1 - correlations)
    inflation = np.maximum(
        old_inflation * old_population / len(old), new_inflation * new_population / len(new)
    )
    inflation[0] = inflation.max()
    return 1 / len(old) + 1 / len(new) + inflation * (1 / old_population + 1 / new_population)


def _rank_columns(values: Rows) -> Rows:
    """For each of `values` (rows, columns), how many in its column are lower."""
    ranks, indices = np.empty(values.shape, np.int32, order="F"), np.arange(len(values))
    for column, column_ranks in zip(values.T, ranks.T, strict=True):
        order = column.argsort()
        ordered = column[order]
        is_new_value = np.append(True, ordered[1:] != ordered[:-1])
        column_ranks[order] = np.maximum.accumulate(indices * is_new_value)
    return ranks
