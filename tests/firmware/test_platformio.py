"""Exports built by a real `pio run`, uploaded by avrdude, and run on simavr and QEMU."""

import json
import shutil
import sys
import tarfile

import pytest

from tests.export.detectors import replace_text, train_detector, train_windowed_detector
from tests.firmware.boards import OfflinePlatformio, start_qemu_stm32, start_simulated_arduino
from tests.support import require_compiler, require_program
from tinyforest.common.boards import load_board
from tinyforest.device import platformio
from tinyforest.toolchain.compilers import MissingToolError
from tinyforest.toolchain.linker import ElfImage
from tinyforest.verification import verify
from tinyforest.verification.verify import verify_export


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    require_program("arduino-builder", "arduino-core-avr arduino-builder")
    return OfflinePlatformio(tmp_path_factory.mktemp("platformio"))


@pytest.fixture(scope="module")
def uno(tmp_path_factory):
    return train_detector().export(tmp_path_factory.mktemp("mes projets") / "motor", board="uno").folder


def test_build_reports_memory_usage(offline, uno):
    result = json.loads(offline.run_tinyforest("build", uno, "--json").stdout)
    assert result["flash"] == {
        "used": ElfImage.read(uno / ".pio/build/uno/firmware.elf").flash,
        "limit": 32256,
    }
    assert 0 < result["ram"]["used"] < result["ram"]["limit"] == 2048


def test_harness_uploads_to_blank_uno_and_verifies(offline, uno, tmp_path):
    require_program("avrdude", "avrdude")
    with start_simulated_arduino(tmp_path, None) as port:
        assert f"--on {port}" in offline.run_tinyforest("flash", uno, "--harness", "--port", port).stdout
        assert verify_export(uno, on=port).built_rows


def test_mega_harness_verifies(offline, tmp_path):
    directory = train_detector(integer=True).export(tmp_path / "motor", board="megaatmega2560").folder
    offline.run_tinyforest("build", directory, "--harness")
    with start_simulated_arduino(
        tmp_path, directory / ".pio/build/harness/firmware.elf", "megaatmega2560"
    ) as port:
        assert verify_export(directory, on=port).built_rows


@pytest.mark.parametrize(
    ("board", "machine", "train"),
    [
        ("disco_f100rb", "stm32vldiscovery", train_windowed_detector),
        ("disco_f407vg", "netduinoplus2", train_detector),
    ],
)
def test_stm32_bare_metal_harness_verifies(offline, tmp_path, monkeypatch, board, machine, train):
    monkeypatch.setattr(verify, "MAX_PORT_BYTES", 4000)
    require_compiler("cortex-m3")
    directory = train().export(tmp_path / "motor", board=board).folder
    offline.run_tinyforest("build", directory, "-e", "baremetal")
    with start_qemu_stm32(directory / ".pio/build/baremetal/firmware.elf", machine) as port:
        assert verify_export(directory, on=port).built_rows


def test_platformio_accepts_manifests(offline, uno, tmp_path):
    assert "free from linting errors" in offline.run_pio("project", "config", "--lint", "-d", uno)
    offline.run_pio("pkg", "pack", uno / "lib/motor", "-o", tmp_path / "motor.tar.gz")
    with tarfile.open(tmp_path / "motor.tar.gz") as package:
        assert {"library.json", "src/motor.h", "src/motor.c"} <= set(package.getnames())


def test_build_errors_name_their_cause(offline, uno, tmp_path):
    def get_error(*arguments):
        (line,) = offline.run_tinyforest(*arguments, status=1).stderr.splitlines()
        return line

    assert "no port /dev/ttyNONE" in get_error("flash", uno, "--port", "/dev/ttyNONE")
    assert "no [env:other]" in get_error("build", uno, "-e", "other")
    assert "--board uno" in get_error("build", train_detector().export(tmp_path / "bare", board="avr").folder)
    replace_text(
        shutil.copytree(uno, tmp_path / "typo") / "src/main.cpp", "read_sensors();", "read_sensor();"
    )
    assert "read_sensor" in get_error("build", tmp_path / "typo")


def test_debug_build_does_not_change_detector_size(offline, tmp_path):
    require_compiler("cortex-m3")
    directory, sizes = train_detector().export(tmp_path / "motor", board="disco_f100rb").folder, []
    for options in ("", "build_type = debug\ndebug_build_flags = -O0\n"):
        with (directory / "platformio.ini").open("a") as file:  # its last section is [env:baremetal]
            file.write(options)
        offline.run_pio("run", "-d", directory, "-e", "baremetal")
        build = directory / ".pio/build/baremetal"
        sizes.append([ElfImage.read(next(build.rglob(name))).flash for name in ("motor*.o", "main*.o")])
    assert sizes[1][0] == sizes[0][0] and sizes[1][1] > sizes[0][1]


def test_nano_sync_error_suggests_other_bootloader(uno, monkeypatch):
    pytest.importorskip("platformio")
    monkeypatch.setattr(platformio, "_run_command", lambda *_: (1, "attempt 1 of 10: not in sync: resp=0x00"))
    with pytest.raises(MissingToolError, match="--board nanoatmega328new"):
        platformio.build_firmware(uno, load_board("nanoatmega328"), upload=True)


@pytest.mark.parametrize(
    ("output", "hint"),
    [
        ("Platform Manager: Installing atmelavr\nHTTPClientError: ", "install --global --platform atmelavr"),
        ("Error: Please specify `upload_port` for environment or use global", "give its port with --port"),
        ("avrdude error: programmer is not responding", "give its port with --port"),
    ],
)
def test_download_and_port_errors_have_hints(uno, monkeypatch, output, hint):
    """Provoking these for real takes a minute of retries, or writes to whatever port the machine has."""
    pytest.importorskip("platformio")
    monkeypatch.setattr(platformio, "_run_command", lambda *_: (1, output))
    with pytest.raises(MissingToolError, match=hint):
        platformio.build_firmware(uno, load_board("uno"), upload=True)


def test_missing_platformio_has_install_hint(uno, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("PLATFORMIO_CORE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "platformio", None)
    with pytest.raises(MissingToolError, match=r"\[platformio\]"):
        platformio.find_platformio()
