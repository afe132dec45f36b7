import gc
import platform
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tinyforest
from tests.support import ENVIRONMENT, generate_sensor_rows, require_program, run_cli, write_csv
from tests.toolchain.models import (
    DISTANCE_VARIANTS,
    append_random_bit_rows,
    create_distance_model,
    train_integer_model,
)
from tinyforest.common.arrays import NUMBER_TYPES
from tinyforest.common.errors import TinyforestError
from tinyforest.distance.coding import FeatureCoding
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.kinds import FOREST_KINDS, grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.inference.native import library, scoring
from tinyforest.quantization.quantize import quantize_forest

FORESTS = {
    "default": (5, {}),
    "one column with many lanes": (1, {"trees": 30}),
    "wide": (300, {"trees": 20}),
    "traversed": (3, {"trees": 3, "samples": 20_000}),
    "stumps": (2, {"trees": 300, "samples": 2}),
    "sparse hyperplanes": (9, {"trees": 9, "kind": "extended", "extension": 1}),
    "dense hyperplanes": (37, {"trees": 9, "kind": "extended"}),
    "unscaled hyperplanes": (6, {"trees": 9, "kind": "extended", "scale": False}),
    "nearest neighbors": (2, {"trees": 9, "kind": "pairwise"}),
    "nearest neighbors in many columns": (40, {"trees": 5, "kind": "pairwise"}),
    "pairwise with constant leaves": (5, {"trees": 9, "kind": "pairwise", "nearest": False}),
}


@pytest.fixture(autouse=True)
def _require_host_compiler():
    require_program("cc", "gcc")


def assert_every_build_agrees(integer_model, rows):
    scorer_type, expected = scoring.SCORER_TYPES[type(integer_model)], integer_model.compute_raw_scores(rows)
    for flags in library.list_supported_flags():
        native_scorer = scorer_type(integer_model, library.build_library(scorer_type.library_name, flags))
        assert np.array_equal(native_scorer.compute_raw_scores(rows), expected), flags
        if scorer_type.library_name == "axis":
            assert np.array_equal(
                native_scorer.compute_tree_values(rows), integer_model.compute_tree_values(rows)
            ), flags


@pytest.mark.parametrize("type_name", NUMBER_TYPES)
@pytest.mark.parametrize("forest", FORESTS)
def test_every_build_matches_reference(forest, type_name):
    column_count, settings = FORESTS[forest]
    for has_ranges in (True, False):
        integer_model, rows = train_integer_model(type_name, column_count, has_ranges, **settings)
        assert_every_build_agrees(integer_model, append_random_bit_rows(rows))


def assert_every_distance_build_agrees(integer_model, rows):
    expected = integer_model.compute_raw_scores(rows)
    assert np.array_equal(scoring.compute_raw_scores(integer_model, rows), expected)
    for flags in [*library.list_supported_flags(), ("-U__SSE2__",)]:  # the last is what Arm compiles
        scorer = scoring.DistanceScorer(
            integer_model, library.build_library("distance", flags), integer_model
        )
        assert np.array_equal(scorer.compute_raw_scores(rows), expected), flags
    return expected


@pytest.mark.parametrize("type_name", NUMBER_TYPES)
@pytest.mark.parametrize("variant", DISTANCE_VARIANTS)
def test_every_distance_build_matches_reference(variant, type_name):
    integer_model, rows = create_distance_model(type_name, **DISTANCE_VARIANTS[variant])
    raw = assert_every_distance_build_agrees(integer_model, append_random_bit_rows(rows)[::-1])
    assert len(np.unique(raw[raw < 57344])) > 20 and len(np.unique(raw[raw >= 57344])) > 5 and 65535 in raw


