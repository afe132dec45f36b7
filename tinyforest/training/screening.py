"""Decides which sampled readings are trained on and what their range is, and tells the user.

A reservoir keeps every row and is screened for each run, so a later run can reach another decision.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tinyforest.common.arrays import Bools, Floats, FloatType, Rows
from tinyforest.common.units import format_count
from tinyforest.data.batch import FAULT, NORMAL
from tinyforest.data.error_codes import find_error_codes, round_to_single
from tinyforest.data.names import truncate_text
from tinyforest.data.sample import EXTREMA_COUNT, MIN_STATE_ROW_COUNT, Extrema, Sample
from tinyforest.features.column_limits import ColumnLimits

MAX_LISTED_ITEMS = 6
ROWS_PER_RARE_READING = 100  # a rarer state is within the default false-alarm rate, so it may alarm
EXCLUSION_PREFIX = "Left out"  # of the notes that may explain why too few rows remain


@dataclass(frozen=True)
class ScreenedReadings:
    sample: Sample  # its extrema give the training range: with rare normal states and the tolerance
    tolerance: Floats | None  # per column
    sensor_range: Floats | None  # 2 x columns
    excluded_count: int  # rows of the log; estimated if the log is longer than the sample
    notes: tuple[str, ...]
    error_codes: Mapping[int, Floats]  # by column index


def screen_readings(sample: Sample, columns: tuple[str, ...], limits: ColumnLimits) -> ScreenedReadings:
    """Leave error codes and readings outside `--range` out of `sample`, whose columns are `columns`."""
    tolerance, sensor_range = limits.get_tolerance(columns), limits.get_sensor_range(columns)
    names, notes, excluded_count = [truncate_text(name) for name in columns], [], 0
    if sensor_range is not None:
        sample, count, counts = _exclude_rows(sample, sensor_range, {})
        if count:
            items = (f"{name} in {each:,}" for name, each in zip(names, counts, strict=True) if each)
            notes.append(
                f"{EXCLUSION_PREFIX} {format_count(count, 'row')} outside --range: {_join_items(items)}."
            )
        excluded_count += count
    if codes := find_error_codes(sample):
        sample, count, counts = _exclude_rows(sample, None, codes)
        items = (
            f"{names[column]} is {' or '.join(f'{code:.7g}' for code in values)} in {counts[column]:,}"
            for column, values in codes.items()
        )
        notes.append(
            f"{EXCLUSION_PREFIX} {format_count(count, 'row')} with error codes: "
            f"{_join_items(items)}. To keep such rows, label only them as normal."
        )
        excluded_count += count
    if sample.extrema.row_count:
        extrema = include_normal_states(sample)
        notes += _describe_normal_states(sample.extrema, extrema, names)
        sample = replace(sample, extrema=include_tolerance(extrema, tolerance))
        notes += _describe_constant_columns(sample.extrema, names)
    return ScreenedReadings(sample, tolerance, sensor_range, excluded_count, tuple(notes), codes)


def include_normal_states(sample: Sample) -> Extrema:
    """Return the extrema of `sample`, whose robust range holds every state that is labelled normal."""
    normals = Extrema.from_rows(sample.values[sample.labels == NORMAL])
    if normals.row_count < MIN_STATE_ROW_COUNT:
        return sample.extrema
    rank = MIN_STATE_ROW_COUNT - 1
    return sample.extrema.include(normals.lowest[rank], normals.highest[rank])


def include_tolerance(extrema: Extrema, tolerance: Floats | None) -> Extrema:
    """Return `extrema` with a robust range that is wider by each column's `tolerance` on both sides."""
    if tolerance is None:
        return extrema
    low, high = extrema.get_robust_range()
    return extrema.include(low - tolerance, high + tolerance)


def describe_rare_readings(
    sample: Sample, columns: tuple[str, ...], predict: Callable[[Rows], Bools] | None = None
) -> tuple[str, ...]:
    """Return a note on the rare readings in `sample` that lie far from the rest of `columns` and alarm.

    `predict` gives the verdict of each row. Without it, only those out of the valid range are named.
    """
    extrema = sample.extrema
    low, high = extrema.get_robust_range(ROWS_PER_RARE_READING) if predict else extrema.get_robust_range()
    values = np.vstack([extrema.lowest, extrema.highest])
    distances = np.maximum(low - values, values - high)
    is_far, items, example = distances > high - low, [], "COL=VALUE"
    for column in np.flatnonzero(is_far.any(axis=0)):
        rare, name = np.sort(values[is_far[:, column], column]), truncate_text(columns[column])
        is_rare = np.isin(round_to_single(sample.values[:, column]), round_to_single(rare))
        rows = sample.values[is_rare & (sample.labels != FAULT)]
        if predict and len(rows) and predict(rows).mean() < 0.5:
            continue
        text = f"{rare[0]:.7g}" + f" to {rare[-1]:.7g}" * bool(rare[-1] > rare[0])
        items.append(f"{name} is {text} in {format_count(len(rare), 'row')}")
        if low[column] == high[column]:
            example = f"{name}={distances[:, column].max():.7g}"
    if not items:
        return ()
    return (
        f"Rare readings far from the rest will alarm: {_join_items(items)}. If they are normal, "
        f"give --tolerance {example}, or label {MIN_STATE_ROW_COUNT} or more such rows as normal.",
    )


