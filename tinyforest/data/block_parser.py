"""Parses blocks of text lines into chunks, and detects corrupt lines.

Arrow parses a clean block directly. Any other block is first classified line by line.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tinyforest.common import limits
from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.common.units import format_count
from tinyforest.data import arrow
from tinyforest.data.dialect import Dialect
from tinyforest.data.lines import COMMENT, has_irregular_quotes, may_contain_comments, split_row
from tinyforest.data.names import fold_name, format_names, truncate_text
from tinyforest.data.number_format import is_number
from tinyforest.data.source import Chunk, NoteCollector
from tinyforest.data.unit_suffixes import strip_column_unit

MIN_FORMAT_ROWS = 8
FORMAT_SAMPLE_CELLS = 4096
PLAIN_NUMBER = re.compile(r"[-+]?(\d+)(?:[.,](\d*))?")
TOTALS_ROW = re.compile(
    r'"?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|average|mean):?"?[,;\t|]', re.IGNORECASE
)


class BlockParser:
    """Blocks end in a newline. `first_line` is the number of a block's first line."""

    def __init__(
        self,
        dialect: Dialect,
        source_name: str,
        numeric: Sequence[int],
        textual: Sequence[int],
        notes: NoteCollector,
    ) -> None:
        self._dialect, self._source_name, self._notes = dialect, source_name, notes
        self._numeric, self._textual = numeric, textual
        self._classifier = LineClassifier(dialect, source_name, notes)

    def parse_block(self, text: str, first_line: int) -> tuple[Chunk, int]:
        """Return the rows of `text` and its line count."""
        content = text.encode()
        line_count = int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n")))
        last_line_offset = text.rfind("\n", 0, -1) + 1
        totals = TOTALS_ROW.match(text, last_line_offset)
        if line_count > 2 and totals and text.count(totals[0], 0, last_line_offset) == 0:
            self._notes.add_skipped(
                "row{} of totals", f"{self._source_name} line {first_line + line_count - 1}"
            )
            return self.parse_line_by_line(text[:last_line_offset], first_line), line_count
        is_clean = not may_contain_comments(text) and not has_irregular_quotes(text)
        chunk = self._parse_clean_block(content, first_line, line_count) if is_clean else None
        return chunk or self.parse_line_by_line(text, first_line), line_count

    def parse_line_by_line(self, text: str, first_line: int) -> Chunk:
        rows, row_numbers, row_errors = self._classifier.classify_lines(text, first_line)
        header_lines = tuple(self._classifier.header_lines)
        types = dict.fromkeys([*self._numeric, *self._textual], pa.string())
        if rows:
            columns = self._read_csv("\n".join([*rows, ""]).encode(), types, multiline=True)
        else:
            columns = dict.fromkeys(types, arrow.from_strings([]))
        cells = {index: arrow.trim_whitespace(column) for index, column in columns.items()}
        numbers = {
            index: self._dialect.number_format.parse_cells(
                strip_column_unit(cells[index], self._dialect.units.get(index))
            )
            for index in self._numeric
        }
        return Chunk(np.array(row_numbers, np.int64), numbers, cells, row_errors, header_lines=header_lines)

    def _parse_clean_block(self, content: bytes, first_line: int, line_count: int) -> Chunk | None:
        """Return None unless every line is a row and every reading a number."""
        types = dict.fromkeys(self._numeric, pa.float64()) | dict.fromkeys(self._textual, pa.string())
        try:
            columns = self._read_csv(content, types, multiline=False)
        except pa.ArrowInvalid:
            return None
        cells = {index: arrow.trim_whitespace(columns[index]) for index in self._textual}
        echoed = {
            index: self._dialect.number_format.parse_cells(cells[index])
            for index in self._numeric
            if index in cells
        }
        has_nan = any(np.isnan(values).any() for values in echoed.values())
        if has_nan or len(columns[self._numeric[0]]) != line_count:
            return None
        numbers = {index: arrow.to_numpy(columns[index]) for index in self._numeric if index not in cells}
        return Chunk(np.arange(first_line, first_line + line_count), numbers | echoed, cells)

    def _read_csv(
        self, content: bytes, types: dict[int, pa.DataType], multiline: bool
    ) -> dict[int, pa.Array]:
        table = pyarrow.csv.read_csv(
            arrow.create_reader(content),
            pyarrow.csv.ReadOptions(
                column_names=[str(index) for index in range(len(self._dialect.header.names))],
                block_size=len(content) + 1 if multiline else limits.MAX_LINE_BYTES,
                use_threads=len(content) > limits.MAX_LINE_BYTES,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._dialect.separator, newlines_in_values=multiline, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                column_types={str(index): type_ for index, type_ in types.items()},
                include_columns=[str(index) for index in types],
                null_values=[],
                decimal_point=self._dialect.number_format.decimal_marks[0],
                check_utf8=False,
            ),
        )
        return {
            index: arrow.combine_chunks(column) for index, column in zip(types, table.columns, strict=True)
        }


