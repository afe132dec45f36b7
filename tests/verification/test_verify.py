"""verify accepts correct C, and reports the row at which faulty C differs."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.codegen.support import run_on_host
from tests.export.detectors import (
    AWKWARD_NAMES,
    generate_readings,
    replace_text,
    train_detector,
    train_windowed_detector,
    wrap_function,
)
from tests.support import ENVIRONMENT, get_cli_error, require_compiler, require_program, run_cli, write_csv
from tinyforest import TinyforestError
from tinyforest.codegen.library import LibraryInterface
from tinyforest.common.boards import CORES, list_boards
from tinyforest.verification.manifest import MismatchError
from tinyforest.verification.vectors import VectorSet
from tinyforest.verification.verify import verify_export

DETECTOR = train_detector(integer=True, trees=20, board="uno")
SOURCE, HEADER = "lib/motor/src/motor.c", "lib/motor/src/motor.h"
SCORE, IS_ANOMALY = (
    "uint16_t motor_score(const motor_input_t *x)",
    "bool motor_is_anomaly(const motor_input_t *x)",
)
SELF_TEST = "bool motor_self_test(void)"


@pytest.fixture(scope="module")
def valid_export(tmp_path_factory):
    return DETECTOR.export(tmp_path_factory.mktemp("valid_export") / "motor").folder


@pytest.fixture
def directory(valid_export, tmp_path):
    return shutil.copytree(valid_export, tmp_path / "motor")


def test_valid_export_passes_on_user_data(valid_export, tmp_path):
    log = write_csv(
        tmp_path / "log.csv", VectorSet.create(DETECTOR.integer_model).rows[:20, ::-1], DETECTOR.columns[::-1]
    )
    result = json.loads(run_cli("verify", valid_export, "--data", log, "--data", log, "--json").stdout)
    assert (result["model_hash"], result["data_rows"]) == (DETECTOR.hash, 40)
    assert {"score", "is_anomaly", "set", "set_int", "explain", "self_test"} <= set(result["functions"])


def test_every_observable_table_mutation_is_detected(tmp_path):
    small = train_detector(("a", "b"), integer=True, trees=2, samples=8)
    directory = small.export(tmp_path / "motor").folder
    every_input = np.indices((256, 256)).reshape(2, -1).T - 100  # the valid ranges lie well inside these
    text, detected_count = (directory / SOURCE).read_text(), 0
    for byte in re.finditer("0x[0-9a-f]{2}(?=,)", text):
        (directory / SOURCE).write_text(f"{text[: byte.start()]}{int(byte[0], 16) ^ 1}{text[byte.end() :]}")
        try:
            verify_export(directory)
        except MismatchError as error:
            detected_count += "test vector" in str(error)
        else:
            output = run_on_host(
                (directory / SOURCE).parent,
                LibraryInterface.from_model(small.integer_model, "motor"),
                every_input,
            )
            assert (output.raw == small.raw(every_input)).all()
    assert detected_count > 15


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        (SCORE, "return original(x) ^ 1;", r"test vector 1 .* in C and \d+ .* in Python"),
        (SCORE, "return original(x) % MOTOR_BROKEN;", r"0 \(\w+\) in C and 65535 \(anomaly\)"),
        (
            SCORE,
            "return original(x) == MOTOR_BROKEN ? *(volatile uint16_t *)8 : original(x);",
            "crashed or never returned on test vector",
        ),
        (IS_ANOMALY, "return !original(x);", "test vector 1 "),
        (
            IS_ANOMALY,
            "return motor_score(x) > MOTOR_THRESHOLD + 300;",
            r"\(normal\) in C and \d+ \(anomaly\)",
        ),
        (SELF_TEST, "return !original();", "motor_self_test differs"),
    ],
)
def test_injected_fault_is_reported(directory, signature, body, message):
    wrap_function(directory / SOURCE, signature, body)
    with pytest.raises(MismatchError, match=message):
        verify_export(directory)


@pytest.mark.parametrize(
    ("macro", "value", "message"),
    [
        ("MOTOR_IN_AMPS", "2", "MOTOR_IN_AMPS must be 1"),
        ("MOTOR_THRESHOLD", "1", "MOTOR_THRESHOLD must be"),
        ("MOTOR_MODEL_HASH", '"0123456789abcdef"', "another model"),
    ],
)
def test_edited_header_constant_is_reported(directory, macro, value, message):
    header = directory / HEADER
    header.write_text(re.sub(rf"(?<=#define {macro}) +\S+", f" {value}", header.read_text()))
    with pytest.raises(MismatchError, match=message):
        verify_export(directory)


def test_data_mismatch_reports_row_and_exits_1(directory, tmp_path):
    rows = VectorSet.create(DETECTOR.integer_model).rows[:3].copy()
    rows[2] = 12345, 23456, 7
    wrap_function(directory / SOURCE, SCORE, "return x[0] == 12345 ? 1 : original(x);")
    log = write_csv(tmp_path / "log.csv", rows, DETECTOR.columns)
    assert "row 3 of the data (12345, 23456, 7)" in get_cli_error("verify", directory, "--data", log)


def test_target_specific_fault_is_detected_on_emulator(directory):
    require_compiler("avr")
    wrap_function(directory / SOURCE, SCORE, "return sizeof(int) == 2 ? 0 : original(x);")
    assert verify_export(directory).built_rows
    with pytest.raises(MismatchError, match="emulated atmega328p"):
        verify_export(directory, on="emulator")


def test_pipeline_fault_is_detected(tmp_path):
    directory = train_windowed_detector().export(tmp_path / "motor").folder
    assert {"features", "score_features", "explain_features"} <= set(verify_export(directory).functions)
    push = "bool motor_push(motor_state_t *state, const motor_input_t *x, motor_result_t *result)"
    wrap_function(
        directory / SOURCE, push, "motor_input_t y[] = {x[0] ^ 1, x[1]}; return original(state, y, result);"
    )
    with pytest.raises(MismatchError):
        verify_export(directory)


@pytest.mark.parametrize(
    "core", sorted({board.core for board in list_boards() if CORES[board.core].compiler})
)
def test_every_core_matches_within_estimated_cost(tmp_path, core):
    require_compiler(core)
    export = train_detector(AWKWARD_NAMES).export(tmp_path / "motor", board=core)
    verification = verify_export(export.folder, generate_readings(AWKWARD_NAMES, row_count=50), "emulator")
    assert verification.cycles_are_exact == core.startswith("avr")
    assert 0 < verification.linked_flash <= export.cost.flash
    assert 0 < max(verification.stack.values()) <= export.cost.stack
    assert 0 < verification.cycles["score"].mean <= verification.cycles["score"].most <= export.cost.cycles


def test_unavailable_target_is_rejected(valid_export):
    assert "on the board itself" in get_cli_error(
        "verify", valid_export, "--on", "emulator", "--board", "esp32dev"
    )
    assert "not an export" in get_cli_error("verify", valid_export / "lib")
    assert "cannot open emulater" in get_cli_error("verify", valid_export, "--on", "emulater")


def test_missing_or_invalid_source_is_rejected(directory):
    # The source's first `return` is in a branch that only clang for AVR compiles.
    replace_text(directory / SOURCE, '#include "motor.h"', '#include "motor.h"\nretrun 0;')
    with pytest.raises(TinyforestError, match=r"motor\.c:\d+"):
        verify_export(directory)
    (directory / HEADER).unlink()
    with pytest.raises(TinyforestError, match=r"cannot read .*motor\.h"):
        verify_export(directory)


def test_copied_sources_are_verified_against_given_model(tmp_path):
    export = DETECTOR.export(tmp_path / "motor", input="float")
    shutil.copytree(export.folder / "lib/motor/src", committed := tmp_path / "firmware/Core/Src")
    DETECTOR.save(tmp_path / "model.json")
    run_cli("verify", tmp_path / "firmware", "--model", tmp_path / "model.json")
    for directory in (export.folder, committed):
        with pytest.raises(MismatchError, match="another model"):
            verify_export(directory, model=DETECTOR.with_threshold(0.9).model)


@pytest.mark.parametrize("train", [train_detector, train_windowed_detector])
def test_exported_functions_pass_sanitizers(tmp_path, train):
    require_program("gcc", "gcc")
    runtime = subprocess.run(
        ["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True
    ).stdout.strip()
    if not Path(runtime).is_absolute():
        pytest.skip("needs gcc's libasan")
    directory = train().export(tmp_path / "motor").folder
    sanitized = {"CC": "gcc -fsanitize=address,undefined -fno-sanitize-recover=all", "LD_PRELOAD": runtime}
    environment = ENVIRONMENT | sanitized | {"ASAN_OPTIONS": "detect_leaks=0"}
    assert "self_test" in run_cli("verify", directory, env=environment).stdout
    wrap_function(directory / SOURCE, SELF_TEST, "volatile int big = 1 << 30; big *= 4; return original();")
    assert "motor_self_test crashed" in get_cli_error("verify", directory, env=environment)


@pytest.mark.parametrize("name", ["meter", "driver", "unicorn"])
def test_model_name_does_not_collide_with_driver_files(tmp_path, name):
    assert DETECTOR.export(tmp_path / name).verification.built_rows
