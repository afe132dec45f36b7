import numpy as np
import pytest
from scipy.stats import kstest
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from tests.codegen.support import quantize_unbounded
from tests.support import load_odds
from tinyforest.forest.forest import average_path_length
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings


def test_average_path_length_matches_manual_calculation():
    assert average_path_length([0, 1, 2, 3, 256]) == pytest.approx([0, 0, 1, 1.207392, 10.244771])


def test_single_outlier_score_matches_manual_calculation():
    rows = np.array([[0.0], [0], [0], [1]])
    forest = grow_forest(rows, ForestSettings(trees=7))
    inlier, outlier = 2 ** (-(1 + 1.207392) / 1.851656), 2 ** (-1 / 1.851656)
    assert forest.score(rows) == pytest.approx([inlier, inlier, inlier, outlier])
    assert forest.take_trees([3, 4]).score(rows) == pytest.approx([inlier, inlier, inlier, outlier])
    assert forest.min_score == pytest.approx(inlier)


def test_split_feature_and_threshold_are_uniform():
    rows = np.zeros((2, 20))
    rows[1, [4, 11]] = 1
    forest = grow_forest(rows, ForestSettings(trees=2000))
    roots = forest.topology.roots
    assert forest.topology.is_split[roots].all()
    assert np.bincount(forest.splits.feature[roots])[[4, 11]] == pytest.approx([1000, 1000], abs=70)
    assert kstest(forest.splits.threshold[roots], "uniform").pvalue > 0.01


def test_adjacent_floats_leave_no_child_empty():
    rows = np.array([[1], [np.nextafter(1, 2)]])
    assert grow_forest(rows, ForestSettings()).sample_count.min() == 1


@pytest.mark.parametrize("name", ["shuttle", "mammography", "cover"])
def test_integer_auroc_is_within_0_02_of_scikit_learn(name):
    rows, labels = load_odds(name)
    scored = np.concatenate(
        [np.random.default_rng(0).permutation(np.flatnonzero(labels == label))[:2000] for label in (0, 1)]
    )
    actual, expected = [], []
    for seed in range(10):
        actual.append(
            quantize_unbounded(grow_forest(rows, ForestSettings(seed=seed))).compute_raw_scores(rows[scored])
        )
        expected.append(-IsolationForest(random_state=seed).fit(rows).score_samples(rows[scored]))
    actual, expected = (
        np.mean([roc_auc_score(labels[scored], run) for run in runs]) for runs in (actual, expected)
    )
    assert actual == pytest.approx(expected, abs=0.02)
