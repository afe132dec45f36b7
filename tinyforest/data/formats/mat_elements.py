"""Validates the data elements of a level 5 MAT-file, because SciPy segfaults on a corrupt element tag."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tinyforest.common import limits
from tinyforest.common.records import require

HEADER_BYTES, TAG_BYTES, MAX_METADATA_BYTES = 128, 8, 1 << 20
MATRIX_TYPE, COMPRESSED_TYPE = 14, 15
VALUE_TYPES = frozenset({1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18})
COMPLEX_FLAG = 0x800
# By array class: the elements of a real char, sparse or numeric array. Other classes hold nested arrays.
ELEMENT_COUNTS = {4: 4, 5: 6} | dict.fromkeys(range(6, 16), 4)


def split_variables(file: BinaryIO) -> Iterator[BinaryIO]:
    """Yield a validated, uncompressed MAT-file for each variable of `file`, so that SciPy inflates nothing.

    Raises ValueError, struct.error or zlib.error if `file` is corrupt. Level 4 has no tags, and stays whole.
    """
    file.seek(0)
    header = file.read(HEADER_BYTES)
    if 0 in header[:4]:
        yield file
        return
    byte_order = "<" if header.endswith(b"IM") else ">"
    while tag := file.read(TAG_BYTES):
        element_type, byte_count = struct.unpack(f"{byte_order}II", tag)
        yield _read_variable(file, element_type, byte_count, header, byte_order)


def _read_variable(
    file: BinaryIO, element_type: int, byte_count: int, header: bytes, byte_order: str
) -> BinaryIO:
    content = memoryview(file.read(min(byte_count, limits.MAX_ARRAY_BYTES)))
    if element_type == COMPRESSED_TYPE:
        decompressor = zlib.decompressobj()
        content = memoryview(decompressor.decompress(content, limits.MAX_ARRAY_BYTES + MAX_METADATA_BYTES))
        require(decompressor.eof, "a compressed variable is truncated or too large")
        (element_type,) = struct.unpack_from(f"{byte_order}I", content)
        content = content[TAG_BYTES:]
    require(element_type == MATRIX_TYPE, f"a variable has the invalid type {element_type}")
    _validate_array(content, byte_order)
    # The tag gives the validated length, or SciPy would parse the remainder as a further variable.
    return io.BytesIO(b"".join((header, struct.pack(f"{byte_order}II", MATRIX_TYPE, len(content)), content)))


def _validate_array(content: memoryview, byte_order: str) -> None:
    if not (elements := list(_split_elements(content, byte_order))):
        return  # an empty cell or field
    flags, _ = struct.unpack(f"{byte_order}II", elements[0][1])
    if count := ELEMENT_COUNTS.get(flags & 0xFF):
        expected = count + bool(flags & COMPLEX_FLAG)
        require(len(elements) == expected, f"an array has {len(elements)} elements, not {expected}")
        require(len(elements[1][1]) >= 4, "an array has no dimensions")
    for element_type, data in elements:
        if element_type == MATRIX_TYPE and not count:
            _validate_array(data, byte_order)
        else:
            require(element_type in VALUE_TYPES, f"an element has the invalid type {element_type}")


def _split_elements(content: memoryview, byte_order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield each element's type and data. One of up to 4 bytes may be packed into its tag."""
    while content:
        word, byte_count = struct.unpack_from(f"{byte_order}II", content)
        start, byte_count = (TAG_BYTES // 2, word >> 16) if word >> 16 else (TAG_BYTES, byte_count)
        yield word & 0xFFFF, content[start : start + byte_count]
        content = content[start + byte_count + -(start + byte_count) % TAG_BYTES :]
