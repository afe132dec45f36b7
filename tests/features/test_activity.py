"""`--active`: the condition's syntax, and idle rows in training, scoring, evaluation and drift."""

import json

import numpy as np
import pytest

import tinyforest
from tests.support import get_cli_error, parse_csv, run_cli, write_csv
from tinyforest.data.batch import UNLABELLED, Batch
from tinyforest.features.condition import parse_condition
from tinyforest.features.formula import COLUMN, Step
from tinyforest.features.pipeline import plan_pipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.stream import FeatureStream
from tinyforest.inference.predictor import BatchPredictor
from tinyforest.model.summary import summarize_model

NAMES = ("rpm", "amps", "az")
IDLE, BROKEN = 0, 65535


def generate_motor_rows(row_count, seed=0, period=500):
    """Rows of a motor that runs in the first 60% of each period, and the mask of the other rows."""
    is_idle = np.arange(row_count) % period >= 0.6 * period
    noise = np.random.default_rng(seed).normal(size=(row_count, 3))
    rows = np.where(is_idle[:, None], noise * [0, 0.01, 0.01], noise * [5, 0.1, 0.3] + [1450, 4, 0])
    return rows.astype(np.float32), is_idle


def train_motor_detector(row_count=2000, **options):
    return tinyforest.train(
        generate_motor_rows(row_count)[0], **{"names": NAMES, "active": "rpm > 100"} | options
    )


@pytest.fixture(scope="module")
def detector():
    return train_motor_detector()


@pytest.mark.parametrize("type_name", ["int16", "float"])
@pytest.mark.parametrize(
    "text",
    [
        "a > 2",
        "2.5 >= a",
        "a == 0 or b != 3",
        "-1 < a <= 4 and b < 1e30",
        "(a > 0 or b > 0) and (a < 3 or (b) < 2)",
        "a * b > 6",
        "(a + b) / 2 >= max(a, 1)",
        "a == b or abs(a - 2 * b) <= 1",
    ],
)
def test_condition_agrees_with_python(text, type_name):
    rows = np.array([(a, b) for a in range(-6, 7) for b in range(-6, 7)], float)
    ranges = ValidRanges.from_bounds(("a", "b"), np.full(2, -9), np.full(2, 9), type_name)
    stream = FeatureStream(plan_pipeline(FeatureSettings(active=text), ranges, rows))
    stream.push(Batch(rows, np.full(len(rows), UNLABELLED, np.int8), np.arange(len(rows))))
    assert stream.idle_mask.tolist() == [not eval(text, {"a": a, "b": b}) for a, b in rows]


def test_parser_raises_only_user_errors_on_random_tokens():
    rng, parsed_count = np.random.default_rng(0), 0
    tokens = [
        *[
            "a",
            "a",
            "a",
            ">",
            ">",
            "<",
            "==",
            "!=",
            "=",
            "(",
            ")",
            "and",
            "or",
            "&&",
            "1",
            "1",
            "0",
            "1e999",
            "-",
            "/",
            ",",
            "max(",
            "a.rms",
            '"',
            "!",
        ],
        " ",
        '"b c"',
    ]
    columns = {"a": (Step(COLUMN, 0),), "b c": (Step(COLUMN, 1),)}
    for _ in range(20_000):
        try:
            parsed_count += bool(
                parse_condition(" ".join(rng.choice(tokens, rng.integers(8))), columns, True)
            )
        except tinyforest.TinyforestError as error:
            assert str(error).startswith("--active")
    assert parsed_count > 10


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "write it like"),
        ("rpm", {}, "write it like"),
        ("rpm = 100", {}, "none of"),
        ("rmp > 100", {}, "did you mean 'rpm'"),
        ("(rpm > 100", {}, "parentheses"),
        ("2 > 1", {}, "uses no column"),
        ("rpm > 9000", {}, "idle.*--active"),
        ("az.rms > 0.1", {}, "need --window"),
        ("az.rms > 99", {"window": 20}, "idle.*--active"),
        ("az.loudness > 0.1", {"window": 20}, "no feature 'az.loudness'"),
        ("2 * az.rms > 0.1", {"window": 20}, "directly with a number"),
        ("az.rms > 0.1 or rpm > 5", {"window": 20}, "cannot be mixed"),
        (" and ".join(["(rpm > 1 or az > 1)"] * 20), {}, "comparisons"),
        ("(" * 400 + "rpm > 1" + ")" * 400, {}, "nesting|characters"),
    ],
    ids=range(14),
)
def test_bad_condition_is_refused(text, options, message):
    with pytest.raises(tinyforest.TinyforestError, match=message):
        train_motor_detector(500, active=text, **options)


