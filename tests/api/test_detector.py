import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import tinyforest
from tests.support import generate_sensor_rows, write_csv
from tinyforest import TinyforestError

NAMES = ["amps", "flow", "temp", "pressure"]


@pytest.fixture(scope="module")
def detector():
    return tinyforest.train(pd.DataFrame(generate_sensor_rows()[0], columns=NAMES))


def test_raw_scores_match_for_arrays_frames_and_files(detector, tmp_path):
    rows, _ = generate_sensor_rows(300, seed=1, fault_rate=0.1)
    shuffled = pd.DataFrame(rows, columns=NAMES)[NAMES[::-1]].assign(note="fine")
    raw = detector.raw(rows)
    assert np.array_equal(detector.raw(shuffled), raw)
    assert np.array_equal(detector.raw(write_csv(tmp_path / "log.csv", rows, NAMES)), raw)
    assert np.array_equal(detector.predict(rows), detector.score(rows) > detector.threshold)


@pytest.fixture(scope="module")
def pure_detector():
    return tinyforest.train(pd.DataFrame(generate_sensor_rows()[0], columns=NAMES), select="none")


def test_integer_score_approximates_float_score(pure_detector):
    rows, _ = generate_sensor_rows(500, seed=1)
    assert abs(pure_detector.score(rows) - pure_detector.forest.score(rows)).max() < 0.001


def test_score_rejects_missing_column_and_wrong_width(detector):
    with pytest.raises(TinyforestError, match="pressure"):
        detector.score(pd.DataFrame(np.zeros((2, 3)), columns=NAMES[:3]))
    with pytest.raises(TinyforestError, match="5 columns"):
        detector.score(np.zeros((2, 5)))


def test_train_with_labels_and_budget_fits_and_detects_faults():
    small = tinyforest.train(*generate_sensor_rows(fault_rate=0.03), board="uno", flash="1KB")
    rows, labels = generate_sensor_rows(seed=1, fault_rate=0.03)
    assert small.model.explicit_budget.estimate_cost(small.integer_model).flash <= 1024
    assert roc_auc_score(labels, small.score(rows)) > 0.99


def test_select_keeps_subset_of_existing_trees(pure_detector):
    detector = pure_detector
    selected = detector.select(*generate_sensor_rows(seed=2, fault_rate=0.05), select="tiws")
    splits = [each.forest.splits.threshold[each.forest.topology.is_split] for each in (selected, detector)]
    assert selected.forest.tree_count < detector.forest.tree_count == 100
    assert np.isin(*splits).all()


def test_select_overrides_saved_method_none():
    rows = np.random.default_rng(0).normal(size=(500, 3))
    small = tinyforest.train(rows, select="none").select(rows, board="uno", flash="1KB")
    assert small.category_model.metrics.method == "greedy"


def test_series_columns_are_matched_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal([0, 50], size=(300, 2)), columns=["a", "b"])
    detector = tinyforest.train(frame)
    assert detector.raw(frame.iloc[0][::-1]).tolist() == detector.raw(frame[:1]).tolist()


def test_threshold_accepts_score_scaled_score_and_percentile(detector):
    rows, _ = generate_sensor_rows()
    score, min_score = detector.score(rows), detector.forest.min_score
    assert np.array_equal(detector.with_threshold(0.6).predict(rows), score > 0.6)
    assert np.array_equal(
        detector.with_threshold("0.3s").predict(rows), (score - min_score) / (1 - min_score) > 0.3
    )
    assert detector.with_threshold("95%").predict(rows).mean() == pytest.approx(0.05, abs=0.003)
    assert not detector.with_threshold("100%").predict(rows).any()
    assert tinyforest.train(rows, threshold="95%").predict(rows).mean() == pytest.approx(0.05, abs=0.003)


@pytest.mark.parametrize(
    ("scale", "is_integer", "expected"), [(100, True, "int16"), (6000, True, "int32"), (100, False, "float")]
)
def test_input_type_is_narrowest_that_holds_valid_range(scale, is_integer, expected):
    rows = np.random.default_rng(0).normal(0, scale, (500, 2))
    assert tinyforest.train(rows.round() if is_integer else rows, trees=5).model.input_type == expected


def test_imported_forest_matches_source_verdicts_and_rejects_non_finite_input():
    rows = (generate_sensor_rows()[0][:, [0, 2]] * 100).round()
    source = IsolationForest(contamination=0.05, random_state=0).fit(rows)
    imported = tinyforest.from_sklearn(source, input="int16")
    assert (imported.predict(rows) != (source.predict(rows) == -1)).mean() < 0.002
    assert imported.raw([[np.nan, 0], [0, np.inf]]).tolist() == [65535, 65535]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tress": 5}, "did you mean trees"),
        ({"trees": "many"}, "--trees cannot be 'many'"),
        ({"trees": 10**6}, "limit of 10,000"),
        ({"input": "int8"}, "--input"),
        ({"flash": "big"}, "not a size"),
        ({"select": "tiws"}, "--label"),
        ({"false_alarms": "1/hour"}, "--rate"),
        ({"samples": 101}, "100 present"),
        ({"board": "unoo"}, "uno"),
        ({"window": 500}, "too few usable windows"),
    ],
)
def test_invalid_option_error_names_the_cause(options, message):
    with pytest.raises(TinyforestError, match=message):
        tinyforest.train(generate_sensor_rows(100)[0], **options)


def test_train_rejects_one_row_and_accepts_three():
    with pytest.raises(TinyforestError, match="1 of the 2"):
        tinyforest.train([[1.5, 2.5]])
    rows = [[1.5, 2.5], [1.0, 2.0], [2.0, 2.2]]
    assert not tinyforest.train(rows).predict(rows).any()


def test_only_implied_budget_widens_for_wide_model():
    rows = np.random.default_rng(0).normal(size=(200, 400))
    assert 2048 < tinyforest.train(rows, board="uno", trees=20).model.budget.flash < 32_256
    with pytest.raises(TinyforestError, match="smallest that works"):
        tinyforest.train(rows, board="uno", flash=1024, trees=20)