@pytest.mark.parametrize("type_name", NUMBER_TYPES)
def test_values_at_code_limits_match_reference(type_name):
    integer_model, _ = create_distance_model(type_name, 1, 1)
    coding, number_type = integer_model.distance.coding, integer_model.ranges.number_type
    codes = np.array([-32767, coding.low[0], 0, coding.high[0] + 1, 32768])
    keys = coding.find_first_keys(number_type, np.zeros(5, int), codes)
    adjacent = number_type.from_keys(
        np.add.outer([*keys, *integer_model.ranges.low_keys], [-1, 0, 1]).ravel()
    )
    special = number_type.cast(np.array([-0.0, 1e-45, np.nan, np.inf, -np.inf]))
    assert_every_distance_build_agrees(integer_model, np.concatenate([adjacent, special])[:, None])


@pytest.mark.parametrize("dimension_count", [1, 41])
def test_distance_saturates_at_24_bits(dimension_count):
    integer_model, _ = create_distance_model("float", 1, dimension_count)
    limit = np.array([4064])
    term = integer_model.distance.replace(
        coding=FeatureCoding(np.array([0]), np.array([0]), -limit, limit),
        term_weights=np.full((dimension_count, 3), 127),
        gains=np.array([64, *[255] * 8]),
    )
    rows = np.arange(-4064, 4065, dtype=np.float32)[:, None]
    raw = assert_every_distance_build_agrees(replace(integer_model, distance=term), rows)
    assert raw.max() == term.offset + 8 * (24 * 256 - 1)


@pytest.mark.parametrize("type_name", NUMBER_TYPES)
def test_values_at_thresholds_and_type_limits_match_reference(type_name):
    integer_model, _ = train_integer_model(type_name, 1, False, trees=12)
    number_type, forest = integer_model.schema.ranges.number_type, integer_model.forest
    threshold = forest.splits.threshold.copy()
    threshold[forest.topology.roots[:6]] = [
        -1e300,
        number_type.min_value,
        0,
        1e-45,
        number_type.max_value,
        1e300,
    ]
    integer_model = quantize_forest(
        forest.replace(splits=forest.splits.replace(threshold=threshold)), integer_model.schema
    )
    adjacent = number_type.from_keys((integer_model.threshold_keys[:, None] + [-1, 0, 1]).ravel())
    special = number_type.cast(np.array([-0.0, np.nan, np.inf, -np.inf]))
    assert_every_build_agrees(integer_model, np.concatenate([adjacent, special])[:, None])


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_trees_of_identical_rows_match_reference(kind):
    forest = grow_forest(np.ones((9, 2), np.float32), ForestSettings(kind, trees=3))
    integer_model = quantize_forest(forest, FeatureSchema.from_ranges(ValidRanges.unbounded(("a", "b"))))
    assert_every_build_agrees(integer_model, np.array([[1, 1], [2, np.nan]], np.float32))


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_any_array_layout_dtype_and_length_matches_reference(kind):
    integer_model, rows = train_integer_model(kind=kind, trees=9)
    unaligned = np.frombuffer(b"\0" + rows.tobytes(), np.float32, offset=1).reshape(rows.shape)
    views = [
        np.asfortranarray(rows),
        rows[::-3, ::-1],
        unaligned,
        rows.astype(">f4"),
        rows.astype(np.float64),
    ]
    for view in [*views, rows[:0], rows[:1], rows[:256], rows[:257]]:
        assert np.array_equal(
            scoring.compute_raw_scores(integer_model, view),
            integer_model.compute_raw_scores(view.astype(np.float32)),
        )


