"""Detects the column names among titles, banners, units and the first rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tinyforest.common.errors import TinyforestError
from tinyforest.data.names import (
    check_column_count,
    fold_name,
    generate_names,
    normalize_name,
    resolve_default_names,
)
from tinyforest.data.number_format import MISSING_VALUE, UNIT_SYMBOL, is_number, parse_sample_interval
from tinyforest.data.options import ReadOptions

COMMON_COLUMN_NAMES = {"time", "timestamp", "date", "label"}
MIN_RELIABLE_ROW_COUNT = 3
MIN_BUFFER_WIDTH = 32
TIME_AXIS_UNIT = re.compile(r"(?i:seconds?|sequence)")  # as oscilloscopes write it
UNIT = re.compile(rf"[\[(].*[\])]|-+|units?|\S{{0,4}}[°%/µ²]\S{{0,4}}|{UNIT_SYMBOL}|{TIME_AXIS_UNIT.pattern}")


@dataclass(frozen=True)
class SampleRow:
    start: int  # the index of its first line
    end: int  # one past its last line
    cells: list[str]
    is_comment: bool

    @cached_property
    def numeric_mask(self) -> list[bool]:
        return [is_number(cell) for cell in self.cells]

    @cached_property
    def words(self) -> set[str]:
        alphabetic = (cell for cell in self.cells if re.search(r"[^\W\d]|#", cell))
        return {
            fold_name(cell) for cell in alphabetic if not (is_number(cell) or MISSING_VALUE.fullmatch(cell))
        }

    @cached_property
    def number_or_time_mask(self) -> list[bool]:
        """For each cell, whether it is a number or starts like a time."""
        return [
            is_numeric or cell[:1].isdigit()
            for is_numeric, cell in zip(self.numeric_mask, self.cells, strict=True)
        ]

    @property
    def is_prose(self) -> bool:
        """Whether it reads as a sentence, like a boot message and unlike most headers."""
        return any(len(cell.split()) > 3 or re.search(r"\w: ?\w|!|\.\.", cell) for cell in self.cells)

    @property
    def unit_count(self) -> int:
        return sum(bool(UNIT.fullmatch(cell)) and cell.lower() != "n/a" for cell in self.cells)


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # empty for a column with neither a name nor values
    start: int  # the index of the table's first line
    is_certain: bool  # the expected columns have begun, so more lines would not change the answer
    names_line: int | None = None  # the index of the line with the names
    sample_rate: float | None = None  # Hz
    time_columns: frozenset[int] = frozenset()


class HeaderDetector:
    """`width` is that of most rows; `columns` are those that the caller expects, if any."""

    def __init__(
        self,
        rows: Sequence[SampleRow],
        width: int,
        source_name: str,
        options: ReadOptions,
        columns: Sequence[str],
    ) -> None:
        self._rows, self._width, self._source_name = rows, width, source_name
        self._options, self._columns = options, tuple(columns)
        self._required_keys = {fold_name(column) for column in columns}
        self._known_keys = self._required_keys | {
            fold_name(known) for known in (*options.excluded_columns, *options.names)
        }
        self._data_rows = _select_data_rows(rows, width)
        self._filled_columns = {
            index for index in range(width) if any(row.cells[index] for row in self._data_rows)
        }
        # Separators that end a line add no column.
        self._used_width = max(self._filled_columns, default=width - 1) + 1

    def detect_header(self) -> Header:
        line = self._options.header
        if header := self._find_header_above_units():
            return header
        row = self._guess_header_row() if line is None else self._get_row_at_line(line)
        has_readable_row = any(
            sum(other.numeric_mask) >= len(self._columns) for other in self._data_rows if other is not row
        )
        if row is None:
            start = next((other.start for other in _select_numeric_rows(self._rows, self._width)), 0)
            return Header(self._get_default_names(), start, has_readable_row)
        start = self._find_table_start(row)
        has_started = self._has_required_names(row) and self._rows[-1].start >= start
        return Header(self._get_names(row), start, has_readable_row or has_started, row.start)

    def _find_header_above_units(self) -> Header | None:
        """A row of units identifies the names above it, even numeric ones. Surplus cells are settings."""
        first = next((row for row in self._data_rows if not row.unit_count and row.start), None)
        above = [row for row in self._rows if first and row.start < first.start]
        if len(above) < 2 or self._options.header not in (None, above[-2].start + 1):
            return None
        names, units = above[-2:]
        width = self._used_width
        has_units = all(UNIT.fullmatch(cell) and re.search(r"\w", cell) for cell in units.cells[:width])
        has_names = len(names.cells) >= width <= len(units.cells) and all(names.cells[:width])
        has_settings = any(units.numeric_mask[width:])
        if not (has_units and has_names and (has_settings or TIME_AXIS_UNIT.fullmatch(units.cells[0]))):
            return None
        settings = dict(zip(map(fold_name, names.cells[width:]), units.cells[width:], strict=False))
        return Header(
            self._get_names(replace(names, cells=names.cells[:width])),
            units.end,
            is_certain=True,
            names_line=names.start,
            sample_rate=parse_sample_interval(settings.get("increment", "")),
            time_columns=frozenset([0] if TIME_AXIS_UNIT.fullmatch(units.cells[0]) else []),
        )

    def _get_row_at_line(self, line: int) -> SampleRow | None:
        row = next((row for row in self._rows if row.start + 1 == line), None)
        if line and row is None:
            raise TinyforestError(f"line {line} of {self._source_name} holds no names: check --header")
        return row

    def _guess_header_row(self) -> SampleRow | None:
        if not self._data_rows:
            return max(self._rows, key=lambda row: (self._count_known_names(row), len(row.words), -row.start))
        first = self._data_rows[0]
        above = [row for row in self._rows if row.start < first.start]
        banner_end = max(
            (row.start for row in above if not (self._matches_width(row) or row.is_comment)), default=-1
        )
        candidates = [
            row for row in above if self._is_header_candidate(row, before_banner=row.start < banner_end)
        ]
        if not candidates and len(self._data_rows) < MIN_RELIABLE_ROW_COUNT:  # most may be malformed
            candidates = [row for row in above if self._has_required_names(row)]
        if candidates:
            return max(candidates, key=self._rank_candidate)
        if self._count_known_names(first) or self._has_required_names(first) or self._is_index_header(first):
            return first
        self._reject_width_mismatch([row for row in above if not row.is_comment])
        return self._find_header_after_reset()

    def _rank_candidate(self, row: SampleRow) -> tuple[int, ...]:
        return self._count_known_names(row), not row.is_comment, len(row.words), -row.unit_count, row.start

    def _has_required_names(self, row: SampleRow) -> bool:
        return bool(self._required_keys) and self._required_keys <= {fold_name(cell) for cell in row.cells}

    def _is_index_header(self, row: SampleRow) -> bool:
        """0,1,2 is how pandas names an array's columns, though it could be a short row of small readings."""
        is_plausible_row = self._width <= 3 and all(
            "".join(other.cells).isdigit() for other in self._data_rows
        )
        return row.cells == [str(index) for index in range(self._width)] and not is_plausible_row

    def _count_known_names(self, row: SampleRow) -> int:
        return len(row.words & self._known_keys) + len(row.words & COMMON_COLUMN_NAMES)

    def _matches_width(self, row: SampleRow) -> bool:
        return len(row.cells) >= self._used_width and not any(row.cells[self._width :])

    def _is_header_candidate(self, row: SampleRow, before_banner: bool) -> bool:
        word_count, is_single_column = len(row.words), self._used_width == 1
        is_mostly_words = 2 * word_count >= len(self._filled_columns) and word_count > sum(row.numeric_mask)
        is_remark = (row.is_comment and is_single_column) or (
            row.is_prose and (before_banner or is_single_column)
        )
        return self._matches_width(row) and (
            self._count_known_names(row) > 0 or (is_mostly_words and not is_remark)
        )

    def _find_header_after_reset(self) -> SampleRow | None:
        """A capture that began before the board was reset has its header further down."""
        for row in self._rows:
            is_complete = (
                self._matches_width(row) and len(row.words) == self._used_width > 1 and not row.is_comment
            )
            if is_complete and (
                self._count_known_names(row) or (not self._required_keys and " " not in "".join(row.cells))
            ):
                return row
        return None

    def _reject_width_mismatch(self, above: Sequence[SampleRow]) -> None:
        """Names of another width above the rows mean that the rows were split wrongly."""
        first = self._data_rows[0]
        mismatches = [
            row for row in above if len(row.words & self._known_keys) >= min(2, len(self._known_keys) or 2)
        ]
        if above and not self._required_keys and not any(above[-1].numeric_mask):
            nearest = above[-1]
            # Values such as 21,5 under a single name.
            is_split_decimal = self._width == 2 and all(
                "".join(row.cells).lstrip("-").isdigit() for row in self._data_rows
            )
            if not nearest.is_prose and (len(nearest.cells) > 1 or is_split_decimal):
                mismatches.append(nearest)
        if mismatches and not len(mismatches[-1].cells) < len(self._options.names) == self._used_width:
            raise TinyforestError(
                f"lines {mismatches[-1].start + 1} and {first.start + 1} of {self._source_name} have "
                f"{len(mismatches[-1].cells)} and {len(first.cells)} cells: check --separator and --decimal, "
                "name all columns with --names, or give --header 0 if the first is not a header"
            )

    def _find_table_start(self, header: SampleRow) -> int:
        first = self._data_rows[0] if self._data_rows else header
        if self._options.header is None and first.start < header.start and not first.words:
            return first.start
        below = next((row for row in self._rows if row.start > header.start), header)
        is_units = (
            below is not header
            and 2 * below.unit_count > sum(map(bool, below.cells))
            and not any(below.numeric_mask)
        )
        return below.end if is_units else header.end

    def _get_names(self, row: SampleRow) -> tuple[str, ...]:
        check_column_count(len(row.cells))
        if any(mark in cell for cell in row.cells for mark in "\0\ufffd"):
            raise TinyforestError(
                f"{self._source_name} is in another encoding: give --encoding, such as cp1252 or utf-16"
            )
        cells = (row.cells + [""] * self._width)[: self._width] if self._matches_width(row) else row.cells
        fallback_names = ("row", *generate_names(len(cells))[1:])  # pandas and R leave the index unnamed
        return tuple(
            normalize_name(cell) or (fallback_names[index] if index in self._filled_columns else "")
            for index, cell in enumerate(cells)
        )

    def _get_default_names(self) -> tuple[str, ...]:
        options, width = self._options, self._used_width
        if (
            options.window
            and width >= max(options.window, MIN_BUFFER_WIDTH)
            and not (options.names or self._columns)
            and options.header is None
        ):
            raise TinyforestError(
                f"{self._source_name} has {width:,} unnamed values on each line: "
                "give --buffer-per-line CHANNELS if each line is a window of samples, "
                "or --header 0 if each value is a channel"
            )
        names = resolve_default_names(
            range(width, self._width + 1), self._source_name, options, self._columns
        )
        return (*names, *[""] * (self._width - len(names)))


def _select_numeric_rows(rows: Sequence[SampleRow], width: int) -> list[SampleRow]:
    return [row for row in rows if len(row.cells) == width and not row.is_comment and any(row.numeric_mask)]


def _select_data_rows(rows: Sequence[SampleRow], width: int) -> list[SampleRow]:
    """Select the rows with no words in the columns that usually hold numbers or times."""
    rows = _select_numeric_rows(rows, width)
    numeric_columns = [
        index for index in range(width) if 2 * sum(row.number_or_time_mask[index] for row in rows) > len(rows)
    ]
    clean_rows = [
        row
        for row in rows
        if all(
            row.number_or_time_mask[index] or MISSING_VALUE.fullmatch(row.cells[index])
            for index in numeric_columns
        )
    ]
    return clean_rows or rows
