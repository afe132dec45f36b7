"""Passes over a whole rendered C file, for what no single template can know."""

import re
from itertools import accumulate

MAX_LINE_LENGTH = 120
CONTINUATION_INDENT = "    "

_STATIC_FUNCTION = re.compile(r"^static (?=\w+ (\w+)\()", re.MULTILINE)
_LONG_LINE = re.compile(rf"^(?! *(?:[#\"]|\* )).{{{MAX_LINE_LENGTH + 1},}}(?<!\\)$", re.MULTILINE)
_BREAK_POINT = re.compile(r"(?<=,) | (?=(?:&&|\|\||[?+-]) )")


def mark_single_callers(source: str, specifier: str) -> str:
    """Replace `static` with `specifier` in each function of `source` that has exactly one call site."""
    return _STATIC_FUNCTION.sub(
        lambda match: f"{specifier} " if source.count(f"{match[1]}(") == 2 else match[0], source
    )


def format_source(source: str) -> str:
    """Collapse blank lines, and wrap the statements and declarations that exceed MAX_LINE_LENGTH."""
    source = re.sub(r"(?<=\{\n)\n+", "", re.sub(r"\n{3,}", "\n\n", source))
    return _LONG_LINE.sub(lambda match: _wrap_line(match[0]), source).strip() + "\n"


def _wrap_line(line: str, indent: str | None = None) -> str:
    """Break at the outermost comma or operator, the last such that fits. A comment is never broken."""
    code = line.partition("/*")[0].rstrip()
    indent = indent or " " * (len(line) - len(line.lstrip())) + CONTINUATION_INDENT
    depths = list(accumulate((character in "([") - (character in ")]") for character in code))
    positions = [match.start() for match in _BREAK_POINT.finditer(code, len(indent), MAX_LINE_LENGTH)]
    if len(line) <= MAX_LINE_LENGTH or not positions:
        return line
    position = min(reversed(positions), key=depths.__getitem__)
    return f"{line[:position]}\n{_wrap_line(indent + line[position + 1 :], indent)}"
