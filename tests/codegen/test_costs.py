"""Estimated costs against real linkers and emulators."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import tinyforest
from benchmarks import calibrate
from benchmarks.measurement import measure_sources, prepare_measurement
from benchmarks.random_models import GENERATORS, create_axis_model, create_pipeline_model
from benchmarks.reference_models import GROUPS, get_builders
from tests.codegen.support import (
    assert_matches_reference,
    build_axis_model,
    create_test_rows,
    create_unbounded_ranges,
    write_library,
)
from tests.support import ROOT, assert_flash_is_bounded, require_compiler
from tinyforest.codegen.budget import LAYOUTS, Budget
from tinyforest.codegen.cost import MEASURED_CORES, Usage, compute_cost, load_constants, sum_constants
from tinyforest.codegen.fragments import count_fragments
from tinyforest.common.errors import TinyforestError
from tinyforest.features.operations import OPERATIONS
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.window_statistics import STATISTICS
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size

# (group, fragment, builder) of each reference model that is measured without a baseline
REFERENCES = [
    (group, name, builders[0])
    for group, fragments in GROUPS.items()
    for name, entries in fragments.items()
    for builders in map(get_builders, entries)
    if len(builders) == 1
]


@pytest.mark.parametrize(
    ("reference", "core"),
    list(zip(REFERENCES, itertools.cycle(MEASURED_CORES), strict=False)),
    ids=lambda value: value if isinstance(value, str) else value[1],
)
def test_templates_have_not_outgrown_their_constants(reference, core):
    """A fragment's own quantities get no margin. The cores take turns, to keep the test quick."""
    require_compiler(core)
    group, name, build = reference
    usage, measured = count_fragments(*build()), measure_sources(*prepare_measurement(*build()), core)
    for quantity, amount in measured.items():
        exact = {"flash": usage.table_bytes, "stack": usage.buffer_bytes, "cycles": 0}[quantity]
        hint = f"{quantity} grew: run python -m benchmarks.calibrate {group}"
        assert amount <= getattr(compute_cost(usage, core), quantity), hint
        if (name, quantity) in load_constants():
            assert amount <= exact + sum_constants(usage, quantity, core) + 1e-6, hint


def test_constants_file_lists_exactly_the_declared_fragments():
    assert list(dict.fromkeys(name for name, _ in load_constants())) == calibrate.FRAGMENTS


def test_every_statistic_and_helper_has_constants():
    helpers = {name for each in (*OPERATIONS.values(), *STATISTICS.values()) for name in each.helpers}
    assert {f"helper.{name}" for name in helpers} <= set(calibrate.FRAGMENTS)
    settings = FeatureSettings(256, window_features=tuple(STATISTICS))
    integer_model = create_pipeline_model(np.random.default_rng(0), settings, "int16", 1, 1)
    assert Budget().estimate_cost(integer_model).flash > count_fragments(integer_model, "size").table_bytes


def test_constant_is_the_largest_difference_per_copy():
    def create_case(copies, flash):
        usage = Usage(table_bytes=100)
        usage.add_fragment("earlier", copies)
        usage.add_fragment("new", copies)
        return calibrate.Case(usage, {core: {"flash": flash} for core in MEASURED_CORES})

    constants = {("earlier", "flash"): dict.fromkeys(MEASURED_CORES, 4)}
    single, pair = [create_case(2, 130)], [create_case(5, 500), create_case(1, 420)]
    assert calibrate.compute_constant("new", "flash", [single], constants)["avr"] == 11
    assert calibrate.compute_constant("new", "flash", [single, pair], constants)["avr"] == 16
    assert calibrate.compute_constant("new", "cycles", [single, pair], constants) is None


@pytest.mark.parametrize("optimize", LAYOUTS)
@pytest.mark.parametrize("type_name", ["int16", "int32", "float"])
@pytest.mark.parametrize("core", MEASURED_CORES)
def test_costs_are_close_upper_bounds(core, type_name, optimize, tmp_path):
    require_compiler(core)
    rng = np.random.default_rng(list(f"{core} {type_name} {optimize}".encode()))
    integer_model = create_axis_model(rng, type_name, int(rng.integers(2, 45)), int(rng.integers(2, 16)), 4)
    interface = write_library(integer_model, tmp_path, optimize)
    cost = Budget(core, optimize).estimate_cost(integer_model)
    for build in ("plain", "arduino"):
        size = measure_linked_size(tmp_path, interface, core, build=build)
        assert_flash_is_bounded(cost.flash, size.flash, 0.1 if optimize == "size" else 0.35)
        assert size.static_ram == 0
    run = run_on_emulator(tmp_path, interface, core, rows := create_test_rows(integer_model, 400))
    assert_matches_reference(run.outputs, integer_model, rows)
    handle_bytes = 4 if optimize == "loadable" else 0  # one pointer to the blob
    assert max(run.stack.values()) <= cost.stack == cost.ram - interface.row_bytes - handle_bytes
    assert cost.cycles / 3 < max(cycles.max() for cycles in run.cycles.values()) <= cost.cycles


