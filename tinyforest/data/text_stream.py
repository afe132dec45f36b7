"""Reads a file or a pipe, compressed or not, as blocks of decoded text."""

import bz2
import codecs
import gzip
import io
import lzma
import queue
import sys
import threading
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from compression import zstd
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from tinyforest.common import limits, progress
from tinyforest.common.errors import TinyforestError
from tinyforest.data.signatures import SIGNATURE_BYTES, describe_binary_format

STANDARD_INPUT = Path("-")
BLOCK_BYTES = 4 << 20
PIPE_BYTES = 1 << 16

type ByteBlocks = Generator[tuple[bytes, bool]]  # bytes, and whether they are the last
type TextBlocks = Generator[str]

DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}


def read_text_blocks(path: Path, name: str, encoding: str) -> TextBlocks:
    """Yield the decoded text, with "\\n" for every line end. A block may end inside a line."""
    with (
        translate_read_errors(name),
        closing(_read_file(path) if is_file(path) else _read_pipe(path)) as blocks,
    ):
        # Line noise must not stop the reading: the lines that it corrupts are reported later.
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), True)
        for block, is_final in blocks:
            yield decoder.decode(block, is_final)


def align_blocks_to_lines(blocks: Iterable[str], name: str) -> Iterator[str]:
    """Yield blocks in which every line ends in "\\n", except an unterminated last one."""
    partial_line = ""
    for block in blocks:
        text = partial_line + block
        _check_line_lengths(text, name)
        end = text.rfind("\n") + 1
        partial_line = text[end:]
        if end:
            yield text[:end]
    if partial_line:
        yield partial_line


def is_file(path: Path) -> bool:
    return path != STANDARD_INPUT and path.is_file()


def open_bytes(path: Path) -> io.BufferedReader:
    if path == STANDARD_INPUT:
        if sys.stdin is None:
            raise OSError("it is closed")
        # Not sys.stdin.buffer: Python aborts on exit if a thread is still waiting on that.
        return io.BufferedReader(io.FileIO(sys.stdin.fileno(), closefd=False))
    return path.open("rb")


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert I/O, decoding and decompression errors to a TinyforestError about the source `name`."""
    try:
        yield
    except UnicodeError as error:
        raise TinyforestError(f"cannot read {name}: {error}; check --encoding") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise TinyforestError(f"cannot read {name}: {cause}") from error


def _read_file(path: Path) -> ByteBlocks:
    with (
        open_bytes(path) as file,
        progress.track_task(f"Reading {path.name}", path.stat().st_size) as advance,
    ):
        stream, offset, is_final = _open_decompressor(file), 0, False
        while not is_final:
            block = stream.read(BLOCK_BYTES)
            is_final = len(block) < BLOCK_BYTES
            yield block, is_final
            advance(file.tell() - offset)
            offset = file.tell()


def _read_pipe(path: Path) -> ByteBlocks:
    """Yield whatever has arrived since the last block: one line of a live log, megabytes of a fast pipe."""
    received: queue.Queue[bytes | Exception] = queue.Queue(BLOCK_BYTES // PIPE_BYTES)
    cancelled = threading.Event()

    def receive_blocks() -> None:
        try:
            with open_bytes(path) as pipe:
                stream = _open_decompressor(pipe)
                while not cancelled.is_set() and (block := stream.read1(PIPE_BYTES)):
                    received.put(block)
            received.put(b"")
        except Exception as error:
            received.put(error)

    threading.Thread(target=receive_blocks, daemon=True).start()
    try:
        is_final = False
        while not is_final:
            blocks = [received.get() for _ in range(max(1, received.qsize()))]
            is_final = not blocks[-1]
            yield b"".join(block for block in blocks if isinstance(block, bytes)), is_final
            if isinstance(blocks[-1], Exception):
                raise blocks[-1]
    finally:
        cancelled.set()
        for _ in range(received.qsize()):
            received.get()


def _open_decompressor(file: io.BufferedReader) -> io.BufferedIOBase:
    start = file.peek(SIGNATURE_BYTES)
    stream = next((opener(file) for magic, opener in DECOMPRESSORS.items() if start.startswith(magic)), file)
    if reason := describe_binary_format(stream.peek(SIGNATURE_BYTES)):
        raise OSError(reason)
    return stream


def _check_line_lengths(text: str, name: str) -> None:
    start = 0
    while len(text) - start > limits.MAX_LINE_BYTES:
        start = text.rfind("\n", start, start + limits.MAX_LINE_BYTES + 1) + 1
        if not start:
            raise TinyforestError(
                f"{name} has a line past the limit of {limits.MAX_LINE_BYTES:,} characters: "
                "give a table with one row a line"
            )
