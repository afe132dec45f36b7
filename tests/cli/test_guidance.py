"""What the commands accept from, and suggest to, a user who has only healthy data."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import tinyforest
from tests.learning.units import generate_rows, train_row_detector, train_window_detector
from tests.support import generate_sensor_rows, get_cli_error, parse_csv, run_cli, write_csv


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("guidance") / "log.csv", generate_sensor_rows()[0])


@pytest.fixture(scope="module")
def export(log):
    return tinyforest.train(log).export(log.parent / "motor").folder


def test_score_takes_an_export_directory(export, log):
    actual, expected = (run_cli("score", path, log, status=2) for path in (export, export / "model.json"))
    assert actual.stdout == expected.stdout


def test_score_prints_the_anomaly_count_only_on_a_terminal(export, log):
    pty = pytest.importorskip("pty", reason="needs pseudo-terminals")
    piped = run_cli("score", export, log, status=2)
    anomaly_count = sum(row["anomaly"] == "1" for row in parse_csv(piped.stdout))
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "rb", 0) as reader, os.fdopen(terminal, "wb") as stderr:
        streams = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": stderr}
        result = run_cli("score", export, "-", input=log.read_text(), status=2, **streams)
        assert f"{anomaly_count} of 2,000 rows" in reader.read(4096).decode()
    assert (result.stdout, piped.stderr) == (piped.stdout, "")


def test_help_shows_no_value_for_flags():
    text = run_cli("export", "--help").stdout
    assert "--json" in text and "<bool>" not in text


def test_learn_names_both_saved_files(tmp_path):
    train_row_detector().save(tmp_path / "factory.json")
    log = write_csv(tmp_path / "unit.csv", generate_rows(150, 1, 0.2), train_row_detector().columns)
    unit, profile = tmp_path / "unit.json", tmp_path / "unit.bin"
    text = run_cli("learn", tmp_path / "factory.json", log, "-o", unit, "--save-profile", profile).stdout
    assert str(unit) in text and str(profile) in text


def test_update_refuses_an_export_directory(export, log):
    assert "is a directory" in get_cli_error("update", export, log)


def test_directory_with_two_models_is_refused(export, tmp_path):
    for name in ("model.json", "motor.model.json"):
        shutil.copy(export / "model.json", tmp_path / name)
    with pytest.raises(tinyforest.TinyforestError, match=r"two models.*motor\.model\.json"):
        tinyforest.load(tmp_path)


def test_evaluate_without_labels_does_not_call_rows_normal(export, log):
    text = run_cli("evaluate", export, log).stdout
    assert re.search(r"Alarms +[\d.]+% of the rows", text) and "False alarms" not in text


@pytest.mark.parametrize(("rate", "expected"), [(10, []), (1000, ["128"]), (48_000, ["2048"])])
def test_fast_log_without_windows_suggests_a_window(tmp_path, rate, expected):
    log = write_csv(tmp_path / "log.csv", np.random.default_rng(0).normal(size=(500, 1)))
    summary = json.loads(run_cli("train", log, "--rate", rate, "-o", tmp_path / "m.json", "--json").stdout)
    assert re.findall(r"--window (\d+)", " ".join(summary["detectors"][0]["notes"])) == expected


@pytest.mark.parametrize(
    ("options", "has_hint"),
    [(("--rate", 100), True), (("--rate", 0.1), False), (("--rate", 100, "--steady", "2/3"), False)],
)
def test_frequent_false_alarms_suggest_a_debounce(log, tmp_path, options, has_hint):
    assert ("--steady 3/5" in run_cli("train", log, *options, "-o", tmp_path / "m.json").stdout) == has_hint


@pytest.mark.parametrize("train", [train_row_detector, train_window_detector])
def test_learning_export_names_its_sketch_and_only_declared_statuses(train, tmp_path):
    steps = train().export(tmp_path / "unit").next_steps
    sketch = tmp_path / "unit/lib/unit/examples/Learn/Learn.ino"
    assert sketch.is_file() and any(str(sketch) in step for step in steps)
    header = (tmp_path / "unit/lib/unit/src/unit.h").read_text(encoding="utf-8")
    assert ("NO_VARIATION:" in header) == ("UNIT_STATUS_NO_VARIATION" in header)


@pytest.mark.parametrize(
    ("options", "has_warning"), [({}, False), ({"hop": 32}, True), ({"highpass": 50}, True)]
)
def test_slow_push_warns_where_a_gap_causes_false_alarms(tmp_path, options, has_warning):
    rows = np.random.default_rng(0).integers(1000, size=(8000, 1))
    detector = tinyforest.train(rows, window=64, rate=8000, board="uno", flash="8KB", ram=1500, **options)
    (note,) = (note for note in detector.export(tmp_path / "fan").notes if "queue_write" in note)
    assert ("false alarms" in note) == has_warning
