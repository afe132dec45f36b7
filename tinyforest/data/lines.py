"""Line syntax: terminal prefixes, comments, quoted cells, and the parser of name:value pairs."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

MAX_QUOTED_LINES = 16  # a quote that stays open for longer is line noise

# The Arduino Serial Monitor's timestamp, and that of PlatformIO's `time` filter.
TIMESTAMP_PREFIX = re.compile(r"\n\d\d:\d\d:\d\d\.\d\d\d -?> ?")
ANSI_COLOR = re.compile(r"\x1b\[[0-9;]*m")
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|//|```)")  # but #N/A and #DIV/0! are cells

# Digits alone, or many before a letter, are a time of day or a date.
NAME = re.compile(r"(?:[^\W\d]|%|\d{1,3}(?:\.\d)?(?![eE][-+\d])[^\W\d])[^:=,;\t]{0,99}?")
_ASSIGNMENT = r" *[:=][ \t]*"
_DELIMITER = r"[,;\t ]"
_VALUE = r"[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf|ovf)"
_UNIT = r" ?(?!x[\da-f])[^\s\d,;:=.+-][^\s,;:=]{0,4}"
_PAIR_END = rf"(?:{_DELIMITER}+(?=[^:=,;\t]{{1,100}}[:=])|{_DELIMITER}*$)"
_PAIR, _PAIR_WITH_UNIT = (
    re.compile(rf"({NAME.pattern}){_ASSIGNMENT}({_VALUE})({unit})?{_PAIR_END}", re.IGNORECASE)
    for unit in ("", _UNIT)
)

type PairLayout = tuple[tuple[str, str], ...]  # the name before each value, and the unit after it


class Pair(NamedTuple):
    name: str
    value: str
    unit: str


def parse_pairs(line: str, allow_units: bool) -> list[Pair]:
    """Parse a trimmed `line` such as `x:1.5,y:2` or `Temp: 21.5 C`. Any other line gives an empty list."""
    pattern = _PAIR_WITH_UNIT if allow_units else _PAIR
    pairs, offset = [], 0
    while match := pattern.match(line, offset):
        pairs.append(Pair(*match.groups("")))
        offset = match.end()
    return pairs if offset == len(line) else []


def detect_pair_layout(lines: Sequence[str]) -> PairLayout:
    """Return the names and units that most of the `lines` with digits share, if there are any."""
    numeric_lines = [line.strip() for line in lines if re.search(r"\d", line)]
    parsed = (parse_pairs(line, allow_units=True) for line in numeric_lines)
    layouts = Counter(tuple((pair.name, pair.unit) for pair in pairs) for pairs in parsed if pairs)
    return next((layout for layout, count in layouts.most_common(1) if 2 * count > len(numeric_lines)), ())


def strip_pair_names(text: str, layout: PairLayout) -> str:
    """Convert the lines of `text` that have `layout` to CSV. Other lines are unchanged, to be reported."""
    pairs = (rf"{re.escape(name)}{_ASSIGNMENT}([^,;\s]*?){re.escape(unit)}" for name, unit in layout)
    pattern = r"(?m)^[\t ]*" + f"{_DELIMITER}+".join(pairs) + f"{_DELIMITER}*$"
    return re.sub(pattern, lambda match: ",".join(match.groups()), text)


def strip_terminal_markup(text: str) -> str:
    text = text.replace("\ufeff", "")  # concatenated files each have a byte-order mark
    if "\x1b" in text:
        text = ANSI_COLOR.sub("", text)
    return TIMESTAMP_PREFIX.sub("\n", "\n" + text)[1:] if ">" in text else text


def collapse_spaces(text: str) -> str:
    return re.sub("  +", " ", "\n" + text).replace("\n ", "\n").replace(" \n", "\n")[1:]


def split_row(lines: Sequence[str], index: int, separator: str) -> tuple[list[str], int]:
    """Return the trimmed cells of the row that starts at lines[index], and how many lines it spans."""
    line = lines[index]
    if '"' in line:
        following = (text + "\n" for text in lines[index : index + MAX_QUOTED_LINES])
        reader = csv.reader(
            following, delimiter=separator, skipinitialspace=True, strict=has_open_quote(line)
        )
        try:
            return [cell.strip() for cell in next(reader)], reader.line_num
        except csv.Error:
            pass
    return [cell.strip() for cell in line.split(separator)], 1


def has_open_quote(text: str) -> bool:
    return '"' in text and text.count('"') % 2 == 1


def has_irregular_quotes(text: str) -> bool:
    """Whether Arrow might parse the quotes in `text` differently from `split_row`."""
    return '"' in text and (has_open_quote(text) or ' "' in text)


def may_contain_comments(text: str) -> bool:
    return any(prefix[0] in text and re.search(rf"\n[ \t]*{prefix}", "\n" + text) for prefix in ("#", "//"))
