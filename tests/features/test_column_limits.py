"""`--range`, `--tolerance` and graded scores, in every kind of pipeline."""

import numpy as np
import pytest

import tinyforest
from tinyforest import TinyforestError
from tinyforest.features.column_limits import ColumnLimits
from tinyforest.model.options import Options, read_config_defaults
from tinyforest.model.summary import summarize_model

NAMES = ("temp", "current", "volts")
PURE_FOREST = {"select": "none", "trees": 20}
ROW_PIPELINES = [{}, {"feature": "power=current*volts"}, {"steady": "1/1"}, {"smooth": 4}]
PIPELINES = pytest.mark.parametrize("pipeline", [*ROW_PIPELINES, {"window": 16}], ids=str)
DETECTORS = pytest.mark.parametrize("method", [{}, PURE_FOREST], ids=["default", "pure"])


def generate_rows(row_count=2000, seed=0, temp_deviation=1.0):
    return np.random.default_rng(seed).normal([20, 2, 24], [temp_deviation, 0.1, 0.2], (row_count, 3))


def score_temperature(detector, value):
    """Return the raw score of the last row or window, in which one reading of `temp` is `value`."""
    rows = generate_rows(16, seed=5)
    rows[-1, 0] = value
    return int(detector.raw(rows)[-1])


def test_text_dict_and_toml_give_the_same_limits(tmp_path, monkeypatch):
    expected = ColumnLimits({"a=b": (-5.5, 1e3), "rpm": (0, np.inf)}, {"temp": 0.1})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tinyforest.toml").write_text(
        'range = {"a=b" = [-5.5, 1000], rpm = "0:"}\ntolerance = {temp = 0.1}'
    )
    for given in (
        {"range": ["a=b=-5.5:1e3", "rpm=5:6", " rpm = 0 : "], "tolerance": "temp=.1"},
        {"range": {"a=b": np.array([-5.5, 1000]), "rpm": (0, None)}, "tolerance": {"temp": np.float64(0.1)}},
        read_config_defaults(),
    ):
        assert Options().override(given).column_limits == expected


@pytest.mark.parametrize(
    "given",
    [
        *(
            {"range": text}
            for text in ("temp", "temp=1", "=1:2", "temp=:", "temp=2:1", "temp=nan:1", "rpm=0:1")
        ),
        *({"range": value} for value in ({"temp": 5}, {"temp": (1, 2, 3)}, 5, "temp=100:200")),
        *({"tolerance": text} for text in ("0.1", "temp=-1", "temp=inf", "temp=1%", "rpm=1")),
    ],
    ids=str,
)
def test_invalid_limit_is_refused(given):
    with pytest.raises(TinyforestError, match=f"--{next(iter(given))}"):
        tinyforest.train(generate_rows(100), names=NAMES, **given)


def test_fuzzed_limits_parse_or_are_refused():
    rng, tokens = np.random.default_rng(0), ["a", "=", "=", ":", "1", "-2", "e", "inf", "nan", " ", ".", "\n"]
    parsed_count = 0
    for _ in range(3000):
        text = "a=" + "".join(rng.choice(tokens, rng.integers(5)))
        for arguments in (([text], []), ([], [text])):
            try:
                limits = ColumnLimits.parse(*arguments)
            except TinyforestError as error:
                assert "\n" not in str(error)
            else:
                parsed_count += 1
                assert all(low < high for low, high in limits.ranges.values())
                assert all(0 <= value < np.inf for value in limits.tolerances.values())
    assert parsed_count > 50


@PIPELINES
@DETECTORS
def test_reading_outside_the_range_is_left_out_and_invalid(pipeline, method):
    rows = generate_rows()
    rows[::40, 0] = np.linspace(30, 60, 50)
    detector = tinyforest.train(rows, names=NAMES, range={"TEMP": (-40, 26.1)}, **pipeline, **method)
    assert "50 rows outside --range" in summarize_model(detector.model).detectors[0].notes[0]
    assert score_temperature(detector, 26.1) < 65535
    assert score_temperature(detector, np.nextafter(np.float32(26.1), np.float32(27))) == 65535


@pytest.mark.parametrize(
    ("pipeline", "type_name"),
    [
        ({}, "float"),
        ({}, "int16"),
        (PURE_FOREST, "float"),
        (ROW_PIPELINES[1], "float"),
        ({"window": 16}, "int16"),
    ],
    ids=str,
)
def test_exported_c_matches_python_at_the_limits(pipeline, type_name, tmp_path):
    rows, options = (generate_rows(800) * 100).round(), {"names": NAMES, "input": type_name, **pipeline}
    rows[::100, 0] = 2501
    detector = tinyforest.train(rows, range="temp=1500:2500.5", tolerance="volts=50", **options)
    assert detector.export(tmp_path / "export").verification


