"""Logs that gave wrong verdicts without a warning, through the public API."""

import shlex

import numpy as np
import pytest

import tinyforest
from tinyforest import TinyforestError
from tinyforest.inference.predictor import BatchPredictor
from tinyforest.model.summary import summarize_model

DEFAULTS = pytest.mark.parametrize("options", [{"seed": 3}, {"seed": 7, "board": "uno"}])
PURE_FOREST = {"select": "none", "trees": 20}
NAMES = ("temp", "current", "volts")


def generate_rows(row_count=1000, seed=0):
    return np.random.default_rng(seed).normal([20, 2, 24], [1, 0.1, 0.2], (row_count, 3))


def get_summary(detector):
    return summarize_model(detector.model).detectors[0]


def get_notes(detector):
    return " ".join(get_summary(detector).notes)


@DEFAULTS
def test_single_column_alarms_on_both_sides(options):
    detector = tinyforest.train(generate_rows()[:, :1], **options)
    assert detector.predict([[12], [15], [20], [25], [28]]).tolist() == [True, True, False, True, True]


@DEFAULTS
def test_seven_deviations_alarm_in_every_column(options):
    rng = np.random.default_rng(1)
    detector, test_rows = tinyforest.train(rng.normal(size=(700, 6)), **options), rng.normal(size=(120, 6))
    test_rows[np.arange(120), np.arange(120) % 6] = np.repeat([-7, 7], 60)
    assert detector.predict(test_rows).all()


@pytest.mark.parametrize("options", [{}, {"board": "uno"}, PURE_FOREST])
@pytest.mark.parametrize("step", [300, 10])
def test_error_codes_are_left_out_and_named(options, step):
    rows = generate_rows()
    rows[0::step, 0], rows[1::step, 0] = 85, -127
    is_code = abs(rows[:, 0]) > 80
    detector = tinyforest.train(rows, names=NAMES, **options)
    assert detector.hash == tinyforest.train(rows[~is_code], names=NAMES, **options).hash
    assert detector.predict([[each, 2, 24] for each in (85, -127, 40, 20)]).tolist() == [1, 1, 1, 0]
    assert get_summary(detector).rows_left_out == is_code.sum()
    assert f"temp is -127 or 85 in {is_code.sum()}" in get_notes(detector)
    assert "-127" not in get_notes(tinyforest.Detector(detector.model.to_shareable()))


@pytest.mark.parametrize("options", [{}, {"board": "uno"}, {"feature": "power=current*volts"}])
def test_update_leaves_out_error_codes(options, tmp_path):
    rows, later = generate_rows(), generate_rows(seed=1)
    rows[::250, 0] = later[::50, 0] = -196.6
    tinyforest.train(rows, names=NAMES, **options).save(tmp_path / "model.json")
    detector = tinyforest.load(tmp_path / "model.json").update(later)
    assert detector.predict(generate_rows(100, seed=2) + np.array([20, 0, 0])).all()
    assert get_summary(detector).rows_left_out == 24


def test_codes_that_the_sample_misses_do_not_set_the_range():
    rows = generate_rows(400_000)[:, :1]
    rows[::10_000] = -127
    detector = tinyforest.train(rows, **PURE_FOREST)
    assert detector.raw([[-127], [50]]).tolist() == [65535, 65535]
    assert detector.raw([[rows.max()]]) < 65535


@DEFAULTS
def test_window_training_leaves_out_error_codes(options):
    rng = np.random.default_rng(0)
    signal = (300 * np.sin(np.arange(20_000) * 0.7) + rng.normal(0, 10, 20_000)).round()[:, None]
    faulty, corrupt = signal + rng.normal(0, 120, signal.shape).round(), signal.copy()
    corrupt[::1200] = -32768
    detector = tinyforest.train(corrupt, window=100, **options)
    assert detector.model.input_type == "int16"
    clean = tinyforest.train(signal, window=100, **options)
    assert detector.predict(faulty).mean() >= clean.predict(faulty).mean() - 0.05 > 0.9
    assert "-32768 in 17" in get_notes(detector)


def test_codes_in_every_window_are_named_in_the_error():
    rows = generate_rows()
    rows[::20, 0] = -127
    with pytest.raises(TinyforestError, match=r"too few usable windows.*-127"):
        tinyforest.train(rows, window=50)


@DEFAULTS
def test_second_operating_state_is_learnt(options):
    rows, later = generate_rows(), generate_rows(seed=1)
    rows[300:400, 1] = later[:, 1] = 0
    detector = tinyforest.train(rows, **options)
    assert get_summary(detector).rows_left_out == 0
    assert detector.predict(later).mean() < 0.15


