"""Identifies binary files by their first bytes, so that none is parsed as text."""

import re

from tinyforest.common.errors import TinyforestError

SIGNATURE_BYTES = 16
BINARY_SAMPLE_CHARACTERS = 1 << 16
MIN_CONTROL_COUNT = 8
MAX_CONTROL_FRACTION = 0.05  # random bytes have 0.11; a boot message at the wrong baud rate is short
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")

SUPPORTED_SIGNATURES = {
    "Parquet": rb"PAR1\x15",
    "audio": rb"(RIF[FX]|RF64)....WAVE|riff\x2e\x91|fLaC[\x00\x80]|FORM....AIF",
    "MATLAB": rb"MATLAB \d\.\d MAT",
    "HDF5": rb"\x89HDF\r\n",
    "NumPy": rb"\x93NUMPY",
    "zip": rb"PK\x03\x04",
    "Excel": rb"\xd0\xcf\x11\xe0",
}
UNSUPPORTED_SIGNATURES = {
    rb"\x80[\x02-\x05][\x95c\]}(]": "a Python pickle, which could run code; use numpy.save or CSV",
    rb"TDSm": "a TDMS file; save it as LVM or CSV",
    rb"SQLite format 3": "an SQLite database; export the table as CSV",
    rb"ARROW1\x00": "an Arrow file; save it as Parquet",
    rb"[\xa3\xbf]iprotected": "Edge Impulse CBOR; export the data as JSON",
    rb"ID3[\x02-\x04]|OggS\x00|....ftyp": "lossy audio or video; convert it to WAV",
    rb"7z\xbc\xaf|Rar!\x1a": "an archive; extract it, and give the directory",
    rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a": "a document or an image; give the readings as CSV",
}


def detect_binary_format(start: bytes) -> str | None:
    """Return the key in SUPPORTED_SIGNATURES of a file that begins with `start`."""
    return next(
        (name for name, magic in SUPPORTED_SIGNATURES.items() if re.match(magic, start, re.DOTALL)), None
    )


def describe_binary_format(start: bytes) -> str | None:
    """Return the cause and the remedy if a stream that begins with `start` is known not to be text."""
    if name := detect_binary_format(start):
        return f"{name} data cannot be read from a pipe or a compressed file; give the plain file's name"
    matches = (
        reason for magic, reason in UNSUPPORTED_SIGNATURES.items() if re.match(magic, start, re.DOTALL)
    )
    return next((f"it is {reason}" for reason in matches), None)


def reject_binary_text(text: str, source_name: str) -> None:
    """Reject `text`, the decoded start of a source, if it is binary data. UTF-16 and UTF-32 are not."""
    sample = re.sub("\0+", "\0", text[:BINARY_SAMPLE_CHARACTERS])  # a preallocated log ends in zeros
    control_count = len(CONTROL_CHARACTER.findall(sample))
    if sample != "\0" and control_count < max(MIN_CONTROL_COUNT, MAX_CONTROL_FRACTION * len(sample)):
        return
    narrowed = sample.replace("\0", "")
    if re.search(r"\d\s*\n", narrowed) and len(CONTROL_CHARACTER.findall(narrowed)) <= len(narrowed) / 100:
        raise TinyforestError(f"{source_name} is in another encoding: give --encoding, such as utf-16")
    raise TinyforestError(
        f"{source_name} is a binary file in an unsupported format: convert it to CSV, WAV or NumPy"
    )
