"""Real build tools, and emulated boards on pseudo-terminals."""

import functools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import COMMAND, ENVIRONMENT, require_compiler, require_program
from tinyforest.common.boards import load_board

TEST_DIRECTORY = Path(__file__).parent
ARDUINO = Path("/usr/share/arduino/hardware/arduino/avr")
OPTIBOOT = ARDUINO / "bootloaders/optiboot/optiboot_atmega328.hex"
OPTIBOOT_ADDRESS = 0x7C00  # Debian's build is a few bytes too long for its usual address
EVENT_LOG = "events.log"  # the output of avr_board.c
FQBN = {"uno": "uno", "megaatmega2560": "mega:cpu=atmega2560", "leonardo": "leonardo"}
VARIANTS = {"uno": "standard", "megaatmega2560": "mega", "disco_f100rb": None, "disco_f407vg": None}


def run_command(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout + process.stderr


def build_arduino_sketch(sketch, libraries, board, build):
    """Return the ELF image and the compiler's output, with all warnings enabled."""
    require_program("arduino-builder", "arduino-builder arduino-core-avr")
    build.mkdir(exist_ok=True)
    output = run_command(
        *("arduino-builder", "-compile", "-warnings", "all", "-tools", "/usr/bin", "-build-path", build),
        *("-hardware", "/usr/share/arduino/hardware", "-hardware", "/usr/share/arduino-builder"),
        *("-libraries", libraries, "-fqbn", f"arduino:avr:{FQBN[board]}"),
        *("-prefs", "compiler.cpp.extra_flags=-DDECIMAL_DIG=__DECIMAL_DIG__", sketch),
    )
    return build / f"{sketch.name}.elf", output


class OfflinePlatformio:
    """PlatformIO sends telemetry and probes public hosts, so it only ever runs with no network."""

    def __init__(self, home):
        pytest.importorskip("SCons", reason="needs the platformio and scons packages")
        require_program("unshare", "util-linux")
        if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
            pytest.skip("needs user namespaces, to keep PlatformIO off the network")
        shutil.copytree(TEST_DIRECTORY / "platformio_home", home, dirs_exist_ok=True)
        for board, variant in zip(map(load_board, VARIANTS), VARIANTS.values(), strict=True):
            build = {
                "mcu": board.mcu,
                "cpu": board.core,
                "f_cpu": f"{board.mhz:.0f}000000L",
                "variant": variant,
            }
            upload = {"maximum_size": board.flash, "maximum_ram_size": board.ram}
            metadata = {"name": board.name, "url": "", "vendor": "", "frameworks": ["arduino"]}
            (directory := home / "platforms" / board.platform / "boards").mkdir(exist_ok=True)
            (directory / f"{board.id}.json").write_text(
                json.dumps(metadata | {"build": build, "upload": upload})
            )
        self.environment = ENVIRONMENT | {
            "PLATFORMIO_CORE_DIR": str(home),
            "PLATFORMIO_BUILD_CACHE_DIR": str(home / "cache"),
            "PLATFORMIO_SETTING_ENABLE_TELEMETRY": "no",
            "PLATFORMIO_DISABLE_UPGRADE_CHECK": "true",
        }

    def run_pio(self, *arguments):
        return run_command("unshare", "-rn", COMMAND[0], "-m", "platformio", *arguments, env=self.environment)

    def run_tinyforest(self, *arguments, status=0):
        command = ["unshare", "-rn", *COMMAND, *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, env=self.environment, timeout=300)
        assert process.returncode == status, process.stderr
        return process


@contextmanager
def open_pseudo_terminal():
    """Yield the board's end as a file, and the host's end as a port name."""
    tty = pytest.importorskip("tty", reason="needs pseudo-terminals")
    board, host = os.openpty()
    tty.setraw(host)
    port = os.ttyname(host)
    os.close(host)
    with os.fdopen(board, "r+b", buffering=0) as line:
        yield line, port


@functools.cache
def _build_avr_board(work_directory):
    require_compiler("avr")
    require_program("simavr", "simavr libsimavr-dev libelf-dev")
    run_command("cc", "-O2", TEST_DIRECTORY / "avr_board.c", "-lsimavr", "-o", work_directory / "avr_board")
    return work_directory / "avr_board"


@contextmanager
def start_simulated_arduino(work_directory, image, board="uno", drop_interval=0):
    """Yield its port. An Uno has the real Optiboot, and with no image it has only that."""
    program, flash, start = _build_avr_board(work_directory), bytearray(), 0

    def to_binary(file, input_format):
        run_command(
            "avr-objcopy",
            "-I",
            input_format,
            "-O",
            "binary",
            "-R",
            ".eeprom",
            file,
            work_directory / "part.bin",
        )
        return (work_directory / "part.bin").read_bytes()

    if image:
        flash += to_binary(image, "elf32-avr")
    if board == "uno":
        start = OPTIBOOT_ADDRESS
        flash = flash.ljust(start, b"\xff") + to_binary(OPTIBOOT, "ihex")
    (work_directory / "flash.bin").write_bytes(flash)
    command = [program, load_board(board).mcu, work_directory / "flash.bin", start, drop_interval]
    with (
        (work_directory / EVENT_LOG).open("w") as log,
        open_pseudo_terminal() as (line, port),
        _start_process(command, stdin=line, stdout=log),
    ):
        yield port


@contextmanager
def start_qemu_stm32(image, machine):
    require_program("qemu-system-arm", "qemu-system-arm")
    command = ["qemu-system-arm", "-M", machine, "-display", "none", "-monitor", "none", "-serial", "stdio"]
    with (
        open_pseudo_terminal() as (line, port),
        os.fdopen(os.open(port, os.O_RDWR | os.O_NOCTTY)),  # or QEMU would see the line hang up
        _start_process([*command, "-no-reboot", "-kernel", image], stdin=line, stdout=line),
    ):
        yield port


@contextmanager
def _start_process(command, **streams):
    with subprocess.Popen(list(map(str, command)), **streams) as board:
        try:
            yield
        finally:
            board.kill()
