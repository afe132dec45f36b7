"""Writes rows as CSV or JSON Lines. Whole columns are formatted at once."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tinyforest.data.arrow import contains_any, from_numpy, from_strings, get_data_buffer, to_scalar

# A NumPy array of numbers, Arrow text, a list of strings, or {row: text} for a mostly empty column.
type Column = Any

# A spreadsheet would run these as formulas, unless they are just a signed number or a sign.
FORMULA = r"^\s*[=@+-]"
SIGNED_NUMBER = r"(?i)^[+-]([\d.,:]*(e[+-]?\d+)?|inf|nan)$"


class CsvWriter:
    """Quotes only the cells that need it, so that `cut` and `awk` can read the result."""

    def __init__(self, stream: BinaryIO, names: Sequence[str]) -> None:
        self._stream = stream
        self.write([[name] for name in names])

    def write(self, columns: Sequence[Column]) -> None:
        """Write `columns` of equal length, one for each name. The first must not be a mapping."""
        cells = _format_columns(columns, _escape_csv, non_finite_text=None)
        cells[-1] = _concatenate(cells[-1], to_scalar("\n"))
        _write_lines(self._stream, pc.binary_join_element_wise(*cells, to_scalar(",")))


class JsonLinesWriter:
    """Has the interface of CsvWriter. NaN and infinity become null."""

    def __init__(self, stream: BinaryIO, names: Sequence[str]) -> None:
        self._stream = stream
        self._keys = [
            to_scalar(f"{',' if index else '{'}{json.dumps(name, ensure_ascii=False)}:")
            for index, name in enumerate(names)
        ]

    def write(self, columns: Sequence[Column]) -> None:
        cells = _format_columns(columns, _escape_json, non_finite_text="null")
        parts = [part for pair in zip(self._keys, cells, strict=True) for part in pair]
        _write_lines(self._stream, _concatenate(*parts, to_scalar("}\n")))


def _format_columns(
    columns: Sequence[Column], escape: Callable[[pa.Array], pa.Array], non_finite_text: str | None
) -> list[pa.Array]:
    def format_column(column: Column) -> pa.Array:
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            cells = from_numpy(column.view(np.uint8) if column.dtype == bool else column).cast(pa.string())
            if non_finite_text and column.dtype.kind == "f":
                return pc.if_else(from_numpy(np.isfinite(column)), cells, to_scalar(non_finite_text))
            return cells
        if isinstance(column, Mapping):
            indices = np.zeros(len(columns[0]), np.int32)
            indices[list(column)] = np.arange(1, len(column) + 1)
            return escape(from_strings(["", *column.values()])).take(from_numpy(indices))
        return escape(column if isinstance(column, pa.Array) else from_strings(column))

    return [format_column(column) for column in columns]


def _escape_csv(cells: pa.Array) -> pa.Array:
    if contains_any(cells, "=@+-"):
        is_formula = pc.match_substring_regex(cells, FORMULA)
        if is_formula.true_count:
            is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, SIGNED_NUMBER))
            cells = pc.if_else(is_formula, _concatenate(to_scalar("'"), cells), cells)
    if contains_any(cells, ',"\r\n'):
        quoted = _concatenate(to_scalar('"'), pc.replace_substring(cells, '"', '""'), to_scalar('"'))
        cells = pc.if_else(pc.match_substring_regex(cells, '[,"\r\n]'), quoted, cells)
    return cells


def _escape_json(cells: pa.Array) -> pa.Array:
    quoted = _concatenate(to_scalar('"'), cells, to_scalar('"'))
    if not contains_any(cells, ['"', "\\", *map(chr, range(32))]):
        return quoted
    needs_escape = pc.match_substring_regex(cells, r'["\\\x00-\x1f]')
    escaped = [json.dumps(cell, ensure_ascii=False) for cell in cells.filter(needs_escape).to_pylist()]
    return pc.replace_with_mask(quoted, needs_escape, from_strings(escaped))


def _concatenate(*parts: pa.Array | pa.Scalar) -> pa.Array:
    return pc.binary_join_element_wise(*parts, to_scalar(""))


def _write_lines(stream: BinaryIO, lines: pa.Array) -> None:
    if len(lines):
        stream.write(get_data_buffer(lines))
        stream.flush()
