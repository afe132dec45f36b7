"""Column roles: tells readings from text, and from clocks, counters and running totals."""

from dataclasses import dataclass

import numpy as np

from tinyforest.common.errors import TinyforestError
from tinyforest.data.clock_columns import (
    HeadColumn,
    find_time_formats,
    is_calendar_period,
    is_never_falling,
    is_running_total,
    list_head_columns,
)
from tinyforest.data.names import ColumnIndex, fold_name
from tinyforest.data.options import ReadOptions
from tinyforest.data.rejected_columns import RejectedColumns
from tinyforest.data.source import Source

LABEL_NAMES = {"label", "fault", "anomaly", "class", "target"}


@dataclass(frozen=True)
class ColumnRoles:
    readings: tuple[str, ...]
    clocks: tuple[str, ...]  # with counters and running totals
    notes: tuple[str, ...]
    empty: tuple[str, ...] = ()  # left out, since they have no values


def detect_roles(source: Source, options: ReadOptions) -> ColumnRoles:
    """Classify each column of `source` that has no role in `options` as a reading or a clock; reject text."""
    column_index = ColumnIndex(source.name, source.names)
    kept_indices = {*column_index.require_columns(options.keep)}
    columns = list_head_columns(
        source,
        column_index.find_other_columns(options.excluded_columns),
        column_index.require_columns(options.categories),
    )
    time_formats = find_time_formats([column for column in columns if column.index not in kept_indices])
    rejected = RejectedColumns(source.name, columns[0].head if columns else source.read_head())
    readings, clocks, notes = [], [], []
    for column in columns:
        name = column.name
        if column.index in kept_indices:
            readings.append(name)
        elif column.index in source.time_columns or column.has_datetimes:
            clocks.append(name)
            notes.append(f"Column {name} holds times, so it is treated as an id.")
        elif kind := _describe_clock(column, column.index in time_formats):
            clocks.append(name)
            notes.append(
                f"Column {name} looks like {kind}, so it is treated as an id; "
                "give it to --keep if it is a reading."
            )
        elif rejected.check_column(
            name, column.head.numbers[column.index], column.text_cells, column.is_text
        ):
            readings.append(name)
            notes += _get_warnings(column, options)
    notes += rejected.report_columns()
    if not readings:
        hint = f"give {clocks[-1]} to --keep if it is one" if clocks else "check --separator and --ignore"
        raise TinyforestError(f"{source.name} has no column of readings: {hint}")
    return ColumnRoles(tuple(readings), tuple(clocks), tuple(notes), tuple(rejected.empty))


def _describe_clock(column: HeadColumn, has_time_format: bool) -> str | None:
    if has_time_format or is_calendar_period(column):
        return "a clock or a counter"
    return "a running total" if not column.is_text and is_running_total(column) else None


def _get_warnings(column: HeadColumn, options: ReadOptions) -> list[str]:
    name = column.name
    if (
        not options.label
        and fold_name(name).rstrip("?") in LABEL_NAMES
        and np.isin(column.values, (0, 1)).all()
    ):
        return [f"Column {name} is used as a reading; if it marks faults, give it to --label."]
    if is_never_falling(column):
        trend = "rises on every row" if column.steps.all() else "rises and never falls"
        return [f"Column {name} {trend}; if it is a clock or a running total, give it to --id."]
    return []
