"""Reads linked ELF images, and measures what a detector adds to a program."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from tinyforest.codegen.library import LibraryInterface
from tinyforest.common.boards import CORES, Board
from tinyforest.toolchain.compilers import UNLIMITED_MEMORY_FLAGS, Arguments, cross_link
from tinyforest.toolchain.driver import get_source_arguments

_LTO_FLAGS = ("-flto", "-fno-fat-lto-objects", "-fuse-linker-plugin")

# What each build configuration adds to -Os and section garbage collection, by core family. The Arduino IDE
# and PlatformIO use the same flags: those of the AVR core, of STM32duino and of the ESP32 core.
BUILD_FLAGS: dict[str, dict[str, tuple[str, ...]]] = {
    "plain": {"avr": (), "arm": (), "riscv": ()},
    "arduino": {
        "avr": _LTO_FLAGS,
        "arm": ("--param", "max-inline-insns-single=500", "-Wl,--relax"),
        "riscv": ("-fno-jump-tables", "-fno-tree-switch-conversion"),
    },
    "lto": {"avr": _LTO_FLAGS, "arm": _LTO_FLAGS, "riscv": _LTO_FLAGS},
}

_baseline_flash: dict[tuple[str, ...], int] = {}  # by core, build configuration and flags


@dataclass(frozen=True)
class Segment:
    load_address: int  # in flash
    run_address: int
    content: bytes


@dataclass(frozen=True)
class ElfImage:
    segments: list[Segment]
    addresses: dict[str, int]  # by symbol
    variable_sizes: dict[str, int]  # bytes of each object in RAM
    flash: int  # bytes

    @classmethod
    def read(cls, path: Path) -> Self:
        """Parse the linked ELF file at `path`."""
        with path.open("rb") as file:
            elf = ELFFile(file)
            sections = list(elf.iter_sections())
            allocated = [section for section in sections if section["sh_flags"] & SH_FLAGS.SHF_ALLOC]
            writable = {i for i, section in enumerate(sections) if section["sh_flags"] & SH_FLAGS.SHF_WRITE}
            symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
            segments = elf.iter_segments("PT_LOAD")
            return cls(
                [Segment(segment["p_paddr"], segment["p_vaddr"], segment.data()) for segment in segments],
                {symbol.name: symbol["st_value"] for symbol in symbols},
                {symbol.name: symbol["st_size"] for symbol in symbols if symbol["st_shndx"] in writable},
                sum(section["sh_size"] for section in allocated if section["sh_type"] != "SHT_NOBITS"),
            )

    def to_binary(self) -> bytes:
        """Return the flash contents from address 0, with gaps erased (0xFF)."""
        content = bytearray()
        for segment in sorted(self.segments, key=lambda segment: segment.load_address):
            if segment.content:
                content = content.ljust(segment.load_address, b"\xff") + segment.content
        return bytes(content)


@dataclass(frozen=True)
class LinkedSize:
    """In bytes."""

    flash: int
    static_ram: int
    state: int  # sizeof(name_state_t), or 0 for a stateless detector


def measure_linked_size(
    directory: Path,
    interface: LibraryInterface,
    core: str,
    entry_points: Sequence[str] | None = None,
    build: str = "plain",
    flags: Arguments = (),
) -> LinkedSize:
    """Link NAME.c from `directory` for `core`, and subtract the size of an empty program.

    The program calls `entry_points` (by default all). `build` is a key of BUILD_FLAGS.
    """

    def link_image(*macros: str) -> ElfImage:
        with tempfile.TemporaryDirectory(prefix="tinyforest-") as build_directory:
            image_path = Path(build_directory, "size.elf")
            options = [*BUILD_FLAGS[build].get(CORES[core].family, ()), *UNLIMITED_MEMORY_FLAGS, *macros]
            sources = get_source_arguments("size.c", directory, interface)
            cross_link(core, [*options, *sources, *flags], image_path)
            return ElfImage.read(image_path)

    if (key := (core, build, *map(str, flags))) not in _baseline_flash:
        _baseline_flash[key] = link_image("-DBASELINE").flash
    calls = entry_points or (*interface.entry_points, *["profile"] * interface.can_learn)
    image = link_image(*(f"-DCALL_{entry.upper()}" for entry in calls))
    return LinkedSize(
        image.flash - _baseline_flash[key],
        sum(size for name, size in image.variable_sizes.items() if not name.startswith("caller_")),
        image.variable_sizes.get("caller_state", 0),
    )


def measure_board_flash(directory: Path, interface: LibraryInterface, board: Board) -> int:
    """Return the bytes of flash that NAME.c from `directory` adds on `board`.

    A board with a PlatformIO platform may be built with the Arduino flags too, so the larger size counts.
    """
    builds = ("plain", "arduino") if board.platform else ("plain",)
    return max(measure_linked_size(directory, interface, board.core, build=build).flash for build in builds)
