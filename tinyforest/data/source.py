"""The interface of a source, whose columns have no roles yet, and the sources that Arrow reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tinyforest.common import progress
from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.data import arrow
from tinyforest.data.names import check_column_count, normalize_name
from tinyforest.data.number_format import NumberFormat
from tinyforest.data.options import ReadOptions

MAX_HEAD_ROWS = 20_000
MAX_HEAD_CELLS = 200_000
CHUNK_CELLS = 1 << 20
MAX_NOTE_EXAMPLES = 3

type BatchReader = Callable[[list[int], int], Iterable[pa.RecordBatch]]  # (column indices, batch size)


class EmptySourceError(TinyforestError):
    pass


class LazyCells(dict[int, pa.Array]):
    """Formats a column as text when it is first indexed. Column roles need the text of few columns."""

    def __init__(self, format_column: Callable[[int], pa.Array]) -> None:
        super().__init__()
        self._format_column = format_column

    def __missing__(self, index: int) -> pa.Array:
        return self.setdefault(index, self._format_column(index))


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows, with their columns by index."""

    row_numbers: Ints  # line or row numbers, from 1
    numbers: dict[int, Floats]
    cells: dict[int, pa.Array]  # trimmed text: of the requested columns, and of any with an invalid number
    row_errors: dict[int, str] = field(default_factory=dict)  # row index -> why its whole line is invalid
    starts_recording: bool = False  # the first row does not follow the previous chunk in time
    header_lines: tuple[int, ...] = ()  # the line numbers of repeated headers, which a reset prints


class Source(ABC):
    name: str
    names: tuple[str, ...]
    row_unit: str = "row"  # what `Chunk.row_numbers` counts
    text_columns: frozenset[int] = frozenset()  # those that the format itself declares as non-numeric
    time_columns: frozenset[int] = frozenset()  # those that it declares as times
    reading_columns: frozenset[int] = frozenset()  # those that it declares as signals
    sample_rate: float | None = None  # Hz, if the file states it
    buffer_length: int | None = None  # rows per line, under --buffer-per-line
    decimal_mark: str | None = None  # if the numbers are text in which the other mark groups thousands

    @abstractmethod
    def read_head(self) -> Chunk:
        """Return the first rows, with every column as numbers and as text, without consuming them."""

    @abstractmethod
    def iter_chunks(self, numeric: Sequence[int], textual: Sequence[int]) -> Iterator[Chunk]:
        """Yield all rows, with the columns at `numeric` as numbers and those at `textual` as text."""

    def close(self) -> None:  # noqa: B027
        """Release the input, if it stays open between reads."""


