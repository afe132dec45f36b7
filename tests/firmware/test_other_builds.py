"""The export built by hand on bare metal, and as C++ beside Arduino's macros."""

import pytest

from tests.export.detectors import train_detector, train_windowed_detector
from tests.firmware.boards import run_command, start_qemu_stm32
from tests.support import WARNING_FLAGS, require_compiler
from tinyforest.common.boards import CORES, list_boards, load_board
from tinyforest.export import exporter
from tinyforest.verification.verify import verify_export


def build_bare_metal(directory, board):
    require_compiler(board.core)
    sources = [*(directory / "baremetal").glob("*.c"), directory / "lib/motor/src/motor.c"]
    run_command(
        *(
            CORES[board.core].compiler,
            *CORES[board.core].flags,
            *WARNING_FLAGS,
            "-Os",
            "-nostartfiles",
            *sources,
        ),
        *(
            f"-DSTM32_SERIES={board.mcu[6]}",
            "-T",
            directory / "baremetal/stm32.ld",
            "-o",
            directory / "firmware.elf",
        ),
        *("-I", directory / "harness", "-I", directory / "lib/motor/src"),
    )
    return directory / "firmware.elf"


@pytest.mark.parametrize("board", list_boards(), ids=lambda board: board.id)
def test_every_board_export_compiles_for_its_chip(tmp_path, monkeypatch, board):
    monkeypatch.setattr(exporter, "find_host_compiler", lambda: None)  # the same C is verification elsewhere
    directory, core = train_detector().export(tmp_path / "motor", board=board.id).folder, CORES[board.core]
    assert f"platform = {board.platform}\nboard = {board.id}\n" in (directory / "platformio.ini").read_text()
    if (directory / "baremetal").exists():
        build_bare_metal(directory, board)
    elif core.compiler:
        require_compiler(core.name)
        flags = [f"-mmcu={board.mcu}"] if core.family == "avr" else core.flags
        run_command(
            core.compiler,
            *flags,
            *WARNING_FLAGS,
            "-std=c99",
            "-Os",
            "-c",
            directory / "lib/motor/src/motor.c",
            cwd=tmp_path,
        )


def test_custom_f205_board_verifies_on_qemu(tmp_path):
    (file := tmp_path / "f205.toml").write_text(
        'core = "cortex-m3"\nplatform = "ststm32"\nmcu = "stm32f205"\nflash = 262144\nram = 65536\n'
    )
    directory = train_detector().export(tmp_path / "motor", board=file).folder
    with start_qemu_stm32(build_bare_metal(directory, load_board(file)), "netduino2") as port:
        assert verify_export(directory, on=port).microseconds["score"].most < 2**31  # never a negative time


def test_windowed_harness_compiles_as_c_and_cpp_without_warnings(tmp_path):
    directory = train_windowed_detector().export(tmp_path / "motor", board="disco_f407vg").folder
    build_bare_metal(directory, load_board("disco_f407vg"))
    for source in ("baremetal/main.c", "lib/motor/src/motor.c"):
        arguments = ("-xc++", "-std=c++11", "-fsyntax-only", "-Iharness", "-Ilib/motor/src", source)
        assert run_command("arm-none-eabi-g++", *WARNING_FLAGS, *arguments, cwd=directory) == ""
