import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import tinyforest
from tests.support import COMMAND, ENVIRONMENT, get_cli_error, parse_csv, run_cli
from tinyforest.model.file import encode_model

CENTERS = {"north": 0, "South/2": 20, "east": 40, "new": 60}


def generate_fleet(seed, **counts):
    rng = np.random.default_rng(seed)
    names = rng.permutation([name for name, count in counts.items() for _ in range(count)])
    values = rng.normal(size=(len(names), 2)) + [[CENTERS[name]] for name in names]
    return pd.DataFrame({"pump": names, "amps": values[:, 0], "temp": values[:, 1]})


def write_frame(path, frame):
    frame.to_csv(path, index=False)
    return path


def read_category_summaries(model):
    return {
        each["category"]: each for each in json.loads(run_cli("info", model, "--json").stdout)["detectors"]
    }


def read_rows_seen(model):
    return {entry.category[0]: entry.reservoir.rows_seen for entry in tinyforest.load(model).model.categories}


@pytest.fixture(scope="module")
def log():
    return generate_fleet(0, north=500, east=5, **{"South/2": 400})


@pytest.fixture(scope="module")
def original(tmp_path_factory, log):
    path = tmp_path_factory.mktemp("fleet") / "fleet.json"
    tinyforest.train(log, category="pump", trees=30).save(path)
    return path


@pytest.fixture
def model(original, tmp_path):
    return shutil.copy(original, tmp_path / "fleet.json")


def test_category_hash_equals_standalone_training(original, log):
    standalone = tinyforest.train(log[log.pump == "north"].drop(columns="pump"), trees=30)
    assert tinyforest.load(original).for_category("north").hash == standalone.hash


def test_unknown_and_untrained_categories_alarm(model):
    text = "pump,amps,temp\nnorth,0,0\nwest,0,0\nSouth/2,20,20\neast,40,40\nSouth/2,0,0\n,0,0\n"
    rows = parse_csv(run_cli("score", model, "-", input=text, status=2).stdout)
    assert [(row["pump"], row["anomaly"]) for row in rows] == [
        ("north", "0"), ("west", "1"), ("South/2", "0"), ("east", "1"), ("South/2", "1"), ("", "1"),
    ]  # fmt: skip
    assert "unknown category 'west'" in rows[1]["reason"]
    assert "too few" in rows[3]["reason"]


def test_classify_returns_best_fit_or_none(model):
    result = run_cli("score", model, "-", "--classify", input="amps,temp\n20,20\n0,0\n10,10\n", status=2)
    assert [row["best_fit"] for row in parse_csv(result.stdout)] == ["South/2", "north", "none"]


def test_classify_preserves_verdicts_of_rows_with_category(model):
    rows = "pump,amps,temp\nnorth,20,20\nnew,0,0\nnorth,0,0\n"
    plain, classified = (
        parse_csv(run_cli("score", model, "-", *more, input=rows, status=2).stdout)
        for more in ([], ["--classify"])
    )
    assert [row.pop("best_fit") for row in classified] == ["South/2", "north", "north"]
    assert classified == plain
    assert [row["anomaly"] for row in plain] == ["1", "1", "0"]


def test_classify_keeps_window_state_per_category(tmp_path):
    tinyforest.train(generate_fleet(0, north=2000, east=2000), category="pump", window=8, trees=20).save(
        tmp_path / "m.json"
    )
    log = write_frame(tmp_path / "log.csv", generate_fleet(1, north=400, east=400))
    rows = parse_csv(run_cli("score", tmp_path / "m.json", log, "--classify", status=2).stdout)
    assert len(rows) == 100
    assert all(row["best_fit"] == ("none" if row["anomaly"] == "1" else row["pump"]) for row in rows)


def test_update_reports_expired_categories(model, tmp_path):
    os.utime(model, (0, time.time() - 40 * 86400))
    result = run_cli(
        "update", model, write_frame(tmp_path / "more.csv", generate_fleet(1, north=50)), "--expire", "30d"
    )
    assert "Dropped South/2" in result.stdout


def test_drift_rejects_empty_batch(model, tmp_path):
    assert "no rows" in get_cli_error(
        "drift", model, write_frame(tmp_path / "dead.csv", generate_fleet(1, north=1)[:0])
    )


def test_export_for_and_all_omit_reservoirs(model, tmp_path):
    assert "--for" in get_cli_error("export", model, "-o", tmp_path / "one")
    run_cli("export", model, "--for", "north", "-o", tmp_path / "one")
    run_cli("export", model, "--all", "-o", tmp_path / "all")
    exported = [tinyforest.load(path) for path in sorted(tmp_path.glob("*/**/model.json"))]
    saved = tinyforest.load(model)
    assert [each.hash for each in exported] == [
        saved.for_category(n).hash for n in ("north", "South/2", "north")
    ]
    assert not any(each.category_model.reservoir for each in exported)


def test_update_changes_only_categories_with_new_rows(model, tmp_path):
    before = read_category_summaries(model)
    run_cli(
        "update", model, write_frame(tmp_path / "more.csv", generate_fleet(1, east=100, new=50, north=200))
    )
    after = read_category_summaries(model)
    assert {name: each["rows_seen"] for name, each in after.items()} == {
        "north": 700,
        "South/2": 400,
        "east": 105,
        "new": 50,
    }
    assert all(each["trees"] == 30 and each["acceptance"] == 1 for each in after.values())
    assert after["South/2"]["hash"] == before["South/2"]["hash"]
    assert after["north"]["hash"] != before["north"]["hash"]