@pytest.mark.parametrize("options", [{}, {"board": "uno"}])
@pytest.mark.parametrize("count", [2, 4])
def test_rare_flag_is_announced_with_a_hint(options, count):
    rows = np.column_stack([generate_rows(3000), np.arange(3000) % (3000 // count) == 7])
    flagged = np.column_stack([generate_rows(300, seed=1), np.ones(300)])
    detector = tinyforest.train(rows, **options)
    assert detector.predict(flagged).mean() > 0.9
    assert f"x3 is 1 in {count} rows" in get_notes(detector)
    assert "--tolerance x3=1" in get_notes(detector)
    assert tinyforest.train(rows, tolerance="x3=1", **options).predict(flagged).mean() < 0.05


@pytest.mark.parametrize("options", [{}, {"board": "uno"}])
@pytest.mark.parametrize("other_label", [0, -1])
def test_rare_rows_labelled_normal_are_learnt(options, other_label):
    rows, labels, inrush = generate_rows(60_000), np.full(60_000, other_label), slice(11, None, 2400)
    rows[inrush, 1], labels[inrush] = np.random.default_rng(1).normal(9, 0.5, 25), 0
    detector = tinyforest.train(rows, labels, **options)
    assert detector.predict(rows[inrush]).sum() <= 1
    assert detector.predict([[20, 5.5, 24], [27, 2, 24]]).all()
    assert detector.predict(generate_rows(20_000, seed=1)).mean() < 0.015


@pytest.mark.parametrize("dtype", [int, float, str])
def test_signed_labels_are_refused(dtype):
    labels = np.where(np.arange(1000) % 20, 1, -1)
    with pytest.raises(TinyforestError, match="1 normal, -1 outlier"):
        tinyforest.train(generate_rows(), labels.astype(dtype))
    assert get_summary(tinyforest.train(generate_rows(), (-labels).astype(dtype), **PURE_FOREST)).faults == 50


def test_constant_column_is_announced():
    rows = np.column_stack([generate_rows(), np.full(1000, 21.5)])
    assert "x3 is always 21.5" in get_notes(tinyforest.train(rows))
    assert "always" not in get_notes(tinyforest.train(rows, tolerance={"x3": 0.1}))


def test_input_type_that_loses_columns_is_refused(tmp_path):
    rows = np.random.default_rng(0).normal([0.002, 400, 101325, 3], [0.0002, 20, 30, 1], (300, 4))
    rows[:, 3], names = rows[:, 3].round(), ("strain", "temp", "pressure", "mode")
    message = "too narrow for pressure; rounding loses the detail of strain\\."
    with pytest.raises(TinyforestError, match=message):
        tinyforest.train(rows, names=names, input="int16")
    detector = tinyforest.train(rows, names=names)
    with pytest.raises(TinyforestError, match=message):
        detector.export(tmp_path / "export", input="int16")
    for converted in (detector, tinyforest.train(rows, names=names, steady="2/3")):
        with pytest.raises(TinyforestError, match=message):
            tinyforest.Detector(converted.model.to_shareable()).with_input("int16")
    assert tinyforest.train(rows[:, 1::2]).with_input("int16").predict(rows[:, 1::2]).mean() < 0.03


def test_conversion_that_adds_alarms_is_refused():
    rng = np.random.default_rng(0)
    level = rng.choice([0.5, 40.5], 2000) + rng.normal(0, 0.01, 2000)
    rows = np.column_stack([level, rng.normal(0, 50, 2000)])
    with pytest.raises(TinyforestError, match=r"detail of x0\."):
        tinyforest.train(rows, **PURE_FOREST).with_input("int16")


def test_reason_tells_a_reading_from_its_bound():
    rows = 1234.5 + np.random.default_rng(0).integers(0, 9, (200, 1)) / 10_000
    detector = tinyforest.train(rows, **PURE_FOREST)
    (batch,) = BatchPredictor(detector.model, ["reason"]).predict_data(
        1234.5 + np.arange(30)[:, None] / 10_000
    )
    reasons = [reason.replace(":", "").split() for reason in batch.get_annotation("reason") if reason]
    assert len(reasons) > 5
    assert all(float(words[2]) > float(words[-1]) for words in reasons)


@pytest.mark.parametrize("options", [{}, {"smooth": "auto", "active": "current > 1"}])
def test_range_in_the_note_makes_error_codes_invalid(options):
    rows = generate_rows()
    rows[::250, 0], rows[1::250, 0] = 85, -127
    test_rows = [[20, 2, 24], [-127, 2, 24], [85, 2, 24], [-127, 0, 24], [20, 2, 24]]
    detector = tinyforest.train(rows, names=NAMES, **options)
    (note,) = (note for note in get_summary(detector).notes if "train with --range" in note)
    raw = detector.raw(test_rows)
    assert "57344 or more" in note and 57344 <= raw[1] < 65535
    assert ("scores 0 in an idle row" in note) == (raw[3] == 0) == bool(options)
    detector = tinyforest.train(rows, names=NAMES, range=shlex.split(note.partition("--range")[2]), **options)
    assert detector.raw(test_rows)[1:4].tolist() == [65535] * 3
    assert not detector.predict(test_rows)[4]
