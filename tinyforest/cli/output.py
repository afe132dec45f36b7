"""Prints results as text or JSON."""

from collections.abc import Iterable
from typing import Any

import msgspec
import typer

type Line = str | tuple[str, str]  # a pair is a heading and its value
HEADING_WIDTH = 14


def print_result(result: object, lines: Iterable[Line], as_json: bool) -> None:
    """Print `result` (a dataclass, struct or dict) as JSON if `as_json`, and otherwise `lines`."""
    if as_json:
        typer.echo(msgspec.json.encode(result, enc_hook=_convert_to_builtin))
    else:
        print_lines(lines)


def print_lines(lines: Iterable[Line], to_stderr: bool = False) -> None:
    for line in lines:
        typer.echo(line if isinstance(line, str) else f"  {line[0]:{HEADING_WIDTH}}{line[1]}", err=to_stderr)


def format_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> list[str]:
    """One left-aligned line for `headings` and one for each of `rows`."""
    cells = [list(headings), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells]


def _convert_to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy values; paths
