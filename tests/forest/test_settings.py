"""The effect and the validation of ForestSettings, for every kind."""

import msgspec
import numpy as np
import pytest

from tinyforest.common.errors import TinyforestError
from tinyforest.forest.growth import draw_subsamples
from tinyforest.forest.kinds import FOREST_KINDS, grow_forest
from tinyforest.forest.settings import ForestSettings

ROWS = np.random.default_rng(0).normal(size=(400, 6))
for_each_kind = pytest.mark.parametrize("kind", FOREST_KINDS)


def get_root_sample_counts(forest):
    return set(forest.sample_count[forest.topology.roots])


@for_each_kind
def test_defaults_are_100_trees_256_samples_depth_8(kind):
    forest = grow_forest(ROWS, ForestSettings(kind))
    assert (forest.tree_count, get_root_sample_counts(forest), forest.topology.depth.max()) == (100, {256}, 8)


@for_each_kind
@pytest.mark.parametrize(("samples", "rows", "depth"), [(33, 33, 6), (0.29, 116, 7), (1.0, 400, 9)])
def test_samples_accepts_count_or_fraction(kind, samples, rows, depth):
    forest = grow_forest(ROWS, ForestSettings(kind, trees=20, samples=samples))
    assert (get_root_sample_counts(forest), forest.topology.depth.max()) == ({rows}, depth)


@for_each_kind
def test_default_samples_is_capped_at_row_count(kind):
    assert get_root_sample_counts(grow_forest(ROWS[:40], ForestSettings(kind, trees=3))) == {40}


@for_each_kind
@pytest.mark.parametrize(("max_features", "count"), [(2, 2), (0.5, 3), (0.01, 1), (1, 1), (1.0, 6)])
def test_max_features_limits_each_tree(kind, max_features, count):
    forest = grow_forest(ROWS, ForestSettings(kind, trees=30, max_features=max_features))
    features_per_tree = [
        set(forest.splits.features[forest.topology.is_split & (forest.topology.tree_index == tree)].flat)
        for tree in range(30)
    ]
    assert max(map(len, features_per_tree)) == count
    assert set.union(*features_per_tree) == set(range(6))


@pytest.mark.parametrize("bootstrap", [False, True])
def test_only_bootstrap_repeats_rows(bootstrap):
    row_indices = draw_subsamples(ROWS, ForestSettings(trees=10, bootstrap=bootstrap)).row_indices
    assert {len(set(tree)) < 256 for tree in row_indices} == {bootstrap}


@for_each_kind
def test_seed_determines_forest(kind):
    first, repeated, other = (
        grow_forest(ROWS, ForestSettings(kind, 5, seed=seed)).score(ROWS) for seed in (1, 1, 2)
    )
    assert (first == repeated).all()
    assert (first != other).any()


@for_each_kind
def test_settings_are_reusable_across_feature_counts(kind):
    settings = ForestSettings(kind, trees=5)
    before = msgspec.structs.astuple(settings)
    for width, rows in ((6, 400), (2, 30), (6, 400)):
        forest = grow_forest(ROWS[:rows, :width], settings)
        assert (len(forest.used_features), get_root_sample_counts(forest)) == (width, {min(rows, 256)})
    assert msgspec.structs.astuple(settings) == before


@for_each_kind
def test_max_depth_limits_growth(kind):
    assert grow_forest(ROWS, ForestSettings(kind, trees=5), max_depth=3).topology.depth.max() == 3


@for_each_kind
def test_zero_probability_rows_are_not_sampled(kind):
    rows = np.repeat([[0.0], [1], [2], [9]], 100, axis=0)
    forest = grow_forest(
        rows, ForestSettings(kind, trees=1, samples=64), probabilities=(rows[:, 0] < 2) / 200
    )
    assert forest.sample_count[forest.find_leaves(np.array([[0], [1]]))].sum() == 64


@for_each_kind
@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (0, {}, "at least 2 usable rows"),
        (1, {}, "at least 2 usable rows"),
        (400, {"trees": 0}, "--trees"),
        (400, {"trees": 10_001}, "limit of 10,000"),
        (400, {"samples": 401}, "the 400 present"),
        (400, {"samples": 1}, "--samples"),
        (400, {"samples": 0.001}, "--samples"),
        (400, {"samples": 0}, "--samples"),
        (400, {"samples": 1.5}, "--samples"),
        (400, {"samples": float("nan")}, "--samples"),
        (400, {"max_features": 7}, "the 6 present"),
        (400, {"max_features": -1}, "--max-features"),
        (400, {"seed": -1}, "--seed"),
    ],
)
def test_out_of_range_options_are_rejected(kind, row_count, options, message):
    with pytest.raises(TinyforestError, match=message):
        grow_forest(ROWS[:row_count], ForestSettings(kind, **options))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("unknown", {}, "choose standard, extended, pairwise"),
        ("standard", {"extension": 0}, "--extension .* --kind extended"),
        ("pairwise", {"extension": 1}, "--extension .* --kind extended"),
        ("standard", {"scale": False}, "--no-scale .* --kind extended"),
        ("pairwise", {"scale": False}, "--no-scale .* --kind extended"),
        ("standard", {"nearest": False}, "--no-nearest .* --kind pairwise"),
        ("extended", {"pool": 64}, "--pool .* --kind pairwise"),
        ("pairwise", {"pool": 64, "nearest": False}, "--pool requires nearest-neighbor leaves"),
        ("pairwise", {"pool": 1}, "--pool must be 2 or more, got 1"),
        ("extended", {"extension": -1}, "must be 0 to 5"),
        ("extended", {"extension": 6}, "must be 0 to 5"),
        ("extended", {"extension": 3, "max_features": 3}, "must be 0 to 2"),
    ],
)
def test_options_of_another_kind_are_rejected(kind, options, message):
    with pytest.raises(TinyforestError, match=message):
        grow_forest(ROWS, ForestSettings(kind, **options))


@for_each_kind
@pytest.mark.parametrize("rows", [ROWS[:, :5], np.hstack([ROWS, ROWS]), ROWS[0]])
def test_wrong_feature_count_is_rejected(kind, rows):
    with pytest.raises(TinyforestError, match="rows of 6 features"):
        grow_forest(ROWS, ForestSettings(kind, trees=2)).score(rows)


@for_each_kind
def test_empty_forest_is_rejected(kind):
    with pytest.raises(ValueError, match="needs a tree"):
        grow_forest(ROWS, ForestSettings(kind, trees=2)).take_trees([])
