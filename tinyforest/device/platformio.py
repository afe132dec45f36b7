"""Builds and uploads an export with PlatformIO, and explains its failures."""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from tinyforest.common.boards import Board
from tinyforest.common.errors import TinyforestError, format_install_hint
from tinyforest.common.platformio_boards import get_platformio_directory
from tinyforest.common.progress import track_task
from tinyforest.device.port import describe_attached_ports
from tinyforest.toolchain.compilers import (
    BuildError,
    MissingToolError,
    find_first_error,
    find_program,
)

_USAGE_LINE = re.compile(r"^(RAM|Flash): .*\(used (\d+) bytes from (\d+) bytes\)", re.MULTILINE)
_DOWNLOAD_ERROR = re.compile("HTTPClientError|InternetConnectionError|UnknownPackageError|UnknownPlatform")
_PORT_ERROR = re.compile(
    "(?i)specify `upload_port`|(can't|cannot|could not|unable to) open (device|port)|open failed"
)
# Either the port has no board on it, or the bootloader runs at another baud rate.
_SYNC_ERROR = re.compile("(?i)programmer is not responding|not in sync")
_OTHER_BOOTLOADERS = {"nanoatmega328": "nanoatmega328new", "nanoatmega328new": "nanoatmega328"}


@dataclass(frozen=True)
class Usage:
    """In bytes."""

    used: int
    limit: int


@dataclass(frozen=True)
class Firmware:
    board: str
    environment: str
    image: Path | None  # None if the project has a custom build directory
    flash: Usage | None  # None if PlatformIO did not report it
    ram: Usage | None  # static only
    uploaded: bool


def find_platformio() -> list[str]:
    """Return PlatformIO's command: from the PATH, its IDE extension's environment, or this one."""
    script_directories = [get_platformio_directory() / "penv" / name for name in ("bin", "Scripts")]
    if path := find_program("pio", script_directories):
        return [path]
    if importlib.util.find_spec("platformio"):
        return [sys.executable, "-m", "platformio"]
    raise MissingToolError(
        f"PlatformIO was not found: install its VS Code extension, or {format_install_hint('platformio')}"
    )


def get_environment_name(board: Board) -> str:
    """Return `board`'s [env:NAME], in which PlatformIO allows letters, digits, dashes and underscores."""
    return board.id.replace(".", "_")


def build_firmware(
    directory: Path,
    board: Board | None,
    environment: str | None = None,
    upload: bool = False,
    port: str | None = None,
    echo: Callable[[str], None] | None = None,
) -> Firmware:
    """Build the export in `directory`, made for `board`, and with `upload` flash it through `port`.

    `environment` names one in platformio.ini, by default the user's program. `echo` gets each output line.
    """
    if not (board and board.platform):
        raise TinyforestError(
            f"{directory} is not a PlatformIO project: export it again with a board, such as --board uno"
        )
    program = find_platformio()
    if port and port.startswith("/") and "*" not in port and not Path(port).exists():
        raise TinyforestError(f"there is no port {port}; {describe_attached_ports()}")
    environment = environment or get_environment_name(board)
    command = [*program, "run", "--project-dir", str(directory.absolute()), "--environment", environment]
    command += ["--target", "upload"] * upload + (["--upload-port", port] if port else [])
    description = "Running PlatformIO (the first time, it downloads a toolchain)"
    with nullcontext() if echo else track_task(description):
        status, output = _run_command(command, echo)
    if status:
        raise _diagnose_failure(output, directory, board, environment)
    usage = {memory: Usage(int(used), int(limit)) for memory, used, limit in _USAGE_LINE.findall(output)}
    image = directory / ".pio" / "build" / environment / "firmware.elf"
    return Firmware(
        board.id, environment, image if image.exists() else None, usage.get("Flash"), usage.get("RAM"), upload
    )


def _run_command(command: list[str], echo: Callable[[str], None] | None) -> tuple[int, str]:
    lines = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"PYTHONIOENCODING": "utf-8", "PLATFORMIO_NO_ANSI": "true"},
    ) as process:
        for line in process.stdout or ():
            lines.append(line)
            if echo:
                echo(line.rstrip())
    return process.returncode, "".join(lines)


def _diagnose_failure(output: str, directory: Path, board: Board, environment: str) -> TinyforestError:
    if _DOWNLOAD_ERROR.search(output):
        return MissingToolError(
            f"PlatformIO could not download its {board.platform} platform or one of its tools: "
            f"go online and run pio pkg install --global --platform {board.platform}"
        )
    if "UnknownEnvNamesError" in output:
        return BuildError(
            f"{directory / 'platformio.ini'} has no [env:{environment}]: choose one with --environment, "
            "or delete that file and export again"
        )
    if _SYNC_ERROR.search(output):
        other_board = _OTHER_BOOTLOADERS.get(board.id)
        hint = (
            f"a Nano has one of two bootloaders, so export again with --board {other_board}"
            if other_board
            else f"check that the board is a {board.name}"
        )
        return MissingToolError(
            f"the bootloader did not respond: {hint}, or give its port with --port; "
            f"{describe_attached_ports()}"
        )
    if _PORT_ERROR.search(output):
        return MissingToolError(
            f"PlatformIO could not reach the board: give its port with --port; {describe_attached_ports()}"
        )
    return BuildError(f"PlatformIO failed: {find_first_error(output)}; --verbose shows its full output")
