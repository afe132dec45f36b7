"""The ONNX export, run by onnxruntime against the NumPy reference."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx.reference
import pytest

import tinyforest
from tests.codegen.support import quantize_unbounded
from tests.support import get_public_data_path, load_odds
from tests.toolchain.models import (
    DISTANCE_VARIANTS,
    append_random_bit_rows,
    create_distance_model,
    train_integer_model,
)
from tinyforest.common.arrays import NUMBER_TYPES
from tinyforest.common.errors import TinyforestError
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.interop.onnx import serialize_onnx
from tinyforest.interop.spark import read_spark
from tinyforest.verification.tree_vectors import generate_tree_vectors

FORESTS = {
    "standard": {},
    "extended": {"kind": "extended"},
    "sparse": {"kind": "extended", "extension": 1},
    "unscaled": {"kind": "extended", "scale": False},
}


def run_onnx(integer_model, rows):
    """Return the outputs score, raw and anomaly."""
    serialized = serialize_onnx(integer_model)
    onnx.checker.check_model(serialized, full_check=True)
    onnxruntime = pytest.importorskip(
        "onnxruntime", reason="needs onnxruntime, which has no Python 3.15 build"
    )
    session = onnxruntime.InferenceSession(serialized)
    dtype = np.float64 if "double" in session.get_inputs()[0].type else np.float32
    return session.run(["score", "raw", "anomaly"], {"readings": rows.astype(dtype)})


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("type_name", NUMBER_TYPES)
@pytest.mark.parametrize("forest", FORESTS)
def test_onnxruntime_matches_reference_scores_and_verdicts(forest, type_name, has_ranges):
    integer_model, rows = train_integer_model(type_name, has_ranges=has_ranges, trees=8, **FORESTS[forest])
    integer_model = replace(integer_model, threshold=int(np.median(integer_model.compute_raw_scores(rows))))
    rows = np.vstack([append_random_bit_rows(rows), generate_tree_vectors(integer_model)])
    score, raw, anomaly = run_onnx(integer_model, rows)
    assert np.array_equal(raw, integer_model.compute_raw_scores(rows))
    assert np.array_equal(anomaly, raw > integer_model.threshold) and 0 < anomaly.mean() < 1
    assert np.allclose(score, raw / 65535)


@pytest.mark.parametrize("type_name", NUMBER_TYPES)
@pytest.mark.parametrize("variant", [name for name in DISTANCE_VARIANTS if name != "pairwise"])
def test_onnxruntime_matches_reference_with_distance_term(variant, type_name):
    integer_model, rows = create_distance_model(type_name, **DISTANCE_VARIANTS[variant])
    rows = np.vstack([append_random_bit_rows(rows), rows * 3, rows * 30])
    assert np.array_equal(run_onnx(integer_model, rows)[1], integer_model.compute_raw_scores(rows))
    assert run_onnx(integer_model, rows[:0])[1].shape == (0,)


@pytest.mark.parametrize("create_model", [train_integer_model, create_distance_model])
def test_onnx_reference_evaluator_matches_reference(create_model):
    integer_model, rows = create_model(trees=3)
    evaluator = onnx.reference.ReferenceEvaluator(serialize_onnx(integer_model))
    (raw,) = evaluator.run(["raw"], {"readings": rows[-100:]})
    assert np.array_equal(raw, integer_model.compute_raw_scores(rows[-100:]))


@pytest.mark.parametrize("forest", FORESTS)
def test_integer_inputs_are_rounded_like_the_c_setter(forest):
    integer_model, rows = train_integer_model("int16", trees=8, **FORESTS[forest])
    rows = rows + np.random.default_rng(0).choice([-0.75, -0.5, 0.25, 0.5], rows.shape)
    expected = integer_model.compute_raw_scores(NUMBER_TYPES["int16"].cast(rows))
    assert np.array_equal(run_onnx(integer_model, rows)[1], expected)


@pytest.mark.parametrize("type_name", NUMBER_TYPES)
def test_nan_and_infinity_are_invalid_with_unbounded_ranges(type_name):
    integer_model, _ = train_integer_model(type_name, 1, has_ranges=False, trees=2)
    assert run_onnx(integer_model, np.array([[np.nan], [np.inf], [-np.inf]]))[1].tolist() == [65535] * 3


@pytest.mark.parametrize("kind", ["standard", "extended"])
@pytest.mark.parametrize("row_count", [0, 1])
def test_single_leaf_trees_score_zero_or_one_rows(kind, row_count):
    rows = np.ones((9, 2), np.float32)
    integer_model = quantize_unbounded(grow_forest(rows, ForestSettings(kind, trees=3)))
    expected = integer_model.compute_raw_scores(rows)[:row_count]
    assert np.array_equal(run_onnx(integer_model, rows[:row_count])[1], expected)


def test_extended_spark_model_matches_reference():
    integer_model = quantize_unbounded(read_spark(get_public_data_path("spark-models", "extended")).forest)
    rows = load_odds("mammography")[0][::9]
    assert np.array_equal(run_onnx(integer_model, rows)[1], integer_model.compute_raw_scores(rows))


def test_file_is_deterministic_and_lists_column_names():
    first, second = (serialize_onnx(train_integer_model(trees=2)[0]) for _ in range(2))
    assert first == second
    metadata = {entry.key: entry.value for entry in onnx.load_from_string(first).metadata_props}
    assert json.loads(metadata["columns"]) == ["x0", "x1", "x2", "x3"]


def test_pairwise_forest_is_rejected():
    with pytest.raises(TinyforestError, match="pairwise"):
        serialize_onnx(train_integer_model(kind="pairwise", trees=2)[0])


def test_export_overwrites_only_an_earlier_export(tmp_path):
    detector = tinyforest.train(np.random.default_rng(0).normal(size=(100, 2)), trees=3)
    path = tmp_path / "detector.onnx"
    for _ in range(2):
        detector.export_onnx(path)
        assert path.read_bytes() == serialize_onnx(detector.integer_model)
    path.write_text("user data")
    with pytest.raises(TinyforestError, match="exists"):
        detector.export_onnx(path)
    assert path.read_text() == "user data"
