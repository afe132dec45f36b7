"""Parses a sketch's serial output into rows: bare numbers, or the Serial Plotter's `name:value`.

Lines carry no checksum, so a corrupt one is detected by its layout: its names, its count of numbers,
and the decimals that a column always has. A digit lost before the decimal point is undetectable.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from tinyforest.common import limits
from tinyforest.data.lines import NAME, parse_pairs
from tinyforest.data.names import generate_names

LAYOUT_LINE_COUNT = 8  # this many lines of one layout decide the columns, so a banner's numbers do not
MAX_PENDING_LINES = 1000
MAX_REJECTED_EXAMPLES = 5

# Stricter than in files: a board never prints ".50", so that has lost a digit.
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?|nan|inf|ovf)", re.IGNORECASE)

type LineLayout = frozenset[tuple[str, str]] | int  # the names with their units, or how many bare numbers


@dataclass(frozen=True)
class SerialLine:
    number: int
    text: str
    cells: list[str]
    names: list[str]  # empty for bare numbers
    units: list[str]  # one for each name
    tag: Any = None  # what the caller passed with the line's last bytes

    @property
    def layout(self) -> LineLayout:
        return frozenset(zip(self.names, self.units, strict=True)) or len(self.cells)


class SerialLineParser:
    """An incremental parser. Cells stay text, so that no digit is lost or invented."""

    def __init__(self) -> None:
        self.columns: list[str] = []  # empty until the layout is resolved
        self.rejected_count = 0
        self.rejected_examples: list[str] = []  # the first rejected lines, each with its number and the cause
        self.line_count = 0
        self._tail = b""
        self._started_mid_line: bool | None = None  # unless the first feed is empty, which shows a quiet line
        self._layout: LineLayout = 0
        self._pending: list[SerialLine] = []
        self._layout_counts: Counter[LineLayout] = Counter()
        self._headers: dict[int, tuple[int, list[str]]] = {}  # by width: a line that may name the columns
        self._decimal_trackers: list[_DecimalTracker] = []

    def feed(self, received: bytes, tag: Any = None) -> list[SerialLine]:
        """Return the valid lines that `received` completes or releases, with cells in column order."""
        if self._started_mid_line is None:
            self._started_mid_line = bool(received)
        *complete_lines, tail = (self._tail + received).split(b"\n")
        self._tail = tail[: limits.MAX_LINE_BYTES + 1]
        return [row for line in complete_lines for row in self._process_line(line, tag)]

    def finish(self) -> list[SerialLine]:
        """End the stream: reject an unterminated line, and return the valid lines still pending."""
        if self._tail.strip():
            self._reject_line(self.line_count + 1, self._tail.decode(errors="replace"), "was cut short")
        return self._resolve_layout() if self._pending else []

    def _process_line(self, raw: bytes, tag: Any) -> list[SerialLine]:
        self.line_count += 1
        text = raw.decode(errors="replace").strip(" \t\r")
        if not text:
            return []
        if len(raw) > limits.MAX_LINE_BYTES or not (line := _parse_line(self.line_count, text)):
            self._process_text_line(text)
            return []
        if self.line_count == 1 and self._started_mid_line and not line.names:
            self._reject_line(1, text, "may have lost its start")
            return []
        line = replace(line, tag=tag)
        if self.columns:
            return self._validate_lines([line])
        self._pending.append(line)
        self._layout_counts[line.layout] += 1
        is_decided = (
            self._layout_counts[line.layout] == LAYOUT_LINE_COUNT or len(self._pending) == MAX_PENDING_LINES
        )
        return self._resolve_layout() if is_decided else []

    def _process_text_line(self, text: str) -> None:
        words = [word.removesuffix(":") for word in _split_cells(text)]
        if words != self.columns:  # a board that restarts prints its header again
            self._reject_line(self.line_count, text, "is not a row of numbers")
        if not self.columns and _are_names(words) and re.search("[,;\t]|: .*:$", text):
            self._headers[len(words)] = (self.line_count, words)

    def _resolve_layout(self) -> list[SerialLine]:
        pending, self._pending = self._pending, []
        # On a tie, the later layout wins.
        self._layout = max(reversed(self._layout_counts), key=self._layout_counts.__getitem__)
        first = next(line for line in pending if line.layout == self._layout)
        self.columns = first.names or self._resolve_header(len(first.cells))
        self._decimal_trackers = [_DecimalTracker() for _ in self.columns]
        for line in pending:
            if line.layout == self._layout:
                for tracker, cell in zip(self._decimal_trackers, self._order_cells(line), strict=True):
                    tracker.observe_cell(cell)
        return self._validate_lines(pending)

    def _resolve_header(self, width: int) -> list[str]:
        if width not in self._headers:
            return list(generate_names(width))
        number, names = self._headers[width]
        self.rejected_count -= 1
        self.rejected_examples = [
            example for example in self.rejected_examples if not example.startswith(f"line {number} ")
        ]
        return names

    def _validate_lines(self, lines: list[SerialLine]) -> list[SerialLine]:
        valid_lines = []
        for line in lines:
            if line.layout != self._layout:
                self._reject_line(
                    line.number, line.text, f"does not have the usual {len(self.columns)} columns"
                )
                continue
            cells = self._order_cells(line)
            # Every tracker must see its cell, so this does not short-circuit.
            checks = [
                tracker.check_cell(cell) for tracker, cell in zip(self._decimal_trackers, cells, strict=True)
            ]
            if all(checks):
                valid_lines.append(replace(line, cells=cells))
            else:
                self._reject_line(line.number, line.text, "has lost a decimal or its point")
        return valid_lines

    def _order_cells(self, line: SerialLine) -> list[str]:
        by_name = dict(zip(line.names, line.cells, strict=False))
        return [by_name[name] for name in self.columns] if line.names else line.cells

    def _reject_line(self, number: int, text: str, cause: str) -> None:
        self.rejected_count += 1
        if len(self.rejected_examples) < MAX_REJECTED_EXAMPLES:
            self.rejected_examples.append(f"line {number} {cause}: {text[:60]!a}")


class _DecimalTracker:
    """Tracks whether a column is printed with a fixed number of decimals, as Serial.print and %.2f do."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._zero_padded: set[int] = set()  # counts seen with a trailing zero: %g and repr have none

    def observe_cell(self, cell: str) -> None:
        if cell[-1].isdigit():
            decimals = len(cell.partition(".")[2])
            self._counts[decimals] += 1
            if decimals > 1 and cell[-1] == "0" and "e" not in cell.lower():
                self._zero_padded.add(decimals)

    def check_cell(self, cell: str) -> bool:
        """Whether `cell` has enough decimals. A new format is accepted once a quarter of the cells use it."""
        self.observe_cell(cell)
        min_count = 3 * self._counts.total() / 4
        fixed = next((decimals for decimals in self._zero_padded if self._counts[decimals] > min_count), None)
        return fixed is None or not cell[-1].isdigit() or len(cell.partition(".")[2]) >= fixed


