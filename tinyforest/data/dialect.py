"""Detects a text file's dialect from its first lines: separator, number format, header and first row."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from tinyforest.data.header import Header, HeaderDetector, SampleRow
from tinyforest.data.lines import (
    COMMENT,
    PairLayout,
    collapse_spaces,
    detect_pair_layout,
    split_row,
    strip_pair_names,
)
from tinyforest.data.names import check_column_count, fold_name, normalize_name
from tinyforest.data.number_format import NumberFormat, detect_number_format, is_number
from tinyforest.data.options import DECIMAL_NAMES, ReadOptions
from tinyforest.data.source import EmptySourceError
from tinyforest.data.unit_suffixes import detect_column_units, has_unit_suffixes, strip_unit, strip_units

SEPARATORS = "\t;,|"  # on a tie, the first: commas also occur inside numbers
SAMPLE_CHARACTERS = 1 << 14
SAMPLE_LINES = 8
UNIFORM_SAMPLE_LINES = 160
NUMBER = re.compile(r"[-+]?\d[\d.]*")
MAX_PREAMBLE_CHARACTERS = 1 << 18
# A logger's date and time, joined to the row by a space instead of the separator.
# In a quoted cell, the rest must be one number with an optional unit, and not a UTC offset.
LEADING_TIME = re.compile(
    r'(?m)^(?P<quote>")?(?P<time>(?:[\d/.-]{8,10}[ T])?\d\d?:\d\d:[\d.]+Z?) +(?=[-+]?\d)'
    r'(?(quote)(?![-+](?:0\d|1[0-4])(?:00|30|45)?(?: [A-Z]{3,5})?")(?=[-+]?\d+(?:[.,]\d+)?[^\d"\n]*"))'
)


@dataclass(frozen=True)
class Dialect:
    separator: str
    number_format: NumberFormat
    header: Header
    has_comments: bool = True  # false where the rows themselves start with #
    pair_layout: PairLayout = ()  # where each line names its own values
    units: dict[int, str] = field(default_factory=dict)  # by column index: the suffix of its numbers
    has_leading_time: bool = False

    def normalize_lines(self, text: str) -> str:
        """Return the same lines with only cells and single separators."""
        if self.pair_layout:
            return strip_pair_names(text, self.pair_layout)
        if self.has_leading_time:
            return _separate_leading_times(text, self.separator)
        return collapse_spaces(text) if self.separator == " " else text


@dataclass(frozen=True)
class SeparatorFit:
    """How well a separator splits lines into numbers."""

    width: int
    row_count: int
    digit_count: int


def detect_dialect(text: str, source_name: str, options: ReadOptions, columns: Sequence[str]) -> Dialect:
    """Detect the dialect of `text`, the start of a source. `columns` are the expected readings, if known."""
    lines = _sample_lines(text, options.header or 0)
    if not options.header and (pair_layout := detect_pair_layout(lines)):
        return _create_pair_dialect(lines, pair_layout, columns)
    uncommented = [line for line in lines if not COMMENT.match(line)]
    has_uncommented_digits = any(re.search(r"\d", line) for line in uncommented[1:])
    has_comments = has_uncommented_digits or not _has_hash_prefixed_rows(lines)
    table_lines = uncommented if has_comments else lines
    has_units = has_unit_suffixes(table_lines, columns)
    if has_units:
        table_lines = [strip_units(line) for line in table_lines]
    if time_separator := _detect_separator_after_time(table_lines, options):
        lines = [_separate_leading_times(line, time_separator) for line in lines]
    separator = time_separator or options.separator_character or _detect_separator(table_lines, options)
    rows = _split_rows(lines, separator, has_comments)
    units = detect_column_units([row.cells for row in rows]) if has_units else {}
    if units:
        rows = [
            replace(row, cells=[strip_unit(cell, units.get(index)) for index, cell in enumerate(row.cells)])
            for row in rows
        ]
    if not rows:
        raise EmptySourceError(f"{source_name} is empty")
    header = HeaderDetector(rows, _measure_fit(rows).width, source_name, options, columns).detect_header()
    body = [row for row in rows if row.start >= header.start and not row.is_comment]
    cells = [cell for row in body if len(row.cells) == len(header.names) for cell in row.cells]
    saved_decimal = DECIMAL_NAMES.get(options.saved_dialect.decimal or "")
    if saved_decimal == separator and len(header.names) > 1 and not any('"' in line for line in lines):
        saved_decimal = None  # unquoted cells between commas have no decimal comma
    number_format = detect_number_format(cells, separator, options.decimal_mark, source_name, saved_decimal)
    return Dialect(
        separator, number_format, header, has_comments, units=units, has_leading_time=bool(time_separator)
    )


def _detect_separator_after_time(lines: Sequence[str], options: ReadOptions) -> str | None:
    """Return the separator of lines such as `06:00:00 1.5, 2.5`, or None for any other layout."""
    matches = filter(None, map(LEADING_TIME.match, lines))
    rests = [(match["quote"] or "") + match.string[match.end() :] for match in matches]
    if 2 * len(rests) <= sum(bool(re.search(r"\d", line)) for line in lines):
        return None
    separator = options.separator_character or _detect_separator(rests, options)
    may_be_decimal = separator == "," and not re.search(r'\.|, |,\d+,|",', rests[0])
    return separator if separator != " " and separator in rests[0] and not may_be_decimal else None


def _separate_leading_times(text: str, separator: str) -> str:
    def separate(match: re.Match[str]) -> str:
        quote = match["quote"] or ""
        return f"{quote}{match['time']}{quote}{separator}{quote}"

    return LEADING_TIME.sub(separate, text)


def _sample_lines(text: str, header_line: int) -> list[str]:
    """Return the preamble (the lines above the first digit) and a sample of the lines after it."""
    digit = re.search(r"(?m)^[^#/\n\d]*\d", text[:MAX_PREAMBLE_CHARACTERS])
    preamble_length = max(min(header_line, len(text)), text.count("\n", 0, digit.start()) if digit else 0)
    *lines, rest = text.split("\n", preamble_length + SAMPLE_LINES)
    *more, last = rest[:SAMPLE_CHARACTERS].split("\n")
    layouts = set(NUMBER.sub("0", "\n".join(more[UNIFORM_SAMPLE_LINES // 4 :])).split("\n"))
    if len(layouts) == 1 and "0" in layouts.pop() and len(more) > UNIFORM_SAMPLE_LINES:
        return (
            lines + more[:UNIFORM_SAMPLE_LINES]
        )  # the rest has the same layout, and a directory has many files
    return lines + more if len(rest) > SAMPLE_CHARACTERS else [*lines, *more, last]


def _create_pair_dialect(lines: Sequence[str], pair_layout: PairLayout, columns: Sequence[str]) -> Dialect:
    check_column_count(len(pair_layout))
    names = tuple(normalize_name(column) for column, _ in pair_layout)
    values = strip_pair_names("\n".join(lines), pair_layout).split("\n")
    start = next((index for index, line in enumerate(lines) if line != values[index]), 0)
    is_certain = {*map(fold_name, columns)} <= {*map(fold_name, names)}
    return Dialect(",", NumberFormat(), Header(names, start, is_certain), pair_layout=pair_layout)


def _has_hash_prefixed_rows(lines: Sequence[str]) -> bool:
    return any(re.match(r"#\w+[,;\t].*\d", line) for line in lines[1:])


def _detect_separator(lines: Sequence[str], options: ReadOptions) -> str:
    text = "\n".join(lines)
    if declared := re.match(r'"?sep=([\t;,| ])"?\n', text):  # Excel's convention
        return declared[1]
    present = [candidate for candidate in SEPARATORS if candidate in text]
    if options.decimal_mark == "," and '"' not in text:
        present = [candidate for candidate in present if candidate != ","]
    fits = {
        candidate: _measure_fit(_split_rows(lines, candidate, has_comments=False)) for candidate in present
    }
    min_row_count = max(1, sum(map(bool, lines)) // 4)
    if not any(fit.width > 1 and fit.row_count >= min_row_count for fit in fits.values()):
        fits[" "] = _measure_fit(_split_rows(lines, " ", has_comments=False))
    best = max(fits, key=lambda candidate: fits[candidate].digit_count)
    if not fits[best].row_count and present:  # no numbers at all
        return max(present, key=text.count)
    if fits[best].row_count and fits[best].width > 1:
        return best
    return ";" if options.decimal_mark == "," else ","  # one column


def _split_rows(lines: Sequence[str], separator: str, has_comments: bool) -> list[SampleRow]:
    if separator == " ":
        lines = [collapse_spaces(line).strip() for line in lines]
    rows, index = [], 0
    while index < len(lines):
        prefix = COMMENT.match(lines[index]) if has_comments else None
        # A comment may be the header, and so may a line whose first name is just #.
        if prefix and lines[index][prefix.end() : prefix.end() + 1] != separator.strip():
            cells, line_count = split_row([lines[index][prefix.end() :].lstrip()], 0, separator)
        else:
            cells, line_count = split_row(lines, index, separator)
        if any(cells):
            rows.append(SampleRow(index, index + line_count, cells, is_comment=bool(prefix)))
        index += line_count
    return rows


def _measure_fit(rows: Sequence[SampleRow]) -> SeparatorFit:
    """Measure the row width that has the most digits. A header of that width doubles its weight."""
    row_counts, digit_counts, header_widths = Counter[int](), Counter[int](), set()
    for row in rows:
        width = len(row.cells)
        if row.is_comment:
            continue
        if any(map(is_number, row.cells)):
            check_column_count(len(row.cells))
            row_counts[width] += 1
            digit_counts[width] += sum(map(len, compress(row.cells, row.numeric_mask)))
        else:
            header_widths.add(width)
    if not digit_counts:
        return SeparatorFit(max((len(row.cells) for row in rows), default=0), 0, 0)
    width = max(digit_counts, key=lambda width: digit_counts[width] * (2 if width in header_widths else 1))
    return SeparatorFit(width, row_counts[width], digit_counts[width])
