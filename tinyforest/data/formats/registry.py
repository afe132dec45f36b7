"""Selects the format of a file by its content, and opens it as a Source."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain

from tinyforest.common.errors import TinyforestError
from tinyforest.data.formats import (
    audio,
    buffers,
    excel,
    json_document,
    json_lines,
    labview,
    matlab,
    multi_line,
    numpy_files,
)
from tinyforest.data.formats.guards import translate_library_errors
from tinyforest.data.lines import strip_terminal_markup
from tinyforest.data.signatures import SIGNATURE_BYTES, detect_binary_format
from tinyforest.data.source import ArrowSource, OpenRequest, Source
from tinyforest.data.text_source import TextSource, read_head_text
from tinyforest.data.text_stream import (
    PIPE_BYTES,
    align_blocks_to_lines,
    is_file,
    read_text_blocks,
    translate_read_errors,
)

# The files that are read from a directory.
DATA_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".dat", ".lvm", ".json", ".jsonl", ".ndjson", ".parquet"}
DATA_SUFFIXES |= {".wav", ".flac", ".aif", ".aiff", ".w64", ".mat", ".h5", ".hdf5", ".npy", ".npz"}
DATA_SUFFIXES |= {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}


def open_file(request: OpenRequest, stack: ExitStack) -> Source:
    """Open the file or pipe of `request`; `stack` closes its stream.

    A file that cannot be read as it is gets a second attempt, in the dialect that the model saved.
    """
    try:
        return _open_by_content(request, stack)
    except TinyforestError:
        options = request.options.apply_saved_dialect()
        if is_file(request.path) and options.to_saved_dialect() != request.options.to_saved_dialect():
            with suppress(TinyforestError):
                return _open_by_content(replace(request, options=options), stack)
        raise


def _open_by_content(request: OpenRequest, stack: ExitStack) -> Source:
    if is_file(request.path):
        with translate_read_errors(request.name), request.path.open("rb") as file:
            binary_format = detect_binary_format(file.read(SIGNATURE_BYTES))
        if binary_format:
            return BINARY_FORMATS[binary_format](request)
        if request.path.suffix.lower() == ".mat":  # version 4 has no signature
            return matlab.open_matlab(request)
    stream = stack.enter_context(
        closing(read_text_blocks(request.path, request.name, request.options.encoding))
    )
    head = read_head_text(stream, is_live=bool(request.columns), min_length=PIPE_BYTES)
    sample, blocks = strip_terminal_markup(head[:PIPE_BYTES]), chain([head], stream)
    is_live = bool(request.columns) and not is_file(request.path)
    is_single_line = not is_live and "\n" not in sample.strip()
    if json_document.is_json_document(sample) and (is_single_line or not json_lines.is_json_lines(sample)):
        return json_document.open_json_document(request, blocks)
    lines = map(strip_terminal_markup, align_blocks_to_lines(blocks, request.name))
    if request.options.buffer_per_line:
        return buffers.BufferSource(request, lines)
    return next((opener for matches, opener in LINE_FORMATS if matches(sample)), TextSource)(request, lines)


def _open_zip(request: OpenRequest) -> Source:
    with translate_library_errors(request.name, "a zip archive"), zipfile.ZipFile(request.path) as archive:
        members = archive.namelist()
    if members and all(name.endswith(".npy") for name in members):
        return numpy_files.open_npz(request)
    if any(name.startswith("xl/") or name == "content.xml" for name in members):
        return excel.open_workbook(request)
    raise TinyforestError(f"{request.name} is a zip archive: extract it, and give the directory")


BINARY_FORMATS: dict[str, Callable[[OpenRequest], Source]] = {  # by the keys of SUPPORTED_SIGNATURES
    "Parquet": lambda request: ArrowSource.from_parquet(request.path, request.name),
    "audio": audio.open_audio,
    "MATLAB": matlab.open_matlab,
    "HDF5": matlab.open_hdf5,
    "NumPy": numpy_files.open_npy,
    "zip": _open_zip,
    "Excel": excel.open_workbook,
}
# A test of the first lines, and the reader of all lines. Any other text is delimited.
LINE_FORMATS: list[tuple[Callable[[str], bool], Callable[[OpenRequest, Iterator[str]], Source]]] = [
    (labview.is_labview, labview.open_labview),
    (json_lines.is_json_lines, json_lines.JsonLinesSource),
    (multi_line.has_multi_line_records, multi_line.open_multi_line_records),
]
