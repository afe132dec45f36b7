"""The unrolled range check and the one-byte comparisons of the speed layout."""

import numpy as np
import pytest

import tinyforest
from tests.codegen.support import build_axis_model, run_on_host, write_library
from tests.support import require_compiler
from tinyforest.codegen.budget import Budget
from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.layouts.range_table import align_ranges
from tinyforest.features.ranges import ValidRanges
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size

# Positive, negative, across zero, from zero, up to zero, and last two that are too narrow to align.
BOUNDS = {
    "int16": [(3001, 30_001), (-30_001, -3001), (-9001, 7001), (0, 9001), (-9001, 0), (5, 5), (-300, 100)],
    "int32": [(3e6, 3e7), (-3e7, -3e6), (-9e6, 7e6), (0, 9e6), (-9e6, 0), (5, 5), (-300, 100)],
    "float": [(3.1, 30.1), (-30.1, -3.1), (-9.1, 7.1), (0, 9.1), (-9.1, 0), (0, 0), (-1013.4, -1013.1)],
}


def create_ranges(type_name):
    low, high = np.array(BOUNDS[type_name], float).T
    return ValidRanges.from_bounds(tuple("abcdefg"), low, high, type_name)


def create_boundary_rows(ranges):
    """Valid rows with one reading at or next to a bound, or at an extreme of the type."""
    number_type, rows = ranges.number_type, []
    extremes = [number_type.min_value, number_type.max_value, 0]
    if ranges.type_name == "float":
        extremes += [-0.0, np.nan, -np.nan, np.inf, -np.inf]
    for column, keys in enumerate(zip(ranges.low_keys, ranges.high_keys, strict=True)):
        for value in [*number_type.from_keys(np.add.outer(keys, [-1, 0, 1]).ravel()), *extremes]:
            rows.append(np.where(np.arange(len(ranges.names)) == column, value, ranges.low))
    return np.array(rows).astype(number_type.dtype)


@pytest.mark.parametrize("type_name", BOUNDS)
def test_alignment_widens_each_side_by_at_most_a_twelfth(type_name):
    ranges = create_ranges(type_name)
    aligned = align_ranges(ranges)
    widening = np.array([ranges.low - aligned.low, aligned.high - ranges.high])
    assert ((widening >= 0) & (widening <= (ranges.high - ranges.low) / 12)).all()
    assert widening[:, :3].any(axis=0).all()
    assert not widening[:, -2:].any()


def test_alignment_keeps_the_sensor_range_and_the_saturated_values_invalid():
    ranges = ValidRanges.from_bounds(
        ("a", "b"), np.array([-32_700, -9001]), np.array([32_700, 9001]), "int16"
    )
    aligned = align_ranges(ranges.with_sensor_range(np.array([[-np.inf, -9001], [np.inf, np.inf]])))
    assert (aligned.low.tolist(), aligned.high.tolist()) == ([-32_700, -9001], [32_700, 9215])


@pytest.mark.parametrize("core", [None, "avr", "cortex-m0plus"])
@pytest.mark.parametrize("type_name", BOUNDS)
def test_unrolled_range_check_rejects_exactly_the_readings_outside_the_bounds(type_name, core, tmp_path):
    ranges = align_ranges(create_ranges(type_name))
    integer_model = build_axis_model([(2, 1.0, 3, 9)], ranges)
    assert create_layout(integer_model, "speed").range_table.form == "unrolled"
    interface, rows = write_library(integer_model, tmp_path, "speed"), create_boundary_rows(ranges)
    if core:
        require_compiler(core)
        output = run_on_emulator(tmp_path, interface, core, rows).outputs
        estimate = Budget(core, "speed").estimate_cost(integer_model)
        assert measure_linked_size(tmp_path, interface, core).flash <= estimate.flash
    else:
        output = run_on_host(tmp_path, interface, rows)
    is_valid = ((rows >= ranges.low) & (rows <= ranges.high)).all(axis=1)
    np.testing.assert_array_equal(output.raw != 65535, is_valid)


def test_upper_byte_comparisons_split_at_the_exact_threshold(tmp_path):
    trees = [(0, -512.0, 0, 1), (0, 0.0, 0, 2), (0, 32_512.0, 0, 4), (1, 256.0, 0, 8), (1, 300.0, 0, 16)]
    integer_model = build_axis_model(trees, ValidRanges.unbounded(("a", "b"), "int16"))
    layout = create_layout(integer_model, "speed")
    assert layout.compares_byte[layout.trees.split_nodes].tolist() == [True, True, True, False, False]
    readings = np.array([-32_768, -513, -512, -1, 0, 255, 256, 299, 300, 32_511, 32_512], np.int16)
    sums = sum(leaf * (readings >= threshold) for _, threshold, _, leaf in trees)
    output = run_on_host(tmp_path, write_library(integer_model, tmp_path, "speed"), np.c_[readings, readings])
    np.testing.assert_array_equal(output.raw, integer_model.score_table.interpolate(sums))


def test_labelled_speed_detector_gives_a_verdict_in_under_450_avr_cycles(tmp_path):
    require_compiler("avr")
    rng = np.random.default_rng(0)
    rows, is_fault = rng.normal(0, 2000, (3000, 16)), np.arange(3000) % 20 == 0
    rows[is_fault, 3:6] += 6000
    rows = rows.astype(np.int16)
    detector = tinyforest.train(
        rows[:2000], is_fault[:2000], board="uno", flash=1024, optimize="speed", input="int16"
    )
    interface = write_library(detector.integer_model, tmp_path, "speed")
    run = run_on_emulator(tmp_path, interface, "avr", rows[2000:])
    np.testing.assert_array_equal(run.outputs.raw, detector.raw(rows[2000:]))
    assert run.outputs.anomaly[is_fault[2000:]].mean() > 0.9
    assert run.cycles["is_anomaly"].mean() < 450