class LineClassifier:
    """Separates rows, malformed rows, and lines that are not data, such as comments."""

    def __init__(self, dialect: Dialect, source_name: str, notes: NoteCollector) -> None:
        self._dialect, self._source_name, self._notes = dialect, source_name, notes
        self._width = len(dialect.header.names)
        self._header = [fold_name(name) for name in dialect.header.names if name]
        self.header_lines: list[int] = []  # the line numbers of the last block's repeated headers

    def classify_lines(self, text: str, first_line: int) -> tuple[list[str], list[int], dict[int, str]]:
        """Return lines of the table's width, their line numbers, and the errors of the malformed ones."""
        lines = text.split("\n")[:-1]
        line_numbers = range(first_line, first_line + len(lines))
        rows: list[str] = []
        row_numbers: list[int] = []
        row_errors: dict[int, str] = {}
        next_index, self.header_lines = 0, []
        for index in self._find_irregular_lines(lines):
            if index < next_index:
                continue
            rows += lines[next_index:index]
            row_numbers += line_numbers[next_index:index]
            cells, line_count = self._split_row(lines, index)
            next_index = index + line_count
            if self._skip_non_data_line(lines[index], cells, line_numbers[index]):
                continue
            if len(cells) != self._width:
                row_errors[len(rows)] = self._describe_width_error(lines[index], len(cells))
                cells = [""] * self._width
            rows.append(self._dialect.separator.join('"' + cell.replace('"', '""') + '"' for cell in cells))
            row_numbers.append(line_numbers[index])
        return rows + lines[next_index:], [*row_numbers, *line_numbers[next_index:]], row_errors

    def _find_irregular_lines(self, lines: list[str]) -> list[int]:
        """A fast filter, so that most lines need no parsing here."""
        separator, separator_count = self._dialect.separator, self._width - 1
        padding = separator + " \t"
        longest_name = max(self._dialect.header.names, key=len)
        return [
            index
            for index, line in enumerate(lines)
            if line.count(separator) != separator_count
            or line.lstrip(padding)[:1] in "#/`"
            or '"' in line
            or longest_name in line
        ]

    def _split_row(self, lines: list[str], index: int) -> tuple[list[str], int]:
        cells, line_count = split_row(lines, index, self._dialect.separator)
        if line_count > 1 and len(cells) != self._width:  # stray quotes must not merge the rows between them
            cells, line_count = lines[index].split(self._dialect.separator), 1
        named_count = len(self._header)
        if len(cells) > self._width and not any(cells[self._width :]):
            cells = cells[: self._width]
        elif len(cells) == named_count and cells[-1] and not any(self._dialect.header.names[named_count:]):
            cells += [""] * (self._width - named_count)
        return cells, line_count

    def _skip_non_data_line(self, line: str, cells: list[str], line_number: int) -> bool:
        """Return whether the line is blank, a comment or a repeated header, and note it if so."""
        location = f"{self._source_name} line {line_number}"
        if not line.strip() or (not any(cells) and line != '""'):  # "" is how pandas writes a lone empty cell
            if line.strip():
                self._notes.add_skipped("empty row{}", location)
        elif self._dialect.has_comments and COMMENT.match(line):
            self._notes.add_skipped("comment line{}", location)
        elif self._is_header(cells, location):
            self._notes.add_skipped("repeated header{}", location)
            self.header_lines.append(line_number)
        else:
            return False
        return True

    def _is_header(self, cells: list[str], location: str) -> bool:
        if any(map(is_number, cells)):
            return False
        names = [fold_name(cell) for cell in cells if cell]
        if names == self._header[-len(names) :] and len(names) >= len(self._header) - (not cells[0]):
            return True
        if len(names) > 1 and set(names) >= set(self._header):
            raise TinyforestError(
                f"{location} starts a table with other columns ({format_names(cells)}): "
                "give each table as a file of its own"
            )
        return False

    def _describe_width_error(self, line: str, count: int) -> str:
        return f"{format_count(count, 'cell')} instead of {self._width}: {truncate_text(line)}"


