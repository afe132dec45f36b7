"""The C of segments, the FFT, the envelope and the high-pass filter, against NumPy and its computed cost."""

import functools
from itertools import cycle

import numpy as np
import pytest

from benchmarks.spectral_models import build_spectral_model
from tests.codegen.test_pipeline import (
    assert_compiles_without_warnings,
    assert_features_match,
    get_input_vectors,
    write_library,
)
from tests.support import assert_flash_is_bounded, require_compiler
from tinyforest.codegen.budget import Budget
from tinyforest.toolchain.emulator import Emulator
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.vectors import create_function_cases

ALL = "power kurtosis envelope impulsiveness flat"
CASES = {
    "three axes": {"statistics": ALL, "bands": 8, "columns": 3, "window": 128},
    "averaged floats": {"statistics": ALL, "type_name": "float", "bands": 5, "window": 1024, "segment": 256},
    "padded with sums": {"statistics": "kurtosis", "sums": "mean rms flat", "bands": 3, "window": 100},
    "overlapping": {"statistics": ALL, "bands": 2, "window": 70, "segment": 22, "hop": 30, "taper": "hann"},
    "long hop": {"statistics": "envelope", "type_name": "int32", "window": 21, "segment": 16, "hop": 50},
    "sparse": {"statistics": ALL, "sums": "max", "bands": 2, "columns": 4, "window": 32, "share": 0.2},
    "filtered expressions": {
        "statistics": "power",
        "sums": "p2p",
        "type_name": "float",
        "columns": 2,
        "formulas": "x0/(x1-5000)",
        "highpass": 0.01,
        "window": 16,
        "hop": 8,
    },
    "filtered ring buffer": {"sums": "rms slope flat", "highpass": 0.25, "window": 12, "hop": 1},
    "unrolled with headroom": {
        "statistics": "power",
        "type_name": "float",
        "bands": 4,
        "columns": 2,
        "window": 32,
    },
    "saturating sums": {"sums": "mean rms p2p band2 flat", "type_name": "float", "columns": 3},
    "stuck check only": {"statistics": "flat", "window": 8},
}


@functools.cache
def create_case_model(name):
    return build_spectral_model(**CASES[name])[0]


@pytest.mark.parametrize("name", CASES)
def test_features_match_numpy_under_sanitizers(name, tmp_path):
    write_library(integer_model := create_case_model(name), tmp_path)
    assert np.isfinite(assert_features_match(integer_model, tmp_path)).any()


@pytest.mark.parametrize("core", ["avr", "cortex-m0"])
@pytest.mark.parametrize("name", CASES)
def test_c_compiles_without_warnings_and_matches_on_emulators(name, core, tmp_path):
    require_compiler(core)
    interface = write_library(integer_model := create_case_model(name), tmp_path)
    assert_compiles_without_warnings(core, tmp_path)
    inputs = get_input_vectors(integer_model)
    (features,) = create_function_cases(integer_model, inputs, "m", " m_features(")
    assert features.expected.any()
    actual = Emulator(tmp_path, interface, core).call("features", inputs).raw
    np.testing.assert_array_equal(actual, features.expected)


@pytest.mark.parametrize(("core", "level"), [("cortex-m4", "-O2"), ("cortex-m0", "-O2"), ("rv32", "-O2")])
@pytest.mark.parametrize("name", ["three axes", "averaged floats", "overlapping"])
def test_features_match_when_optimized_for_speed(name, core, level, tmp_path):
    require_compiler(core)
    interface = write_library(integer_model := create_case_model(name), tmp_path)
    inputs = get_input_vectors(integer_model)[:2048]
    (features,) = create_function_cases(integer_model, inputs, "m", " m_features(")
    actual = Emulator(tmp_path, interface, core, [level]).call("features", inputs).raw
    np.testing.assert_array_equal(actual, features.expected)


@pytest.mark.parametrize(("name", "core"), list(zip(CASES, cycle(["cortex-m3", "avr", "cortex-m0", "rv32"]))))
def test_estimated_cost_bounds_measured_cost(name, core, tmp_path):
    require_compiler(core)
    interface = write_library(integer_model := create_case_model(name), tmp_path)
    cost, size = Budget(core).estimate_cost(integer_model), measure_linked_size(tmp_path, interface, core)
    run = Emulator(tmp_path, interface, core).run(get_input_vectors(integer_model))
    assert_flash_is_bounded(cost.flash, size.flash, 0.35)
    assert size.state + interface.row_bytes + run.stack["push"] <= cost.ram
    assert run.cycles["push"].max() <= cost.cycles
