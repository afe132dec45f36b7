"""JSON Lines, streamed. Arrow parses a block of regular records; any other block is parsed line by line."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from tinyforest.common import limits
from tinyforest.data import arrow
from tinyforest.data.formats.records import (
    SCHEMA_RECORDS,
    RecordFlattener,
    Row,
    collect_keys,
    create_record_chunk,
    format_values,
    name_record_columns,
)
from tinyforest.data.lines import COMMENT
from tinyforest.data.names import truncate_text
from tinyforest.data.number_format import NumberFormat
from tinyforest.data.source import Chunk, EmptySourceError, OpenRequest, Source, get_head_row_count
from tinyforest.data.text_source import read_head_text

DETECTION_LINES = 40
PREFIX_COLUMN = "prefix"  # the text before a record, such as an MQTT topic or a time
ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def is_json_lines(sample: str) -> bool:
    """Whether the lines at the start of `sample` are records, apart from a banner or a truncated line."""
    lines = [line for line in sample.split("\n")[:DETECTION_LINES] if line.strip()]
    if not lines or re.fullmatch(r"\s*(\[|\{|\[\s*[\[{].*|\{.*[\[{,])\s*", lines[0]):
        return False  # an indented document
    records = [record for record in map(_decode_line, lines) if record is not None]
    if len(lines) == 1:
        return bool(records) and sample.endswith("\n") and not re.search(r'"payload".*"interval_ms"', sample)
    return 2 * len(records) >= len(lines)


def _decode_line(line: str) -> Any:
    """Return the object or array on `line`, or None."""
    text = line.strip()
    start = text.find(' {"') + 1 if text.endswith("}") and not text.startswith("{") else 0
    try:
        record = json.loads(text[start:])
    except ValueError, RecursionError:
        return None
    if start:
        return None if "{" in text[:start] or '"' in text[:start] else {PREFIX_COLUMN: text[:start]} | record
    return record if isinstance(record, dict | list) else None


class JsonLinesSource(Source):
    row_unit = "line"

    def __init__(self, request: OpenRequest, blocks: Iterator[str]) -> None:
        self.name, self._blocks = request.name, blocks
        self._head_text = read_head_text(blocks, is_live=bool(request.columns))
        lines = self._head_text.split("\n", SCHEMA_RECORDS)[:SCHEMA_RECORDS]
        decoded = [(index, record) for index, line in enumerate(lines) if (record := _decode_line(line))]
        if not decoded:
            raise EmptySourceError(f"{self.name} has no records")
        self._first_line = decoded[0][0] + 1
        for index, line in enumerate(lines[: self._first_line - 1]):
            if line.strip():
                request.notes.add_skipped(
                    "line{} above the table", f"{self.name} line {index + 1} ({truncate_text(line)})"
                )
        self._head_text = self._head_text.split("\n", self._first_line - 1)[-1]
        self._records = [record for _, record in decoded]
        self._flattener = RecordFlattener(request, self._records)
        self._sample_rows = [
            row for record in self._records for row in self._flattener.flatten_record(record)
        ]
        self._keys = collect_keys(self._sample_rows)
        if not self._keys:
            raise EmptySourceError(f"{self.name} has no values")
        self.names = name_record_columns(request, self._keys)

    def read_head(self) -> Chunk:
        indices, row_count = range(len(self.names)), get_head_row_count(len(self.names))
        line_count = max(1, row_count * len(self._records) // len(self._sample_rows))
        text = "\n".join(self._head_text.split("\n", line_count)[:line_count]).removesuffix("\n") + "\n"
        return self._parse_block(
            text, self._first_line, indices, indices, self._build_schema(indices, indices)
        )[0]

    def iter_chunks(self, numeric: Sequence[int], textual: Sequence[int]) -> Iterator[Chunk]:
        first_line, schema = self._first_line, self._build_schema(numeric, textual)
        for block in chain([self._head_text], self._blocks):
            chunk, line_count = self._parse_block(block, first_line, numeric, textual, schema)
            yield chunk
            first_line += line_count

    def _parse_block(
        self,
        text: str,
        first_line: int,
        numeric: Sequence[int],
        textual: Sequence[int],
        schema: pa.Schema | None,
    ) -> tuple[Chunk, int]:
        """Return the rows of `text` and its line count."""
        content = text.encode()
        line_count = int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord("\n"))) + (
            text[-1:] != "\n"
        )
        columns = self._read_with_arrow(content, schema, line_count) if schema else None
        if columns is None:
            return self._parse_line_by_line(text, first_line, numeric, textual), line_count
        selected = {index: columns[self._keys[index]] for index in {*numeric, *textual}}
        quoted = {index for index in numeric if pa.types.is_string(selected[index].type)}
        cells = {index: _format_column(selected[index]) for index in {*textual, *quoted}}
        numbers = {
            index: NumberFormat().parse_cells(cells[index])
            if index in quoted
            else arrow.to_numpy(selected[index].cast(pa.float64(), safe=False))
            for index in numeric
        }
        return Chunk(np.arange(first_line, first_line + line_count), numbers, cells), line_count

    def _build_schema(self, numeric: Sequence[int], textual: Sequence[int]) -> pa.Schema | None:
        """Return the nested types of the requested columns, or None if Arrow cannot parse these records."""
        if self._flattener.has_lists:
            return None
        types = {}
        for index in {*numeric, *textual}:
            key = self._keys[index]
            seen = {type(row.get(key)) for row in self._sample_rows} - {type(None)}
            if seen <= {int, float} and (float in seen or index not in textual):
                types[key] = pa.float64()
            elif len(seen) == 1:
                types[key] = ARROW_TYPES[seen.pop()]
            else:
                return None
        fields = _select_fields(self._records[0], "", types)
        return pa.schema(fields) if not types else None

    @staticmethod
    def _read_with_arrow(content: bytes, schema: pa.Schema, line_count: int) -> dict[str, pa.Array] | None:
        """Return the columns by key, or None unless every line is a record with every requested value."""
        try:
            table = pyarrow.json.read_json(
                arrow.create_reader(content),
                pyarrow.json.ReadOptions(
                    use_threads=len(content) > limits.MAX_LINE_BYTES, block_size=limits.MAX_LINE_BYTES
                ),
                pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
            )
        except pa.ArrowInvalid:
            return None
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        if len(table) != line_count or any(column.null_count for column in table.columns):
            return None
        return {
            key: arrow.combine_chunks(column)
            for key, column in zip(table.column_names, table.columns, strict=True)
        }

    def _parse_line_by_line(
        self, text: str, first_line: int, numeric: Sequence[int], textual: Sequence[int]
    ) -> Chunk:
        rows: list[Row] = []
        row_numbers, row_errors = [], {}
        for number, line in enumerate(text.split("\n"), first_line):
            if not line.strip() or COMMENT.match(line):
                continue
            if (record := _decode_line(line)) is None:
                row_errors[len(rows)] = f"not a JSON record: {truncate_text(line)}"
            flattened = self._flattener.flatten_record(record or {})
            rows += flattened
            row_numbers += [number] * len(flattened)
        return replace(
            create_record_chunk(rows, row_numbers, self._keys, numeric, textual), row_errors=row_errors
        )


def _select_fields(record: dict[str, Any], prefix: str, types: dict[str, pa.DataType]) -> list[pa.Field]:
    """Return the fields of `record` that lead to the keys of `types`, and remove those keys."""
    fields = []
    for key, value in record.items():
        if isinstance(value, dict):
            if children := _select_fields(value, f"{prefix}{key}.", types):
                fields.append(pa.field(key, pa.struct(children)))
        elif prefix + key in types and key.isprintable():
            fields.append(pa.field(key, types.pop(prefix + key)))
    return fields


def _format_column(column: pa.Array) -> pa.Array:
    """Return the same text as `format_values`, which differs from Arrow's only where there is an exponent."""
    cells = arrow.trim_whitespace(column.cast(pa.string()))
    has_exponent = pa.types.is_floating(column.type) and arrow.contains_any(cells, "e")
    return format_values(column.to_pylist()) if has_exponent else cells
