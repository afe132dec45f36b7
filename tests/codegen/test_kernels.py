"""Both axis layouts compute the reference integers for any input bits, and compile without warnings."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.random_models import create_axis_model
from tests.codegen.support import (
    assert_matches_reference,
    build_axis_model,
    create_test_rows,
    create_unbounded_ranges,
    run_on_host,
    write_library,
)
from tests.support import require_compiler, require_program
from tinyforest.codegen.budget import LAYOUTS, Budget
from tinyforest.codegen.layouts import create_layout
from tinyforest.common.boards import CORES
from tinyforest.common.errors import TinyforestError
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size

TYPE_NAMES = ("int16", "int32", "float")
WARNINGS = (
    "-Wall",
    "-Wextra",
    "-Wpedantic",
    "-Wconversion",
    "-Wshadow",
    "-Wcast-align",
    "-Wundef",
    "-Werror",
)
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
LANGUAGES = (("-std=c99",), ("-xc++", "-std=c++11"))
SCORE_PROGRAM = """
#include <stdio.h>
#include "model.h"
int main(void) {
    model_input_t x[MODEL_N_INPUTS];
    while (fread(x, sizeof x, 1, stdin)) printf("%d %d\\n", model_score(x), model_is_anomaly(x));
}
"""


def create_small_model(seed, optimize, **settings):
    rng = np.random.default_rng(seed)
    return create_axis_model(
        rng, tree_count=int(rng.integers(1, 6 if optimize == "speed" else 40)), **settings
    )


def assert_exact_on_host(integer_model, directory, optimize):
    interface, rows = write_library(integer_model, directory, optimize), create_test_rows(integer_model)
    assert_matches_reference(run_on_host(directory, interface, rows), integer_model, rows)


@pytest.mark.parametrize("optimize", LAYOUTS)
@pytest.mark.parametrize("seed", range(100, 116))
def test_random_forests_are_exact_under_sanitizers(seed, optimize, tmp_path):
    require_program("gcc", "gcc")
    write_library(integer_model := create_small_model(seed, optimize), tmp_path, optimize)
    (tmp_path / "main.c").write_text(SCORE_PROGRAM)
    subprocess.run(["gcc", "-std=c99", *WARNINGS, *SANITIZERS, "main.c", "model.c"], cwd=tmp_path, check=True)
    rows = create_test_rows(integer_model)
    stdout = subprocess.check_output([tmp_path / "a.out"], input=rows.tobytes())
    raw = integer_model.compute_raw_scores(rows)
    assert list(map(int, stdout.split())) == np.c_[raw, raw > integer_model.threshold].ravel().tolist()


@pytest.mark.parametrize("optimize", LAYOUTS)
@pytest.mark.parametrize("core", [None, "avr", "avr-mega", "cortex-m0"])
def test_library_compiles_without_warnings_as_c99_and_cpp11(core, optimize, tmp_path):
    require_compiler(core) if core else require_program("g++", "g++")
    compiler = [CORES[core].compiler, *CORES[core].flags] if core else ["gcc"]
    integer_models = [
        *(create_small_model(seed, optimize, type_name=TYPE_NAMES[seed % 3]) for seed in range(200, 209)),
        build_axis_model([7], create_unbounded_ranges("int16")),
        create_axis_model(np.random.default_rng(0), "float", 9, 50, 8),
    ]
    for index, integer_model in enumerate(integer_models):
        write_library(integer_model, tmp_path, optimize, f"m{index}")
    for language in LANGUAGES:
        subprocess.run(
            [*compiler, *language, *WARNINGS, "-Os", "-fsyntax-only", *tmp_path.glob("*.c")], check=True
        )


@pytest.mark.parametrize("optimize", LAYOUTS)
@pytest.mark.parametrize("type_name", TYPE_NAMES)
def test_thresholds_at_and_beyond_type_limits_are_exact(type_name, optimize, tmp_path):
    ranges = create_unbounded_ranges(type_name)
    low, high = ranges.number_type.min_value, ranges.number_type.max_value
    thresholds = [low, high, 2 * low, 2 * high, low + 1, high + 0.5, 0.0, -0.0, 1e-45, -1e-45, -1, 0.5]
    trees = [(0, threshold, 10, 20 + 15 * index) for index, threshold in enumerate(thresholds)]
    assert_exact_on_host(build_axis_model(trees, ranges), tmp_path, optimize)


@pytest.mark.parametrize("optimize", LAYOUTS)
@pytest.mark.parametrize("min_threshold", [-32768, -32767])
def test_int32_readings_beyond_16_bits_compare_exactly_with_16_bit_thresholds(
    min_threshold, optimize, tmp_path
):
    ranges = create_unbounded_ranges("int32").replace(low=np.array([-1e6]), high=np.array([1e6]))
    tree = (0, min_threshold, 10, (0, 32767, 90, 30))
    assert_exact_on_host(build_axis_model([tree], ranges), tmp_path, optimize)


@pytest.mark.parametrize("optimize", LAYOUTS)
def test_forest_without_splits_keeps_range_check(optimize, tmp_path):
    ranges = create_unbounded_ranges("float").replace(low=np.array([0.1]), high=np.array([0.1]))
    integer_model = build_axis_model([50, (0, 5.0, 40, 10)], ranges, 60_000)
    assert create_layout(integer_model, optimize).trees.split_count == 0
    assert_exact_on_host(integer_model, tmp_path, optimize)


@pytest.mark.parametrize("optimize", LAYOUTS)
def test_verdict_exits_early_and_matches_score_at_every_threshold(optimize, tmp_path):
    require_compiler("avr")
    integer_model = create_axis_model(np.random.default_rng(1), "int16", 4, 8, 5)
    rows = create_test_rows(integer_model, 300)
    scores = np.unique(integer_model.compute_raw_scores(rows))[:-1]
    for threshold in (0, scores[0], scores[9] - 1, scores[9], 65534):
        integer_model = replace(integer_model, threshold=int(threshold))
        run = run_on_emulator(tmp_path, write_library(integer_model, tmp_path, optimize), "avr", rows)
        assert_matches_reference(run.outputs, integer_model, rows)
    assert run.cycles["is_anomaly"].mean() < 0.7 * run.cycles["score"].mean()


@pytest.mark.parametrize("optimize", LAYOUTS)
@pytest.mark.parametrize("type_name", TYPE_NAMES)
def test_portable_build_is_exact_on_avr(type_name, optimize, tmp_path):
    require_compiler("avr")
    integer_model = create_small_model(5, optimize, type_name=type_name, column_count=6)
    interface, rows = write_library(integer_model, tmp_path, optimize), create_test_rows(integer_model, 500)
    run = run_on_emulator(tmp_path, interface, "avr", rows, ["-DMODEL_PORTABLE"])
    assert_matches_reference(run.outputs, integer_model, rows)


@pytest.mark.parametrize(
    ("core", "column_count", "tree_count", "sample_count", "min_flash"),
    [
        ("avr-mega", 9, 400, 256, 70_000),
        ("avr-mega", 400, 20, 256, 0),
        ("avr", 128, 5, 256, 0),
        ("avr", 257, 5, 256, 0),
        ("cortex-m4", 400, 1000, 256, 200_000),
        ("cortex-m0", 4, 3, 65_536, 0),
    ],
)
def test_large_models_are_exact_and_within_estimated_cost(
    core, column_count, tree_count, sample_count, min_flash, tmp_path
):
    require_compiler(core)
    integer_model = create_axis_model(
        np.random.default_rng(3), "float", column_count, tree_count, 16, sample_count
    )
    interface, ranges = write_library(integer_model, tmp_path), integer_model.ranges
    fractions = np.random.default_rng(0).uniform(0.33, 0.67, (30, column_count))
    rows = ranges.number_type.cast(ranges.low + (ranges.high - ranges.low) * fractions)
    run, cost = run_on_emulator(tmp_path, interface, core, rows), Budget(core).estimate_cost(integer_model)
    assert_matches_reference(run.outputs, integer_model, rows)
    assert len(set(run.outputs.raw)) > 3
    assert min_flash < measure_linked_size(tmp_path, interface, core).flash <= cost.flash
    assert run.cycles["score"].max() <= cost.cycles


def test_many_trees_use_several_functions_and_a_32_bit_sum(tmp_path):
    trees = [(index % 3, index - 400, 0, 250) for index in range(800)]
    integer_model = build_axis_model(trees, create_unbounded_ranges("int16", 3), 30_000)
    assert len(create_layout(integer_model, "speed").function_roots) > 1
    for optimize in ("size", "speed"):
        assert create_layout(integer_model, optimize).sum_bits == 32
        assert_exact_on_host(integer_model, tmp_path, optimize)
    with pytest.raises(TinyforestError, match="leaf sum exceeds 16 bits"):
        write_library(integer_model, tmp_path, "loadable")