@pytest.mark.parametrize("options", [{}, {"window": 8}, {"feature": "sum=x0+x1"}])
def test_update_widens_valid_ranges_unless_alarms_are_skipped(options):
    initial, shifted, later = np.random.default_rng(0).normal([[[0]], [[30]], [[30]]], 1, (3, 2000, 2))
    detector = tinyforest.train(initial, trees=30, **options)
    updated = detector.update(shifted)
    assert updated.predict(np.vstack([initial, later])).mean() < 0.04
    assert (detector.update(shifted, skip_alarms=True).raw(later) == 65535).all()


def test_skip_alarms_keeps_labelled_rows():
    rng = np.random.default_rng(0)
    detector, shifted = tinyforest.train(rng.normal(size=(500, 2))), rng.normal(30, 1, (500, 2))
    assert not detector.update(shifted, np.zeros(500), skip_alarms=True).predict([[30, 30]])


def test_update_uses_new_labels_within_saved_budget():
    rng = np.random.default_rng(0)
    detector = tinyforest.train(rng.normal(size=(1500, 6)), board="uno", flash=1200)
    labels, rows = np.arange(1000) % 20 == 0, rng.normal(size=(1000, 6))
    rows[labels, 4] = rng.normal(3.2, 0.2, 50)
    updated = detector.update(rows[:600], labels[:600])
    assert updated.model.explicit_budget.estimate_cost(updated.integer_model).flash <= 1200
    faults = rows[600:][labels[600:]]
    assert updated.predict(faults).mean() > max(0.8, detector.predict(faults).mean())


def test_update_widens_input_type_for_fractional_readings():
    rng = np.random.default_rng(0)
    detector = tinyforest.train(rng.integers(100, size=(200, 2)), trees=5)
    assert detector.update(rng.random((200, 2)) * 100).model.input_type == "float"


def test_update_rejects_model_without_reservoir(original):
    with pytest.raises(tinyforest.TinyforestError, match="holds no training rows"):
        tinyforest.Detector(tinyforest.load(original).model.to_shareable()).update(
            generate_fleet(1, north=50)
        )


def test_update_rejects_data_shorter_than_one_window():
    rows = np.random.default_rng(0).normal(size=(2000, 2))
    detector = tinyforest.train(rows, window=16, select="none", trees=5)
    with pytest.raises(tinyforest.TinyforestError, match="no whole window of 16 rows"):
        detector.update(rows[:15])
    assert detector.update(rows[:16]).category_model.reservoir.rows_seen == 2000 // 16 + 1


def test_training_in_processes_matches_serial_training(monkeypatch):
    monkeypatch.setattr("tinyforest.training.fit.MIN_CATEGORIES_PER_PROCESS", 2)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(4 * 20, 30)).round(2)).add_prefix("x")
    frame["unit"] = np.repeat(list("abcd"), 20)
    frame.iloc[: 2 * 20, 2:30] = 0  # the third category is the first to need all columns, and a wider budget
    models = []
    for thread_count in ("1", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        models.append(tinyforest.train(frame, category="unit", board="uno").model)
    assert models[0].budget != tinyforest.train(frame[:20], category="unit", board="uno").model.budget
    assert encode_model(models[0]) == encode_model(models[1])


def test_concurrent_updates_lose_no_rows(model, tmp_path):
    logs = [
        write_frame(tmp_path / f"{count}.csv", generate_fleet(count, north=count)) for count in (100, 20, 3)
    ]
    processes = [
        subprocess.Popen([*COMMAND, "update", model, log], env=ENVIRONMENT, stdout=subprocess.DEVNULL)
        for log in logs
    ]
    assert [each.wait(120) for each in processes] == [0, 0, 0]
    assert read_rows_seen(model)["north"] == 623


EXIT_AT_FILE_OPERATION_SCRIPT = """
import os, sys
from tinyforest.cli.app import main
directory, remaining = sys.argv.pop(1), int(sys.argv.pop(1))
def count_down(*_):
    global remaining
    if (remaining := remaining - 1) < 0:
        os._exit(9)
sys.addaudithook(
    lambda event, args: directory in str(args[:1]) and event[:2] in ("op", "os") and count_down()
)
os.fsync = count_down
main()
"""


def test_interrupted_update_leaves_old_or_new_model(original, model, tmp_path_factory):
    log = write_frame(tmp_path_factory.mktemp("log") / "more.csv", generate_fleet(1, north=30))
    outcomes = []
    for step in range(40):
        arguments = [
            sys.executable,
            "-c",
            EXIT_AT_FILE_OPERATION_SCRIPT,
            model.parent,
            str(step),
            "update",
            model,
            log,
        ]
        result = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, check=False)
        outcomes.append(model.read_bytes() == original.read_bytes())
        if not outcomes[-1]:
            break
        assert result.returncode == 9, result.stderr
    assert len(outcomes) > 5
    assert read_rows_seen(model)["north"] == 530


def test_categories_drops_by_name_and_age(model, tmp_path):
    os.utime(model, (0, time.time() - 10 * 86_400))
    run_cli("update", model, write_frame(tmp_path / "more.csv", generate_fleet(1, north=30, new=30)))
    assert json.loads(run_cli("categories", model, "--expire", "11d", "--json").stdout)["dropped"] == []
    run_cli("categories", model, "--expire", "9d", "--drop", "new")
    assert list(read_rows_seen(model)) == ["north"]
    assert "no detector" in get_cli_error("categories", model, "--drop", "north")


def test_drift_exits_2_only_on_drift(model, tmp_path):
    batch = generate_fleet(1, north=300)
    run_cli("drift", model, write_frame(tmp_path / "same.csv", batch))
    result = run_cli(
        "drift", model, write_frame(tmp_path / "moved.csv", batch.assign(temp=batch.temp + 1)), status=2
    )
    assert "temp up" in result.stdout
