"""Number formats: decimal marks and thousands separators."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from tinyforest.common.arrays import Floats
from tinyforest.common.errors import TinyforestError
from tinyforest.data.arrow import contains_any, to_numpy, to_scalar

SPACES = " \u00a0\u202f"
UNICODE_MINUS = "\u2212"
# What loggers and spreadsheets write for a reading that they do not have.
MISSING_VALUE = re.compile(r"|-+|\?|[+-]?(nan|inf)|n/?a|null|none|ovf|err(or)?|#[a-z/0]+[!?]?", re.IGNORECASE)
UNIT_SYMBOL = (
    r"[mkhuMµ]?(?:s|V|A|W|g|m|N|Pa|Hz|bar|Wh)|[CFK]|deg ?[CF]?|rpm|RPM|psi|pp[mb]|dB[mA]?|lu?x|sec|Volts?"
)


@dataclass(frozen=True)
class NumberFormat:
    decimal_marks: str = "."  # the decimal marks that are allowed, the likeliest first
    has_grouping: bool = False  # thousands separators are allowed

    @cached_property
    def _group_mark(self) -> str:
        return f"[{',' if self.decimal_marks == '.' else '.'}'{SPACES}]"

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """In the syntax that Python and Arrow share."""
        integer_part = rf"(\d+|[1-9]\d?\d?({self._group_mark}\d\d\d)+)" if self.has_grouping else r"\d+"
        digits = rf"({integer_part}([{self.decimal_marks}]\d*)?|[{self.decimal_marks}]\d+)"
        return re.compile(rf"(?i)^[-+{UNICODE_MINUS}]?({digits}(e[+-]?\d+)?|nan|inf|infinity)$", re.ASCII)

    def matches(self, cell: str) -> bool:
        return bool(self._pattern.match(cell))

    def parse_cells(self, cells: pa.Array) -> Floats:
        """Convert trimmed strings to floats, with NaN for each that is not a number."""
        if self.decimal_marks != ",":
            with suppress(pa.ArrowInvalid):
                return to_numpy(cells.cast(pa.float64()))
        return to_numpy(self._normalize_cells(cells).cast(pa.float64()))

    def _normalize_cells(self, cells: pa.Array) -> pa.Array:
        cells = pc.if_else(pc.match_substring_regex(cells, self._pattern.pattern), cells, to_scalar("nan"))
        if self.has_grouping:
            cells = pc.replace_substring_regex(cells, self._group_mark, "")
        for written, standard in ((",", "."), (UNICODE_MINUS, "-")):
            if contains_any(cells, [written]):
                cells = pc.replace_substring(cells, written, standard)
        return cells


POINT_FORMAT, COMMA_FORMAT = NumberFormat(".", has_grouping=True), NumberFormat(",", has_grouping=True)


def is_number(cell: str) -> bool:
    return POINT_FORMAT.matches(cell) or COMMA_FORMAT.matches(cell)


def parse_sample_interval(cell: str) -> float | None:
    """Return the rate in Hz for the interval `cell` in seconds, or None unless that is a positive number."""
    with suppress(ValueError, ZeroDivisionError):
        if 0 < (rate := 1 / float(cell.replace(",", "."))) < math.inf:
            return float(f"{rate:.12g}")
    return None


def detect_number_format(
    cells: Sequence[str],
    separator: str,
    decimal: str | None,
    source_name: str,
    saved_decimal: str | None = None,
) -> NumberFormat:
    """Infer the format from sample `cells`, unless the `decimal` mark is given.

    Where the cells fit both marks, `saved_decimal` decides. Without it, ambiguity is an error.
    """
    if decimal:
        return NumberFormat(decimal, has_grouping=True)
    non_integers = {cell for cell in cells if not cell.isdigit()}
    with_point, with_comma = (
        set(filter(POINT_FORMAT.matches, non_integers)),
        set(filter(COMMA_FORMAT.matches, non_integers)),
    )
    ambiguous = sorted(with_point & with_comma)
    point_cells = [cell for cell in with_point - with_comma if "." in cell]
    comma_cells = [cell for cell in with_comma - with_point if "," in cell]
    if point_cells or comma_cells:
        mark, evidence = (",", comma_cells) if len(comma_cells) > len(point_cells) else (".", point_cells)
        number_format = NumberFormat(mark, has_grouping=not all(map(NumberFormat(mark).matches, evidence)))
        if mark == saved_decimal:
            number_format = NumberFormat(mark, has_grouping=True)
    elif saved_decimal:
        number_format = NumberFormat(saved_decimal, has_grouping=True)
    elif separator == ";" and not any("." in cell for cell in ambiguous):
        number_format = NumberFormat("," if any("," in cell for cell in ambiguous) else ".,")
    else:
        number_format = NumberFormat()
    unmatched = [cell for cell in ambiguous if not number_format.matches(cell)]
    if len(unmatched) > 1:
        raise TinyforestError(
            f"{source_name} has numbers such as {unmatched[0]}, which may or may not be in thousands: "
            "give --decimal point or --decimal comma"
        )
    return number_format
