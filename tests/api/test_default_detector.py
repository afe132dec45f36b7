"""What the commands and the Python API show of a detector with prototypes and no trees."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import tinyforest
from tests.support import ROOT, generate_sensor_rows, parse_csv, run_cli, write_csv
from tinyforest.model.summary import summarize_model

ROWS = generate_sensor_rows(1500)[0]


@pytest.fixture(scope="module")
def detector():
    return tinyforest.train(ROWS, seed=3)


@pytest.fixture
def model_path(detector, tmp_path):
    detector.save(tmp_path / "model.json")
    return tmp_path / "model.json"


def test_info_counts_prototypes_and_no_trees(detector, model_path):
    (summary,) = json.loads(run_cli("info", model_path, "--json").stdout)["detectors"]
    assert (summary["trees"], summary["splits"], summary["features_used"]) == (0, 0, ["x0", "x1", "x2", "x3"])
    assert summary["prototypes"] == len(detector.category_model.distance.gains) > 0
    assert summary["weights"] > 4  # x1 is regressed on x0


def test_info_marks_flash_as_estimated_and_explains_an_excess():
    path = ROOT / "tests/fixtures/format-1/greedy.json"
    assert re.search(r"Flash .* of 1,024 B; estimated", run_cli("info", path).stdout)
    model = tinyforest.load(path).model
    for flash, has_note in ((500, True), (5000, False)):
        (summary,) = summarize_model(model.replace(budget=model.budget.replace(flash=flash))).detectors
        assert any("upper bound" in note for note in summary.notes) == has_note


def test_forest_equals_plain_forest_of_same_seed(detector, model_path):
    expected = tinyforest.train(ROWS, seed=3, select="none").forest.score(ROWS)
    assert np.array_equal(detector.forest.score(ROWS), expected)
    assert np.array_equal(tinyforest.load(model_path).forest.score(ROWS), expected)


def test_forest_without_training_rows_is_refused(detector):
    with pytest.raises(tinyforest.TinyforestError, match="no trees"):
        _ = tinyforest.Detector(detector.model.to_shareable()).forest


def test_scaled_threshold_starts_at_lowest_score():
    detector = tinyforest.train(ROWS[:, :1])
    min_raw = detector.raw(np.linspace(-3, 3, 5000)[:, None]).min()
    assert detector.with_threshold("0s").threshold * 65535 == pytest.approx(min_raw, abs=1)
    assert detector.with_threshold("0.5s").threshold * 65535 == pytest.approx((min_raw + 65535) / 2, abs=1)


def test_score_gives_reasons_and_counts_invalid_alarms(model_path, tmp_path):
    rows = np.tile(np.median(ROWS, axis=0), (3, 1))
    rows[1, 2], rows[2, 0] = 140, 1e9
    log = write_csv(tmp_path / "log.csv", rows)
    normal, far, invalid = parse_csv(run_cli("score", model_path, log, status=2).stdout)
    assert not normal["reason"] and invalid["reason"].startswith("x0 is 1e+09") and invalid["raw"] == "65535"
    low, high = map(float, re.fullmatch(r"x2 is 140: outside (\S+) to (\S+)", far["reason"]).groups())
    assert low < ROWS[:, 2].min() < ROWS[:, 2].max() < high < 140 and int(far["raw"]) < 65535

    result = run_cli("score", model_path, log, "--threshold", "1.0", "--summary", status=2)
    assert [(row["anomaly"], bool(row["reason"])) for row in parse_csv(result.stdout)[1:]] == [
        ("0", False),
        ("1", True),
    ]
    assert "1 of 1 anomalies are invalid input" in result.stderr


def test_drift_names_column_outside_alarm_limits_in_a_slow_log():
    rng = np.random.default_rng(0)
    rows = np.column_stack([np.sin(np.arange(400) / 150), rng.normal(size=400)])
    (drift,) = tinyforest.train(rows).drift(rows[:40] + np.array([15, 0]))
    assert drift.verdict == "moved" and drift.columns[0].column == "x0"


def test_classify_separates_categories_that_differ_in_a_relation(tmp_path):
    rng, pumps = np.random.default_rng(0), np.resize(["north", "south"], 1600)
    amps = rng.normal(size=1600)
    flow = amps + 0.6 * (pumps == "south") + rng.normal(0, 0.1, 1600)  # six deviations apart
    frame = pd.DataFrame({"amps": amps, "flow": flow, "pump": pumps})
    tinyforest.train(frame[:1000], category="pump").save(tmp_path / "fleet.json")
    frame[1000:].to_csv(tmp_path / "log.csv", index=False)
    result = run_cli("score", tmp_path / "fleet.json", tmp_path / "log.csv", "--classify", status=(0, 2))
    assert np.mean([row["best_fit"] == row["pump"] for row in parse_csv(result.stdout)]) > 0.95
