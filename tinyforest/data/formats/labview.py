"""LabVIEW measurement files (.lvm): delimited text, with a header for the file and one for each segment."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from tinyforest.common.errors import TinyforestError
from tinyforest.data.dialect import Dialect
from tinyforest.data.header import Header
from tinyforest.data.names import check_column_count, normalize_name
from tinyforest.data.number_format import NumberFormat, parse_sample_interval
from tinyforest.data.source import OpenRequest, Source
from tinyforest.data.text_source import TextSource, read_head_text

SIGNATURE = "LabVIEW Measurement"
X_COLUMN = "X_Value"
# Rows start with a separator, a digit, a sign, NaN or Inf; header lines start with a tag.
HEADER_LINE = re.compile(r"\n(?!NaN|Inf)[A-Za-z*].*")


def is_labview(sample: str) -> bool:
    return sample.startswith(SIGNATURE)


def open_labview(request: OpenRequest, blocks: Iterator[str]) -> Source:
    text = read_head_text(blocks, is_live=False)
    names_line = re.search(rf"(?m)^{X_COLUMN}([\t,]).*", text)
    if not names_line:
        raise TinyforestError(
            f"{request.name} has no line of channel names ({X_COLUMN}): check that it is complete"
        )
    if "\ufffd" in names_line[0]:
        raise TinyforestError(f"{request.name} is in another encoding: give --encoding, such as cp1252")
    separator, preamble = names_line[1], text[: names_line.start()].split("\n")
    tags = {cells[0]: cells[1] for line in preamble if len(cells := line.split(separator)) > 1}
    channels = names_line[0].rstrip(f"{separator} ").removesuffix(f"{separator}Comment").split(separator)
    check_column_count(len(channels))
    has_x_column = tags.get("X_Columns") != "No"
    names = (
        X_COLUMN * has_x_column,
        *("" if name == X_COLUMN else normalize_name(name) for name in channels[1:]),
    )
    is_timed = tags.get("X_Dimension", "Time") == "Time"
    # LabVIEW writes an interval of 1 for values that have no timing.
    sample_rate = parse_sample_interval(tags.get("Delta_X", "")) if is_timed else None
    header = Header(
        names,
        start=len(preamble),
        is_certain=True,
        sample_rate=None if sample_rate == 1 else sample_rate,
        time_columns=frozenset([0] if has_x_column else []),
    )
    has_decimal_comma = separator != "," and "," in tags.get("Decimal_Separator", tags.get("Delta_X", ""))
    dialect = Dialect(separator, NumberFormat("," if has_decimal_comma else "."), header)
    body = _clean_blocks(chain([text[names_line.end() + 1 :]], blocks), separator, len(names))
    return TextSource(request, chain(["\n" * len(preamble) + next(body)], body), dialect)


def _clean_blocks(blocks: Iterable[str], separator: str, width: int) -> Iterator[str]:
    """Turn later segments' headers into comments, and remove the cells of the Comment column."""
    comment_cell = re.compile(
        rf"(?m)^((?:[^{separator}\n]*{separator}){{{width - 1}}}[^{separator}\n]*){separator}.*"
    )
    for block in blocks:
        if "***" in block or "Channels" in block or X_COLUMN in block:
            block = HEADER_LINE.sub("\n#", "\n" + block)[1:]
        has_comments = block.count(separator) != block.count("\n") * (width - 1)
        yield comment_cell.sub(r"\1", block) if has_comments else block
