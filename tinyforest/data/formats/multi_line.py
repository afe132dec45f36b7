"""Records that span several lines, with one `name: value` on each."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from tinyforest.data.dialect import Dialect
from tinyforest.data.header import Header
from tinyforest.data.lines import NAME
from tinyforest.data.names import normalize_name
from tinyforest.data.number_format import NumberFormat
from tinyforest.data.source import OpenRequest, Source
from tinyforest.data.text_source import TextSource, read_head_text

SAMPLE_LINES = 400
MIN_RECORD_COUNT = 2
# The text after the value is its unit.
FIELD_LINE = re.compile(
    rf"\s*({NAME.pattern}) *[:=]\s*([-+]?(?:\d+(?:[.,]\d+)?(?:e[-+]?\d+)?|nan|inf|ovf))"
    r"(?![\d.,])([^:=,;\t]*)$",
    re.IGNORECASE,
)

type Field = tuple[str, str]  # a name and a unit


def has_multi_line_records(sample: str) -> bool:
    return len(_detect_fields(sample)) > 1


def open_multi_line_records(request: OpenRequest, blocks: Iterator[str]) -> Source:
    text = read_head_text(blocks, is_live=bool(request.columns))
    fields = _detect_fields(text)
    header = Header(tuple(normalize_name(name) for name, _ in fields), start=0, is_certain=True)
    source = TextSource(
        request, _join_records(chain([text], blocks), fields), Dialect(";", NumberFormat(".,"), header)
    )
    source.row_unit = "record"
    return source


def _detect_fields(text: str) -> list[Field]:
    """Return the fields that recur equally often, in order, if they make up most of the lines with digits."""
    lines = [line for line in text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES] if re.search(r"\d", line)]
    matches = [match for match in map(FIELD_LINE.match, lines) if match]
    name_counts = Counter(match[1] for match in matches)
    min_count = max(MIN_RECORD_COUNT, 0.75 * max(name_counts.values(), default=0) - 1)
    names = [name for name, count in name_counts.items() if count >= min_count]
    if 2 * sum(name_counts[name] for name in names) <= len(lines):
        return []
    units = {match[1]: Counter[str]() for match in matches}
    for match in matches:
        units[match[1]][match[3].strip()] += 1
    return [(name, units[name].most_common(1)[0][0]) for name in names]


def _join_records(blocks: Iterable[str], fields: list[Field]) -> Iterator[str]:
    """Yield one line for each record. A field that is missing or has another unit is empty."""
    indices = {field: index for index, field in enumerate(fields)}
    cells, last_index = [""] * len(fields), -1
    for block in blocks:
        records = []
        for match in filter(None, map(FIELD_LINE.match, block.split("\n"))):
            if (index := indices.get((match[1], match[3].strip()))) is None:
                continue
            if index <= last_index:  # the previous record lost its last field
                records.append(";".join(cells) + "\n")
                cells = [""] * len(fields)
            cells[index], last_index = match[2], index
            if index == len(fields) - 1:
                records.append(";".join(cells) + "\n")
                cells, last_index = [""] * len(fields), -1
        if records:
            yield "".join(records)
