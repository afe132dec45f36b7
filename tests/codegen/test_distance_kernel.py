"""The C of a distance term computes the reference integers for any input bits, within its estimated cost."""

import itertools
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.distance_models import attach_term, build_distance_model, generate_distance_models
from benchmarks.random_models import build_hyperplane_model, create_axis_model
from tests.codegen.support import (
    assert_matches_reference,
    create_test_rows,
    create_unbounded_ranges,
    write_library,
)
from tests.codegen.test_kernels import LANGUAGES, SANITIZERS, SCORE_PROGRAM, WARNINGS
from tests.support import require_compiler, require_program
from tinyforest.codegen.budget import Budget
from tinyforest.codegen.cost import MEASURED_CORES
from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.layouts.coding_table import CodingTable
from tinyforest.common.boards import CORES
from tinyforest.distance.coding import FeatureCoding
from tinyforest.distance.term import OUT_OF_RANGE_SCORE
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.distance_vectors import generate_feature_vectors

ASSEMBLY_VARIANTS = {
    "float2": {"exponent": (4, -9, 20), "center": 32_767, "trees": 1},
    "float3": {"exponent": (12, 0), "center": 8_000_000, "trees": 2},
    "short2": {"type_name": "int16", "exponent": (-1, 0, 9), "center": 900, "trees": 1},
    "short_multiplied": {"type_name": "int16", "exponent": (-7, -1, -4), "trees": 3},
    "short_narrow_limit": {"type_name": "int16", "exponent": (-8, 2), "min_limit": 15},
    "short3": {"type_name": "int16", "exponent": (5, 9), "center": 500_000, "has_gains": False},
    "long2": {"type_name": "int32", "exponent": (-19, -2, 3), "center": 900},
    "long3": {"type_name": "int32", "exponent": (-15, 0, 6), "center": 60_000, "trees": 1},
}
FORESTS = {
    "standard": lambda: create_axis_model(np.random.default_rng(1), "float", 5, 6, 4),
    "extended": lambda: build_hyperplane_model("float", trees=3, depth=3),
    "pairwise": lambda: build_hyperplane_model(kind="pairwise", trees=3, depth=2),
    "nearest": lambda: build_hyperplane_model("int32", kind="pairwise", trees=2, depth=2, leaf_points=4),
}


def create_random_model(seed):
    return next(generate_distance_models(np.random.default_rng(seed)))


def assert_exact_under_sanitizers(integer_model, optimize, directory):
    require_program("gcc", "gcc")
    write_library(integer_model, directory, optimize)
    (directory / "main.c").write_text(SCORE_PROGRAM)
    subprocess.run(
        ["gcc", "-std=c99", *WARNINGS, *SANITIZERS, "main.c", "model.c"], cwd=directory, check=True
    )
    rows = create_test_rows(integer_model, 6000)
    stdout = subprocess.check_output([directory / "a.out"], input=rows.tobytes())
    raw = integer_model.compute_raw_scores(rows)
    np.testing.assert_array_equal(
        np.array(stdout.split(), int), np.c_[raw, raw > integer_model.threshold].ravel()
    )


@pytest.mark.parametrize("seed", range(16))
def test_random_terms_are_exact_under_sanitizers(seed, tmp_path):
    assert_exact_under_sanitizers(*create_random_model(seed), tmp_path)


@pytest.mark.parametrize(("kind", "optimize"), [*((kind, "size") for kind in FORESTS), ("standard", "speed")])
def test_term_beside_each_forest_kind_is_exact(kind, optimize, tmp_path):
    assert_exact_under_sanitizers(attach_term(FORESTS[kind](), np.random.default_rng(2)), optimize, tmp_path)


@pytest.mark.parametrize(("seed", "core"), list(zip(range(100, 114), itertools.cycle(MEASURED_CORES))))
def test_random_terms_are_exact_on_emulators_and_within_estimated_cost(seed, core, tmp_path):
    require_compiler(core)
    models = generate_distance_models(np.random.default_rng(seed))
    integer_model, optimize = next(each for each in models if len(each[0].ranges.names) <= 36)
    interface, rows = write_library(integer_model, tmp_path, optimize), create_test_rows(integer_model, 300)
    run, cost = (
        run_on_emulator(tmp_path, interface, core, rows),
        Budget(core, optimize).estimate_cost(integer_model),
    )
    assert_matches_reference(run.outputs, integer_model, rows)
    assert measure_linked_size(tmp_path, interface, core).flash <= cost.flash
    assert max(run.stack.values()) <= cost.stack
    assert run.cycles["score"].max() <= cost.cycles


