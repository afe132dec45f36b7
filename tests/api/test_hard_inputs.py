"""Inputs that break other tree converters and isolation forests."""

import numpy as np
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import tinyforest
from tests.support import generate_sensor_rows


def draw_mixed_units(rng, row_count):
    return rng.normal([0.002, 40, 101325], [0.0002, 2, 30], (row_count, 3))


def draw_below_one(rng, row_count):
    return rng.normal([0.5, 0.01, 0.9], [0.02, 0.0005, 0.001], (row_count, 3))


def draw_nine_decades(rng, row_count):
    return np.column_stack([10 ** rng.uniform(-4, 5, row_count), rng.normal(size=(row_count, 2))])


@pytest.mark.parametrize("draw", [draw_mixed_units, draw_below_one, draw_nine_decades])
@pytest.mark.parametrize("has_outlier", [False, True])
def test_extreme_scales_match_sklearn_auroc(draw, has_outlier):
    rng = np.random.default_rng(0)
    train, test = draw(rng, 3000), draw(rng, 1200)
    labels = np.arange(len(test)) < 200
    for column in (1, 2):
        test[column - 1 : 200 : 2, column] += 3.5 * train[:, column].std()
    if has_outlier:
        train[7, 1] = 1e12
    reference = roc_auc_score(labels, -IsolationForest(random_state=0).fit(train).score_samples(test))
    assert roc_auc_score(labels, tinyforest.train(train).score(test)) > reference - 0.02


@pytest.mark.parametrize("options", [{}, {"board": "uno"}])
@pytest.mark.parametrize(("column", "reading"), [(0, 1e6), (1, np.nan), (2, -np.inf), (4, 2.0)])
def test_invalid_reading_alarms_despite_training_outlier(options, column, reading):
    rows = np.column_stack([generate_sensor_rows(600)[0], np.zeros(600)])
    rows[5, 0] = 1e6
    detector = tinyforest.train(rows, trees=20, **options)
    row = rows[:1].copy()
    assert detector.raw(row) < 65535
    row[0, column] = reading
    assert (detector.raw(row), detector.predict(row), detector.explain(row)) == (65535, True, [f"x{column}"])


@pytest.mark.parametrize(("select", "reading", "min_raw"), [("none", 1e-30, 65535), ("greedy", 1e-4, 57344)])
def test_small_change_in_a_column_of_zeros_alarms(select, reading, min_raw):
    rows = np.column_stack([generate_sensor_rows(600)[0], np.zeros(600)])
    detector, row = tinyforest.train(rows, select=select), rows[:1].copy()
    row[0, 4] = reading
    assert (detector.raw(row) >= min_raw, detector.explain(row)) == (True, ["x4"])


@pytest.mark.parametrize("row", [[3, 7], [0.1, -2.5]])
@pytest.mark.parametrize("options", [{}, {"board": "uno"}])
def test_constant_training_data_accepts_only_that_row(row, options):
    detector = tinyforest.train(np.tile(row, (100, 1)), **options)
    assert detector.predict([row, [row[0] + 1, row[1]], [row[0], 0]]).tolist() == [False, True, True]


@pytest.mark.parametrize("options", [{}, {"board": "uno"}])
def test_false_alarm_rate_matches_target_on_clean_data(options):
    detector = tinyforest.train(generate_sensor_rows(8000)[0][:, :2], false_alarms="2%", **options)
    assert detector.predict(generate_sensor_rows(20_000, seed=1)[0][:, :2]).mean() == pytest.approx(
        0.02, abs=0.007
    )
