"""Finds and runs the host C compiler and each core's cross compiler."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tinyforest.common.boards import CORES
from tinyforest.common.errors import TinyforestError, format_install_hint
from tinyforest.common.files import FIRMWARE_DIRECTORY
from tinyforest.common.platformio_boards import get_platformio_directory

type Arguments = Sequence[str | Path]

IS_WINDOWS = sys.platform == "win32"
LIBRARY_SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
HOST_COMPILER_HINT = f"install gcc or clang, or {format_install_hint('compiler')}"

# Lets an AVR image link even if it is too large for the chip.
UNLIMITED_MEMORY_FLAGS = (
    "-Wl,--defsym=__TEXT_REGION_LENGTH__=0x400000",
    "-Wl,--defsym=__DATA_REGION_LENGTH__=0xff00",
)

SIZE_FLAGS = ("-Os", "-ffunction-sections", "-fdata-sections")  # every cost assumes these

_ZIG_COMMAND = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]  # its default is the native CPU

# Start-up code is omitted where the toolchain has none for a bare core.
_LINK_FLAGS = {
    "avr": ("-lm",),
    "arm": ("-nostartfiles", "--specs=nano.specs", "-Wl,--entry=main", "-lm"),
    "riscv": ("-nostdlib", "-Wl,--entry=main", "-lgcc"),
}


class MissingToolError(TinyforestError):
    """A program or library is not installed. The message says how to install it."""


class BuildError(TinyforestError):
    """The compiler or the linker failed."""


def find_host_compiler() -> list[str] | None:
    """Return the command that compiles for the host: $CC, an installed compiler, or ziglang's."""
    for command in (shlex.split(os.environ.get("CC", ""), posix=not IS_WINDOWS), ["cc"], ["gcc"], ["clang"]):
        if command and shutil.which(command[0]):
            return command
    return _ZIG_COMMAND if importlib.util.find_spec("ziglang") else None


def build_shared_library(arguments: Arguments, library_path: Path) -> None:
    """Compile `arguments` (sources and flags) for the host. The C marks its public functions `EXPORT`."""
    if not (compiler := find_host_compiler()):
        raise MissingToolError(f"no C compiler was found: {HOST_COMPILER_HINT}")
    export_flags = ["-DEXPORT=__declspec(dllexport)"] if IS_WINDOWS else ["-DEXPORT=", "-fPIC"]
    run_tool([*compiler, "-shared", *export_flags, *arguments, "-o", library_path])


def check_host_compiler() -> str:
    """Build a test library and return the compiler's command. On macOS, `cc` exists without a compiler."""
    with tempfile.TemporaryDirectory(prefix="tinyforest-") as build_directory:
        source = FIRMWARE_DIRECTORY / "verify" / "compiler-check.c"
        build_shared_library([source], Path(build_directory, f"check{LIBRARY_SUFFIX}"))
    return " ".join(find_host_compiler() or ())


def find_program(program: str, extra_directories: Sequence[Path]) -> str | None:
    """Return the path of `program`, searching the PATH and then `extra_directories`."""
    return shutil.which(program, path=os.pathsep.join(map(str, [*os.get_exec_path(), *extra_directories])))


def find_cross_tool(core: str, tool: str = "gcc") -> str:
    """Return the path of `tool` in the GNU toolchain of `core`, from the PATH or PlatformIO's downloads."""
    if not (compiler := CORES[core].compiler):
        raise MissingToolError(
            f"there is no compiler or emulator for {core} here: verify on the board itself"
        )
    program = compiler.removesuffix("gcc") + tool
    directories = sorted(get_platformio_directory().glob("packages/toolchain-*/bin"))
    for candidate in (program, *(prefix + tool for prefix in CORES[core].other_prefixes)):
        if path := find_program(candidate, directories):
            return path
    raise MissingToolError(
        f"{program} was not found: install it (Debian: apt-get install {CORES[core].package})"
    )


def cross_compile(core: str, arguments: Arguments) -> bytes:
    """Return the object file that `arguments` (one source, and flags) compile to for `core` at -Os."""
    with tempfile.TemporaryDirectory(prefix="tinyforest-") as build_directory:
        object_path = Path(build_directory, "source.o")
        run_tool(
            [find_cross_tool(core), *CORES[core].flags, *SIZE_FLAGS, "-c", *arguments, "-o", object_path]
        )
        return object_path.read_bytes()


def cross_link(core: str, arguments: Arguments, image_path: Path) -> None:
    """Compile and link `arguments` (sources and flags) for `core` at -Os, dropping unused sections."""
    flags = [*CORES[core].flags, *SIZE_FLAGS, "-Wl,--gc-sections"]
    link_flags = _LINK_FLAGS.get(CORES[core].family, ())
    run_tool([find_cross_tool(core), *flags, *arguments, *link_flags, "-o", image_path])


def run_tool(command: Arguments) -> str:
    """Return the standard output of `command`, or raise BuildError with its first error line."""
    process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        raise BuildError(f"{Path(command[0]).name} failed: {find_first_error(process.stderr)}")
    return process.stdout


def find_first_error(output: str) -> str:
    """Return the first line of a tool's `output` that reports an error, or else its last line."""
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["no error message"]
    markers = ("error", "undefined reference", "overflowed", "truncated", "will not fit", "not within region")
    return next((line for line in lines if any(marker in line.lower() for marker in markers)), lines[-1])