def _parse_line(number: int, text: str) -> SerialLine | None:
    # A unit is part of the layout, so a stray letter after a value still rejects its line.
    pairs = parse_pairs(text, allow_units=False) or parse_pairs(text, allow_units=True)
    names = [pair.name.strip() for pair in pairs]
    cells = [pair.value for pair in pairs] or _split_cells(text)
    if not (
        0 < len(cells) <= limits.MAX_COLUMNS and all(map(_NUMBER.fullmatch, cells)) and _are_names(names)
    ):
        return None
    # Serial.print writes "ovf" for a float beyond 32 bits.
    cells = [cell.lower().replace("ovf", "inf") for cell in cells]
    return SerialLine(number, text, cells, names, [pair.unit.strip() for pair in pairs])


def _split_cells(text: str) -> list[str]:
    """Split on one kind of separator, which may also end the line. So `1,5;2,5` is rejected, not misread."""
    separator = next((candidate for candidate in ";,\t" if candidate in text), None)
    if not separator:
        return [word for word in text.split(" ") if word]
    return [cell.strip(" \t") for cell in text.removesuffix(separator).split(separator)]


def _are_names(words: list[str]) -> bool:
    is_valid = all(NAME.fullmatch(word) and word.isprintable() and "\ufffd" not in word for word in words)
    return is_valid and len(set(words)) == len(words) <= limits.MAX_COLUMNS