def test_idle_rows_affect_neither_ranges_nor_scores(detector):
    rows, is_idle = generate_motor_rows(2000)
    without_idle_rows = tinyforest.train(rows[~is_idle], names=NAMES, active="rpm > 100")
    assert detector.model.categories[0].model_hash == without_idle_rows.model.categories[0].model_hash
    summary = summarize_model(detector.model).detectors[0]
    assert (summary.rows_seen, summary.rows_idle, summary.rows_left_out) == (1200, 800, 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"select": "none"},
        {"smooth": 8},
        {"steady": "1/8"},
        {"active": "rpm * amps > 500"},
        {"feature": "load=amps/rpm"},
    ],
    ids=str,
)
def test_idle_rows_score_zero_and_faults_alarm(options):
    detector, (rows, is_idle) = train_motor_detector(**options), generate_motor_rows(1000, 1)
    rows[299, 0] = 700  # the last row before a stop
    raw, alarms = detector.raw(rows), detector.predict(rows)
    np.testing.assert_array_equal(raw == IDLE, is_idle)
    assert alarms[299]
    assert not alarms[is_idle].any()


def test_unusable_reading_alarms_in_an_idle_row():
    detector = train_motor_detector(range={"rpm": (0, 3000)})
    rows = np.array([[0, 0, 0], [0, 9e9, 0], [np.nan, 0, 0], [0, np.inf, 0], [-127, 0, 0]])
    assert detector.raw(rows).tolist() == [IDLE, IDLE, BROKEN, BROKEN, BROKEN]


def test_undefined_comparison_counts_as_true():
    detector = train_motor_detector(active="amps > 1 and amps / rpm < 1")
    assert detector.predict(np.array([[0, 4, 0], [0, 0, 0]])).tolist() == [True, False]


def test_float_threshold_equals_the_same_logged_number():
    detector = train_motor_detector(active="amps > 0.1")
    assert (detector.raw(np.array([[0, 0.1, 0], [0, 0.1000001, 0]])) == IDLE).tolist() == [True, False]


def test_window_with_any_idle_row_is_idle_unless_it_is_invalid():
    detector, (rows, is_idle) = train_motor_detector(8000, window=32, hop=16), generate_motor_rows(1000, 1)
    rows[400, 2] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(1000), 32)[::16]
    is_invalid, raw = (windows == 400).any(axis=1), detector.raw(rows)
    np.testing.assert_array_equal(raw == IDLE, is_idle[windows].any(axis=1) & ~is_invalid)
    np.testing.assert_array_equal(raw == BROKEN, is_invalid)


@pytest.mark.parametrize("options", [{}, {"select": "none"}], ids=str)
def test_window_feature_decides_activity(options):
    rows, _ = generate_motor_rows(20_000)
    detector = tinyforest.train(rows[:, 2:], names=["az"], window=50, active="az.rms > 0.05", **options)
    windows = np.random.default_rng(1).normal(size=(40, 50)) * np.geomspace(0.005, 0.3, 40)[:, None]
    windows[0] = 0  # a constant signal is idle, not stuck
    deviations = windows.std(axis=1)
    is_clear = abs(deviations - 0.05) > 0.004
    np.testing.assert_array_equal(
        (detector.raw(windows.reshape(-1, 1)) == IDLE)[is_clear], (deviations < 0.05)[is_clear]
    )
    assert summarize_model(detector.model).detectors[0].rows_idle == 160
    louder = detector.update(3 * rows[:5000, 2:])
    assert (louder.raw(np.outer([0.02, 0.1], np.tile([1, -1], 25)).reshape(-1, 1)) == IDLE).tolist() == [
        True,
        False,
    ]


