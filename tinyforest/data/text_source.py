"""Reads delimited text in blocks of whole lines."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from tinyforest.common.errors import TinyforestError
from tinyforest.data.block_parser import BlockParser, CorruptionDetector
from tinyforest.data.dialect import Dialect, detect_dialect
from tinyforest.data.lines import MAX_QUOTED_LINES, has_open_quote
from tinyforest.data.names import truncate_text
from tinyforest.data.signatures import reject_binary_text
from tinyforest.data.source import Chunk, NoteCollector, OpenRequest, Source, get_head_row_count
from tinyforest.data.text_stream import PIPE_BYTES

HEAD_CHARACTERS = 2 << 20
MAX_LIVE_PREAMBLE_LINES = 100  # the table of a live stream must begin within this many lines


class TextSource(Source):
    """A Source for delimited text. `blocks` holds whole lines; `dialect` is detected unless given."""

    row_unit = "line"

    def __init__(self, request: OpenRequest, blocks: Iterable[str], dialect: Dialect | None = None) -> None:
        self.name, self._notes, self._blocks = request.name, request.notes, iter(blocks)
        if dialect:
            text, self._dialect = read_head_text(self._blocks, is_live=bool(request.columns)), dialect
        else:
            text, self._dialect = self._read_until_dialect(request)
        header, number_format = self._dialect.header, self._dialect.number_format
        self.names, self.sample_rate, self.time_columns = (
            header.names,
            header.sample_rate,
            header.time_columns,
        )
        self.decimal_mark = number_format.decimal_marks if number_format.has_grouping else None
        lines = text.split("\n", header.start)
        self._head_text = "".join(lines[header.start :])
        for index, line in enumerate(() if dialect else lines[: header.start]):
            if index != header.names_line and re.search(r"\w", line):
                self._notes.add_skipped(
                    "line{} above the table", f"{self.name} line {index + 1} ({truncate_text(line)})"
                )

    def read_head(self) -> Chunk:
        row_count, indices = get_head_row_count(len(self.names)), range(len(self.names))
        lines = self._head_text[:HEAD_CHARACTERS].split("\n", row_count)[:row_count]
        parser = BlockParser(self._dialect, self.name, indices, indices, NoteCollector())
        return parser.parse_line_by_line(
            self._dialect.normalize_lines("\n".join(lines) + "\n"), self._dialect.header.start + 1
        )

    def iter_chunks(self, numeric: Sequence[int], textual: Sequence[int]) -> Iterator[Chunk]:
        parser = BlockParser(self._dialect, self.name, numeric, textual, self._notes)
        corruption_detector = CorruptionDetector(self._dialect)
        line = self._dialect.header.start + 1
        for block in _align_blocks_to_rows(chain([self._head_text], self._blocks)):
            text = self._dialect.normalize_lines(block)
            chunk, line_count = parser.parse_block(text if text.endswith("\n") else text + "\n", line)
            chunk.row_errors.update(corruption_detector.find_corrupt_rows(chunk, text, line))
            yield chunk
            line += line_count

    def _read_until_dialect(self, request: OpenRequest) -> tuple[str, Dialect]:
        """When scoring, read no further than the first row: the next may be an hour away."""
        text, options, columns = "", request.options, request.columns
        for block in self._blocks:
            text += block
            if len(text) >= HEAD_CHARACTERS or (
                columns and text.count("\n") > MAX_LIVE_PREAMBLE_LINES + (options.header or 0)
            ):
                break
            if columns:
                with suppress(TinyforestError):
                    reject_binary_text(text, self.name)
                    dialect = detect_dialect(text, self.name, options, columns)
                    if dialect.header.is_certain:
                        return text, dialect
        reject_binary_text(text, self.name)
        return text, detect_dialect(text, self.name, options, columns)


def read_head_text(blocks: Iterator[str], is_live: bool, min_length: int = HEAD_CHARACTERS) -> str:
    """Join `blocks` up to `min_length` characters or, if `is_live`, up to the first non-blank line."""
    text = ""
    for block in blocks:
        text += block
        if len(text) >= min_length or (is_live and "\n" in text.lstrip()):
            break
    return text


def _align_blocks_to_rows(blocks: Iterator[str]) -> Iterator[str]:
    """Yield blocks that do not end inside a quoted cell. A live stream's small blocks are never delayed."""
    pending = ""
    for block in blocks:
        text, pending = pending + block, ""
        if len(block) >= PIPE_BYTES and has_open_quote(text):
            tail = text.rsplit("\n", MAX_QUOTED_LINES)[1:]
            open_indices = [index for index, line in enumerate(tail) if has_open_quote(line)]
            pending = "\n".join(tail[open_indices[-1] :]) if open_indices else ""
        if text := text.removesuffix(pending):
            yield text
    if pending:
        yield pending
