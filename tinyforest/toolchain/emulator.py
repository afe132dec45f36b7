"""Runs a cross-compiled detector on simavr (exact cycles) or Unicorn (modelled cycles), and measures it."""

import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tinyforest.codegen.library import LibraryInterface
from tinyforest.common.arrays import Ints, Rows
from tinyforest.common.boards import CORES
from tinyforest.common.errors import TinyforestError, format_install_hint, import_extra
from tinyforest.common.progress import track_task
from tinyforest.quantization.reference import TestOutput
from tinyforest.toolchain.cache import load_bundled_library
from tinyforest.toolchain.compilers import (
    UNLIMITED_MEMORY_FLAGS,
    Arguments,
    BuildError,
    MissingToolError,
    cross_compile,
    cross_link,
)
from tinyforest.toolchain.driver import (
    ENTRY_POINTS,
    OUTPUT_DTYPE,
    TooLargeError,
    decode_outputs,
    get_function_flags,
    get_source_arguments,
    pack_rows,
)
from tinyforest.toolchain.linker import ElfImage
from tinyforest.toolchain.timing import compute_instruction_timings

MAX_INSTRUCTIONS_PER_ROW = 200_000_000

_NO_ADDRESS = 0xFFFFFFFF  # for a function that is not in the image
_HOMEBREW_FLAGS = ("-I/opt/homebrew/include", "-L/opt/homebrew/lib", "-lelf")
_UNICORN_LIBRARY = {"win32": "unicorn.dll", "darwin": "libunicorn.2.dylib"}.get(
    sys.platform, "libunicorn.so.2"
)


@dataclass(frozen=True)
class EmulatorRun:
    """Measurements by entry point. The arrays have one value per input row, except for `init`'s one."""

    outputs: TestOutput
    cycles: dict[str, Ints]  # from the function's first instruction to its return
    instructions: dict[str, Ints]
    stack: dict[str, int]  # peak bytes, including the return address


class Emulator:
    """NAME.c from `directory`, built for `core`. `flags` follow -Os, and must not include -flto."""

    def __init__(
        self, directory: Path, interface: LibraryInterface, core: str, flags: Arguments = ()
    ) -> None:
        self.interface, self.core = interface, core
        self.exact_cycles = CORES[core].family == "avr"
        *driver_arguments, source = get_source_arguments("driver.c", directory, interface)
        self._driver_arguments = [*driver_arguments, *flags]
        self._object_code = cross_compile(core, [source, *flags])  # once, for the images of all functions
        self._backend = self._build_backend(ENTRY_POINTS, interface.row_bytes)
        self.description = self._backend.description

    def run(self, rows: Rows) -> EmulatorRun:
        """Call the entry points on `rows` (rows x inputs), from the initial state."""
        return self._backend.run(pack_rows(rows, self.interface))

    def call(self, function: str, rows: Rows) -> TestOutput:
        """Call `function` on the bytes of each of `rows`, in its own image so that it fits a small chip."""
        return self.measure(function, rows).outputs

    def measure(self, function: str, rows: Rows) -> EmulatorRun:
        """The same as `call`, with the measurements of the interface's entry points."""
        return self._build_backend(function, rows[:1].nbytes).run(rows)

    def _build_backend(self, function: str, row_bytes: int) -> _SimavrBackend | _UnicornBackend:
        backend_type = _SimavrBackend if self.exact_cycles else _UnicornBackend
        flags = [*backend_type.LINK_FLAGS, *get_function_flags([function]), f"-DROW_BYTES={row_bytes}"]
        with tempfile.TemporaryDirectory(prefix="tinyforest-") as build_directory:
            image_path, object_path = Path(build_directory, "driver.elf"), Path(build_directory, "detector.o")
            object_path.write_bytes(self._object_code)
            cross_link(self.core, ["-DEXPORT=", *flags, *self._driver_arguments, object_path], image_path)
            return backend_type(self.core, image_path, self.interface)


def run_on_emulator(
    directory: Path, interface: LibraryInterface, core: str, rows: Rows, flags: Arguments = ()
) -> EmulatorRun:
    """Build NAME.c from `directory` for `core`, and call its entry points on `rows` (rows x inputs)."""
    return Emulator(directory, interface, core, flags).run(rows)


def load_simavr() -> tuple[Any, Any]:
    """Return cffi's `ffi` and `lib` for firmware/emulator/simavr.c, linked against libsimavr."""
    try:
        return _load_backend("simavr", "-lsimavr", *(_HOMEBREW_FLAGS if sys.platform == "darwin" else ()))
    except BuildError as error:
        raise MissingToolError(
            "emulating an AVR needs libsimavr: install it (Debian: apt-get install libsimavr-dev libelf-dev)"
        ) from error


def import_unicorn() -> ModuleType:
    """Return the `unicorn` package, which supplies the C library and its constants."""
    return import_extra("unicorn", "emulator", "emulating a Cortex-M or RISC-V core")


