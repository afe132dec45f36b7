"""Numbers that are followed by a unit, such as 21.5C or 40 %.

Each column has one unit. A cell with another, such as 1 A among milliamperes, is not a number.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tinyforest.data.number_format import UNIT_SYMBOL

_UNIT = rf"(?:{UNIT_SYMBOL}|[cnµu]?[mT]|[mk]?Ah|[kM]?(?:Ω|[oO]hms?)|RH|\*[CF]|Nm|dps|m?[lL]|G)"
_SUFFIX = rf"(?:{_UNIT}|[a-zA-Zµ]{{0,3}}(?:[°º%℃]|/(?=[a-zA-Z]))[\w^²³]{{0,4}})"
NUMBER_WITH_UNIT = re.compile(rf"([-+]?\d[\d.,]*(?:[eE][-+]?\d+)?) ?({_SUFFIX})")
SUFFIX_IN_LINE = re.compile(rf"(?<![\w:./-])([-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?) ?{_SUFFIX}(?=[\s,;|\"]|$)")


def has_unit_suffixes(lines: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether most `lines` with digits have a number with a unit. `columns`, such as 5V, are names."""
    numeric_names = [name for name in columns if NUMBER_WITH_UNIT.fullmatch(name)]
    rows = [
        line for line in lines if re.search(r"\d", line) and not any(name in line for name in numeric_names)
    ]
    return 2 * sum(bool(SUFFIX_IN_LINE.search(line)) for line in rows) > len(rows)


def strip_units(line: str) -> str:
    return SUFFIX_IN_LINE.sub(r"\1", line)


def detect_column_units(rows: Sequence[Sequence[str]]) -> dict[int, str]:
    """Return, by column index, the unit that follows most of the column's cells that start with a number."""
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for cells in rows:
        for index, cell in enumerate(cells):
            if re.match(r"[-+]?\d", cell):
                counts[index][match[2] if (match := NUMBER_WITH_UNIT.fullmatch(cell)) else ""] += 1
    return {
        index: unit
        for index, units in counts.items()
        for unit, count in units.most_common(1)
        if unit and 2 * count > units.total()
    }


def strip_unit(cell: str, unit: str | None) -> str:
    match = NUMBER_WITH_UNIT.fullmatch(cell)
    return match[1] if match and match[2] == unit else cell


def strip_column_unit(cells: pa.Array, unit: str | None) -> pa.Array:
    return pc.replace_substring_regex(cells, rf" ?\Q{unit}\E$", "") if unit else cells
