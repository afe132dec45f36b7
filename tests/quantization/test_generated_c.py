"""The generated C of every forest kind matches the reference and stays within its estimated cost."""

import subprocess

import numpy as np
import pytest

from tests.codegen.support import quantize_unbounded, run_on_host
from tests.quantization.support import (
    VARIANTS,
    generate_sensor_data,
    quantize_with_ranges,
)
from tests.support import WARNING_FLAGS, assert_flash_is_bounded, require_compiler
from tinyforest.codegen.budget import Budget
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.common.boards import CORES
from tinyforest.common.errors import TinyforestError
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.quantization.quantize import quantize_forest
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.tree_vectors import generate_tree_vectors

ROWS, FAULTS = generate_sensor_data()
TRAP_FLAGS = ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
TYPES = ("int16", "int32", "float")


def create_sensor_model(variant, type_name):
    rows = ROWS if type_name == "float" else ((ROWS - ROWS[0]) * [1e5, 100, 30, 1]).round()
    rows = rows * 1000 + 1e9 if type_name == "int32" else rows
    return quantize_with_ranges(
        grow_forest(rows, VARIANTS[variant].replace(trees=5, samples=40)), rows, type_name
    )


def write_library(integer_model, directory, optimize="size"):
    """Return the model with its threshold at the median score, its interface, and test rows."""
    rng, number_type, vectors = (
        np.random.default_rng(0),
        integer_model.ranges.number_type,
        generate_tree_vectors(integer_model),
    )
    noise = np.frombuffer(rng.bytes(vectors[:1].nbytes * 50), number_type.dtype).reshape(50, -1)
    rows = np.vstack([rng.permutation(vectors)[:1500], noise])
    raw = integer_model.compute_raw_scores(rows)
    integer_model = quantize_forest(
        integer_model.forest, integer_model.schema, int(np.median(raw[raw < 65535]))
    )
    for name, text in render_library(integer_model, "k", "hash", optimize).items():
        (directory / name).write_text(text, encoding="utf-8")
    return integer_model, LibraryInterface.from_model(integer_model, "k"), rows


def assert_matches_reference(outputs, integer_model, rows):
    raw = integer_model.compute_raw_scores(rows)
    assert (outputs.raw == raw).all()
    assert (outputs.anomaly == (raw > integer_model.threshold)).all()


def assert_exact_within_cost(core, integer_model, directory, optimize="size", flags=()):
    require_compiler(core)
    integer_model, interface, rows = write_library(integer_model, directory, optimize)
    run, cost = (
        run_on_emulator(directory, interface, core, rows[-300:], flags),
        Budget(core, optimize).estimate_cost(integer_model),
    )
    assert_matches_reference(run.outputs, integer_model, rows[-300:])
    if not flags:
        linked = measure_linked_size(directory, interface, core)
        margin = 0.15 if integer_model.forest.kind != "standard" else 0.1 if optimize == "size" else 0.35
        # The compiler eliminates most of the code of a nearly constant model.
        is_degenerate = len(np.unique(integer_model.compute_tree_values(rows), axis=1).T) < 3
        assert_flash_is_bounded(cost.flash, linked.flash, 0.5 if is_degenerate else margin)
        assert linked.static_ram == 0
        assert max(run.stack.values()) <= cost.stack
        assert max(cycles.max() for cycles in run.cycles.values()) <= cost.cycles


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("type_name", "optimize"), [("int16", "size"), ("int32", "speed"), ("float", "size")]
)
def test_host_build_matches_reference(variant, type_name, optimize, tmp_path):
    integer_model, interface, rows = write_library(
        create_sensor_model(variant, type_name), tmp_path, optimize
    )
    assert_matches_reference(run_on_host(tmp_path, interface, rows, TRAP_FLAGS), integer_model, rows)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("core", "type_name", "optimize"),
    [
        ("avr", "float", "size"),
        ("avr", "int16", "speed"),
        ("avr-tiny", "int32", "size"),
        ("cortex-m0", "int32", "size"),
        ("cortex-m4", "float", "speed"),
        ("rv32", "int16", "size"),
    ],
)
def test_each_core_matches_reference_within_cost(variant, core, type_name, optimize, tmp_path):
    assert_exact_within_cost(core, create_sensor_model(variant, type_name), tmp_path, optimize)