def test_evaluation_and_drift_count_idle_rows_separately(detector):
    rows, _ = generate_motor_rows(1000, 1)
    labels = np.isin(np.arange(1000), [10, 400]).astype(int)
    rows[10, 1] = 9
    evaluation = detector.evaluate(rows, labels)
    assert (evaluation.rows, evaluation.idle, evaluation.faults, evaluation.detection) == (600, 400, 1, 1)
    assert any("1 labelled as faults" in note for note in evaluation.notes)
    (drift,) = detector.drift(generate_motor_rows(1000, 2)[0])
    assert (drift.verdict, drift.rows, drift.idle_rows, drift.broken_rows) == ("steady", 600, 400, 0)
    assert detector.drift(np.zeros((100, 3)))[0].verdict == "too few rows"


def test_update_skips_idle_rows(detector, tmp_path):
    detector.save(tmp_path / "model.json")
    updated = tinyforest.load(tmp_path / "model.json").update(generate_motor_rows(1000, 3)[0] * [2, 1, 1])
    summary = summarize_model(updated.model).detectors[0]
    assert (summary.rows_seen, summary.rows_idle) == (1800, 1200)
    assert updated.raw(np.zeros((1, 3))) == IDLE


def test_commands_report_idle_rows(tmp_path):
    rows, is_idle = generate_motor_rows(1000)
    model = tmp_path / "m.json"
    write_csv(log := tmp_path / "log.csv", rows, NAMES)
    assert "400 more idle" in run_cli("train", log, "--active", "rpm > 100", "-o", model).stdout
    output = parse_csv(run_cli("score", model, log, status=(0, 2)).stdout)
    assert [row["reason"] == "idle" for row in output] == is_idle.tolist()
    assert json.loads(run_cli("score", model, log, "--json", status=(0, 2)).stdout)["idle"] == 400
    assert "rpm > 100" in get_cli_error("train", log, "--active", "rpm", "-o", tmp_path / "other.json")


def test_categories_have_their_own_averages_and_idle_rows_have_no_best_fit(tmp_path):
    rows, is_idle = generate_motor_rows(2000)
    units = np.arange(2000) % 2
    write_csv(tmp_path / "log.csv", np.column_stack([rows * (1 + units[:, None]), units]), (*NAMES, "unit"))
    fleet = tinyforest.train(tmp_path / "log.csv", category="unit", smooth=4, active="rpm > 100")
    single = fleet.for_category(fleet.model.category_names[1])
    np.testing.assert_array_equal(fleet.raw(tmp_path / "log.csv")[1::2], single.raw(2 * rows[1::2]))
    batches = BatchPredictor(fleet.model, ["best_fit"]).predict_data(tmp_path / "log.csv")
    assert [not name for batch in batches for name in batch.get_annotation("best_fit")] == is_idle.tolist()


@pytest.mark.parametrize(("threshold", "expected"), [(0.001, True), (0.1, False)])
def test_summary_warns_of_a_threshold_below_the_resolution(threshold, expected):
    detector = train_motor_detector(5000, window=20, window_features="rms", active=f"az.rms > {threshold}")
    assert any("resolve" in note for note in summarize_model(detector.model).detectors[0].notes) == expected


def test_host_only_condition_scores_but_does_not_export(tmp_path):
    detector = train_motor_detector(active="floor(amps) >= 2")
    assert detector.raw(np.zeros((1, 3))) == IDLE
    assert any("--active cannot" in note for note in summarize_model(detector.model).detectors[0].notes)
    with pytest.raises(tinyforest.TinyforestError, match="cannot export --active"):
        detector.export(tmp_path / "motor")