@pytest.mark.parametrize("core", [None, "avr", "avr-mega", "cortex-m0"])
def test_term_compiles_without_warnings_as_c99_and_cpp11(core, tmp_path):
    require_compiler(core) if core else require_program("g++", "g++")
    compiler = [CORES[core].compiler, *CORES[core].flags] if core else ["gcc"]
    for seed in range(12):
        integer_model, optimize = create_random_model(seed)
        write_library(integer_model, tmp_path, optimize, f"m{seed}")
    for language in LANGUAGES:
        subprocess.run(
            [*compiler, *language, *WARNINGS, "-Os", "-fsyntax-only", *tmp_path.glob("*.c")], check=True
        )


@pytest.mark.parametrize("flags", [(), ("-DMODEL_PORTABLE",), ("-O0",)], ids=["assembly", "portable", "O0"])
@pytest.mark.parametrize("variant", ASSEMBLY_VARIANTS)
def test_each_assembly_variant_is_exact_on_avr(variant, flags, tmp_path):
    require_compiler("avr")
    integer_model, _ = build_distance_model(**ASSEMBLY_VARIANTS[variant], columns=4, terms=4, seed=3)
    interface, rows = write_library(integer_model, tmp_path), create_test_rows(integer_model)
    assert_matches_reference(
        run_on_emulator(tmp_path, interface, "avr", rows, flags).outputs, integer_model, rows
    )


@pytest.mark.parametrize("core", ["avr", "cortex-m4"])
def test_term_is_exact_at_o2(core, tmp_path):
    require_compiler(core)
    integer_model, _ = build_distance_model("int16", columns=5, bounded=1, trees=3, seed=4)
    interface, rows = write_library(integer_model, tmp_path), create_test_rows(integer_model, 400)
    assert_matches_reference(
        run_on_emulator(tmp_path, interface, core, rows, ["-O2"]).outputs, integer_model, rows
    )


def test_assembly_handles_over_255_features_and_two_byte_offsets(tmp_path):
    require_compiler("avr-mega")
    integer_model, _ = build_distance_model(columns=260, dimensions=3, center=40_000, seed=1)
    interface, rows = write_library(integer_model, tmp_path), create_test_rows(integer_model, 60)
    assert_matches_reference(
        run_on_emulator(tmp_path, interface, "avr-mega", rows).outputs, integer_model, rows
    )


@pytest.mark.parametrize("level", ["-O0", "-O1", "-O2", "-O3"])
@pytest.mark.parametrize("compiler", [("avr-gcc",), ("clang", "--target=avr")], ids=["gcc", "clang"])
def test_assembly_compiles_at_each_optimization_level(compiler, level, tmp_path):
    require_compiler("avr")
    require_program(compiler[0], compiler[0])
    for name, options in ASSEMBLY_VARIANTS.items():
        write_library(build_distance_model(**options, seed=3)[0], tmp_path, name=name)
    command = [*compiler, "-mmcu=atmega328p", level, "-c", *tmp_path.glob("*.c")]
    subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.parametrize("kind", FORESTS)
def test_term_beside_each_forest_kind_links_within_estimated_flash(kind, tmp_path):
    require_compiler("avr")
    integer_model = attach_term(FORESTS[kind](), np.random.default_rng(2))
    interface, rows = write_library(integer_model, tmp_path), create_test_rows(integer_model, 100)
    assert (
        measure_linked_size(tmp_path, interface, "avr").flash
        <= Budget("avr").estimate_cost(integer_model).flash
    )
    assert_matches_reference(run_on_emulator(tmp_path, interface, "avr", rows).outputs, integer_model, rows)


