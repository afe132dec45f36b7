"""Conversions between NumPy and Arrow, through buffers.

pyarrow's own conversions import pandas wherever it is installed, even for one scalar, and that
takes longer than scoring a small file.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def from_numpy(values: NDArray[Any]) -> pa.Array:
    """Convert a one-dimensional array of numbers or booleans."""
    content = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(content)]
    )


def from_strings(strings: Sequence[str]) -> pa.Array:
    encoded = [string.encode(errors="replace") for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


@cache
def to_scalar(value: str | float) -> pa.Scalar:
    return (from_strings([value]) if isinstance(value, str) else from_numpy(np.array([value])))[0]


def to_numpy(numbers: pa.Array) -> NDArray[Any]:
    """Return a read-only view of `numbers`, which must have no nulls."""
    return np.from_dlpack(numbers)


def create_reader(content: bytes) -> pa.BufferReader:
    """Arrow's threads get their own copy: releasing Python's memory while Python exits would abort it."""
    copy = pa.BufferOutputStream()
    copy.write(content)
    return pa.BufferReader(copy.getvalue())


def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    """Return `column` as one array, without a copy if it has one chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def trim_whitespace(strings: pa.Array) -> pa.Array:
    is_trimmed = is_ascii(strings) and not contains_any(strings, " \t")
    return strings if is_trimmed else pc.utf8_trim_whitespace(strings)


def is_ascii(strings: pa.Array) -> bool:
    return bytes(get_data_buffer(strings)).isascii()


def contains_any(strings: pa.Array, characters: Iterable[str]) -> bool:
    """Search all `strings` at once for any of `characters`, which is much faster than a test per cell."""
    content = bytes(get_data_buffer(strings))
    return any(character.encode() in content for character in characters)


def get_data_buffer(strings: pa.Array) -> memoryview:
    """Return the UTF-8 bytes of all `strings`, concatenated."""
    _, offsets, content = strings.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(strings) + 1, 4 * strings.offset)
    return memoryview(content or b"")[bounds[0] : bounds[-1]]
