"""Compiles tinyforest's own host C once per user, and loads it through cffi."""

import functools
import hashlib
import io
import platform
import runpy
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from tinyforest.common.cache import get_cache_directory
from tinyforest.common.files import FIRMWARE_DIRECTORY, write_atomically
from tinyforest.toolchain.compilers import LIBRARY_SUFFIX, build_shared_library


@functools.cache
def load_library(source: str, declarations: str, flags: tuple[str, ...] = ("-O2",)) -> tuple[Any, Any]:
    """Return cffi's `ffi` and `lib` for the C text `source`, whose interface is `declarations`.

    Raises MissingToolError or BuildError if the library is not cached and cannot be built.
    """
    ffi = runpy.run_path(str(compile_declarations(declarations)))["ffi"]
    library_path = _get_cache_path((source, flags, sys.platform, platform.machine()), LIBRARY_SUFFIX)
    try:
        return ffi, ffi.dlopen(str(library_path))
    except OSError:  # not built yet, or corrupt
        _build_library(source, flags, library_path)
        return ffi, ffi.dlopen(str(library_path))


def load_bundled_library(directory: str, stems: tuple[str, ...], flags: tuple[str, ...]) -> tuple[Any, Any]:
    """Call `load_library` on the .h files of `stems` in firmware/`directory`, and then their .c files."""
    headers, sources = (
        "".join((FIRMWARE_DIRECTORY / directory / f"{stem}.{suffix}").read_text("utf-8") for stem in stems)
        for suffix in "hc"
    )
    return load_library(headers + sources, headers, ("-include", "stddef.h", "-include", "stdint.h", *flags))


def compile_declarations(declarations: str) -> Path:
    """Return a cached Python file that defines `ffi` for C `declarations` without cffi's slow parser."""
    path = _get_cache_path(declarations, ".py")
    if not path.exists():
        import cffi.recompiler

        ffi, module = cffi.FFI(), io.StringIO()
        ffi.cdef(declarations.replace("EXPORT ", ""))
        cffi.recompiler.make_py_source(ffi, "declarations", module)  # emit_python_code prints to stdout
        write_atomically(path, module.getvalue().encode())
    return path


def _build_library(source: str, flags: tuple[str, ...], library_path: Path) -> None:
    """The final rename keeps another process from loading a partial file."""
    with tempfile.TemporaryDirectory(dir=library_path.parent) as build_directory:
        temporary_path = Path(build_directory, library_path.name)
        (source_path := temporary_path.with_suffix(".c")).write_text(source, encoding="utf-8")
        build_shared_library([source_path, *flags], temporary_path)
        with suppress(PermissionError):  # on Windows, another process has built and loaded it meanwhile
            temporary_path.replace(library_path)


def _get_cache_path(key: object, suffix: str) -> Path:
    return get_cache_directory() / (hashlib.sha256(repr(key).encode()).hexdigest()[:24] + suffix)