def _load_backend(name: str, *flags: str) -> tuple[Any, Any]:
    return load_bundled_library("emulator", ("meter", name), ("-O2", *flags))


class _Meter:
    """Owns a meter_t (firmware/emulator/meter.h) and its result arrays."""

    def __init__(self, ffi: Any, image: ElfImage, interface: LibraryInterface, row_count: int) -> None:
        self.entry_points = interface.entry_points
        self.cycles, self.instructions = np.zeros((2, row_count + 1, len(self.entry_points)), np.int64)
        self.struct = ffi.new("meter_t *")
        # The lowest bit of a function's address only marks it as Thumb code.
        self.struct.entry_addresses = [
            image.addresses.get(f"{interface.name}_{entry}", _NO_ADDRESS) & ~1 for entry in self.entry_points
        ]
        self.struct.row_function_address = image.addresses["driver_run_row"] & ~1
        self.struct.cycles = ffi.from_buffer("int64_t[]", self.cycles)
        self.struct.instructions = ffi.from_buffer("int64_t[]", self.instructions)
        self.struct.instruction_limit = MAX_INSTRUCTIONS_PER_ROW

    def run_with_progress(self, emulate: Callable[[], int]) -> int:
        """Return `emulate()`, run on another thread so that this one can show progress and handle Ctrl-C."""
        with ThreadPoolExecutor(1) as executor, track_task("Emulating", len(self.cycles) - 1) as advance:
            future, reported_count = executor.submit(emulate), 0
            try:
                while wait([future], timeout=0.1).not_done:
                    advance((started_count := self.struct.started_row_count) - reported_count)
                    reported_count = started_count
            finally:
                self.struct.instruction_limit = 0  # stops the emulator
            return future.result()

    def get_result(self, records: Rows) -> EmulatorRun:
        stack = dict(zip(self.entry_points, self.struct.max_stack, strict=True))
        cycles, instructions = map(self._split_by_entry_point, (self.cycles, self.instructions))
        return EmulatorRun(decode_outputs(records), cycles, instructions, stack)

    def _split_by_entry_point(self, counts: Ints) -> dict[str, Ints]:
        columns = zip(self.entry_points, counts.T, strict=True)
        return {entry: column[:1] if entry == "init" else column[1:] for entry, column in columns}


class _SimavrBackend:
    LINK_FLAGS = UNLIMITED_MEMORY_FLAGS  # an oversized image raises TooLargeError, not the linker's error
    RAM_OFFSET = 0x800000  # of RAM addresses in an AVR ELF file

    def __init__(self, core: str, image_path: Path, interface: LibraryInterface) -> None:
        self.ffi, self.library = load_simavr()
        self.mcu = CORES[core].flags[0].removeprefix("-mmcu=")
        self.description = f"an emulated {self.mcu} (simavr)"
        self.image, self.interface = ElfImage.read(image_path), interface

    def run(self, rows: Rows) -> EmulatorRun:
        ffi, flash = self.ffi, self.image.to_binary()
        meter, records = _Meter(ffi, self.image, self.interface, len(rows)), np.zeros(len(rows), OUTPUT_DTYPE)
        io = ffi.new("simavr_io_t *")
        io.rows, io.outputs = ffi.from_buffer("uint8_t[]", rows), ffi.from_buffer("uint8_t[]", records)
        io.row_count, io.row_bytes, io.output_bytes = len(rows), rows[:1].nbytes, OUTPUT_DTYPE.itemsize
        io.row_address, io.output_address, io.static_data_end = (
            self.image.addresses[name] - self.RAM_OFFSET for name in ("driver_row", "driver_output", "_end")
        )
        arguments = (self.mcu.encode(), flash, len(flash), meter.struct, io)
        if (
            meter.run_with_progress(lambda: self.library.simavr_run(*arguments))
            == self.library.SIMAVR_TOO_LARGE
        ):
            raise TooLargeError(f"the detector does not fit the emulated {self.mcu}: choose a larger board")
        return meter.get_result(records)


