import csv

import numpy as np
import pytest
from scipy.stats import kstest
from sklearn.metrics import roc_auc_score

from benchmarks.kinds_linkedin import MODELS, measure_aurocs
from benchmarks.kinds_shapes import sample_line
from tests.support import get_public_data_path, load_odds
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings

ROWS = np.random.default_rng(0).normal(size=(300, 6))


def grow_extended(rows, **options):
    return grow_forest(rows, ForestSettings("extended", **options))


@pytest.mark.parametrize(
    ("options", "width"), [({}, 6), ({"extension": 0}, 1), ({"extension": 2}, 3), ({"max_features": 4}, 4)]
)
def test_hyperplane_has_extension_plus_one_ascending_features(options, width):
    features = grow_extended(ROWS, trees=10, **options).splits.features
    assert features.shape[1] == width
    assert (np.diff(features, axis=1) > 0).all()
    assert set(features.flat) == set(range(6))


def test_unscaled_normals_are_unit_length_and_isotropic():
    forest = grow_extended(ROWS[:, :2] * [1, 1000], scale=False)
    x, y = forest.splits.weights[forest.topology.is_split].T
    assert np.hypot(x, y) == pytest.approx(1)
    assert kstest(np.arctan2(y, x), "uniform", (-np.pi, 2 * np.pi)).pvalue > 0.01


def test_intercept_is_uniform_in_node_range():
    forest = grow_extended(np.array([[3.0], [5]]), trees=1000)
    roots = forest.topology.roots
    assert (
        kstest(forest.splits.offset[roots] / forest.splits.weights[roots, 0], "uniform", (3, 2)).pvalue > 0.01
    )


def test_identical_rows_create_an_empty_leaf_per_level():
    rows = np.full((4, 2), 7.0)
    forest = grow_extended(rows, trees=1)
    assert forest.sample_count.tolist() == [4, 0, 4, 0, 4]
    assert forest.path_length[~forest.topology.is_split] == pytest.approx([1, 2, 2 + 1.851656])
    assert forest.score(rows[:1]) == pytest.approx(2 ** (-3.851656 / 1.851656))


def test_scaling_makes_scores_invariant_to_units():
    rescaled = ROWS * [1e-4, 1, 300, 1, 1, 1] + [0.002, 40, 101325, 0, 0, 0]
    assert grow_extended(rescaled).score(rescaled) == pytest.approx(grow_extended(ROWS).score(ROWS))
    assert grow_extended(rescaled, scale=False).score(rescaled) != pytest.approx(
        grow_extended(ROWS).score(ROWS), abs=0.05
    )


def test_extended_kind_detects_correlation_fault_that_standard_misses():
    rng = np.random.default_rng(0)
    rows, faults = sample_line(rng, 1000), sample_line(rng, 1000) / 2 + [0.25, -0.25]
    labels, all_rows = np.arange(2000) >= 1000, np.vstack([rows, faults])
    standard, extended = (
        roc_auc_score(labels, grow_forest(rows, ForestSettings(kind)).score(all_rows))
        for kind in ("standard", "extended")
    )
    assert extended > 0.98 > standard


@pytest.mark.parametrize("name", ["annthyroid", "ionosphere"])  # where the three models differ most
def test_auroc_matches_linkedin_benchmark(name):
    with get_public_data_path("linkedin_benchmark.csv").open() as table:
        published = {
            row["model"]: float(row["auroc"]) for row in csv.DictReader(table) if row["dataset"] == name
        }
    assert len(published) == 3
    for model, published_auroc in published.items():
        float_auroc, integer_auroc = measure_aurocs(
            *load_odds(name), MODELS[model], seed_count=5, max_normal_count=1500
        )
        assert float_auroc == pytest.approx(published_auroc, abs=0.03)
        assert integer_auroc >= float_auroc - 0.005