def test_portable_avr_build_matches_reference(tmp_path):
    assert_exact_within_cost(
        "avr", create_sensor_model("pairwise", "float"), tmp_path, flags=["-DK_PORTABLE"]
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("type_name", TYPES)
def test_source_compiles_without_warnings_as_c99_and_cpp11(variant, type_name, tmp_path):
    write_library(create_sensor_model(variant, type_name), tmp_path)
    for core in ("avr", "cortex-m0"):
        require_compiler(core)
        for language in (["-std=c99"], ["-xc++", "-std=c++11"]):
            command = [
                CORES[core].compiler,
                *CORES[core].flags,
                *language,
                *WARNING_FLAGS,
                "-fsyntax-only",
                "k.c",
            ]
            result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
            assert result.returncode == 0, result.stderr


RNG = np.random.default_rng(0)
EDGE_CASES = {
    "one column": (RNG.normal(size=(300, 1)), {}),
    "constant columns": (RNG.normal(size=(300, 5)) * [0, 1, 0, 1, 0], {"samples": 16}),
    "identical rows": (np.ones((9, 3)), {}),
    "two rows": (RNG.normal(size=(2, 2)), {}),
    "extreme magnitudes": (RNG.normal(size=(50, 3)) * [1e-42, 1e-20, 1e37], {}),
    "400 columns": (RNG.normal(size=(12, 400)), {}),
    "100 of 400 columns": (RNG.normal(size=(8, 400)), {"max_features": 100, "trees": 6}),
    "over 255 rows in a leaf": (
        np.vstack([RNG.normal(size=(400, 2)), np.zeros((600, 2))]),
        {"samples": 1000},
    ),
}


@pytest.mark.parametrize("kind", ["standard", "extended", "pairwise"])
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_data_runs_on_avr_mega(kind, case, tmp_path):
    rows, options = EDGE_CASES[case]
    rows = rows.astype(np.float32)
    assert_exact_within_cost(
        "avr-mega",
        quantize_with_ranges(grow_forest(rows, ForestSettings(kind, **{"trees": 2} | options)), rows),
        tmp_path,
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_trees_pruned_to_leaf_or_stump_match_reference(variant, tmp_path):
    forest = grow_forest(ROWS, VARIANTS[variant].replace(trees=3, samples=32))
    assert_exact_within_cost(
        "avr",
        quantize_with_ranges(forest.prune(forest.topology.depth >= forest.topology.tree_index), ROWS),
        tmp_path,
    )


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("type_name", TYPES)
def test_unbounded_ranges_cause_no_overflow(variant, type_name, tmp_path):
    integer_model, interface, rows = write_library(
        quantize_unbounded(create_sensor_model(variant, type_name).forest, type_name), tmp_path
    )
    assert_matches_reference(run_on_host(tmp_path, interface, rows, TRAP_FLAGS), integer_model, rows)


@pytest.mark.parametrize("kind", ["extended", "pairwise"])
def test_model_over_64_kb_runs_on_avr_mega(kind, tmp_path):
    rows = RNG.normal(size=(500, 40)).astype(np.float32)
    integer_model = quantize_with_ranges(grow_forest(rows, ForestSettings(kind, trees=30)), rows)
    assert Budget("avr-mega").estimate_cost(integer_model).flash > 65536
    assert_exact_within_cost("avr-mega", integer_model, tmp_path)


def test_pool_over_avr_array_limit_is_rejected_only_on_avr():
    rows = RNG.normal(size=(2000, 30)).astype(np.float32)
    integer_model = quantize_with_ranges(
        grow_forest(rows, ForestSettings("pairwise", trees=12, store_rows=True), max_depth=1), rows
    )
    assert Budget("cortex-m4").fits(integer_model)
    with pytest.raises(TinyforestError, match="32"):
        Budget("avr-mega").check_array_sizes(integer_model)
