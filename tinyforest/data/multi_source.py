"""Opens sources in turn, matches their columns by name, and converts their chunks to batches."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from tinyforest.common.arrays import Floats, Labels
from tinyforest.common.errors import TinyforestError
from tinyforest.data import arrow
from tinyforest.data.batch import (
    INVALID_LABEL,
    UNLABELLED,
    Batch,
    check_label_count,
    create_label_error,
    parse_label,
)
from tinyforest.data.inputs import Input
from tinyforest.data.names import ColumnIndex, format_names, normalize_name, truncate_text
from tinyforest.data.options import ReadOptions
from tinyforest.data.path_labels import assign_path_labels
from tinyforest.data.recordings import RecordingSplitter, find_timing
from tinyforest.data.roles import detect_roles
from tinyforest.data.source import Chunk, EmptySourceError, NoteCollector, Source

REPLACEMENT_CHARACTER = "\ufffd"
FILE_COLUMN_NAMES = ("file", "source_file")  # the first that the log does not use


@dataclass(frozen=True)
class BoundSource:
    """A source with the index of each column that has a role; None for one that it lacks."""

    source: Source
    readings: dict[str, int]
    text: dict[str, int | None]
    categories: tuple[str, ...]  # among `text`
    label: int | None
    default_label: int  # of every row, without a label column
    constants: dict[str, str]  # text columns that the source lacks, with their value in every row
    splitter: RecordingSplitter | None

    def iter_batches(self, position: int, source_index: int, notes: NoteCollector) -> Iterator[Batch]:
        """Yield this source's rows, with positions that start at `position`.

        The first recording in it has `source_index`, and each further one the next index.
        """
        first_position, header_lines = position, list[int]()
        textual = sorted({index for index in (self.label, *self.text.values()) if index is not None})
        for chunk in self.source.iter_chunks(list(self.readings.values()), textual):
            header_lines += chunk.header_lines
            if not (row_count := len(chunk.row_numbers)):
                continue
            source_index += chunk.starts_recording and position > first_position
            text = self._get_text(chunk)
            values = np.array([chunk.numbers[index] for index in self.readings.values()], np.float64).T
            row_errors = self._find_encoding_errors(text) | chunk.row_errors
            errors = dict(sorted((self._find_cell_errors(chunk, values) | row_errors).items()))
            values[list(row_errors)] = np.nan
            for row, error in errors.items():
                example = f"{self._format_location(chunk, row)} ({error})"
                notes.add_occurrence("{} row could not be read", "{} rows could not be read", example)
            batch = Batch(
                values,
                self._parse_labels(chunk, errors),
                np.arange(position, position + row_count),
                source_index,
                text,
                {position + row: error for row, error in errors.items()},
                file_position=first_position,
            )
            if self.splitter:
                batch = replace(
                    batch, recording_numbers=self.splitter.number_recordings(batch, chunk, header_lines)
                )
            yield batch
            position += row_count
            header_lines = [line for line in header_lines if line > chunk.row_numbers[-1]]

    def _get_text(self, chunk: Chunk) -> dict[str, pa.Array]:
        text = {
            name: pa.repeat(arrow.to_scalar(self.constants.get(name, "")), len(chunk.row_numbers))
            if index is None
            else chunk.cells[index]
            for name, index in self.text.items()
        }
        for name in self.categories:
            if not arrow.is_ascii(text[name]):  # composed and decomposed accents name the same category
                encoded = text[name].dictionary_encode()
                words = arrow.from_strings([normalize_name(word) for word in encoded.dictionary.to_pylist()])
                text[name] = words.take(encoded.indices)
        return text

    def _find_encoding_errors(self, text: dict[str, pa.Array]) -> dict[int, str]:
        """Two categories could differ in only the characters that failed to decode."""
        return {
            row: f"{name} is corrupt or needs another --encoding"
            for name in self.categories
            if arrow.contains_any(text[name], REPLACEMENT_CHARACTER)
            for row, cell in enumerate(text[name].to_pylist())
            if REPLACEMENT_CHARACTER in cell
        }

    def _find_cell_errors(self, chunk: Chunk, values: Floats) -> dict[int, str]:
        """Describe each row's first cell that is not a number."""
        is_nan, errors = np.isnan(values), dict[int, str]()
        columns = list(self.readings.items())
        for column in np.flatnonzero(is_nan.any(axis=0))[::-1]:
            (name, index), rows = columns[column], np.flatnonzero(is_nan[:, column])
            cells = chunk.cells.get(index)
            written = ["nan"] * len(rows) if cells is None else cells.take(arrow.from_numpy(rows)).to_pylist()
            reasons = {cell: _describe_cell_error(name, cell) for cell in set(written)}
            errors.update(zip(rows.tolist(), (reasons[cell] for cell in written), strict=True))
        return errors

    def _parse_labels(self, chunk: Chunk, errors: dict[int, str]) -> Labels:
        if self.label is None:
            return np.full(len(chunk.row_numbers), self.default_label, np.int8)
        cells = chunk.cells[self.label].dictionary_encode()
        word_labels = np.array([parse_label(word) for word in cells.dictionary.to_pylist()], np.int8)
        labels = word_labels[arrow.to_numpy(cells.indices)]
        for row in np.flatnonzero(labels == INVALID_LABEL).tolist():
            if row not in errors:
                raise create_label_error(self._format_location(chunk, row), cells[row].as_py())
            labels[row] = UNLABELLED
        return labels

    def _format_location(self, chunk: Chunk, row: int) -> str:
        return f"{self.source.name} {self.source.row_unit} {chunk.row_numbers[row]}"


