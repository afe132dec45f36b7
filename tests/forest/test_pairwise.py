"""The pairwise kind's split rule, nearest-neighbor leaves, decay and minimum score, in float and integers."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.kinds_shapes import sample_blobs, sample_circles, sample_ring, sample_ring_hole
from tests.codegen.support import quantize_unbounded
from tinyforest.forest.forest import average_path_length as c
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings

RING = sample_ring(np.random.default_rng(0), 2000)


def grow_pairwise(rows, **options):
    return grow_forest(rows, ForestSettings("pairwise", **options))


@pytest.fixture(params=["float", "integers"])
def score_rows(request):
    if request.param == "float":
        return lambda forest, rows: forest.score(rows)
    return lambda forest, rows: quantize_unbounded(forest).compute_raw_scores(rows.astype(np.float32)) / 65535


def test_child_needs_three_samples_and_one_sided_splits_are_retained():
    forest = grow_pairwise(RING, nearest=False)
    topology, count = forest.topology, forest.sample_count
    child_counts = count[topology.left[topology.is_split, None] + [0, 1]]
    assert child_counts.max(axis=1).min() == 3
    assert child_counts.min() == 0
    assert count[~topology.is_split & (topology.depth < 8)].max() == 4  # a 2 + 2 split creates no child
    is_missing = count < 3
    assert (forest.path_length[is_missing] == topology.depth[is_missing] - 1).all()
    assert forest.path_length[~is_missing] == pytest.approx((topology.depth + c(count))[~is_missing])


def test_split_point_distribution_matches_margin_formula():
    """Rows 0, 1, 2... in any order lie (n + 1) / 3 apart on average, and a close pair gets a wide margin."""
    rng, n = np.random.default_rng(0), 256
    forest = grow_forest(
        np.arange(n, dtype=float)[:, None], ForestSettings("pairwise", 4000, nearest=False), 1
    )
    roots = forest.topology.roots
    points = forest.splits.offset[roots] / forest.splits.weights[roots, 0]

    a, b = rng.integers(n, size=(2, 200_000))
    margin = 2.5 * np.maximum(0, 1 - np.abs(a - b) / (2 * (n + 1) / 3))
    expected = a + rng.uniform(-margin, 1 + margin) * (b - a)
    quantiles = [0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97]
    assert np.quantile(points, quantiles) == pytest.approx(np.quantile(expected, quantiles), abs=8)


def test_margin_shrinks_with_depth():
    forest = grow_pairwise(np.arange(256.0)[:, None], trees=1000, nearest=False)
    topology = forest.topology
    one_sided = (
        np.minimum(forest.sample_count[topology.left], forest.sample_count[topology.left + topology.is_split])
        == 0
    )
    root_rate, deep_rate = (
        one_sided[topology.is_split & (topology.depth == depth) & (forest.sample_count > 20)].mean()
        for depth in (0, 7)
    )
    assert root_rate > 0.1 > 0.02 > deep_rate


def test_two_sample_leaf_matches_manual_calculation():
    """S = sqrt(1) / 2 and m = 2, so m / rel = 0.5 / d, up to 30."""
    forest = grow_pairwise(np.array([[0.0], [10]]), trees=1)
    lengths = forest.compute_path_lengths(np.array([[0], [0.9], [8.5], [5]]))
    assert lengths[0] == pytest.approx(c([30, 5, 3, 1]))
    assert forest.min_score == pytest.approx(2 ** -c(2 / 0.066666))


def test_path_lengths_match_definition():
    rng = np.random.default_rng(1)
    rows, queries = rng.random((2, 64, 3)) * [1, 50, 0] + 4  # the last column is constant, so D = 2
    forest = grow_pairwise(rows, trees=5)
    span = np.ptp(rows[:, :2], axis=0)
    spacing = np.sqrt(2 / 1.5 + 1 / 4.8 - 1 / 12) / 64**0.5
    training_leaves, leaves, lengths = (
        forest.find_leaves(rows),
        forest.find_leaves(queries),
        forest.compute_path_lengths(queries),
    )
    for (tree, row), leaf in np.ndenumerate(leaves):
        neighbors, depth = rows[training_leaves[tree] == leaf], forest.topology.depth[leaf]
        expected = depth - 1
        if len(neighbors) >= 3:
            nearest = np.linalg.norm((neighbors - queries[row])[:, :2] / span, axis=1).min()
            expected = depth + c(np.floor(len(neighbors) / (2 * max(nearest / spacing, 0.033333))))
        assert lengths[tree, row] == pytest.approx(expected)


def test_trees_share_one_pool():
    forest = grow_pairwise(RING, pool=40)
    assert forest.leaf_samples.indices.shape == (100, 16)
    assert (
        len(type(forest).concatenate([forest, grow_pairwise(RING, pool=40, seed=1)]).leaf_samples.pool) == 40
    )
    assert grow_pairwise(RING, nearest=False).leaf_samples is None


def test_take_trees_drops_unused_pool_rows():
    assert len(grow_pairwise(RING, samples=16).take_trees([7]).leaf_samples.pool) == 16


def test_nearest_neighbor_leaves_detect_ring_hole(score_rows):
    rng = np.random.default_rng(1)
    rows, labels = np.vstack([sample_ring(rng, 500), sample_ring_hole(rng, 500)]), np.arange(1000) >= 500
    nearest_auroc, constant_auroc = (
        roc_auc_score(labels, score_rows(grow_pairwise(RING, nearest=nearest), rows))
        for nearest in (True, False)
    )
    assert nearest_auroc > 0.99 > 0.97 > constant_auroc


def test_region_between_clusters_scores_high(score_rows):
    rng = np.random.default_rng(0)
    forest = grow_pairwise(sample_blobs(rng, 2000))
    between = np.linspace(-0.4, 0.4, 50)[:, None] * [1, 1]
    off_diagonal = np.array([[-0.9, 0.9], [0.9, -0.9]])
    assert score_rows(forest, np.vstack([between, off_diagonal])).min() > np.quantile(
        score_rows(forest, sample_blobs(rng, 1000)), 0.98
    )


def test_decay_matches_manual_calculation(score_rows):
    forest = grow_pairwise(np.array([[0, 0, 5], [2, 10, 5], [1, 5, 5.0]]), trees=1)
    row = np.array([[2 + 0.6, -4, 99]])  # 0.3 and 0.4 spans out; the constant column is skipped
    undecayed = 2 ** (-forest.compute_path_lengths(row)[0] / c(3))
    assert score_rows(forest, row) == pytest.approx(1 - (1 - undecayed) * np.exp(-0.05), abs=0.002)


def test_float_score_approaches_1_in_every_direction():
    forest = grow_pairwise(RING)
    directions = sample_circles(np.random.default_rng(0), np.ones(100))
    scores = np.array([forest.score(directions * radius) for radius in (1, 3, 10, 30, 100, 1e6)])
    assert (np.diff(scores, axis=0) > 0).all()
    assert scores[-2].min() > 0.99
    assert scores[-1] == pytest.approx(1 - 1e-6, abs=1e-9)


def test_integer_score_increases_in_every_direction():
    directions = sample_circles(np.random.default_rng(0), np.ones(100)).astype(np.float32)
    integer_model = quantize_unbounded(grow_pairwise(RING))
    assert (
        np.diff(
            [integer_model.compute_raw_scores(directions * radius) for radius in (1, 1.5, 2.5, 4)], axis=0
        )
        > 0
    ).all()


def test_min_score_is_attained_and_tracks_selected_trees():
    forest = grow_pairwise(RING, trees=20, samples=64)
    min_scores = [forest.take_trees([tree]).min_score for tree in range(20)]
    assert min_scores == pytest.approx(
        [forest.take_trees([tree]).score(RING).min() for tree in range(20)], abs=1e-5
    )
    assert np.log(forest.min_score) == pytest.approx(np.log(min_scores).mean())


def test_corrupt_leaf_samples_are_rejected():
    forest = grow_pairwise(RING, trees=2)
    leaf_samples = forest.leaf_samples
    for corrupt in (
        lambda: leaf_samples.replace(indices=leaf_samples.indices + 1),
        lambda: leaf_samples.replace(pool=leaf_samples.pool * np.nan),
        lambda: forest.replace(leaf_samples=leaf_samples.take_trees([0])),
        lambda: forest.replace(leaf_samples=leaf_samples.replace(pool=leaf_samples.pool[:, :1])),
        lambda: forest.replace(sample_count=forest.sample_count + (np.arange(len(forest.sample_count)) == 5)),
    ):
        with pytest.raises(ValueError, match="leaf sample"):
            corrupt()
