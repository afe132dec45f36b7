"""A whole JSON document: Edge Impulse's data acquisition format, or any list of records."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.data.formats.guards import check_loaded_size, translate_library_errors
from tinyforest.data.formats.matrix import BLOCK_CELLS
from tinyforest.data.formats.records import (
    SCHEMA_RECORDS,
    RecordFlattener,
    collect_keys,
    create_record_chunk,
    name_record_columns,
)
from tinyforest.data.names import format_names
from tinyforest.data.number_format import parse_sample_interval
from tinyforest.data.source import (
    ArrowSource,
    Chunk,
    EmptySourceError,
    OpenRequest,
    Source,
    get_head_row_count,
)
from tinyforest.data.text_stream import is_file

DOCUMENT_START = re.compile(r'\s*(\{\s*"|\[\s*[\[{]|\[\s*-?[\d.]+\s*,\s*-?[\d.]+\s*,)')
NON_SPACE = re.compile(r"\S")


def is_json_document(sample: str) -> bool:
    return bool(DOCUMENT_START.match(sample))


def open_json_document(request: OpenRequest, blocks: Iterable[str]) -> Source:
    if is_file(request.path):
        check_loaded_size(request.path.stat().st_size, limits.MAX_JSON_BYTES, request.name)
    parts, length = [], 0
    for block in blocks:
        parts.append(block)
        length += len(block)
        check_loaded_size(length, limits.MAX_JSON_BYTES, request.name)
    with translate_library_errors(request.name, "JSON"):
        document, *others = _decode_documents("".join(parts))
        if others:
            return RecordListSource(request, [document, *others])
        if isinstance(document, list):
            return RecordListSource(request, document)
        payload = document.get("payload", document)
        if isinstance(payload, dict) and {"sensors", "values"} <= payload.keys():
            return _open_edge_impulse(request, payload)
        return RecordListSource(request, _select_records(request, document))


def _decode_documents(text: str) -> Iterator[Any]:
    """Indented records may follow one another, as jq prints them."""
    decoder, offset = json.JSONDecoder(), 0
    while start := NON_SPACE.search(text, offset):
        document, offset = decoder.raw_decode(text, start.start())
        yield document


def _open_edge_impulse(request: OpenRequest, payload: dict[str, Any]) -> Source:
    names, values = [str(sensor["name"]) for sensor in payload["sensors"]], payload["values"]
    if not values:
        raise EmptySourceError(f"{request.name} is empty")
    is_flat = not isinstance(values[0], list)  # allowed for a single sensor
    if len(set(names)) != len(names) or ({1} if is_flat else set(map(len, values))) != {len(names)}:
        raise TinyforestError(
            f"{request.name} needs one value per sensor ({format_names(names)}) in every sample: "
            "export it again"
        )
    cells = values if is_flat else list(chain.from_iterable(values))
    columns = np.array(cells, np.float64).reshape(-1, len(names)).T
    source = ArrowSource.from_memory(dict(zip(names, columns, strict=True)), request.name)
    source.sample_rate = parse_sample_interval(f"{payload.get('interval_ms')}e-3")
    source.reading_columns = frozenset(range(len(names)))
    return source


def _select_records(request: OpenRequest, document: dict[str, Any]) -> list[Any]:
    """Return the records in the document's lists. Its other values are metadata."""
    lists = dict(_find_lists(document, ""))
    if "tinyforest_model_format" in document:
        raise EmptySourceError(f"{request.name} is a model, not a log")
    list_prefixes = tuple(f"{name}." for name in lists)
    is_expected_record = any(
        name.startswith(list_prefixes) or name in document.keys() - lists.keys() for name in request.columns
    )
    if not lists or is_expected_record:  # JSON Lines with a single line
        return [document]
    selected = [name for name in request.options.variable or lists if name in lists]
    are_columns = all(not isinstance(lists[name][0], dict | list) for name in selected)
    is_table = len(selected) == 1 or (are_columns and len({len(lists[name]) for name in selected}) == 1)
    if not is_table or len(selected) < len(request.options.variable):
        listing = format_names(f"{name} ({len(values):,})" for name, values in lists.items())
        raise TinyforestError(f"{request.name} has the lists {listing}: pick one with --variable")
    if are_columns:
        return [
            dict(zip(selected, row, strict=True))
            for row in zip(*map(lists.__getitem__, selected), strict=True)
        ]
    return lists[selected[0]]


def _find_lists(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _find_lists(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value:
            yield prefix + key, value


class RecordListSource(Source):
    def __init__(self, request: OpenRequest, records: Sequence[Any]) -> None:
        flattener = RecordFlattener(request, records[:SCHEMA_RECORDS])
        self._rows = [row for record in records for row in flattener.flatten_record(record)]
        self.name, self._keys = request.name, collect_keys(self._rows)
        if not self._keys:
            raise EmptySourceError(f"{request.name} has no values")
        self.names = name_record_columns(request, self._keys)

    def read_head(self) -> Chunk:
        indices, rows = range(len(self.names)), self._rows[: get_head_row_count(len(self.names))]
        return create_record_chunk(rows, range(1, len(rows) + 1), self._keys, indices, indices)

    def iter_chunks(self, numeric: Sequence[int], textual: Sequence[int]) -> Iterator[Chunk]:
        step = BLOCK_CELLS // len(self.names)
        for start in range(0, len(self._rows), step):
            rows = self._rows[start : start + step]
            yield create_record_chunk(
                rows, range(start + 1, start + len(rows) + 1), self._keys, numeric, textual
            )