@pytest.mark.parametrize("threads", ["1", "3"])
def test_thread_count_does_not_change_scores(threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    integer_model, rows = train_integer_model()
    assert np.array_equal(
        scoring.compute_raw_scores(integer_model, np.tile(rows, (99, 1))),
        np.tile(integer_model.compute_raw_scores(rows), 99),
    )


@pytest.mark.parametrize("settings", [{}, {"kind": "extended", "extension": 1}])
def test_only_computed_window_features_are_range_checked(settings):
    readings = np.random.default_rng(0).normal(size=(2000, 3))
    detector = tinyforest.train(readings, window=16, trees=1, samples=4, select="none", **settings)
    integer_model = detector.integer_model
    rows = append_random_bit_rows(
        integer_model.schema.ranges.number_type.cast(detector.category_model.reservoir.values)
    )
    assert (integer_model.find_out_of_range(rows) != integer_model.schema.ranges.find_violations(rows)).any()
    assert_every_build_agrees(integer_model, rows)


def test_wrong_feature_count_is_rejected():
    integer_model, rows = train_integer_model()
    with pytest.raises(TinyforestError, match="4 features"):
        scoring.compute_raw_scores(integer_model, rows[:, :3])


@pytest.mark.parametrize("create_model", [train_integer_model, create_distance_model])
@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_scorer_cache_does_not_keep_model_alive(kind, create_model):
    integer_model, rows = create_model(kind=kind, trees=2)
    scoring.compute_raw_scores(integer_model, rows)
    reference = weakref.ref(integer_model)
    del integer_model
    gc.collect()
    assert reference() is None


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads /proc/cpuinfo")
def test_detected_simd_features_match_the_kernel():
    cpu_flags = Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
    expected = [f"-m{name}" for name in ("avx2", "avx512bw") if name in cpu_flags]
    portable, *simd = library.list_supported_flags()
    assert (portable, [flags[0] for flags in simd]) == ((), expected)


def score_in_subprocess(cache_directory, prelude="", **environment):
    """Check the NumPy fallback in a process with an empty build cache, and return its stderr."""
    script = f"""{prelude}
from tests.toolchain.models import train_integer_model
from tinyforest.inference.native import library, scoring
model, rows = train_integer_model()
assert (scoring.compute_raw_scores(model, rows) == model.compute_raw_scores(rows)).all()
assert library.load_fastest_library("axis") is None
"""
    environment |= {"XDG_CACHE_HOME": str(cache_directory), "HOME": str(cache_directory)}
    command = [sys.executable, "-c", script]
    result = subprocess.run(
        command, env=ENVIRONMENT | environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_compile_failure_is_reported_once_and_numpy_scores(tmp_path):
    stderr = score_in_subprocess(tmp_path, CC="cc -include absent_header.h")
    assert stderr.count("cannot build the native axis scorer") == 1
    assert "absent_header.h" in stderr


def test_command_line_prints_compile_failure_as_one_line(tmp_path):
    rows, _ = generate_sensor_rows(200)
    tinyforest.train(rows, trees=3, select="none").save(tmp_path / "model.json")
    cache = {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    environment = ENVIRONMENT | cache | {"CC": "cc -include absent_header.h"}
    log = write_csv(tmp_path / "log.csv", rows)
    result = run_cli("score", tmp_path / "model.json", log, status=(0, 2), env=environment)
    (line,) = result.stderr.splitlines()
    assert line.startswith("warning: cannot build the native axis scorer") and "absent_header.h" in line
    assert len(result.stdout.splitlines()) == 201


def test_missing_compiler_falls_back_to_numpy_silently(tmp_path):
    hide_ziglang = "import sys; sys.modules['ziglang'] = None"
    assert score_in_subprocess(tmp_path, hide_ziglang, CC="", PATH=str(tmp_path)) == ""


def test_failed_simd_build_is_reported_and_portable_build_scores(monkeypatch):
    monkeypatch.setattr(library, "list_supported_flags", lambda: [(), ("-munknown-extension",)])
    with pytest.warns(RuntimeWarning, match="with -munknown-extension"):
        portable = library.load_fastest_library.__wrapped__("axis")
    integer_model, rows = train_integer_model(trees=3)
    scores = scoring.AxisScorer(integer_model, portable).compute_raw_scores(rows)
    assert np.array_equal(scores, integer_model.compute_raw_scores(rows))
