"""The targets that a detector is built for: cores, bundled and PlatformIO boards, and board files."""

import difflib
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from tinyforest.common.errors import TinyforestError
from tinyforest.common.files import BOARD_DIRECTORY
from tinyforest.common.platformio_boards import find_board_manifests, parse_board_manifest
from tinyforest.common.records import Record, require

MAX_BOARD_FILE_BYTES = 1 << 16
DEFAULT_BAUD = 115_200

# These go into platformio.ini and onto command lines, so they exclude spaces and shell metacharacters.
type Identifier = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,63}\Z")]
type Platform = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.:/@#^~=+-]{0,255}\Z")]
type ByteCount = Annotated[int, msgspec.Meta(gt=0, le=1 << 32)]


@dataclass(frozen=True)
class Core:
    """An instruction set that code is sized for. Every board names one."""

    name: str
    family: str  # avr, arm, riscv or xtensa
    compiler: str | None  # None where no distribution packages one
    package: str | None  # Debian's package for that compiler
    flags: tuple[str, ...]
    other_prefixes: tuple[str, ...] = ()  # of other vendors' builds of the same GNU tools


def _create_avr_core(name: str, mcu: str) -> Core:
    return Core(name, "avr", "avr-gcc", "gcc-avr avr-libc", (f"-mmcu={mcu}",))


def _create_arm_core(name: str, *flags: str) -> Core:
    packages = "gcc-arm-none-eabi libnewlib-arm-none-eabi"
    return Core(name, "arm", "arm-none-eabi-gcc", packages, ("-mthumb", *flags))


CORES = {
    core.name: core
    for core in (
        _create_avr_core("avr", "atmega328p"),
        _create_avr_core("avr-mega", "atmega2560"),
        _create_avr_core("avr-tiny", "attiny85"),
        _create_arm_core("cortex-m0", "-mcpu=cortex-m0"),
        _create_arm_core("cortex-m0plus", "-mcpu=cortex-m0plus"),
        _create_arm_core("cortex-m3", "-mcpu=cortex-m3"),
        _create_arm_core("cortex-m4", "-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"),
        _create_arm_core("cortex-m7", "-mcpu=cortex-m7", "-mfpu=fpv5-sp-d16", "-mfloat-abi=hard"),
        _create_arm_core("cortex-m33", "-mcpu=cortex-m33", "-mfpu=fpv5-sp-d16", "-mfloat-abi=hard"),
        Core(
            "rv32",
            "riscv",
            "riscv64-unknown-elf-gcc",
            "gcc-riscv64-unknown-elf",
            ("-march=rv32imc", "-mabi=ilp32", "-ffreestanding"),
            ("riscv32-esp-elf-", "riscv32-unknown-elf-", "riscv-none-elf-"),
        ),
        Core("xtensa", "xtensa", None, None, ()),
    )
}


class Board(Record, frozen=True, eq=True):
    """A board, or a bare core, which has no memory limits and no platform."""

    id: Identifier  # PlatformIO's board id
    name: str
    core: str
    platform: Platform | None = None
    mcu: Identifier | None = None
    mhz: Annotated[float, msgspec.Meta(gt=0, le=10_000)] | None = None
    flash: ByteCount | None = None  # excluding the bootloader
    ram: ByteCount | None = None
    baud: Annotated[int, msgspec.Meta(gt=0, le=100_000_000)] = DEFAULT_BAUD  # of the sketch and the harness
    led: Literal["active-high", "active-low", "none"] = "active-high"  # how the sketch drives LED_BUILTIN

    def __post_init__(self) -> None:
        require(self.core in CORES, f"core must be one of {', '.join(CORES)}")
        require(self.name.splitlines() == [self.name], "name must be one line of text")


def list_boards() -> list[Board]:
    """Return the bundled boards, sorted by file name."""
    return [_read_board_file(path) for path in sorted(BOARD_DIRECTORY.glob("*.toml"))]


def load_board(id_or_path: str | os.PathLike[str]) -> Board:
    """Load a core, a bundled board or an installed PlatformIO board, in any letter case, or a board file."""
    text = os.fspath(id_or_path)
    paths = {path.stem: path for path in BOARD_DIRECTORY.glob("*.toml")}
    if (board_id := text.lower()) in paths:
        return _read_board_file(paths[board_id])
    if board_id in CORES:
        return Board(id=board_id, name=f"any {board_id} chip", core=board_id)
    if board_id.endswith(".toml") or Path(text).is_file():
        return _read_board_file(Path(text))
    if board_id in (manifests := find_board_manifests()):
        return _read_board_file(manifests[board_id], parse_board_manifest)
    suggestion = _suggest_ids(board_id, [*sorted(paths), *CORES, *sorted(manifests.keys() - paths)])
    raise TinyforestError(
        f"unknown board {text!r}: {f'did you mean {suggestion}? ' if suggestion else ''}"
        "`tinyforest boards` lists them; a core, a board of an installed PlatformIO platform, "
        "or the path of your own board file also works"
    )


def _suggest_ids(board_id: str, known_ids: list[str]) -> str:
    matches = [known for known in known_ids if len(board_id) > 2 and board_id in known]
    return " or ".join(matches[:3] or difflib.get_close_matches(board_id, known_ids, n=1, cutoff=0.5))


def _parse_toml(_: Path, content: bytes) -> dict[str, object]:
    return tomllib.loads(content.decode("utf-8-sig"))


def _read_board_file(path: Path, parse: Callable[[Path, bytes], dict[str, object]] = _parse_toml) -> Board:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BOARD_FILE_BYTES + 1)
        require(len(content) <= MAX_BOARD_FILE_BYTES, f"it is larger than {MAX_BOARD_FILE_BYTES:,} bytes")
        board = msgspec.convert({"id": path.stem, "name": path.stem} | parse(path, content), Board)
        require(board.flash and board.ram, "flash and ram must be given, in bytes")
    except OSError as error:
        raise TinyforestError(f"cannot read the board file {str(path)!r}: {error.strerror}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        cause = " ".join(str(error).split())
        raise TinyforestError(f"{path} is not a board file: {cause}; docs/boards.md shows one") from error
    return board