def _describe_cell_error(column: str, cell: str) -> str:
    if not cell:
        return f"{column} is empty"
    return f"{column} is not a number" + ("" if cell.lower() == "nan" else f": {truncate_text(cell)}")


@dataclass(frozen=True)
class TableRequest:
    """The arguments of `open_table`."""

    options: ReadOptions
    columns: tuple[str, ...]
    echo: tuple[str, ...]
    labels: Labels | None
    label_column: str | None  # None where the sources' labels are not to be read
    label_from_path: bool
    by_position: bool
    require_categories: bool


class MultiSourceTable:
    """A Table over several sources, of which only one is open at a time."""

    def __init__(self, inputs: Sequence[Input], request: TableRequest, notes: Sequence[str] = ()) -> None:
        self._inputs, self._request, self._input_notes = inputs, request, list(notes)
        self._path_labels: dict[Input, int] = {}
        if request.label_from_path:
            labels, note = assign_path_labels([entry.path_parts for entry in inputs])
            self._path_labels = dict(zip(inputs, labels, strict=True))
            self._input_notes.append(note)
        self.file_column: str | None = None
        self.columns, self.options = request.columns, request.options
        self.ids: tuple[str, ...] = ()
        self._has_bound_source = False
        self._role_notes: tuple[str, ...] = ()
        self._notes = NoteCollector()
        self._bound_sources = self._bind_sources()
        self._prefetched: list[BoundSource] = [next(self._bound_sources)]

    @property
    def notes(self) -> list[str]:
        return [*self._input_notes, *self._role_notes, *self._notes.format_notes()]

    def iter_batches(self) -> Iterator[Batch]:
        if not self._prefetched:  # a second pass
            self._notes, self._bound_sources = NoteCollector(), self._bind_sources()
        prefetched, self._prefetched = self._prefetched, []
        provided_labels, row_count, source_index = self._request.labels, 0, 0
        for bound_source in chain(prefetched, self._bound_sources):
            for batch in bound_source.iter_batches(row_count, source_index, self._notes):
                end = row_count + len(batch)
                labels = batch.labels if provided_labels is None else provided_labels[row_count:end]
                check_label_count(labels, len(batch))
                yield replace(batch, labels=labels)
                row_count, source_index = end, batch.source_index + 1
            if bound_source.splitter and not self.options.timing.capture_length:
                timing = self.options.timing.replace(capture_length=bound_source.splitter.captures.length)
                self.options = self.options.replace(timing=timing)
        check_label_count(provided_labels, row_count)

    def close(self) -> None:
        self._bound_sources.close()

    def _open_sources(self) -> Generator[tuple[Input, Source]]:
        """An empty source among several, such as a rotated log, is skipped."""
        has_source = False
        for entry in self._inputs:
            is_last_candidate = entry is self._inputs[-1] and not has_source
            try:
                with entry.open_source(self.options, self.columns, self._notes) as source:
                    if not (self.columns or is_last_candidate or len(source.read_head().row_numbers)):
                        raise EmptySourceError(f"{source.name} has no rows")  # so it cannot decide the roles
                    has_source = True
                    yield entry, source
            except EmptySourceError as error:
                if is_last_candidate:
                    raise
                self._notes.add_skipped("file{}", str(error))

    def _bind_sources(self) -> Generator[BoundSource]:
        """Training needs its label column in at least one source."""
        label = self._request.label_column
        missing = [label] if label and not self._request.columns else []
        with closing(self._open_sources()) as sources:
            for source_index, (entry, source) in enumerate(sources):
                column_index = ColumnIndex(source.name, source.names)
                missing = [name for name in missing if column_index.find_column(name) is None]
                if len(self._inputs) == 1:
                    column_index.require_columns(missing)
                if source_index == 0:
                    self._resolve_roles(source, column_index)
                yield self._bind_source(entry, source, column_index)
        column_index.require_columns(missing)

    def _resolve_roles(self, source: Source, column_index: ColumnIndex) -> None:
        """The first source decides the roles that the caller has not given."""
        if not self.columns:
            column_index.require_columns(self.options.ids)
            declared = tuple(source.names[index] for index in sorted(source.reading_columns))
            roles = detect_roles(source, self.options.replace(keep=self.options.keep + declared))
            self.columns, self._role_notes = roles.readings, roles.notes
            last = max(index for index, name in enumerate(source.names) if name)
            self.options = self.options.replace(
                ids=self.options.ids + roles.clocks,
                ignore=self.options.ignore + roles.empty,
                names=source.names[: last + 1],
                window=self.options.window or source.buffer_length,
                saved_dialect=self.options.replace(
                    decimal=self.options.decimal or source.decimal_mark
                ).to_saved_dialect(),
            )
        self.ids = tuple(
            name for name in dict.fromkeys(self.options.ids) if column_index.find_column(name) is not None
        )
        if len(self._inputs) > 1 or self._inputs[0].is_in_directory:
            unused = [name for name in FILE_COLUMN_NAMES if column_index.find_column(name) is None]
            self.file_column = next(iter(unused), None)
            self.ids = (*unused[:1], *self.ids)

    def _bind_source(self, entry: Input, source: Source, column_index: ColumnIndex) -> BoundSource:
        categories = self.options.categories
        required = (*(categories if self._request.require_categories else ()), *self._request.echo)
        text = {name: column_index.find_column(name) for name in (*self.ids, *categories)}
        text.update(zip(required, column_index.require_columns(required), strict=True))
        readings = dict(zip(self.columns, self._find_readings(source, column_index), strict=True))
        label = column_index.find_column(self._request.label_column)
        constants = {self.file_column: entry.name} if self.file_column else {}
        splitter = self._create_splitter(source, list(readings.values()))
        if splitter and splitter.clock:
            text |= {name: column_index.find_column(name) for name in splitter.clock.formats}
        default_label = self._path_labels.get(entry, UNLABELLED)
        return BoundSource(source, readings, text, categories, label, default_label, constants, splitter)

    def _create_splitter(self, source: Source, readings: list[int]) -> RecordingSplitter | None:
        """In training, the first source that has a rate or a clock sets `options.timing`."""
        saved, is_stateful = self.options.timing, self.options.is_stateful
        needs_timing = not (self._request.columns or saved.rate or saved.clock)
        if not (is_stateful or (needs_timing and not self._has_bound_source)):
            return None
        self._has_bound_source, timing = True, find_timing(source, self.options, readings)
        if needs_timing:
            self.options = self.options.replace(timing=timing.replace(capture_length=saved.capture_length))
        return RecordingSplitter(source, timing, self.options, self._notes) if is_stateful else None

    def _find_readings(self, source: Source, column_index: ColumnIndex) -> list[int]:
        other_indices = column_index.find_other_columns(self.options.excluded_columns)
        if self._request.by_position and any(column_index.find_column(name) is None for name in self.columns):
            if len(other_indices) != len(self.columns):
                names = format_names(source.names[index] for index in other_indices)
                raise TinyforestError(
                    f"{source.name} has {len(other_indices)} columns ({names}) "
                    f"but the model takes {len(self.columns)} by position: give others to --id or --ignore"
                )
            return other_indices
        indices = column_index.require_columns(self.columns)
        if not self._request.columns:
            for index in sorted({*other_indices} - {*indices}):
                self._notes.add_skipped(
                    "column{} that the first file lacks", f"{source.names[index]} of {source.name}"
                )
        return indices