def _exclude_rows(
    sample: Sample, sensor_range: Floats | None, codes: Mapping[int, Floats]
) -> tuple[Sample, int, list[int]]:
    """Return the rest of `sample`, and how many rows of the log are left out, in all and by column."""

    def find_invalid(values: Rows) -> Bools:
        values, is_invalid = round_to_single(values), np.zeros(values.shape, bool)
        if sensor_range is not None:
            low, high = FloatType().cast(sensor_range)
            is_invalid = (values < low) | (values > high)
        for column, column_codes in codes.items():
            is_invalid[:, column] |= np.isin(values[:, column], column_codes)
        return is_invalid

    extrema, is_invalid = sample.extrema, find_invalid(sample.values)
    # A labelled fault stays: it is never learnt as normal, and counts toward the detection rate.
    is_invalid &= (sample.labels != FAULT)[:, None]
    is_excluded = is_invalid.any(axis=1)
    invalid_lowest, invalid_highest = find_invalid(extrema.lowest), find_invalid(extrema.highest)
    # The extrema count rare values exactly, where the sample can only estimate.
    exact_counts = invalid_lowest.sum(axis=0) + invalid_highest.sum(axis=0)
    is_exact = ~(invalid_lowest[-1:] | invalid_highest[-1:]).any(axis=0)
    is_exact &= extrema.row_count > np.count_nonzero(sample.labels != FAULT)
    estimates = sample.weights[is_excluded] @ is_invalid[is_excluded]
    counts = np.where(is_exact, exact_counts, np.rint(estimates)).astype(int)
    count = int(np.clip(round(sample.weights[is_excluded].sum()), counts.max(), counts.sum()))
    if not count:
        return sample, 0, counts.tolist()

    rest = sample.take(np.flatnonzero(~is_excluded))
    clean = Extrema.from_rows(rest.values[rest.labels != FAULT])
    if clean.row_count >= EXTREMA_COUNT and extrema.row_count > np.count_nonzero(sample.labels != FAULT):
        lowest = np.sort(np.where(invalid_lowest, np.inf, extrema.lowest), axis=0)
        highest = -np.sort(np.where(invalid_highest, np.inf, -extrema.highest), axis=0)
        clean = clean.replace(
            lowest=np.minimum(lowest, clean.lowest),
            highest=np.maximum(highest, clean.highest),
            row_count=max(extrema.row_count - count, clean.row_count),
        )
    return replace(rest, extrema=clean), count, counts.tolist()


def _describe_normal_states(without: Extrema, extrema: Extrema, names: list[str]) -> Iterator[str]:
    (min_low, max_high), (low, high) = without.get_valid_range(), extrema.get_robust_range()
    items = [
        f"{names[column]} reaches {high[column] if high[column] > max_high[column] else low[column]:.7g}"
        for column in np.flatnonzero((low < min_low) | (high > max_high))
    ]
    if items:
        yield (
            f"Rare rows far from the rest were learnt as normal, as labelled: {_join_items(items)}. "
            "If they are glitches, give --range COL=LOW:HIGH."
        )


def _describe_constant_columns(extrema: Extrema, names: list[str]) -> Iterator[str]:
    low, high = extrema.lowest[0], extrema.highest[0]
    if len(columns := np.flatnonzero(low == high)):
        items = (f"{names[column]} is always {low[column]:.7g}" for column in columns)
        yield (
            f"Any change in a constant column will alarm: {_join_items(items)}. "
            f"To allow one, give --tolerance {names[columns[0]]}=VALUE."
        )


def _join_items(items: Iterable[str]) -> str:
    listed = list(items)
    omitted_count = len(listed) - MAX_LISTED_ITEMS
    return "; ".join(listed[:MAX_LISTED_ITEMS]) + f"; and {omitted_count:,} more columns" * (
        omitted_count > 0
    )
