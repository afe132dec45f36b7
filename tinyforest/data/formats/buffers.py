"""Text with one buffer of interleaved samples on each line, as NanoEdge AI Studio saves it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from tinyforest.common.arrays import Floats, Ints
from tinyforest.data import arrow
from tinyforest.data.formats.matrix import (
    create_matrix_chunk,
    get_buffer_length,
    get_channel_names,
    needs_recording_breaks,
)
from tinyforest.data.number_format import detect_number_format
from tinyforest.data.signatures import reject_binary_text
from tinyforest.data.source import Chunk, EmptySourceError, OpenRequest, Source, get_head_row_count
from tinyforest.data.text_source import read_head_text

SAMPLE_LINES = 20
SAMPLE_CELLS = 256
# A number at the start of the line or, if the first cell is corrupt, several after it.
BUFFER_START = re.compile(r'[\s"]*[-+]?\.?\d|[^,;\s]*(?:[,;\s"]+[-+]?\d[\d.]*(?![\d.])(?:[eE][-+]?\d+)?){3}')


class BufferSource(Source):
    """A malformed line gives a whole buffer of invalid rows, so that later windows stay aligned."""

    row_unit = "line"

    def __init__(self, request: OpenRequest, blocks: Iterator[str]) -> None:
        self.name, self._notes, self._blocks, options = request.name, request.notes, blocks, request.options
        self._head_text = read_head_text(blocks, is_live=bool(request.columns))
        reject_binary_text(self._head_text, self.name)
        sample = list(filter(BUFFER_START.match, self._head_text.split("\n")))[:SAMPLE_LINES]
        if not sample:
            raise EmptySourceError(f"{self.name} has no line of numbers")
        has_spaces = re.search(r"\d +[-+]?\d", sample[-1])
        detected = next((mark for mark in ";\t" if mark in sample[-1].strip()), " " if has_spaces else ",")
        self._separator = options.separator_character or detected
        rows = [self._normalize_line(line).split(self._separator) for line in sample]
        self._value_count = Counter(map(len, reversed(rows))).most_common(1)[0][0]
        self._length = self.buffer_length = get_buffer_length(request, self._value_count)
        self._needs_breaks = needs_recording_breaks(request, self._length)
        cells = [cell.strip() for row in rows for cell in row[:SAMPLE_CELLS]]
        self._number_format = detect_number_format(cells, self._separator, options.decimal_mark, self.name)
        self.names = get_channel_names(request, self._value_count // self._length)
        self.reading_columns = frozenset(range(len(self.names)))

    def read_head(self) -> Chunk:
        indices, row_count = range(len(self.names)), get_head_row_count(len(self.names))
        lines = list(filter(BUFFER_START.match, self._head_text.split("\n")))[: row_count // self._length + 1]
        rows = self._parse_lines(lines)[0].reshape(-1, len(indices))
        return create_matrix_chunk(rows, np.arange(len(rows)) // self._length + 1, indices, indices)

    def iter_chunks(self, numeric: Sequence[int], textual: Sequence[int]) -> Iterator[Chunk]:
        first_line = 1
        for block in chain([self._head_text], self._blocks):
            lines = dict(enumerate(block.removesuffix("\n").split("\n"), first_line))
            first_line += len(lines)
            for number in [number for number, line in lines.items() if not BUFFER_START.match(line)]:
                if lines.pop(number).strip():
                    self._notes.add_skipped("line{} of text", f"{self.name} line {number}")
            buffers, value_counts = self._parse_lines(list(lines.values()))
            line_numbers, step = np.array(list(lines)), 1 if self._needs_breaks else max(1, len(lines))
            for start in range(0, len(lines), step):
                part = slice(start, start + step)
                rows = buffers[part].reshape(-1, len(self.names))
                row_numbers = np.repeat(line_numbers[part], self._length)
                chunk = create_matrix_chunk(rows, row_numbers, numeric, textual, self._needs_breaks)
                yield replace(chunk, row_errors=self._describe_errors(value_counts[part]))

    def _normalize_line(self, line: str) -> str:
        line = line.replace('"', "")
        return (
            " ".join(line.split()) if self._separator == " " else line.strip().removesuffix(self._separator)
        )

    def _parse_lines(self, lines: Sequence[str]) -> tuple[Floats, Ints]:
        """Return the values (lines x values; NaN for a malformed line) and each line's number of cells."""
        lines = [self._normalize_line(line) for line in lines]
        value_counts = np.array([line.count(self._separator) + 1 for line in lines], np.int64)
        is_valid = value_counts == self._value_count
        valid_lines = arrow.from_strings([lines[index] for index in np.flatnonzero(is_valid)])
        cells = arrow.trim_whitespace(pc.split_pattern(valid_lines, self._separator).flatten())
        buffers = np.full((len(lines), self._value_count), np.nan)
        buffers[is_valid] = self._number_format.parse_cells(cells).reshape(-1, self._value_count)
        return buffers, value_counts

    def _describe_errors(self, value_counts: Ints) -> dict[int, str]:
        return {
            row: f"{value_counts[index]:,} values instead of {self._value_count:,}"
            for index in np.flatnonzero(value_counts != self._value_count).tolist()
            for row in range(index * self._length, (index + 1) * self._length)
        }