class _UnicornBackend:
    """Uses Unicorn's C API, since its Python class accepts only Python hooks."""

    # The memory map. Pages are not committed until they are accessed.
    RETURN_ADDRESS, CODE_ADDRESS, DATA_ADDRESS = 0x100, 0x1000, 0x0800_0000
    STACK_TOP, ROWS_ADDRESS, PAGE_BYTES = 0x0900_0000, 0x1000_0000, 0x1000
    LINK_FLAGS = (
        "-Wl,--defsym=main=driver_run_rows,--undefined=driver_run_rows",
        f"-Wl,-Ttext={CODE_ADDRESS:#x},-Tdata={DATA_ADDRESS:#x},--undefined=__global_pointer$",
    )

    def __init__(self, core: str, image_path: Path, interface: LibraryInterface) -> None:
        self.unicorn = import_unicorn()
        self.ffi, self.hook_library = _load_backend("unicorn")
        library_path = resources.files(self.unicorn) / "lib" / _UNICORN_LIBRARY
        if not library_path.is_file():
            raise MissingToolError(f"{library_path} does not exist: {format_install_hint('emulator')}")
        self.api = self.ffi.dlopen(str(library_path))
        self.description = f"an emulated {core} (Unicorn)"
        self.core, self.interface = core, interface
        self.image, self.timings = ElfImage.read(image_path), compute_instruction_timings(core, image_path)

    def run(self, rows: Rows) -> EmulatorRun:
        ffi, unicorn, records = self.ffi, self.unicorn, np.zeros(len(rows), OUTPUT_DTYPE)
        engine, registers = self._open_engine()
        with engine:
            output_address = self.ROWS_ADDRESS + self._round_to_pages(rows.nbytes)
            for address, size, permissions in (
                (0, self.STACK_TOP, unicorn.UC_PROT_ALL),
                (self.ROWS_ADDRESS, output_address - self.ROWS_ADDRESS, unicorn.UC_PROT_READ),
                (output_address, self._round_to_pages(records.nbytes), unicorn.UC_PROT_ALL),
            ):
                self._call_api("uc_mem_map", engine, address, size, permissions)
            for segment in self.image.segments:
                self._call_api(
                    "uc_mem_write", engine, segment.run_address, segment.content, len(segment.content)
                )
            self._call_api("uc_mem_write", engine, self.ROWS_ADDRESS, ffi.from_buffer(rows), rows.nbytes)

            start = self.image.addresses["driver_run_rows"]
            arguments = (self.ROWS_ADDRESS, len(rows), output_address, 0)
            values = (*arguments, self.STACK_TOP, self.RETURN_ADDRESS | start & 1)
            for register, value in zip(registers, values, strict=True):
                self._write_register(engine, register, value)

            meter = _Meter(ffi, self.image, self.interface, len(rows))
            hook = ffi.new("hook_t *", {"meter": meter.struct, "timing_count": len(self.timings)})
            hook.timings = ffi.from_buffer("timing_t[]", self.timings)
            hook.read_register, hook.stop_engine = self.api.uc_reg_read, self.api.uc_emu_stop
            hook.stack_register, hook.link_register = registers[-2:]
            callback = (unicorn.UC_HOOK_CODE, self.hook_library.on_instruction, hook)
            self._call_api("uc_hook_add", engine, ffi.new("size_t *"), *callback, 1, 0)  # 1 > 0: any address

            # The status is ignored: a fault leaves its row unfinished, which raises CrashError.
            meter.run_with_progress(lambda: self.api.uc_emu_start(engine, start, self.RETURN_ADDRESS, 0, 0))
            self._call_api("uc_mem_read", engine, output_address, ffi.from_buffer(records), records.nbytes)
        return meter.get_result(records)

    def _open_engine(self) -> tuple[Any, list[int]]:
        """Return an engine, closed by `with`, and the ids of four argument registers, SP and LR."""
        unicorn, handle = self.unicorn, self.ffi.new("void **")
        if CORES[self.core].family == "riscv":
            riscv = unicorn.riscv_const
            self._call_api("uc_open", unicorn.UC_ARCH_RISCV, unicorn.UC_MODE_RISCV32, handle)
            self._write_register(handle[0], riscv.UC_RISCV_REG_GP, self.image.addresses["__global_pointer$"])
            registers = [
                getattr(riscv, f"UC_RISCV_REG_{name}") for name in ("A0", "A1", "A2", "A3", "SP", "RA")
            ]
        else:
            arm = unicorn.arm_const
            # UC_MODE_MCLASS would override the CPU model.
            self._call_api("uc_open", unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB, handle)
            cpu_name = self.core.removesuffix("plus").upper().replace("-", "_")  # an M0+ runs the M0's code
            cpu_model = getattr(arm, f"UC_CPU_ARM_{cpu_name}")
            control = unicorn.UC_CTL_CPU_MODEL | 1 << 26 | unicorn.UC_CTL_IO_WRITE << 30  # UC_CTL_WRITE(_, 1)
            self._call_api("uc_ctl", handle[0], control, self.ffi.cast("int", cpu_model))
            registers = [getattr(arm, f"UC_ARM_REG_{name}") for name in ("R0", "R1", "R2", "R3", "SP", "LR")]
        return self.ffi.gc(handle[0], self.api.uc_close), registers

    def _write_register(self, engine: Any, register: int, value: int) -> None:
        self._call_api("uc_reg_write", engine, register, self.ffi.new("uint64_t *", value))

    def _call_api(self, function: str, *arguments: object) -> None:
        if status := getattr(self.api, function)(*arguments):
            raise TinyforestError(f"Unicorn's {function} failed: {self.unicorn.UcError(status)}")

    def _round_to_pages(self, size: int) -> int:
        return (size // self.PAGE_BYTES + 1) * self.PAGE_BYTES
