"""NumPy's .npy and .npz files. Object arrays are pickles, and are never loaded."""

from contextlib import suppress

import numpy as np

from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.data.formats.guards import check_loaded_size, get_uncompressed_size, translate_library_errors
from tinyforest.data.formats.variables import open_array, open_variables
from tinyforest.data.source import OpenRequest, Source


def open_npy(request: OpenRequest) -> Source:
    with translate_library_errors(request.name, "a NumPy file"):
        check_loaded_size(request.path.stat().st_size, limits.MAX_ARRAY_BYTES, request.name)
        try:
            array = np.load(request.path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            if "Python objects" not in str(error):
                raise
            raise TinyforestError(
                f"{request.name} holds pickled Python objects, which could run code: save a numeric array"
            ) from error
        return open_array(request, np.asarray(array))


def open_npz(request: OpenRequest) -> Source:
    with translate_library_errors(request.name, "a NumPy archive"):
        check_loaded_size(get_uncompressed_size(request.path), limits.MAX_ARRAY_BYTES, request.name)
        variables = {}
        with np.load(request.path, allow_pickle=False) as archive:
            for name in archive:
                with suppress(ValueError):  # an object array
                    variables[name] = archive[name]
        return open_variables(request, variables)
