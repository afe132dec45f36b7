"""The learner's C: against Python on every target, under power cuts, and in the example sketch."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks.distance_models import build_distance_model
from benchmarks.measurement import measure_profile, prepare_measurement
from benchmarks.profile_models import build_learning_model
from tests.firmware.boards import run_command, start_simulated_arduino
from tests.firmware.test_arduino import build_example, install_library
from tests.learning.units import (
    generate_rows,
    generate_vibration,
    train_labelled_detector,
    train_row_detector,
    train_window_detector,
)
from tests.support import SANITIZER_FLAGS, require_compiler, require_program
from tinyforest.verification.manifest import MismatchError
from tinyforest.verification.profile_vectors import create_vector_script
from tinyforest.verification.verify import verify_export

TEST_DIRECTORY = Path(__file__).parent
WARNINGS = ("-Wall", "-Wextra", "-Wconversion", "-Werror", "-pedantic")
DETECTORS = {
    "rows": (train_row_detector, "uno"),
    "trees": (train_labelled_detector, "uno"),
    "windows": (train_window_detector, "uno"),
    "overlap": (partial(train_window_detector, hop=32, steady="2/3", active="x0.power > 20"), "pico"),
    "smoothing": (partial(train_row_detector, smooth=8, active="x3 > 980"), "esp32-c3-devkitm-1"),
    "steady": (partial(train_row_detector, steady="3/5", range="x2=0:900"), "bluepill_f103c8"),
    "expression": (partial(train_row_detector, feature="d=x0-x2", active="x3 > 980"), "uno"),
}


@pytest.mark.parametrize("kind", DETECTORS)
def test_learning_matches_python_on_host_and_emulator(kind, tmp_path):
    require_compiler("avr")
    train, board = DETECTORS[kind]
    export = train().export(tmp_path / "unit")
    assert export.linked_flash <= export.cost.flash
    source = tmp_path / "unit/lib/unit/src/unit.c"
    for compiler in (("cc", "-std=c99"), ("c++", "-x", "c++"), ("avr-gcc", "-mmcu=atmega328p", "-std=c99")):
        run_command(*compiler, *WARNINGS, "-fsyntax-only", source)
    data = generate_vibration(120, 1, 0.2) if train().options.window else generate_rows(150, 1, 0.2)
    for on in ("host", "emulator"):
        functions = verify_export(tmp_path / "unit", data, on, board=board).functions
        assert {"profile_learn", "profile_explain"} <= set(functions)
        assert ("profile_queue_process" in functions) == train().integer_model.schema.is_stateful


@pytest.mark.parametrize(
    ("function", "pattern", "replacement"),
    [
        ("profile_learn", r"(_DITHER_STEP) \d+", r"\1 12345"),
        ("profile_queue_process", r"!unit_profile_push\(profile, ", "!unit_push("),
        ("profile_explain", r"unit_find_profile_column\(profile, [^)]*\)", "unit_find_top_column(x)"),
    ],
)
def test_verify_detects_a_changed_profile_function(tmp_path, function, pattern, replacement):
    train_row_detector(steady="3/5").export(tmp_path / "unit")
    source = tmp_path / "unit/lib/unit/src/unit.c"
    source.write_text(re.sub(pattern, replacement, source.read_text()))
    with pytest.raises(MismatchError, match=f"{function} differs"):
        verify_export(tmp_path / "unit")


def test_storage_survives_power_cuts_and_any_content(tmp_path):
    require_program("cc", "gcc")
    train_row_detector().export(tmp_path / "unit")
    flags = ("-O1", *SANITIZER_FLAGS, "-o", tmp_path / "test")
    run_command("cc", *flags, "-I", tmp_path / "unit/lib/unit/src", TEST_DIRECTORY / "storage_test.c")
    run_command(tmp_path / "test")


@pytest.mark.parametrize("core", ["avr", "cortex-m3"])
def test_learning_step_costs_at_most_three_scores(core, tmp_path):
    require_compiler(core)
    integer_model, optimize = build_learning_model(partial(build_distance_model, "int16", columns=32), 32)
    sources, interface, rows = prepare_measurement(integer_model, optimize)
    for file, text in sources.items():
        (tmp_path / file).write_text(text)
    commands, _ = create_vector_script(integer_model, rows).to_arrays()
    cycles = measure_profile(tmp_path, interface, core, commands).cycles
    assert cycles["profile_learn"].max() <= 3 * cycles["profile_is_anomaly"].max()


def test_learning_is_verified_over_a_serial_port(tmp_path):
    image = build_example(install_library(train_row_detector(steady="3/5"), tmp_path / "unit"), "Harness")
    with start_simulated_arduino(tmp_path, image) as port:
        assert "profile_learn" in verify_export(tmp_path / "unit", on=port).functions


@pytest.mark.parametrize("example", ["Learn", "Sample"])
def test_window_sketch_fits_an_uno(tmp_path, example):
    build_example(install_library(train_window_detector(), tmp_path / "unit"), example)


@pytest.mark.parametrize(
    ("example", "options"), [("Learn", {}), ("Sample", {"smooth": 4}), ("Sample", {"steady": "1/2"})]
)
def test_sketch_learns_saves_and_detects_after_reset(tmp_path, example, options):
    require_program("simavr", "simavr libsimavr-dev libelf-dev")
    factory, rows = train_row_detector(rate=200, **options), generate_rows(110, 1, 30)
    rows[100:, 2] += 30
    library = install_library(factory, tmp_path / "unit")
    sketch = library / f"examples/{example}/{example}.ino"
    table = ", ".join(f"{float(value).hex()}f" for value in rows.ravel())
    source = f"static const float ROWS[] PROGMEM = {{{table}}};\nstatic unsigned reading_index;\n"
    text = re.sub(r"(_IN_\w+), [^)]+\)", r"\1, pgm_read_float(ROWS + reading_index++))", sketch.read_text())
    sketch.write_text(text.replace("// YOUR SENSORS", source + "//"))
    flash, eeprom, board = tmp_path / "flash.bin", tmp_path / "eeprom.bin", tmp_path / "button_board"
    run_command("avr-objcopy", "-O", "binary", "-R", ".eeprom", build_example(library, example), flash)
    run_command("cc", "-O2", TEST_DIRECTORY / "button_board.c", "-lsimavr", "-o", board)

    output = run_command(board, flash, eeprom, 1 + len(rows))
    expected = factory.learn(rows[:100])
    messages = [line for line in output.splitlines() if line and not line.startswith("score:")]
    assert messages == [
        "no profile: hold the button to learn, status 5",
        "learning",
        "learnt",
        "profile loaded",
    ]
    assert eeprom.read_bytes().startswith(expected.profile)
    scores, verdicts = np.array(re.findall(r"score:(\d+),anomaly:(\d+)", output), int).T
    assert (scores == expected.raw(rows)).all()
    assert (verdicts == 65535 * expected.predict(rows)).all()
    assert verdicts[100:].all()
