"""Builds and loads the C in firmware/host for the widest SIMD instruction set of this CPU."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinyforest.common.arrays import Rows
from tinyforest.toolchain.cache import load_bundled_library
from tinyforest.toolchain.compilers import HOST_COMPILER_HINT, BuildError, MissingToolError

CACHE_LINE_BYTES = 64
COMMON_FLAGS = ("-O3", "-fno-math-errno", "-fno-trapping-math")  # none of them changes a result
# Narrowest first. The flags are part of the cache key, so machines that share a cache get their own builds.
SIMD_FLAGS = {"CPU_AVX2": ("-mavx2",), "CPU_AVX512BW": ("-mavx512bw", "-mprefer-vector-width=512")}


@dataclass(frozen=True)
class NativeLibrary:
    ffi: Any
    symbols: Any

    def get_pointer(self, array: Rows) -> Any:
        """Return the address of the first element. The caller keeps `array` alive."""
        return self.ffi.cast("void *", array.__array_interface__["data"][0])

    def create_struct(self, type_name: str, **fields: Any) -> Any:
        """Return a pointer to a new struct, which keeps the arrays among `fields` alive."""
        arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        pointers = {name: self.get_pointer(array) for name, array in arrays.items()}
        return self.ffi.gc(self.ffi.new(f"{type_name} *", fields | pointers), lambda _: arrays)

    def create_rows_struct(self, rows: Rows, type_name: str) -> Any:
        """Return a `rows_t` for `rows` (n, columns) of the number type `type_name`, with any strides."""
        rows = np.require(rows, requirements=["ALIGNED"])
        return self.create_struct(
            "rows_t",
            data=rows,
            count=len(rows),
            row_stride=rows.strides[0],
            column_stride=rows.strides[1],
            type=getattr(self.symbols, type_name.upper()),
        )


def allocate_aligned(byte_count: int) -> Rows:
    """Return at least `byte_count` uninitialized bytes that start at a cache line."""
    memory = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.__array_interface__["data"][0] % CACHE_LINE_BYTES :]


def to_c_array(values: Rows, dtype: DTypeLike = np.int32) -> Rows:
    return np.ascontiguousarray(values, dtype)


def build_library(name: str, flags: tuple[str, ...] = ()) -> NativeLibrary:
    """Compile firmware/host/`name`.c with the additional `flags`, or load the cached build."""
    return NativeLibrary(*load_bundled_library("host", ("common", name), (*COMMON_FLAGS, *flags)))


def list_supported_flags() -> list[tuple[str, ...]]:
    """Return the compiler flags of each build that this CPU can run, from the portable one to the fastest."""
    symbols = build_library("cpu_features").symbols
    features = symbols.detect_cpu_features()
    return [(), *(flags for name, flags in SIMD_FLAGS.items() if features & getattr(symbols, name))]


@functools.cache
def load_fastest_library(name: str) -> NativeLibrary | None:
    """Return the fastest build of `name` that compiles, or None. A compile error is reported as a warning."""
    try:
        *simd_builds, portable = reversed(list_supported_flags())
        for flags in simd_builds:
            try:
                return build_library(name, flags)
            except BuildError as error:  # an old compiler may lack this instruction set
                _warn_build_failed(f"{name} scorer with {flags[0]}", error)
        return build_library(name, portable)
    except MissingToolError:
        return None
    except (BuildError, OSError) as error:
        _warn_build_failed(f"{name} scorer", error)
        return None


def _warn_build_failed(target: str, error: Exception) -> None:
    warnings.warn(
        f"cannot build the native {target} ({error}); a slower scorer gives the same scores: "
        f"check $CC, or {HOST_COMPILER_HINT}",
        RuntimeWarning,
        stacklevel=2,
    )
