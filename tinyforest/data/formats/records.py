"""Flattens nested JSON records to rows of named values.

A nested key is named parent.key. A list becomes columns or rows:

- objects with a name each, as in [{"name": "temp", "value": 21.5}]: a column for each name;
- a few numbers, as in [x, y, z]: the columns parent.0, parent.1 and so on;
- anything else: a row for each element, in which the record's other values are repeated.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa

from tinyforest.common.arrays import Floats
from tinyforest.common.errors import TinyforestError
from tinyforest.data import arrow
from tinyforest.data.formats.matrix import get_channel_names
from tinyforest.data.names import check_column_count, generate_names, normalize_name
from tinyforest.data.number_format import NumberFormat
from tinyforest.data.source import Chunk, OpenRequest

MAX_VECTOR_LENGTH = 16  # a longer list of numbers is a run of samples
MAX_NESTING_DEPTH = 32
SCHEMA_RECORDS = 1000  # these decide the columns
NAME_KEYS = ("name", "n", "key", "sensor", "type", "channel", "id")
VALUE_KEYS = ("value", "v", "val", "reading")

type Row = dict[str, Any]


class RecordFlattener:
    """`records` is a sample, which decides which lists of numbers hold samples."""

    def __init__(self, request: OpenRequest, records: Iterable[Any]) -> None:
        self._source_name = request.name
        self._known_names = {*request.columns, *request.options.names}
        self._sample_lists = {*request.options.variable, *self._known_names}
        self._lengths: defaultdict[str, list[int]] = defaultdict(list)
        self.has_lists, self._is_sampling = False, True
        for record in records:
            self.flatten_record(record)
        for path, lengths in self._lengths.items():
            is_regular = lengths.count(max(set(lengths), key=lengths.count)) >= 0.9 * len(lengths)
            if not is_regular and f"{path}.0" not in self._known_names:
                self._sample_lists.add(path)
        self._lengths.clear()
        self._is_sampling = False

    def flatten_record(self, record: Any) -> list[Row]:
        return self._flatten_value(record, "", 0)

    def _flatten_value(self, value: Any, path: str, depth: int) -> list[Row]:
        if depth > MAX_NESTING_DEPTH:
            raise TinyforestError(
                f"{self._source_name} is nested past {MAX_NESTING_DEPTH} levels: flatten it"
            )
        if isinstance(value, dict):
            return self._flatten_object(value, f"{path}." if path else "", depth)
        if not isinstance(value, list):
            return [{path or "x0": value}]
        self.has_lists = True
        if named := _index_by_name(value):
            return self._flatten_object(named, f"{path}." if path else "", depth)
        if any(isinstance(element, dict | list) for element in value):
            return [row for element in value for row in self._flatten_element(element, path, depth + 1)]
        if self._is_sampling:
            self._lengths[path].append(len(value))
        if path and (path in self._sample_lists or len(value) > MAX_VECTOR_LENGTH):
            return [{path: element} for element in value]
        return [_name_elements(value, path)]

    def _flatten_element(self, element: Any, path: str, depth: int) -> list[Row]:
        if isinstance(element, list) and not any(isinstance(cell, dict | list) for cell in element):
            return [_name_elements(element, path)]
        return self._flatten_value(element, path, depth)

    def _flatten_object(self, fields: Mapping[str, Any], prefix: str, depth: int) -> list[Row]:
        """Parallel lists advance together; one that ends early leaves empty cells."""
        shared: Row = {}
        series = []
        for key, value in fields.items():
            if not isinstance(value, dict | list):
                shared[prefix + key] = value
            elif len(rows := self._flatten_value(value, prefix + key, depth + 1)) == 1:
                shared |= rows[0]
            elif rows:
                series.append(rows)
        if not series:
            return [shared]
        return [
            shared | {name: value for part in parts if part for name, value in part.items()}
            for parts in zip_longest(*series)
        ]


def _name_elements(values: Sequence[Any], path: str) -> Row:
    return {f"{path}.{index}" if path else f"x{index}": value for index, value in enumerate(values)}


def _index_by_name(elements: Sequence[Any]) -> dict[str, Any] | None:
    """Return the values by name, if `elements` are objects with distinct names and a value each."""
    if not elements or not all(isinstance(element, dict) for element in elements):
        return None
    name_key = next((key for key in NAME_KEYS if isinstance(elements[0].get(key), str)), None)
    value_key = next((key for key in VALUE_KEYS if key in elements[0]), None)
    if not (name_key and value_key):
        return None
    named = {str(element.get(name_key)): element.get(value_key) for element in elements}
    return named if len(named) == len(elements) else None


def collect_keys(rows: Iterable[Row]) -> list[str]:
    """Return the keys of `rows`, in order of first occurrence."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    check_column_count(len(keys))
    return keys


def name_record_columns(request: OpenRequest, keys: Sequence[str]) -> tuple[str, ...]:
    """Return the column name of each of `keys`. Plain lists are named like a headerless file."""
    if tuple(keys) == generate_names(len(keys)):
        return get_channel_names(request, len(keys))
    return tuple(normalize_name(key.encode(errors="replace").decode()) or "unnamed" for key in keys)


def create_record_chunk(
    rows: Sequence[Row],
    row_numbers: Sequence[int],
    keys: Sequence[str],
    numeric: Sequence[int],
    textual: Sequence[int],
) -> Chunk:
    """Return the columns of `rows` at `numeric` and `textual`, which index `keys`."""
    columns = {index: [row.get(keys[index]) for row in rows] for index in {*numeric, *textual}}
    numbers = {index: _to_numbers(columns[index]) for index in numeric}
    invalid = [index for index in numeric if np.isnan(numbers[index]).any()]
    cells = {index: format_values(columns[index]) for index in {*textual, *invalid}}
    return Chunk(np.array(row_numbers, np.int64), numbers, cells)


def _to_numbers(values: list[Any]) -> Floats:
    if str not in set(map(type, values)):
        with suppress(OverflowError):
            return np.array(values, np.float64)
    return NumberFormat().parse_cells(
        format_values(int(value) if isinstance(value, bool) else value for value in values)
    )


def format_values(values: Iterable[Any]) -> pa.Array:
    """Return JSON scalars as trimmed text: null is empty, and 1.0 is 1."""

    def iter_cells() -> Iterator[str]:
        for value in values:
            if isinstance(value, str):
                yield value.strip()
            else:
                yield "" if value is None else str(value).lower().removesuffix(".0")

    return arrow.from_strings(list(iter_cells()))
