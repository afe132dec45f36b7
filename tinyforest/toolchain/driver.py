"""Builds firmware/verify/driver.c around a detector, runs it on the host, and decodes its outputs."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tinyforest.codegen.library import LibraryInterface
from tinyforest.common.arrays import Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.common.files import FIRMWARE_DIRECTORY
from tinyforest.quantization.reference import TestOutput
from tinyforest.toolchain.cache import compile_declarations
from tinyforest.toolchain.compilers import LIBRARY_SUFFIX, Arguments, BuildError, build_shared_library

DRIVER_DIRECTORY = FIRMWARE_DIRECTORY / "verify"
ENTRY_POINTS = "entry_points"  # the adapter in driver-functions.h that calls score and is_anomaly, or push
OUTPUT_DTYPE = np.dtype(
    [("value", "<u4"), ("anomaly", "u1"), ("ready", "u1"), ("done", "u1"), ("padding", "u1")]
)
STALL_TIMEOUT = 5  # seconds without a new output


class CrashError(TinyforestError):
    """The C crashed or never returned on the row at `row_index`."""

    def __init__(self, row_index: int) -> None:
        super().__init__(f"the C crashed or never returned on row {row_index + 1}")
        self.row_index = row_index


class TooLargeError(TinyforestError):
    """The image needs more flash or RAM than the emulated chip has."""


def get_source_arguments(main_file: str, directory: Path, interface: LibraryInterface) -> list[str | Path]:
    """Return compiler arguments for firmware/verify/`main_file`, and last of all NAME.c from `directory`."""
    name, directory = interface.name, directory.absolute()
    return [
        f"-DMODEL(suffix)={name}_##suffix",
        f"-DMODEL_MACRO(suffix)={name.upper()}_##suffix",
        *(
            f"-D{macro}={name.upper()}_{macro}"
            for macro in ("N_INPUTS", "N_FEATURES", "WINDOW", "SMOOTH", "MAX_BLOB_BYTES")
        ),
        f"-DINPUT_BYTES={interface.row_bytes}",
        f'-DHEADER="{name}.h"',
        *(["-DWINDOWED"] if interface.is_stateful else []),
        *([f"-DBLOB_IN_{interface.blob_memory.upper()}"] if interface.blob_memory else []),
        "-iquote",
        directory,
        DRIVER_DIRECTORY / main_file,
        directory / f"{name}.c",
    ]


def get_function_flags(functions: Sequence[str]) -> list[str]:
    """Return the compiler flags that select the adapters for `functions` in driver-functions.h."""
    adapters = ",".join(f"driver_call_{function}" for function in functions)
    return [f"-DFUNCTIONS={adapters}", *(f"-DCALL_{function.upper()}" for function in functions)]


def pack_rows(rows: Rows, interface: LibraryInterface) -> Rows:
    """Cast `rows` (rows x inputs) to the input type: contiguous and little-endian, as on every chip."""
    if rows.shape[1:] != (interface.input_count,):
        raise TinyforestError(f"expected {interface.input_count} inputs per row, got shape {rows.shape}")
    number_type = interface.number_type
    return np.ascontiguousarray(number_type.cast(rows), number_type.dtype.newbyteorder("<"))


def decode_outputs(records: Rows) -> TestOutput:
    """Convert one OUTPUT_DTYPE record per input row. Raises CrashError at the first unfinished row."""
    if not records["done"].all():
        raise CrashError(int(records["done"].argmin()))
    indices = np.flatnonzero(records["ready"])
    return TestOutput(indices, records["value"][indices].astype(np.int64), records["anomaly"][indices] != 0)


@dataclass(frozen=True)
class HostBuild:
    """A detector and the driver in a shared library. Each run is a subprocess, since the C may crash."""

    library_path: Path
    interface: LibraryInterface
    functions: tuple[str, ...]

    def run(self, rows: Rows) -> TestOutput:
        """Call the entry points on `rows` (rows x inputs), from the initial state."""
        return self.call(ENTRY_POINTS, pack_rows(rows, self.interface))

    def call(self, function: str, rows: Rows) -> TestOutput:
        """Call one of `functions` on the bytes of each of `rows`."""
        # A memory-mapped file, so that the outputs before a crash survive it.
        buffer_path, output_offset = self.library_path.with_name("buffer"), (rows.nbytes // 8 + 1) * 8
        buffer_path.write_bytes(
            rows.tobytes().ljust(output_offset + len(rows) * OUTPUT_DTYPE.itemsize, b"\0")
        )
        ffi_path = compile_declarations((DRIVER_DIRECTORY / "driver-api.h").read_text(encoding="utf-8"))
        paths = (Path(__file__).with_name("host_process.py"), ffi_path, self.library_path, buffer_path)
        numbers = map(str, (len(rows), output_offset, self.functions.index(function)))
        command: Arguments = [sys.executable, "-P", *paths, *numbers]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as process:
            try:
                stderr = _wait_for_exit_or_stall(process, buffer_path, output_offset - 1)
            finally:
                process.kill()
        if "Traceback" in stderr:
            raise BuildError(f"the compiled C could not be loaded: {stderr.splitlines()[-1]}")
        return decode_outputs(np.fromfile(buffer_path, OUTPUT_DTYPE, offset=output_offset))


@contextmanager
def build_for_host(
    directory: Path, interface: LibraryInterface, flags: Arguments = (), functions: Sequence[str] = ()
) -> Iterator[HostBuild]:
    """Compile NAME.c from `directory` once, with adapters for the entry points and for `functions`."""
    with tempfile.TemporaryDirectory(prefix="tinyforest-") as build_directory:
        library_path = Path(build_directory, f"detector{LIBRARY_SUFFIX}")
        build = HostBuild(library_path, interface, (ENTRY_POINTS, *functions))
        sources = get_source_arguments("driver.c", directory, interface)
        build_shared_library(["-O1", *get_function_flags(build.functions), *sources, *flags], library_path)
        yield build


def _wait_for_exit_or_stall(process: subprocess.Popen[str], buffer_path: Path, started_offset: int) -> str:
    """Return stderr, or "" once it has started and its buffer is unchanged for STALL_TIMEOUT."""
    previous = None
    while True:
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=STALL_TIMEOUT)[1]
        if (current := buffer_path.read_bytes()) == previous and current[started_offset]:
            return ""
        previous = current
