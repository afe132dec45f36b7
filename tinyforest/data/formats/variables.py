"""Selects among the named arrays of a MATLAB, HDF5 or NumPy file, and opens the selection as a Source."""

import fnmatch
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.data.formats.guards import check_loaded_size
from tinyforest.data.formats.matrix import (
    MatrixBlocks,
    MatrixSource,
    get_buffer_length,
    needs_recording_breaks,
)
from tinyforest.data.names import check_column_count, format_names
from tinyforest.data.source import ArrowSource, EmptySourceError, OpenRequest, Source

RATE_NAME = re.compile(r"(?i)(.*\.)?(fs|sr|f_s|sampl(e|ing)_?(rate|freq|frequency)(_?hz)?)")
MIN_TRANSPOSED_RATIO = 10  # a matrix this many times wider than long has a channel in each row

# Values have `shape`, `size` and `dtype`, and numpy.asarray loads them. A field is named parent.field.
type Variables = Mapping[str, Any]


def open_variables(request: OpenRequest, variables: Variables) -> Source:
    """Open the arrays that --variable names or, without it, the only array or struct of arrays."""
    selected = _select_variables(request, variables)
    byte_count = sum(array.size * array.dtype.itemsize for array in selected.values())
    check_loaded_size(byte_count, limits.MAX_ARRAY_BYTES, request.name)
    arrays = {name: np.asarray(array) for name, array in selected.items()}
    if len(arrays) == 1 and not arrays.keys() & {*request.columns, *request.options.names}:
        source = open_array(request, *arrays.values())
    else:
        source = _open_columns(request, arrays)
    for name, value in variables.items():
        if RATE_NAME.fullmatch(name) and value.size == 1 and value.dtype.kind in "iuf":
            rate = float(np.asarray(value).item())
            source.sample_rate = rate if 0 < rate < math.inf else None
    return source


def open_array(request: OpenRequest, array: NDArray[Any]) -> Source:
    """Open a vector, a matrix, a structured array, or an array of recordings x samples x channels."""
    if array.dtype.names:
        return _open_columns(request, {name: array[name] for name in array.dtype.names})
    _check_array(request, array, "biuf", max_dimensions=3)
    buffer_length = None
    if channel_count := request.options.buffer_per_line:
        buffer_length = get_buffer_length(request, array.size // len(array))
        array = array.reshape(len(array), buffer_length, channel_count)
        if not needs_recording_breaks(request, buffer_length):
            array = array.reshape(1, -1, channel_count)
    elif array.ndim < 3:
        array = _orient_matrix(request, array)[np.newaxis]

    def read_blocks(row_count: int) -> MatrixBlocks:
        for recording in array:
            for start in range(0, len(recording), row_count):
                yield recording[start : start + row_count], start == 0

    source = MatrixSource(request, array.shape[2], read_blocks)
    source.buffer_length = buffer_length
    return source


def _select_variables(request: OpenRequest, variables: Variables) -> dict[str, Any]:
    """Return the selected arrays by column name."""
    candidates = {
        name: array for name, array in variables.items() if array.size > 1 and array.dtype.kind in "biufcV"
    }
    listing = format_names(
        f"{name} ({'x'.join(map(str, array.shape))})" for name, array in candidates.items()
    )
    if not candidates:
        raise EmptySourceError(
            f"{request.name} has no numeric array: save tables and other objects as arrays or structs"
        )
    if not request.options.variable:
        if request.columns and set(request.columns) <= candidates.keys():
            return {
                name: variables[name]
                for name in (*request.columns, *request.options.excluded_columns)
                if name in variables
            }
        roots = {name.partition(".")[0] for name in candidates}
        if len(roots) > 1 or len({max(array.shape) for array in candidates.values()}) > 1:
            raise TinyforestError(
                f"{request.name} has several arrays: {listing}; pick one or more with --variable A,B"
            )
        return _name_fields(candidates, roots.pop())
    selected = {}
    for pattern in request.options.variable:
        if pattern in variables:
            selected[pattern] = variables[pattern]
        elif fields := {name: array for name, array in candidates.items() if name.startswith(f"{pattern}.")}:
            selected |= _name_fields(fields, pattern)
        elif len(matches := [name for name in candidates if fnmatch.fnmatchcase(name, pattern)]) == 1:
            # The name must be the same in every file, whatever the wildcards match.
            selected[re.sub(r"[*?]", "", pattern).strip("_.") or matches[0]] = candidates[matches[0]]
        elif matches:
            selected |= {name: candidates[name] for name in matches}
        else:
            raise TinyforestError(f"{request.name} has no array {pattern}: give --variable one of {listing}")
    return selected


def _name_fields(fields: Variables, parent: str) -> dict[str, Any]:
    return {name.removeprefix(f"{parent}."): array for name, array in fields.items()}


def _check_array(request: OpenRequest, array: NDArray[Any], kinds: str, max_dimensions: int) -> None:
    if array.dtype.kind not in kinds:
        raise TinyforestError(f"{request.name} holds values of type {array.dtype}: save real numbers")
    if not array.size:
        raise EmptySourceError(f"{request.name} is empty")
    if not 1 <= array.ndim <= max_dimensions:
        raise TinyforestError(
            f"{request.name} holds an array of shape {array.shape}: save samples by channels"
        )


def _orient_matrix(request: OpenRequest, array: NDArray[Any]) -> NDArray[Any]:
    """Return a vector or a matrix as samples x channels."""
    matrix = array.reshape(len(array), -1)
    row_count, column_count = matrix.shape
    expected_widths = {len(request.columns), len(request.options.names)} - {0}
    if column_count in expected_widths:
        return matrix
    if row_count == 1 or row_count in expected_widths or column_count >= MIN_TRANSPOSED_RATIO * row_count:
        if row_count > 1:
            template = "Read {} with a channel in each row"
            request.notes.add_occurrence(
                template.format("{} matrix"),
                template.format("{} matrices"),
                f"{request.name} ({row_count}x{column_count})",
            )
        return matrix.T
    return matrix


def _open_columns(request: OpenRequest, arrays: Mapping[str, NDArray[Any]]) -> Source:
    """A vector is one column with its own name; a matrix X gives the columns X_0, X_1 and so on."""
    columns = {}
    for name, array in arrays.items():
        _check_array(request, array, "biufUSM", max_dimensions=2)
        matrix = array.reshape(len(array), -1)
        if len(matrix) == 1 or matrix.shape[1] >= MIN_TRANSPOSED_RATIO * len(matrix):
            matrix = matrix.T
        check_column_count(matrix.shape[1])
        for index, column in enumerate(matrix.T):
            columns[name if matrix.shape[1] == 1 else f"{name}_{index}"] = column
    if len({len(column) for column in columns.values()}) > 1:
        lengths = format_names(f"{name} ({len(column):,})" for name, column in columns.items())
        raise TinyforestError(f"the arrays of {request.name} differ in length: {lengths}; check --variable")
    return ArrowSource.from_memory(columns, request.name)