@pytest.mark.parametrize("family", GENERATORS)
def test_random_models_use_only_measured_fragments(family):
    for integer_model, optimize in itertools.islice(GENERATORS[family](np.random.default_rng(5)), 15):
        counts = count_fragments(integer_model, optimize).counts
        assert {(name, quantity) for quantity in counts for name in counts[quantity]} <= set(load_constants())


def test_uno_estimate_of_a_2_kb_model_is_within_3_percent_of_the_linker():
    require_compiler("avr")
    integer_model = create_axis_model(np.random.default_rng(0), "float", 9, 34, 4)
    linked = measure_sources(*prepare_measurement(integer_model, "size"), "avr")["flash"]
    assert 1800 < linked < 2300
    assert_flash_is_bounded(Budget("avr").estimate_cost(integer_model).flash, linked, 0.03)


@pytest.mark.parametrize("optimize", LAYOUTS)
def test_cost_does_not_depend_on_the_threshold(optimize):
    integer_model, budget = (
        create_axis_model(np.random.default_rng(0), tree_count=20),
        Budget("avr", optimize),
    )
    lowest, highest = (replace(integer_model, threshold=threshold) for threshold in (1, 65534))
    assert budget.estimate_cost(lowest) == budget.estimate_cost(highest)


def test_no_core_takes_the_maximum_and_xtensa_exceeds_rv32():
    integer_model = create_axis_model(np.random.default_rng(0), tree_count=20)
    flash = {
        core: Budget(core).estimate_cost(integer_model).flash for core in (None, "xtensa", *MEASURED_CORES)
    }
    assert flash[None] == max(flash[core] for core in MEASURED_CORES)
    assert flash["xtensa"] > flash["rv32"]


def test_budget_is_exact_to_the_byte_and_the_cycle():
    integer_model = create_axis_model(np.random.default_rng(0), tree_count=5)
    cost = Budget("avr").estimate_cost(integer_model)
    for name in ("flash", "ram", "cycles"):
        assert Budget("avr", **{name: getattr(cost, name)}).fits(integer_model)
        assert not Budget("avr", **{name: getattr(cost, name) - 1}).fits(integer_model)


@pytest.mark.parametrize("optimize", LAYOUTS)
def test_linear_costs_approximate_the_cost_of_other_trees(optimize):
    pool, budget = create_axis_model(np.random.default_rng(2), "int16", 9, 200, 4), Budget("avr", optimize)
    linear, chosen = budget.estimate_linear_costs(pool).flash, np.arange(170, 200)
    nodes = linear.per_node[np.isin(pool.forest.topology.tree_index, chosen)].sum()
    estimate = linear.base + linear.per_tree * len(chosen) + nodes + linear.per_feature.sum()
    expected = budget.estimate_cost(replace(pool, forest=pool.forest.take_trees(chosen))).flash
    assert estimate == pytest.approx(expected, rel=0.15)


def test_tree_over_32_kb_is_refused_on_avr_only():
    def build_tree(low, high):
        middle = (low + high) // 2
        return (
            low % 2 * 9 if high - low == 1 else (0, middle, build_tree(low, middle), build_tree(middle, high))
        )

    integer_model = build_axis_model([build_tree(0, 8192)], create_unbounded_ranges("int16"))
    assert Budget("cortex-m0").fits(integer_model)
    assert not Budget("avr-mega").fits(integer_model)
    with pytest.raises(TinyforestError, match="32 KB"):
        Budget("avr-mega").check_array_sizes(integer_model)


def test_saved_models_fit_their_own_budgets():
    directory = ROOT / "tests" / "fixtures" / "format-1"
    for name in json.loads((directory / "expected.json").read_text()):
        detector = tinyforest.load(directory / f"{name}.json")
        for category in detector.model.trained_categories:
            assert detector.model.explicit_budget.fits(category.integer_model), name