class CorruptionDetector:
    """Finds corrupt lines that still parse: a truncated last cell, or a lost decimal point.

    Both show only against the column's usual format, such as the two decimals of Serial.print.
    It must receive every block of one source, in order.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._names = dialect, dialect.header.names
        self._sample_row_count = max(MIN_FORMAT_ROWS, FORMAT_SAMPLE_CELLS // len(self._names))
        self._formats: dict[int, FixedDecimalFormat] = {}
        self._previous_block = ""

    def find_corrupt_rows(self, chunk: Chunk, text: str, first_line: int) -> dict[int, str]:
        if not self._previous_block and not self._dialect.number_format.has_grouping:
            rows = self._split_rows(text.split("\n", self._sample_row_count)[: self._sample_row_count])
            formats = {
                index: FixedDecimalFormat.from_cells([row[index] for row in rows]) for index in chunk.numbers
            }
            self._formats = {index: format_ for index, format_ in formats.items() if format_}
        errors = self._find_lost_points(chunk, text, first_line)
        has_unterminated_row = not text.endswith("\n") and len(chunk.row_numbers) > 0
        if has_unterminated_row and self._is_last_line_truncated(self._previous_block + text):
            errors[len(chunk.row_numbers) - 1] = "the last line is cut short"
        self._previous_block = text
        return errors

    def _find_lost_points(self, chunk: Chunk, text: str, first_line: int) -> dict[int, str]:
        suspects = [
            (row, index)
            for index, format_ in self._formats.items()
            for row in format_.find_suspect_rows(chunk.numbers[index])
        ]
        lines = text.split("\n") if suspects else []
        return {
            int(row): f"{self._names[index]} has lost its decimal point: {cells[index]}"
            for row, index in suspects
            for cells in self._split_rows([lines[chunk.row_numbers[row] - first_line]])
            if cells[index].lstrip("-").isdigit()
        }

    def _is_last_line_truncated(self, text: str) -> bool:
        *above, last = text.split("\n")[-self._sample_row_count - 1 :]
        earlier = [cells[-1] for cells in self._split_rows(above)]
        return any(_is_cell_truncated(cells[-1], earlier) for cells in self._split_rows([last]))

    def _split_rows(self, lines: Sequence[str]) -> list[list[str]]:
        """Return the cells of those `lines` that have the table's width."""
        uncommented = (line for line in lines if not COMMENT.match(line))
        rows = (split_row([line], 0, self._dialect.separator)[0] for line in uncommented)
        return [row for row in rows if len(row) == len(self._names)]


def _is_cell_truncated(cell: str, earlier: Sequence[str]) -> bool:
    """Whether the last cell of an unfinished line is shorter than those above it ever were."""
    if not cell or cell in earlier or len(earlier) < MIN_FORMAT_ROWS:
        return False
    if not (number := PLAIN_NUMBER.fullmatch(cell)):
        return any(other.startswith(cell) for other in earlier)
    others = [match for match in map(PLAIN_NUMBER.fullmatch, earlier) if match]
    if len(decimals := {len(other[2] or "") for other in others}) == 1 and decimals != {0}:
        return len(number[2] or "") < decimals.pop()
    return bool(others) and number[2] is None and all(len(number[1]) < len(other[1]) for other in others)


@dataclass(frozen=True)
class FixedDecimalFormat:
    """A column that always has the same number of decimals."""

    scale: float
    low: float
    high: float

    @classmethod
    def from_cells(cls, cells: Sequence[str]) -> Self | None:
        matches = [match for match in map(PLAIN_NUMBER.fullmatch, cells) if match and match[2]]
        decimals = {len(match[2]) for match in matches}
        if len(decimals) != 1 or len(matches) < max(MIN_FORMAT_ROWS, 0.9 * len(cells)) or max(decimals) > 9:
            return None
        values = [float(match[0].replace(",", ".")) for match in matches]
        span = max(values) - min(values)
        return cls(10.0 ** decimals.pop(), min(values) - span, max(values) + span)

    def find_suspect_rows(self, values: Floats) -> Ints:
        """Find integers that are far out of range, but in range once the decimal point is restored."""
        outliers = np.flatnonzero(np.abs(values) > 2 * max(-self.low, self.high))
        if not len(outliers):
            return outliers
        is_integer, restored = values[outliers] == np.trunc(values[outliers]), values[outliers] / self.scale
        return outliers[is_integer & (self.low <= restored) & (restored <= self.high)]
