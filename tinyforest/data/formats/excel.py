"""Excel and OpenDocument workbooks, through calamine.

A sheet is converted to lines of text, so that titles, units and totals are found as in any text file.
"""

import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError, import_extra
from tinyforest.data import arrow
from tinyforest.data.formats.guards import check_loaded_size, get_uncompressed_size, translate_library_errors
from tinyforest.data.formats.matrix import format_numbers
from tinyforest.data.names import fold_name, format_names
from tinyforest.data.options import SavedDialect
from tinyforest.data.source import EmptySourceError, OpenRequest, Source
from tinyforest.data.text_source import TextSource

FIRST_BLOCK_ROWS = 100  # the header makes each column of its block take the slow conversion
BLOCK_CELLS = 1 << 18
DIMENSION = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')

type SheetRows = list[list[Any]]


def open_workbook(request: OpenRequest) -> Source:
    calamine = import_extra("python_calamine", "excel", f"reading {request.name}")
    with translate_library_errors(request.name, "a workbook"), request.path.open("rb") as file:
        check_loaded_size(get_uncompressed_size(request.path), limits.MAX_WORKBOOK_BYTES, request.name)
        _check_dimensions(request)
        rows = _read_sheet(request, calamine.load_workbook(file))
    options = request.options.replace(separator="\t", decimal=None, saved_dialect=SavedDialect())
    source = TextSource(replace(request, options=options), _format_blocks(rows))
    source.row_unit = "row"
    return source


def _check_dimensions(request: OpenRequest) -> None:
    """calamine allocates the whole rectangle up to the last cell, however few cells are filled."""
    if not zipfile.is_zipfile(request.path):
        return
    with zipfile.ZipFile(request.path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                dimension = DIMENSION.search(member.read(4096))
            if dimension:
                width = sum((letter - 64) * 26**power for power, letter in enumerate(dimension[1][::-1]))
                limits.require_at_most(
                    width * int(dimension[2]),
                    limits.MAX_SHEET_CELLS,
                    f"cells in a sheet of {request.name}",
                    "delete the unused rows and columns, or save it as CSV",
                )


def _read_sheet(request: OpenRequest, workbook: Any) -> SheetRows:
    """Return the rows of --sheet or, without it, of the only sheet that has readings."""
    names, requested = workbook.sheet_names, request.options.sheet
    if requested is not None:
        names = [name for name in names if fold_name(name) == fold_name(requested)]
        if not names:
            listing = format_names(workbook.sheet_names)
            raise TinyforestError(f"{request.name} has no sheet {requested}: give --sheet one of {listing}")
    sheets = {
        name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        for name in names
    }
    candidates = [name for name, rows in sheets.items() if _has_readings(rows)]
    candidates = candidates or [name for name, rows in sheets.items() if rows]
    if not candidates:
        raise EmptySourceError(f"{request.name} is empty")
    if len(candidates) > 1:
        raise TinyforestError(
            f"{request.name} has several sheets: {format_names(candidates)}; pick one with --sheet"
        )
    return sheets[candidates[0]]


def _has_readings(rows: SheetRows) -> bool:
    numeric_rows = (row for row in rows if any(type(cell) in (float, int) for cell in row))
    return all(next(numeric_rows, None) for _ in range(3))


def _format_blocks(rows: SheetRows) -> Iterator[str]:
    starts = [0, *range(FIRST_BLOCK_ROWS, len(rows), max(1, BLOCK_CELLS // len(rows[0])))]
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
        columns = [_format_column(cells) for cells in zip(*rows[start:end], strict=True)]
        lines = pc.binary_join_element_wise(*columns, arrow.to_scalar("\t"))
        lines = pc.binary_join_element_wise(lines, arrow.to_scalar(""), arrow.to_scalar("\n"))
        yield str(arrow.get_data_buffer(lines), "utf-8")


def _format_column(cells: Sequence[Any]) -> pa.Array:
    if set(map(type, cells)) == {float}:
        return format_numbers(np.array(cells))
    return arrow.from_strings([_format_cell(cell) for cell in cells])


def _format_cell(cell: Any) -> str:
    if not isinstance(cell, str):
        return str(cell).removesuffix(".0")
    text = " ".join(cell.split())
    return '"' + text.replace('"', '""') + '"' if '"' in text else text