@pytest.mark.parametrize("core", ["avr", "avr-tiny", "cortex-m0", "rv32"])
@pytest.mark.parametrize("level", ["-O0", "-Os", "-O3"])
def test_term_needs_no_c_library(core, level, tmp_path):
    require_compiler(core)
    write_library(build_distance_model(columns=20, bounded=1, trees=2, seed=1)[0], tmp_path)
    command = [CORES[core].compiler, *CORES[core].flags, level, "-nostdlib", "model.c", "-lgcc"]
    subprocess.run([*command, "-Wl,--entry=model_score"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("offset", [-(1 << 29), -30_000, 0, 30_000, 1 << 29])
@pytest.mark.parametrize("trees", [0, 2])
def test_score_is_clamped_at_any_offset(trees, offset, tmp_path):
    integer_model, optimize = build_distance_model(columns=3, trees=trees, seed=1)
    integer_model = replace(
        integer_model, distance=integer_model.distance.replace(offset=offset), threshold=9000
    )
    assert_exact_under_sanitizers(integer_model, optimize, tmp_path)


@pytest.mark.parametrize("type_name", ["int16", "int32", "float"])
def test_vectors_reach_every_prototype_limit_and_scale_end(type_name):
    integer_model, _ = build_distance_model(type_name, exponent=0, center=300, terms=1, prototypes=30, seed=5)
    term = integer_model.distance.replace(term_weights=np.full((8, 1), 100))
    integer_model, coding = replace(integer_model, distance=term), term.coding
    rows = generate_feature_vectors(integer_model)
    codes, raw = coding.encode(rows), integer_model.compute_raw_scores(rows)
    nearest = term.compute_prototype_distances(term.whiten(codes[raw < OUT_OF_RANGE_SCORE])).argmin(axis=1)
    assert set(nearest) == set(range(30))
    for expected in (coding.low - 1, coding.low, coding.high, coding.high + 1):
        assert (codes == expected).any(axis=0).all()
    for bound in (integer_model.ranges.low, integer_model.ranges.high):
        assert (rows[raw < 65535] == bound).any(axis=0).all()
    assert len(set(raw[raw >= OUT_OF_RANGE_SCORE])) > 30


def test_tables_take_the_documented_bytes():
    integer_model, _ = build_distance_model(columns=7, terms=2, prototypes=11)
    assert create_layout(integer_model, "size").table_bytes == 7 * 5 + 7 * 2 * 2 + 11 * (7 + 1)
    without_gains, _ = build_distance_model(columns=7, terms=1, prototypes=11, has_gains=False)
    assert create_layout(without_gains, "size").table_bytes == 7 * 5 + 7 * 2 + 11 * 7
    stumps, _ = build_distance_model(columns=7, dimensions=0, trees=9, depth=1)
    assert create_layout(stumps, "size").table_bytes == 7 * 5 + 9 * (1 + 3) + 1


@pytest.mark.parametrize(
    "size", [{"prototypes": 40}, {"dimensions": 0, "trees": 30, "tree_gain": 9}], ids=["search", "trees"]
)
def test_verdict_exits_early_and_matches_score_at_every_threshold(size, tmp_path):
    require_compiler("avr")
    integer_model, _ = build_distance_model(columns=4, seed=1, **size)
    rows = create_test_rows(integer_model, 150)
    scores = np.unique(integer_model.compute_raw_scores(rows))
    for threshold in (0, scores[9] - 1, scores[9], 60_000):
        integer_model = replace(integer_model, threshold=int(threshold))
        run = run_on_emulator(tmp_path, write_library(integer_model, tmp_path), "avr", rows)
        assert_matches_reference(run.outputs, integer_model, rows)
    assert run.cycles["is_anomaly"].mean() < 0.4 * run.cycles["score"].mean()


@pytest.mark.parametrize(
    ("center", "deviation", "expected_bytes", "max_step"),
    [
        (3.3, 0, 2, 3.3 / 16_000),
        (101_325, 0, 3, 1),
        (1000, 1, 2, 1 / 16),
        (101_325, 20, 3, 20 / 32),
        (1e9, 1, 4, 1),
    ],
)
def test_fitted_centers_take_the_fewest_bytes_that_resolve_the_feature(
    center, deviation, expected_bytes, max_step
):
    values = np.array([[center], [center - 5 * deviation], [center + 5 * deviation], [deviation]], float)
    coding = FeatureCoding.fit(*values)
    assert CodingTable(coding, create_unbounded_ranges("float")).center_bytes == expected_bytes
    assert 2.0 ** -coding.exponents[0] <= max_step
