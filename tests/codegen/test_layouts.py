"""The bytes of the size layout, threshold snapping, the score table and the test vectors."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.random_models import create_axis_model
from tests.codegen.support import build_axis_model, create_unbounded_ranges
from tests.support import load_odds
from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.layouts.range_table import RangeTable
from tinyforest.data.sample import Extrema
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.quantization.quantize import quantize_forest
from tinyforest.verification.tree_vectors import generate_tree_vectors

RNG = np.random.default_rng(0)
NOISE = RNG.standard_normal((2000, 3))
IS_FAULT = np.arange(len(NOISE)) < 60
NOISE[IS_FAULT, RNG.integers(3, size=IS_FAULT.sum())] = RNG.choice([-3.2, 3.2], IS_FAULT.sum())
DATASETS = {
    "mixed units": NOISE * [1e-4, 1, 10] + [0.002, 40, 101325],
    "all below one": 0.5 + NOISE / 1000,
    "nine decades": 10 ** (1.3 * NOISE),
    "one extreme outlier": np.vstack([NOISE[:-1] + 500, [1e9, 500, 500]]),
    "zero or narrow peak": np.where(np.arange(len(NOISE))[:, None] % 10 == 9, 0, 101325 + NOISE),
    "large integers": np.rint(NOISE * [20, 1e7, 3] + [101325, 0, 2e9]),
}


def train_snapped_model(values):
    """Return the float forest, its integer model with snapped thresholds, and the rows in the input type."""
    ranges = ValidRanges.fit(tuple(map(str, range(values.shape[1]))), Extrema.from_rows(values))
    rows, schema = ranges.number_type.cast(values), FeatureSchema.from_ranges(ranges)
    forest = grow_forest(rows, ForestSettings())
    return forest, quantize_forest(quantize_forest(forest, schema).snap_thresholds(rows), schema), rows


def test_stream_matches_documented_example():
    tree = (1, 300, (0, -2, 30, 70), (0, 5, (1, 400, 90, 90), (1, 1000, 50, 40)))
    (stream,) = create_layout(build_axis_model([tree], create_unbounded_ranges("int16", 2)), "size").arrays
    assert stream == [bytes.fromhex("12  01 2c01 05  c0 feff 00 28  80 0500 3c  c1 e803 14 0a")]


@pytest.mark.parametrize(
    ("type_name", "thresholds", "form", "bits"),
    [
        ("int16", np.arange(200), "direct", 8),
        ("int16", np.arange(200) * 7, "direct", 16),
        ("int16", np.arange(200) + 5000, "scaled", 8),
        ("int32", np.arange(200) * 7 + 101325, "scaled", 16),
        ("int32", np.arange(200) * 100_001, "direct", 32),
        ("float", np.arange(1, 200) * 0.5, "upper", 16),
        ("float", np.arange(1, 200) * 0.1, "direct", 32),
    ],
)
def test_thresholds_use_smallest_exact_encoding(type_name, thresholds, form, bits):
    trees = [(0, threshold, 10, 20) for threshold in thresholds]
    encoding = create_layout(build_axis_model(trees, create_unbounded_ranges(type_name)), "size").encoding
    assert (encoding.form, encoding.bits) == (form, bits)


def test_one_exact_bound_does_not_widen_other_range_entries():
    ranges = create_unbounded_ranges("float", 100).replace(low=np.zeros(100), high=np.ones(100))
    assert RangeTable(ranges).table_bytes == 400
    assert RangeTable(ranges.replace(high=np.r_[np.float32(0.1), np.ones(99)])).table_bytes == 406


@pytest.mark.parametrize("dataset", DATASETS)
def test_snapping_preserves_detection(dataset):
    forest, integer_model, rows = train_snapped_model(DATASETS[dataset])
    float_scores, snapped_scores = forest.score(rows), -integer_model.compute_sums(rows)
    assert np.corrcoef(float_scores, snapped_scores)[0, 1] > 0.98
    assert roc_auc_score(IS_FAULT, snapped_scores) > roc_auc_score(IS_FAULT, float_scores) - 0.01
    assert create_layout(integer_model, "size").encoding.bits == (
        32 if dataset == "zero or narrow peak" else 16
    )


@pytest.mark.parametrize("name", ["shuttle", "mammography", "cover", "mnist"])
def test_tables_use_at_most_four_and_a_half_bytes_per_split(name):
    _, integer_model, _ = train_snapped_model(load_odds(name)[0][:5000])
    assert create_layout(integer_model, "size").table_bytes <= 4.5 * integer_model.forest.split_count


@pytest.mark.parametrize("seed", range(8))
def test_score_table_is_monotonic_and_matches_formula(seed):
    integer_model = create_axis_model(np.random.default_rng(seed), column_count=3)
    forest, sums = integer_model.forest, np.arange(integer_model.max_sum + 1)
    raw = integer_model.score_table.interpolate(sums)
    mean_lengths = (sums + integer_model.min_total) / forest.tree_count / forest.leaf_scale
    assert (np.diff(raw) <= 0).all()
    assert np.abs(raw / 65535 - 2 ** (-mean_lengths / forest.normaliser)).max() < 5e-4


@pytest.mark.parametrize("type_name", ["int16", "int32", "float"])
def test_vectors_cover_every_leaf_and_both_sides_of_every_threshold_and_bound(type_name):
    ranges = ValidRanges.fit(("a", "b", "c"), Extrema.from_rows(NOISE * 2000), type_name)
    forest = grow_forest(ranges.number_type.cast(NOISE * 2000), ForestSettings(trees=9))
    integer_model = quantize_forest(forest, FeatureSchema.from_ranges(ranges))
    vectors, is_split = generate_tree_vectors(integer_model), forest.topology.is_split
    valid_vectors = vectors[~integer_model.find_out_of_range(vectors).any(axis=1)]
    assert set(integer_model.find_leaves(valid_vectors).ravel()) == set(np.flatnonzero(~is_split))
    for column, keys in enumerate(ranges.number_type.to_keys(vectors).T):
        thresholds = integer_model.threshold_keys[is_split & (integer_model.splits.feature == column)]
        boundaries = np.r_[thresholds, ranges.low_keys[column], ranges.high_keys[column] + 1]
        assert np.isin([boundaries, boundaries - 1], keys).all()
