"""The contract of every forest kind, from growth to the integer model."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tests.quantization.support import VARIANTS, generate_sensor_data, quantize_with_ranges
from tinyforest.forest.forest import Forest
from tinyforest.forest.kinds import FOREST_KINDS, grow_forest
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.quantization.quantize import quantize_forest
from tinyforest.verification.tree_vectors import generate_tree_vectors

ROWS, FAULTS = generate_sensor_data()
ALL_ROWS, LABELS = np.vstack([ROWS, FAULTS]), np.arange(len(ROWS) + len(FAULTS)) >= len(ROWS)


@pytest.fixture(params=VARIANTS, scope="module")
def settings(request):
    return VARIANTS[request.param].replace(trees=30)


@pytest.fixture(scope="module")
def forest(settings):
    return grow_forest(ROWS, settings)


def test_faults_score_higher_and_integer_scores_track_float_scores(forest):
    scores, raw = forest.score(ALL_ROWS), quantize_with_ranges(forest, ALL_ROWS).compute_raw_scores(ALL_ROWS)
    assert roc_auc_score(LABELS, raw) > max(0.9, roc_auc_score(LABELS, scores) - 0.005)
    assert np.abs(raw / INVALID_SCORE - scores).mean() < 0.003


def test_min_score_bounds_all_scores(forest):
    for subset in (forest, forest.take_trees([4])):
        assert subset.score(ALL_ROWS).min() >= subset.min_score > 0


def test_training_rows_reach_the_leaves_that_counted_them(settings):
    rows = np.repeat(ROWS[:50], 4, axis=0)  # hyperplanes pass exactly through duplicates
    forest = grow_forest(rows, settings)
    is_leaf = ~forest.topology.is_split
    assert (
        np.bincount(forest.find_leaves(rows).ravel(), minlength=len(is_leaf)) == forest.sample_count * is_leaf
    ).all()
    assert (quantize_with_ranges(forest, rows).find_leaves(rows) == forest.find_leaves(rows)).mean() > 0.99


def test_tree_values_are_independent_of_other_trees(forest):
    values = quantize_with_ranges(forest, ALL_ROWS).compute_tree_values(ALL_ROWS)
    regrouped = Forest.concatenate([forest.take_trees([9, 2]), forest.take_trees([17])])
    assert (
        quantize_with_ranges(regrouped, ALL_ROWS).compute_tree_values(ALL_ROWS) == values[[9, 2, 17]]
    ).all()


def test_prune_preserves_values_of_shallower_leaves(forest):
    full, pruned = (
        quantize_with_ranges(forest, ALL_ROWS),
        quantize_with_ranges(forest.prune(forest.topology.depth == 4), ALL_ROWS),
    )
    is_unaffected = forest.topology.depth[full.find_leaves(ALL_ROWS)] <= 4
    assert pruned.forest.topology.depth.max() == 4
    assert is_unaffected.any()
    assert (
        pruned.compute_tree_values(ALL_ROWS)[is_unaffected]
        == full.compute_tree_values(ALL_ROWS)[is_unaffected]
    ).all()


def test_path_length_change_shifts_tree_values(forest):
    path_length = forest.path_length + (forest.topology.tree_index == 3) * 2
    change = quantize_with_ranges(forest.replace(path_length=path_length), ALL_ROWS).compute_tree_values(
        ALL_ROWS
    ) - quantize_with_ranges(forest, ALL_ROWS).compute_tree_values(ALL_ROWS)
    assert ((np.arange(30) == 3) * 2 * forest.leaf_scale == change.T).all()


def test_wider_ranges_preserve_in_range_scores(forest):
    assert (
        quantize_with_ranges(forest, ROWS).compute_raw_scores(ROWS)
        == quantize_with_ranges(forest, np.vstack([ROWS, ROWS * 3])).compute_raw_scores(ROWS)
    ).all()


def test_integer_readings_score_equally_in_every_input_type(settings):
    rows = np.random.default_rng(0).normal([0, 500, -9000], [2, 30, 900], (400, 3)).round()
    integer_model = quantize_with_ranges(grow_forest(rows, settings), rows)
    assert integer_model.schema.ranges.type_name == "int16"
    for type_name in ("int32", "float"):
        retyped = quantize_forest(integer_model.forest, integer_model.schema.with_input_type(type_name))
        assert (
            retyped.compute_raw_scores(retyped.schema.ranges.number_type.cast(rows))
            == integer_model.compute_raw_scores(rows.astype(np.int16))
        ).all()


def test_tree_values_stay_within_bounds(forest):
    integer_model = quantize_with_ranges(forest, ALL_ROWS)
    (minima, maxima), values = (
        integer_model.tree_value_bounds,
        integer_model.compute_tree_values(np.vstack([ALL_ROWS, generate_tree_vectors(integer_model)])).T,
    )
    assert ((minima <= values) & (values <= maxima)).all()


def test_invalid_readings_get_invalid_score(forest):
    rows = np.tile(ROWS[0], (4, 1))
    rows[:, 1] = [np.nan, np.inf, -np.inf, 1e6]
    assert (quantize_with_ranges(forest, ROWS).compute_raw_scores(rows) == INVALID_SCORE).all()


def test_tree_vectors_cover_reachable_leaves_without_training_rows(forest):
    integer_model = quantize_with_ranges(forest, ALL_ROWS)
    vectors = generate_tree_vectors(integer_model)
    assert (
        np.isin(
            np.unique(integer_model.find_leaves(ALL_ROWS)),
            integer_model.find_leaves(vectors[~integer_model.find_out_of_range(vectors).any(axis=1)]),
        ).mean()
        > 0.995
    )
    assert not set(map(bytes, ROWS)) & set(map(bytes, vectors))


def test_training_outlier_does_not_degrade_auroc(settings):
    with_outlier = ROWS.copy()
    with_outlier[5, 1] = 1e9
    assert (
        roc_auc_score(
            LABELS,
            quantize_with_ranges(grow_forest(with_outlier, settings), with_outlier).compute_raw_scores(
                ALL_ROWS
            ),
        )
        > 0.9
    )


def test_nine_decade_column_keeps_float_auroc(settings):
    rows = ALL_ROWS.copy()
    rows[:, 0] = 10 ** np.random.default_rng(0).uniform(-4, 5, len(rows))
    forest = grow_forest(rows[~LABELS], settings)
    assert (
        roc_auc_score(LABELS, quantize_with_ranges(forest, rows).compute_raw_scores(rows))
        > roc_auc_score(LABELS, forest.score(rows)) - 0.005
    )


@pytest.mark.parametrize(
    "rows",
    [ROWS[:, :1], ROWS[:, :2], ROWS * [1, 0, 1, 0], ROWS[:3], ROWS[:2]],
    ids=["one column", "two columns", "constant columns", "three rows", "two rows"],
)
@pytest.mark.parametrize("bootstrap", [False, True])
def test_small_inputs_track_float_scores(settings, rows, bootstrap):
    rows = rows.astype(np.float32)
    forest = grow_forest(rows, settings.replace(bootstrap=bootstrap, extension=settings.extension and 0))
    assert (
        np.abs(
            quantize_with_ranges(forest, rows).compute_raw_scores(rows) / INVALID_SCORE - forest.score(rows)
        ).mean()
        < 0.02
    )


def test_constant_training_data_accepts_only_that_row(settings):
    rows = np.tile(ROWS[0], (50, 1))
    raw = quantize_with_ranges(grow_forest(rows, settings), rows).compute_raw_scores(ROWS[:2])
    assert raw[0] <= 32768 and raw[1] == INVALID_SCORE


def test_empty_input_gives_empty_scores(forest):
    assert (
        forest.score(ROWS[:0]).shape
        == quantize_with_ranges(forest, ROWS).compute_raw_scores(ROWS[:0]).shape
        == (0,)
    )


def test_mismatched_kind_is_rejected(forest):
    for kind in {*FOREST_KINDS, "unknown"} - {forest.kind}:
        with pytest.raises(ValueError, match="not of kind"):
            forest.replace(kind=kind)


@pytest.mark.parametrize("kind", ["extended", "pairwise"])
def test_concatenate_rejects_different_bounding_boxes(kind):
    with pytest.raises(ValueError, match="different rows"):
        Forest.concatenate([grow_forest(rows, VARIANTS[kind].replace(trees=1)) for rows in (ROWS, ALL_ROWS)])
