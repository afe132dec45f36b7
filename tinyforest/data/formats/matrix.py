"""A Source for numeric matrices whose columns have no names: audio frames and plain arrays."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tinyforest.common.errors import TinyforestError
from tinyforest.data import arrow
from tinyforest.data.names import normalize_name, resolve_default_names
from tinyforest.data.source import Chunk, LazyCells, OpenRequest, Source, get_head_row_count

BLOCK_CELLS = 1 << 17  # the float64 copy of a block stays in the processor's cache

type Matrix = NDArray[Any]  # rows x columns
type MatrixBlocks = Generator[tuple[Matrix, bool]]  # rows, and whether they start a recording


class MatrixSource(Source):
    """`read_blocks` takes the maximum number of rows in a block, and reads from the start on every call."""

    def __init__(self, request: OpenRequest, width: int, read_blocks: Callable[[int], MatrixBlocks]) -> None:
        self.name, self._read_blocks = request.name, read_blocks
        self.names = get_channel_names(request, width)

    def read_head(self) -> Chunk:
        indices = range(len(self.names))
        with closing(self._read_blocks(get_head_row_count(len(indices)))) as blocks:
            rows, _ = next(blocks, (np.empty((0, len(indices))), False))
        columns = np.array(rows.T, np.float64, order="C")
        cells = LazyCells(lambda index: format_numbers(columns[index]))
        return Chunk(np.arange(len(rows)) + 1, dict(enumerate(columns)), cells)

    def iter_chunks(self, numeric: Sequence[int], textual: Sequence[int]) -> Iterator[Chunk]:
        first_row = 1
        for rows, starts_recording in self._read_blocks(BLOCK_CELLS // len(self.names)):
            row_numbers = np.arange(first_row, first_row + len(rows))
            yield create_matrix_chunk(rows, row_numbers, numeric, textual, starts_recording)
            first_row += len(rows)


def get_channel_names(request: OpenRequest, width: int) -> tuple[str, ...]:
    names = resolve_default_names(range(width, width + 1), request.name, request.options, request.columns)
    return tuple(map(normalize_name, names))


def create_matrix_chunk(
    rows: Matrix,
    row_numbers: Matrix,
    numeric: Sequence[int],
    textual: Sequence[int],
    starts_recording: bool = False,
) -> Chunk:
    """Return the columns of `rows` at `numeric` as views, and those at `textual` as text."""
    cells = {index: format_numbers(rows[:, index]) for index in textual}
    return Chunk(row_numbers, {index: rows[:, index] for index in numeric}, cells, {}, starts_recording)


def format_numbers(values: NDArray[Any]) -> pa.Array:
    """Return the shortest text of each of `values`, with neither a point nor an exponent for integers."""
    if values.dtype.kind != "f":
        return arrow.from_numpy(values.astype(np.int64)).cast(pa.string())
    numbers = values.astype(np.float64)
    are_integers = np.all(np.abs(numbers) < 2**53) and np.all(numbers == np.trunc(numbers))
    return arrow.from_numpy(numbers.astype(np.int64) if are_integers else numbers).cast(pa.string())


def get_buffer_length(request: OpenRequest, value_count: int) -> int:
    """Return the samples per channel in a buffer of `value_count` values, under --buffer-per-line."""
    channel_count, window = request.options.buffer_per_line or 1, request.options.window
    length, remainder = divmod(value_count, channel_count)
    if remainder or length < 2:
        raise TinyforestError(
            f"{request.name} has {value_count:,} values on each line, which is not a buffer of "
            f"{channel_count:,} interleaved channels: check --buffer-per-line"
        )
    if window and window > length:
        raise TinyforestError(
            f"{request.name} has buffers of {length:,} samples, fewer than the window of {window:,}: "
            "record longer buffers, or train with a shorter --window"
        )
    return length


def needs_recording_breaks(request: OpenRequest, buffer_length: int) -> bool:
    """Whether a window could depend on two buffers. Otherwise many buffers can share a batch."""
    return request.options.has_window_history or buffer_length % (request.options.window or 1) != 0
