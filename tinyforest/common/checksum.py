"""The CRC-32 that ends every byte format stored on a device. templates/c/crc.c.j2 is its C form."""

import zlib

CRC_BYTES = 4


def append_crc(content: bytes) -> bytes:
    """Return `content` followed by its little-endian CRC-32."""
    return content + zlib.crc32(content).to_bytes(CRC_BYTES, "little")


def has_valid_crc(data: bytes) -> bool:
    """Return whether `data` ends with the CRC-32 of its other bytes."""
    return append_crc(data[:-CRC_BYTES]) == data
