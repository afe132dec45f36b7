"""Exports built by arduino-builder, and run on simavr behind a pseudo-terminal."""

import configparser
import csv
import json
import re
import zipfile

import pytest

from tests.export.detectors import (
    AWKWARD_NAMES,
    generate_readings,
    train_detector,
    train_windowed_detector,
    wrap_function,
)
from tests.firmware.boards import (
    EVENT_LOG,
    build_arduino_sketch,
    open_pseudo_terminal,
    start_simulated_arduino,
)
from tests.support import get_cli_error, run_cli, wait_until
from tinyforest import TinyforestError
from tinyforest.codegen.library import LibraryInterface
from tinyforest.device.harness import HarnessClient
from tinyforest.device.port import open_port
from tinyforest.verification import verify
from tinyforest.verification.manifest import MismatchError
from tinyforest.verification.verify import verify_export


def install_library(detector, directory, board="uno"):
    """Export, and add the zip as the IDE does. Returns the library's directory."""
    detector.export(directory, board=board)
    zipfile.ZipFile(directory / f"{directory.name}.zip").extractall(directory.parent / "libraries")
    return directory.parent / "libraries" / directory.name


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("arduino")


def build_example(library, sketch, board="uno"):
    sketch = library / "examples" / sketch / f"{sketch}.ino"
    image, output = build_arduino_sketch(
        sketch, library.parent, board, library.parent.parent / f"build-{library.name}-{sketch.stem}"
    )
    assert not re.search(r"^(?!/usr/).*warning:|^WARNING", output, re.MULTILINE), output
    return image


@pytest.fixture(scope="module")
def harness(work_directory):
    """An export with rows too long for one frame, and its harness built for an Uno."""
    return work_directory / "motor", build_example(
        install_library(train_detector(AWKWARD_NAMES), work_directory / "motor"), "Harness"
    )


def test_uno_verifies_after_reset_and_bootloader(harness, work_directory):
    directory, image = harness
    with start_simulated_arduino(work_directory, image) as port:
        result = json.loads(run_cli("verify", directory, "--on", port, "--json").stdout)
    assert result["built_rows"] > 50
    assert result["microseconds"]["score"]["most"] >= result["microseconds"]["score"]["mean"] > 0


def test_different_model_on_board_is_reported(harness, work_directory):
    other = train_detector(AWKWARD_NAMES, seed=1).export(work_directory / "other", board="uno").folder
    with start_simulated_arduino(work_directory, harness[1]) as port:
        assert "holds another model" in get_cli_error("verify", other, "--on", port)


def test_restart_during_verification_is_reported(harness, work_directory):
    with start_simulated_arduino(work_directory, harness[1]) as name, open_port(name, 115200) as port:
        client = HarnessClient(
            port, LibraryInterface.from_model(train_detector(AWKWARD_NAMES).integer_model, "motor"), 30, ""
        )
        assert client.read_model_hash() == train_detector(AWKWARD_NAMES).hash
        port.close()
        wait_until(lambda: "closed" in (work_directory / EVENT_LOG).read_text())
        port.open()
        with pytest.raises(TinyforestError, match="restarted"):
            client.read_timings()


def test_silent_port_times_out_and_busy_port_is_reported(harness):
    with open_pseudo_terminal() as (_, port):
        with pytest.raises(TinyforestError, match=r"in 0.3 s \(it sent nothing\).*--harness"):
            verify_export(harness[0], on=port, timeout=0.3)
        with open_port(port, 9600), pytest.raises(TinyforestError, match="close the serial monitor"):
            verify_export(harness[0], on=port)


def test_windowed_verification_retries_dropped_bytes(work_directory, monkeypatch):
    monkeypatch.setattr(verify, "MAX_PORT_BYTES", 4000)
    library = install_library(train_windowed_detector(), work_directory / "fan", "megaatmega2560")
    image = build_example(library, "Harness", "megaatmega2560")
    with start_simulated_arduino(work_directory, image, "megaatmega2560", drop_interval=1999) as port:
        verification = verify_export(
            work_directory / "fan", generate_readings(("x", "y"), True, seed=1, row_count=100), port
        )
    assert verification.repeated_frames >= 5 and verification.data_rows == 100
    assert verification.built_rows <= 1000 and "--all-rows" in verification.notes[0]


def test_wrong_score_on_board_is_reported(work_directory):
    library = install_library(train_detector(), work_directory / "wrong")
    signature = "uint16_t wrong_score(const wrong_input_t *x)"
    wrap_function(library / "src/wrong.c", signature, "return original(x) ^ 1;")
    with (
        start_simulated_arduino(work_directory, build_example(library, "Harness")) as port,
        pytest.raises(MismatchError, match="test vector 1 "),
    ):
        verify_export(work_directory / "wrong", on=port)


def test_example_sketch_output_is_recorded_and_rejected_by_verify(harness, work_directory):
    image = build_example(work_directory / "libraries/motor", "Detect")
    with start_simulated_arduino(work_directory, image) as port:
        run_cli("record", port, "-o", work_directory / "log.csv", "--rows", "8", "--seconds", "60")
        arguments = ("verify", harness[0], "--on", port, "--timeout", "2")  # retried, as a busy host is slow
        wait_until(
            lambda: re.search(r"only sent text such as 'score:.*--harness", get_cli_error(*arguments)), 120
        )
    rows = list(csv.DictReader((work_directory / "log.csv").read_text().splitlines()))
    assert len(rows) == 8 and all(0 < int(row["score"]) < 65535 and row["anomaly"] == "0" for row in rows)


def test_two_models_in_one_sketch_pass_self_tests(harness, work_directory):
    library = install_library(train_windowed_detector(), work_directory / "pump")
    (sketch := library / "examples/Both/Both.ino").parent.mkdir()
    sketch.write_text(
        "#include <motor.h>\n#include <pump.h>\nvoid setup() { Serial.begin(115200); }\n"
        "void loop() { Serial.print(motor_self_test()); Serial.print(',');"
        "Serial.println(pump_self_test()); }\n"
    )
    with start_simulated_arduino(work_directory, build_example(library, "Both")) as port:
        run_cli("record", port, "-o", work_directory / "both.csv", "--rows", "1", "--seconds", "60")
    assert (work_directory / "both.csv").read_text().splitlines()[1].split(",")[1:3] == ["1", "1"]


def test_windowed_example_builds_for_leonardo(work_directory):
    assert build_example(
        install_library(train_windowed_detector(), work_directory / "usb", "leonardo"), "Detect", "leonardo"
    ).exists()


def test_library_properties_follow_arduino_specification(harness):
    (parser := configparser.ConfigParser()).read_string(
        "[_]\n" + (harness[0] / "lib/motor/library.properties").read_text()
    )
    fields = dict(parser["_"])
    assert all(
        fields[key] for key in ("name", "version", "author", "maintainer", "sentence", "paragraph", "url")
    )
    assert re.fullmatch(r"\d+\.\d+\.\d+(\+[0-9a-f]+)?", fields["version"])
    assert (fields["category"], fields["architectures"], fields["includes"]) == (
        "Data Processing",
        "*",
        "motor.h",
    )