@PIPELINES
@DETECTORS
@pytest.mark.parametrize("deviation", [0, 0.01])
def test_change_within_the_tolerance_does_not_alarm(pipeline, method, deviation):
    rows, later = (generate_rows(4000, seed, deviation) for seed in (0, 1))
    detector = tinyforest.train(rows, names=NAMES, tolerance={"temp": 0.25}, **pipeline, **method)
    flicker = np.random.default_rng(2).choice([0, 0.0625], len(later))
    for change in (0.25, -0.25, flicker):
        assert detector.predict(later + np.outer(change, [1, 0, 0])).mean() < 0.04
    assert detector.predict(later + np.array([3, 0, 0]))[10:].all()


@pytest.mark.parametrize("pipeline", [*ROW_PIPELINES, {"feature": "ratio=temp/current"}], ids=str)
def test_score_rises_far_beyond_the_training_range(pipeline):
    detector = tinyforest.train(generate_rows(), names=NAMES, **pipeline)
    for updated in (detector, detector.update(generate_rows(seed=1, temp_deviation=2))):
        scores = [score_temperature(updated, value) for value in (45, 55, 65, 80)]
        assert updated.category_model.threshold < scores[0] < scores[1] < scores[2] < scores[3] < 65535
        assert score_temperature(updated, 1e9) == 65535
        updated.integer_model.schema.pipeline.require_exportable()


def test_operand_gives_up_headroom_to_stay_exportable():
    detector = tinyforest.train(generate_rows(), names=NAMES, feature="high=temp*temp*temp*temp*temp*temp")
    pipeline = detector.integer_model.schema.pipeline
    pipeline.require_exportable()
    assert pipeline.input_ranges.high[0] < 200 and pipeline.input_ranges.high[1] > 30


@PIPELINES
def test_pure_forest_range_stays_at_one_span(pipeline):
    detector = tinyforest.train(generate_rows(), names=NAMES, **pipeline, **PURE_FOREST)
    assert score_temperature(detector, 35) == 65535


@DETECTORS
@pytest.mark.parametrize("command", ["update", "select"])
def test_retraining_keeps_or_changes_the_limits(method, command, tmp_path):
    rows, later = generate_rows(), generate_rows(seed=1)
    later[::40, 0] = np.linspace(30, 60, 50)
    tinyforest.train(rows, names=NAMES, range="temp=0:26", **method).save(tmp_path / "model.json")
    retrain, options = (
        getattr(tinyforest.load(tmp_path / "model.json"), command),
        {"select": method.get("select")},
    )
    assert score_temperature(retrain(later, **options), 25) < 65535
    assert score_temperature(retrain(later, **options), 26.5) == 65535
    assert score_temperature(retrain(later, range="temp=0:24", **options), 25) == 65535


def test_select_refits_the_training_range_of_a_default_model():
    detector = tinyforest.train(generate_rows()).select(generate_rows(seed=1), board="uno")
    assert 57344 < score_temperature(detector, 35) < 65535


def test_limits_of_a_scaled_pipeline_cannot_change():
    detector = tinyforest.train(generate_rows(), window=16, tolerance="x0=1")
    assert detector.update(generate_rows(seed=1), tolerance={"x0": 1.0}).options.tolerance
    with pytest.raises(TinyforestError, match="give them to train"):
        detector.update(generate_rows(seed=1), tolerance="x0=2")


def test_limits_apply_to_every_category():
    columns = dict(zip(NAMES, generate_rows(temp_deviation=0).T, strict=True)) | {"unit": ["a", "b"] * 1000}
    detector = tinyforest.train(columns, category="unit", range="volts=:25.5", tolerance="temp=0.1")
    for unit in "ab":
        scores = detector.for_category(unit).raw([[20.06, 2, 24], [20, 2, 25.6]])
        assert scores[0] <= detector.for_category(unit).category_model.threshold and scores[1] == 65535


@pytest.mark.parametrize(
    ("given", "has_labels", "expected"),
    [
        ({"seed": 4}, False, True),
        ({"kind": "standard"}, False, False),
        ({"trees": 10}, False, False),
        ({"trees": 10}, True, True),
        ({"samples": 64, "flash": 2048}, False, True),
        ({"select": "none", "board": "uno"}, True, False),
        ({"select": "tiws"}, True, False),
    ],
)
def test_options_choose_the_detector(given, has_labels, expected):
    assert Options().override(given).uses_distance_term(has_labels) == expected
