"""WAV and other lossless audio, streamed through libsndfile. Samples keep the values that the file stores."""

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tinyforest.common import progress
from tinyforest.data.formats.guards import translate_library_errors
from tinyforest.data.formats.matrix import MatrixBlocks, MatrixSource
from tinyforest.data.source import OpenRequest, Source

# The type to read, and the right shift and offset that undo libsndfile's scaling to that type.
SAMPLE_CONVERSIONS = {
    "PCM_U8": ("int16", 8, 128),
    "PCM_S8": ("int16", 8, 0),
    "PCM_24": ("int32", 8, 0),
    "PCM_32": ("int32", 0, 0),
    "FLOAT": ("float32", 0, 0),
    "DOUBLE": ("float64", 0, 0),
}
DEFAULT_CONVERSION = ("int16", 0, 0)  # 16-bit PCM, and the codecs that decode to it
MAX_HEADER_BYTES = 4096
UNSET_DATA_SIZE = re.compile(rb"data(\0\0\0\0)(?![A-Za-z0-9 ]{4})")  # followed by samples, not by a chunk


def open_audio(request: OpenRequest) -> Source:
    with translate_library_errors(request.name, "audio"), _open_sound_file(request.path) as file:
        channel_count, sample_rate = file.channels, file.samplerate
        dtype, shift, offset = SAMPLE_CONVERSIONS.get(file.subtype, DEFAULT_CONVERSION)

    def read_blocks(frame_count: int) -> MatrixBlocks:
        with (
            translate_library_errors(request.name, "audio"),
            _open_sound_file(request.path) as file,
            progress.track_task(f"Reading {request.path.name}", file.frames) as advance,
        ):
            while len(frames := file.read(frame_count, dtype, always_2d=True)):
                yield (frames >> shift) + offset if shift else frames, False
                advance(len(frames))

    source = MatrixSource(request, channel_count, read_blocks)
    source.sample_rate, source.reading_columns = float(sample_rate), frozenset(range(channel_count))
    return source


@contextmanager
def _open_sound_file(path: Path) -> Iterator[Any]:
    """A recorder that loses power leaves the sizes in its header at 0: they are set in a private mapping."""
    import soundfile

    with soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path)) as file:
        if file.frames:
            yield file
            return
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY) as content:
        if size := UNSET_DATA_SIZE.search(content[:MAX_HEADER_BYTES]):
            for start in (4, size.start(1)):  # each size counts the bytes after it
                content[start : start + 4] = min(len(content) - start - 4, 0xFFFFFFFF).to_bytes(4, "little")
        with soundfile.SoundFile(content) as file:
            yield file
