"""Opens any input (files, standard input, arrays, data frames) as batches of named readings."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tinyforest.common.arrays import Labels, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import UNLABELLED, Batch, check_label_count, parse_label_array
from tinyforest.data.names import check_column_count, format_names, generate_names
from tinyforest.data.options import ReadOptions

ARRAY_BATCH_CELLS = 1 << 22


class Table(Protocol):
    columns: tuple[str, ...]  # the readings, in the order of `Batch.values`
    ids: tuple[str, ...]  # those given and those detected that the input has
    file_column: str | None  # the id that holds the file name, for several files or a directory
    options: ReadOptions  # with what was detected: a model saves these, to read later logs alike

    @property
    def notes(self) -> list[str]:
        """Sentences for the user, complete after reading."""

    def iter_batches(self) -> Iterator[Batch]:
        """Yield every row, in order. An unusable row has NaN among its values."""


@contextmanager
def open_table(
    sources: Any,
    options: ReadOptions,
    columns: Sequence[str] | None = None,
    echo: Sequence[str] = (),
    *,
    labels: Any = None,
    read_labels: bool = True,
    repeatable: bool = False,
    by_position: bool = False,
    require_categories: bool = True,
) -> Iterator[Table]:
    """Open files and directories ("-" is standard input), or one array, data frame or Arrow table.

    `columns` are the readings that a model needs. They are found by name, and with `by_position`
    by their order where the names are not there. Without them, the first source decides.
    `echo` names more columns for `Batch.text`. `labels`, one for each row, replaces the label column.
    `repeatable` lets `iter_batches` be called again even on a pipe.
    Without `require_categories`, a missing category column counts as empty.
    """
    parsed_labels = None if labels is None else parse_label_array(labels)
    columns = tuple(columns or ())
    data = _normalize_input(sources, columns)
    needs_labels = read_labels and parsed_labels is None
    label_from_path = needs_labels and options.label_from_path
    if label_from_path and not isinstance(data, list):
        raise TinyforestError("label_from_path needs files or directories: give labels for data in memory")
    if options.buffer_per_line and not isinstance(data, list):
        raise TinyforestError(
            "buffer_per_line describes files: reshape data in memory to samples by channels, and give window"
        )
    if isinstance(data, np.ndarray):
        names = _get_array_names(data, options, columns)
        if data.dtype.kind in "biuf" and not echo and _are_all_readings(names, options, columns):
            yield ArrayTable(data, names, options, parsed_labels)
            return
        data = dict(zip(names, data.T, strict=True))

    # This imports pyarrow, which plain arrays do not need.
    from tinyforest.data.inputs import create_inputs
    from tinyforest.data.multi_source import MultiSourceTable, TableRequest

    label_column = options.label if needs_labels and not label_from_path else None
    request = TableRequest(
        options,
        columns,
        tuple(echo),
        parsed_labels,
        label_column,
        label_from_path,
        by_position,
        require_categories,
    )
    with ExitStack() as stack:
        inputs, notes = create_inputs(data, stack if repeatable else None)
        yield stack.enter_context(closing(MultiSourceTable(inputs, request, notes)))


class ArrayTable:
    """A numeric array. Its batches are views, not copies."""

    def __init__(
        self, rows: Rows, columns: tuple[str, ...], options: ReadOptions, labels: Labels | None
    ) -> None:
        check_label_count(labels, len(rows))
        self.columns = columns
        self.ids: tuple[str, ...] = ()
        self.file_column: str | None = None
        self.options = options
        self.notes: list[str] = []
        self._rows = rows.view(np.uint8) if rows.dtype == bool else rows
        self._labels = np.full(len(rows), UNLABELLED, np.int8) if labels is None else labels

    def iter_batches(self) -> Iterator[Batch]:
        batch_size = ARRAY_BATCH_CELLS // len(self.columns)
        for start in range(0, len(self._rows), batch_size):
            values = self._rows[start : start + batch_size]
            yield Batch(
                values, self._labels[start : start + batch_size], np.arange(start, start + len(values))
            )


def _normalize_input(data: Any, columns: tuple[str, ...]) -> Any:
    """Return a list of paths, an object with named columns, or a two-dimensional array."""
    if isinstance(data, str | os.PathLike):
        return [Path(data)]
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        return [Path(item) for item in data]
    if fields := getattr(getattr(data, "dtype", None), "names", None):
        return {name: data[name] for name in fields}
    if columns and hasattr(data, "iloc") and data.ndim == 1 and set(columns) <= set(map(str, data.index)):
        return {str(name): [value] for name, value in data.items()}  # one row of a frame
    has_only_readings = hasattr(data, "iloc") and data.ndim == 2 and tuple(map(str, data.columns)) == columns
    if columns and has_only_readings and (rows := data.to_numpy()).dtype.kind in "biuf":
        return rows  # as quick as an array, however many columns the frame has
    has_names = isinstance(data, Mapping) or hasattr(data, "columns") or hasattr(data, "__arrow_c_stream__")
    return data if has_names and getattr(data, "ndim", 2) == 2 else _to_rows(data, len(columns))


def _get_array_names(rows: Rows, options: ReadOptions, columns: tuple[str, ...]) -> tuple[str, ...]:
    """An array holds a model's readings, or every column of its log."""
    column_count = rows.shape[1]
    check_column_count(column_count)
    for names in (columns, options.names, () if columns else generate_names(column_count)):
        if len(names) == column_count:
            return names
    raise TinyforestError(
        f"the array has {column_count} columns but the model takes {len(columns)}: {format_names(columns)}"
    )


def _are_all_readings(names: tuple[str, ...], options: ReadOptions, columns: tuple[str, ...]) -> bool:
    return names == columns and not options.categories if columns else not options.excluded_columns


def _to_rows(data: Any, column_count: int) -> Rows:
    """A flat array is one row for a model of that width, and otherwise one column."""
    try:
        rows = data.astype(float).filled(np.nan) if hasattr(data, "filled") else np.asarray(data)
    except ValueError as error:
        raise TinyforestError("the rows differ in length: give rows by columns of numbers") from error
    if rows.ndim == 1:
        rows = rows.reshape(-1, column_count if column_count and len(rows) in (0, column_count) else 1)
    if rows.ndim != 2 or not rows.shape[1]:
        raise TinyforestError(f"an array of shape {rows.shape} is not a table: give rows by columns")
    return rows
