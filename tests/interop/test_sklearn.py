"""Imported scikit-learn forests, against scikit-learn itself."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import IsolationForest, RandomForestRegressor

from tests.codegen.support import quantize_unbounded
from tinyforest.common.arrays import NUMBER_TYPES
from tinyforest.common.errors import TinyforestError
from tinyforest.interop.sklearn import read_sklearn

SCALES = {"float": [0.002, 40, 1e5, 1e-3], "int16": [3, 40, 900, 5000], "int32": [3, 900, 1e7, 3e8]}


def generate_rows(type_name, row_count=600):
    rows = np.random.default_rng(1).normal(size=(row_count, 4)) * SCALES[type_name]
    return NUMBER_TYPES[type_name].cast(rows)


def find_sklearn_leaves(estimator, rows):
    """Yield, per tree, the (depth, sample count) of each row's leaf, which is independent of node order."""
    for tree, subset in zip(estimator.estimators_, estimator.estimators_features_, strict=True):
        leaves = tree.apply(rows[:, subset] if len(subset) < rows.shape[1] else rows)
        yield tree.tree_.compute_node_depths()[leaves] - 1, tree.tree_.n_node_samples[leaves]


def create_boundary_rows(integer_model, rows):
    """Return copies of `rows` with one reading just below, at or just above each threshold."""
    number_type, splits = integer_model.ranges.number_type, integer_model.forest.splits
    nodes = np.repeat(np.flatnonzero(integer_model.forest.topology.is_split), 12)
    indices = np.arange(len(nodes))
    boundary_rows = rows[indices % len(rows)]
    keys = number_type.to_keys(number_type.cast(splits.threshold[nodes])) + indices % 3 - 1
    boundary_rows[indices, splits.feature[nodes]] = number_type.from_keys(keys)
    return boundary_rows


@pytest.mark.parametrize("type_name", SCALES)
@pytest.mark.parametrize("options", [{}, {"max_features": 0.5}, {"bootstrap": True, "max_samples": 50}])
def test_boundary_rows_reach_the_same_leaves(type_name, options):
    estimator = IsolationForest(n_estimators=10, random_state=0, **options).fit(generate_rows(type_name))
    forest = read_sklearn(estimator).forest
    integer_model = quantize_unbounded(forest, type_name)
    rows = create_boundary_rows(integer_model, generate_rows(type_name))
    leaves = integer_model.find_leaves(rows)
    actual = np.stack([forest.topology.depth[leaves], forest.sample_count[leaves]], axis=1)
    assert np.array_equal(actual, list(find_sklearn_leaves(estimator, rows)))


@pytest.mark.parametrize("sample_count", [2, 5, 16, 64, 256, 3000])
def test_scores_match_at_100_trees(sample_count):
    rows = generate_rows("float", 3000)
    estimator = IsolationForest(max_samples=sample_count, max_features=0.75, random_state=0).fit(rows)
    forest, expected = read_sklearn(estimator).forest, -estimator.score_samples(rows)
    assert np.abs(forest.score(rows) - expected).max() < 1e-9
    assert np.abs(quantize_unbounded(forest).compute_raw_scores(rows) / 65535 - expected).max() < 0.001


def test_column_names_and_threshold_are_imported():
    frame = pd.DataFrame(generate_rows("float"), columns=["volts", "amps", "temp (°C)", "rpm"])
    estimator = IsolationForest(n_estimators=10, contamination=0.05, random_state=0).fit(frame)
    imported = read_sklearn(estimator)
    assert imported.names == tuple(frame.columns)
    assert np.array_equal(
        imported.forest.score(frame.values) > imported.threshold, estimator.predict(frame) < 0
    )
    assert read_sklearn(estimator.fit(frame.values)).names is None


def test_forest_fitted_with_missing_values_matches_on_complete_rows():
    rows = generate_rows("float")
    incomplete_rows = np.where(np.random.default_rng(2).random(rows.shape) < 0.2, np.nan, rows)
    estimator = IsolationForest(n_estimators=20, random_state=0).fit(incomplete_rows)
    assert np.allclose(read_sklearn(estimator).forest.score(rows), -estimator.score_samples(rows))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (IsolationForest(), "fit"),
        (RandomForestRegressor(), "RandomForestRegressor"),
        (IsolationForest(n_estimators=2).fit([[1.0]]), "one row"),
    ],
)
def test_unsupported_estimator_is_rejected(estimator, message):
    with pytest.raises(TinyforestError, match=message):
        read_sklearn(estimator)


class IForest:
    """The fitted attributes of PyOD's class, which cannot be installed beside the latest NumPy."""

    def fit(self, rows):
        self.detector_ = IsolationForest(n_estimators=10, random_state=0).fit(rows)
        self.decision_scores_ = -self.detector_.decision_function(rows)
        self.threshold_ = np.percentile(self.decision_scores_, 90)
        return self


def test_pyod_forest_keeps_its_own_threshold():
    rows = generate_rows("float")
    fitted = IForest().fit(rows)
    is_above = -fitted.detector_.score_samples(rows) > read_sklearn(fitted).threshold
    assert np.array_equal(is_above, fitted.decision_scores_ > fitted.threshold_)
    with pytest.raises(TinyforestError, match="fit"):
        read_sklearn(IForest())
