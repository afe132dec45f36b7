"""MATLAB files: versions 4 to 7 through SciPy, and 7.3, which is HDF5, through h5py."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinyforest.common import limits
from tinyforest.common.errors import import_extra
from tinyforest.data.formats.guards import check_loaded_size, translate_library_errors
from tinyforest.data.formats.mat_elements import split_variables
from tinyforest.data.formats.variables import open_variables
from tinyforest.data.source import OpenRequest, Source

ITEM_SIZES = {
    "single": 4,
    "int32": 4,
    "uint32": 4,
    "int16": 2,
    "uint16": 2,
    "int8": 1,
    "uint8": 1,
    "sparse": 0,
}
NUMERIC_CLASSES = (b"double", b"single", b"int", b"uint", b"logical")
MAX_NESTING_DEPTH = 16  # HDF5 links can form a cycle


def open_matlab(request: OpenRequest) -> Source:
    with translate_library_errors(request.name, "a MATLAB file"), request.path.open("rb") as file:
        if file.read(10) == b"MATLAB 7.3":
            return open_hdf5(request)
        scipy_io = import_extra("scipy.io", "matlab", f"reading {request.name}")
        check_loaded_size(request.path.stat().st_size, limits.MAX_ARRAY_BYTES, request.name)
        with warnings.catch_warnings(action="ignore"):
            file.seek(0)
            byte_count = sum(
                math.prod(shape) * ITEM_SIZES.get(kind, 8) for _, shape, kind in scipy_io.whosmat(file)
            )
            check_loaded_size(byte_count, limits.MAX_ARRAY_BYTES, request.name)
            content: dict[str, Any] = {}
            for variable_file in split_variables(file):
                with variable_file:  # frees its buffer before the next variable is read
                    content |= scipy_io.loadmat(variable_file)
        variables = {
            path: array
            for name, value in content.items()
            if not name.startswith("__")
            for path, array in _flatten_value(name, value)
        }
        return open_variables(request, variables)


def _flatten_value(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the numeric arrays in `value`. A field is name.field, and an element name.1, counted from 1."""
    if type(value) is not np.ndarray:  # a sparse matrix, a function or an object of a class
        return
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _flatten_value(f"{name}.{field}", value[field].item())
    elif value.dtype.names and all(np.size(cell) == 1 for record in value.flat for cell in record):
        for field in value.dtype.names:  # a struct array with one sample in each element
            yield f"{name}.{field}", np.array([np.asarray(cell).item() for cell in value[field].flat])
    elif value.dtype.names or value.dtype == object:
        elements = value.reshape(-1, 1) if value.dtype.names else value.flat
        for number, element in enumerate(elements, 1):
            yield from _flatten_value(f"{name}.{number}", element)
    elif value.dtype.kind != "U":
        yield name, value


def open_hdf5(request: OpenRequest) -> Source:
    h5py = import_extra("h5py", "hdf5", f"reading {request.name}")
    with translate_library_errors(request.name, "an HDF5 file"), h5py.File(request.path, "r") as file:
        variables = {
            path: dataset
            for name in file
            if not name.startswith("#")  # MATLAB's storage for cells and objects
            for path, dataset in _flatten_node(h5py, name, file.get(name))
        }
        return open_variables(request, variables)


def _flatten_node(h5py: Any, name: str, node: Any) -> Iterator[tuple[str, Any]]:
    if (
        node is None
        or name.count(".") > MAX_NESTING_DEPTH
        or {"MATLAB_sparse", "MATLAB_empty"} & {*node.attrs}
    ):
        return
    if isinstance(node, h5py.Group):
        for key in node:
            yield from _flatten_node(h5py, f"{name}.{key}", node.get(key))
    elif node.dtype == h5py.ref_dtype:
        for number, reference in enumerate(node[()].flat, 1):
            yield from _flatten_node(h5py, f"{name}.{number}", node.file[reference])
    elif "MATLAB_class" not in node.attrs:
        yield name, node
    elif np.bytes_(node.attrs["MATLAB_class"]).startswith(NUMERIC_CLASSES):
        yield name, ColumnMajorDataset(node, node.shape[::-1], node.size, node.dtype)


@dataclass(frozen=True)
class ColumnMajorDataset:
    """An HDF5 dataset with MATLAB's order of axes. It is loaded only if selected."""

    dataset: Any
    shape: tuple[int, ...]
    size: int
    dtype: np.dtype[Any]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        values = self.dataset[()].T
        return values["real"] + 1j * values["imag"] if self.dtype.names else values