def get_head_row_count(column_count: int) -> int:
    """Return how many rows of a table with `column_count` columns decide the column roles."""
    return min(MAX_HEAD_ROWS, MAX_HEAD_CELLS // column_count)


@dataclass
class NoteOccurrences:
    count: int = 0
    examples: list[str] = field(default_factory=list)


class NoteCollector:
    """Counts skipped and unreadable input by kind, and keeps the first examples of each."""

    def __init__(self) -> None:
        self._occurrences: dict[tuple[str, str], NoteOccurrences] = {}

    def add_occurrence(self, singular: str, plural: str, example: str) -> None:
        """`singular` and `plural` are sentences with {} for the count."""
        occurrences = self._occurrences.setdefault((singular, plural), NoteOccurrences())
        occurrences.count += 1
        if len(occurrences.examples) < MAX_NOTE_EXAMPLES:
            occurrences.examples.append(example)

    def add_skipped(self, noun: str, example: str) -> None:
        """`noun` has {} for the plural ending."""
        self.add_occurrence(f"Skipped {{}} {noun.format('')}", f"Skipped {{}} {noun.format('s')}", example)

    def format_notes(self) -> list[str]:
        return [
            f"{templates[entry.count > 1].format(f'{entry.count:,}')}: {'; '.join(entry.examples)}"
            + (f"; and {entry.count - MAX_NOTE_EXAMPLES:,} more." if entry.count > MAX_NOTE_EXAMPLES else ".")
            for templates, entry in sorted(self._occurrences.items())
        ]


@dataclass(frozen=True)
class OpenRequest:
    """What a format needs to open one file."""

    path: Path
    name: str  # for messages
    options: ReadOptions
    columns: tuple[str, ...]  # the expected readings when scoring, and otherwise empty
    notes: NoteCollector


class ArrowSource(Source):
    """A source with typed columns: a Parquet file, a data frame or an Arrow table."""

    def __init__(self, name: str, schema: pa.Schema, read_batches: BatchReader) -> None:
        check_column_count(len(schema.names))
        self.name = name
        self.names = tuple(map(normalize_name, schema.names))
        self.text_columns = frozenset(
            index for index, type_ in enumerate(schema.types) if not _is_numeric(type_)
        )
        self.time_columns = frozenset(
            index for index, type_ in enumerate(schema.types) if pa.types.is_temporal(type_)
        )
        self._read_batches = read_batches

    @classmethod
    def from_parquet(cls, path: Path, name: str) -> Self:
        import pyarrow.parquet as pq

        with _translate_errors(name):
            schema = pq.read_schema(path)

        def read_batches(columns: list[int], batch_size: int) -> Iterator[pa.RecordBatch]:
            with (
                pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16) as file,
                progress.track_task(f"Reading {path.name}", file.metadata.num_rows) as advance,
            ):
                names = [schema.names[index] for index in columns]
                for batch in file.iter_batches(batch_size, columns=names):
                    yield batch.select(names)
                    advance(len(batch))

        return cls(name, schema, read_batches)

    @classmethod
    def from_memory(cls, data: Any, name: str) -> Self:
        """Wrap a data frame, a mapping of names to columns, or anything that Arrow takes as a table."""
        with _translate_errors(name):
            if isinstance(data, Mapping) or hasattr(data, "iloc"):
                pairs = list(data.items())
                table = pa.table(
                    [_to_arrow_column(cells) for _, cells in pairs], [str(key) for key, _ in pairs]
                )
            else:
                table = pa.table(data)
        return cls(
            name, table.schema, lambda columns, batch_size: _slice_table(table.select(columns), batch_size)
        )

    def read_head(self) -> Chunk:
        indices = range(len(self.names))
        no_cells = arrow.from_strings([])
        empty = Chunk(np.arange(0), dict.fromkeys(indices, np.empty(0)), dict.fromkeys(indices, no_cells))
        return next(self._read_chunks(indices, (), get_head_row_count(len(indices) or 1)), empty)

    def iter_chunks(self, numeric: Sequence[int], textual: Sequence[int]) -> Iterator[Chunk]:
        return self._read_chunks(numeric, textual, CHUNK_CELLS // len({*numeric, *textual}))

    def _read_chunks(
        self, numeric: Sequence[int], textual: Sequence[int], batch_size: int
    ) -> Iterator[Chunk]:
        indices, row_count = sorted({*numeric, *textual}), 0
        text_indices = {*textual, *self.text_columns.intersection(numeric)}
        with _translate_errors(self.name):
            for batch in self._read_batches(indices, batch_size):
                columns = dict(zip(indices, batch.columns, strict=True))
                cells = _format_lazily(columns)
                cells.update({index: _to_text(columns[index]) for index in text_indices})
                numbers = {
                    index: NumberFormat().parse_cells(cells[index])
                    if index in self.text_columns
                    else _to_numbers(columns[index])
                    for index in numeric
                }
                yield Chunk(np.arange(row_count, row_count + len(batch)) + 1, numbers, cells)
                row_count += len(batch)


def _format_lazily(columns: Mapping[int, pa.Array]) -> LazyCells:
    return LazyCells(lambda index: _to_text(columns[index]))


def _slice_table(table: pa.Table, batch_size: int) -> Iterator[pa.RecordBatch]:
    for start in range(0, len(table), batch_size):
        yield from table.slice(start, batch_size).combine_chunks().to_batches()


def _to_arrow_column(cells: Any) -> pa.Array | pa.ChunkedArray:
    dtype = getattr(cells, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf" and cells.ndim == 1:
        return arrow.from_numpy(np.asarray(cells, dtype.newbyteorder("=")))
    try:
        return pa.array(cells, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError:  # numbers and words in one column
        return arrow.from_strings(["" if cell is None else str(cell) for cell in cells])


def _is_numeric(type_: pa.DataType) -> bool:
    predicates = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_boolean,
        pa.types.is_null,
    )
    return any(predicate(type_) for predicate in predicates)


def _to_numbers(column: pa.Array) -> Floats:
    numbers = column.cast(pa.float64(), safe=False)
    return arrow.to_numpy(pc.coalesce(numbers, arrow.to_scalar(np.nan)) if numbers.null_count else numbers)


def _to_text(column: pa.Array) -> pa.Array:
    try:
        cells = column.cast(pa.string())
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:  # lists, structures and raw bytes
        cells = arrow.from_strings([str(cell) for cell in column.to_pylist()])
    return arrow.trim_whitespace(pc.coalesce(cells, arrow.to_scalar("")))


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, TypeError) as error:
        raise TinyforestError(f"cannot read {name} as a table: {str(error).splitlines()[0]}") from error
