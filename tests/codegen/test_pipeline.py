"""The C of windows, expressions and the K-of-N debounce, against NumPy and against its computed cost."""

import functools
import subprocess

import numpy as np
import pytest

from benchmarks.random_models import create_pipeline_model, generate_pipeline_models
from benchmarks.reference_models import build_forest
from tests.codegen import support
from tests.codegen.support import run_on_host
from tests.support import (
    SANITIZER_FLAGS,
    WARNING_FLAGS,
    assert_flash_is_bounded,
    require_compiler,
    require_program,
)
from tinyforest.codegen.budget import LAYOUTS, Budget
from tinyforest.common.boards import CORES
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.window_statistics import STATISTICS
from tinyforest.quantization.quantize import quantize_forest
from tinyforest.quantization.reference import compute_expected_features, compute_expected_output
from tinyforest.toolchain.emulator import Emulator, run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.vectors import create_function_cases, create_input_vectors

EVERY_OPERATION = ("a=hypot(x0,x1)/x2-3", "x1=log(x2)+log(abs(x1)+1)*min(x0,1)", "b=max(-abs(x0),x2^2)")
EVERY_COMPARISON = "x0 > 0 and x1 != 0 or x2 == 7.5 or -1e30 < x1 <= 0 and x0 * x2 >= x1 or x2 < x0"
CASES = {
    "single window": ("float", FeatureSettings(200)),
    "maximum window length": ("int16", FeatureSettings(4096, window_features=tuple(STATISTICS))),
    "32-bit hop": ("int32", FeatureSettings(7, 33_000)),
    "overlapping windows": ("int16", FeatureSettings(60, 25, steady=(2, 3))),
    "ring buffer": ("int32", FeatureSettings(17, 1)),
    "expressions in windows": ("float", FeatureSettings(8, 11, ("rms", "mean"), EVERY_OPERATION)),
    "expressions of floats": ("float", FeatureSettings(expressions=EVERY_OPERATION)),
    "expressions of integers": ("int32", FeatureSettings(expressions=EVERY_OPERATION, steady=(9, 32))),
    "smoothing of floats": ("float", FeatureSettings(smooth=8)),
    "smoothing of expressions": (
        "int16",
        FeatureSettings(expressions=EVERY_OPERATION, steady=(2, 3), smooth=2),
    ),
    "longest smoothing": ("int32", FeatureSettings(smooth=256)),
    "active rows": ("int32", FeatureSettings(active=EVERY_COMPARISON, steady=(1, 4))),
    "active with smoothing": ("float", FeatureSettings(active=EVERY_COMPARISON, smooth=4)),
    "active windows": ("float", FeatureSettings(8, 4, active="x0 != 0 and x1.p2p > 0")),
    "debounce only": ("int16", FeatureSettings(steady=(3, 5))),
}
STRICT_FLAGS = ["-Os", *WARNING_FLAGS, "-c"]

# Prints the features after every push, since equal scores do not prove equal features.
PRINT_FEATURES = """
#include <stdio.h>
#include <string.h>
#include "m.h"
int main(void) {
    m_input_t x[M_N_INPUTS];
    m_feature_t features[M_N_FEATURES];
#if M_WINDOW || M_SMOOTH
    m_state_t state;
    m_result_t result;
    memset(&state, 0xA5, sizeof state);
    m_init(&state);
#endif
    while (fread(x, sizeof x, 1, stdin)) {
#if M_WINDOW || M_SMOOTH
        if (!m_push(&state, x, &result)) continue;
        const bool is_valid = m_features(&state, features);
#else
        const bool is_valid = m_features(x, features);
#endif
        for (int i = 0; i < M_N_FEATURES; i++)
            printf(is_valid ? "%.17g " : "nan ", is_valid ? (double)features[i] : 0);
    }
    return 0;
}
"""


# The search for vectors takes about a second, and each case is tested on several targets.
get_input_vectors = functools.cache(create_input_vectors)


@functools.cache
def create_case_model(name):
    type_name, settings = CASES[name]
    candidates = (
        create_pipeline_model(np.random.default_rng(seed), settings, type_name, 3, 1) for seed in range(40)
    )
    return next(filter(None, candidates))


write_library = functools.partial(support.write_library, name="m")


def create_test_inputs(integer_model):
    vectors = get_input_vectors(integer_model)
    noise = np.frombuffer(np.random.default_rng(0).bytes(vectors[:50].nbytes), vectors.dtype)
    return np.concatenate([vectors, noise.reshape(-1, vectors.shape[1]), vectors[:500]])


def assert_outputs_equal(actual, expected):
    for field in ("row_indices", "raw", "anomaly"):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field), field)


def assert_compiles_without_warnings(core, directory):
    for language in (["-std=c99"], ["-xc++", "-std=c++11"]):
        command = [CORES[core].compiler, *CORES[core].flags, *language, *STRICT_FLAGS, "m.c"]
        subprocess.run(command, cwd=directory, check=True)


def assert_features_match(integer_model, directory):
    require_program("gcc", "gcc")
    (directory / "main.c").write_text(PRINT_FEATURES)
    subprocess.run(["gcc", *SANITIZER_FLAGS, "main.c", "m.c", "-o", "main"], cwd=directory, check=True)
    inputs = create_test_inputs(integer_model)
    process = subprocess.run([directory / "main"], input=inputs.tobytes(), stdout=subprocess.PIPE, check=True)
    expected = compute_expected_features(integer_model, inputs)
    np.testing.assert_array_equal(np.array(process.stdout.split(), float), expected.ravel())
    return expected


@pytest.mark.parametrize("name", CASES)
def test_features_match_numpy_under_sanitizers(name, tmp_path):
    write_library(integer_model := create_case_model(name), tmp_path)
    assert np.isfinite(assert_features_match(integer_model, tmp_path)).any()


@pytest.mark.parametrize("seed", range(10))
def test_random_pipelines_match_numpy_for_every_input_type(seed, tmp_path):
    integer_model, optimize = next(generate_pipeline_models(np.random.default_rng(1000 + seed), LAYOUTS))
    if integer_model.schema.input_ranges.type_name != "float" and seed % 2:
        integer_model = type(integer_model)(
            integer_model.forest, integer_model.schema.with_input_type("float"), integer_model.threshold
        )
    interface, inputs = write_library(integer_model, tmp_path, optimize), create_test_inputs(integer_model)
    assert_features_match(integer_model, tmp_path)
    assert_outputs_equal(
        run_on_host(tmp_path, interface, inputs), compute_expected_output(integer_model, inputs)
    )


@pytest.mark.parametrize("core", ["avr", "cortex-m0"])
@pytest.mark.parametrize("name", CASES)
def test_c_compiles_without_warnings_and_matches_on_emulators(name, core, tmp_path):
    require_compiler(core)
    interface = write_library(integer_model := create_case_model(name), tmp_path)
    assert_compiles_without_warnings(core, tmp_path)
    vectors, settings = get_input_vectors(integer_model), integer_model.schema.pipeline.settings
    inputs = np.resize(
        vectors, (max(min(len(vectors), 100_000), settings.hop_length + 100), vectors.shape[1])
    )
    emulator = Emulator(tmp_path, interface, core)
    assert_outputs_equal(emulator.run(inputs).outputs, compute_expected_output(integer_model, inputs))
    (features,) = create_function_cases(integer_model, inputs, "m", " m_features(")
    assert features.expected.any()
    np.testing.assert_array_equal(emulator.call("features", inputs).raw, features.expected)


@pytest.mark.parametrize("seed", range(10))
def test_estimated_cost_bounds_measured_cost(seed, tmp_path):
    require_compiler(core := ["avr", "cortex-m0", "avr", "cortex-m4", "rv32"][seed % 5])
    within_budget = (
        case
        for case in generate_pipeline_models(np.random.default_rng(2000 + seed), LAYOUTS)
        if Budget(core, ram=1500).fits(case[0])
    )
    assert_cost_is_bounded(*next(within_budget), core, tmp_path)


@pytest.mark.parametrize("core", ["avr", "cortex-m4"])
@pytest.mark.parametrize("name", [name for name in CASES if "smoothing" in name or "active" in name])
def test_estimated_cost_bounds_smoothing_and_activity(name, core, tmp_path):
    require_compiler(core)
    assert_cost_is_bounded(create_case_model(name), "size", core, tmp_path)


def assert_cost_is_bounded(integer_model, optimize, core, tmp_path):
    interface, cost = (
        write_library(integer_model, tmp_path, optimize),
        Budget(core, optimize).estimate_cost(integer_model),
    )
    size = measure_linked_size(tmp_path, interface, core)
    run = run_on_emulator(tmp_path, interface, core, get_input_vectors(integer_model)[:3000])
    assert_flash_is_bounded(cost.flash, size.flash, 0.35 if optimize == "size" else 0.5)
    assert size.static_ram == 0
    assert size.state + interface.row_bytes + max(run.stack.values()) <= cost.ram
    assert max(map(np.max, run.cycles.values())) <= cost.cycles


@pytest.mark.parametrize("used_features", [[1], [0, 4], [3, 5]], ids=str)
def test_only_the_averages_in_use_are_computed(used_features, tmp_path):
    schema = create_case_model("smoothing of floats").schema
    forest = build_forest(used_features, 2, 1, -100, 100).replace(feature_count=6)
    integer_model = quantize_forest(forest, schema, 30_000)
    assert integer_model.computed_features.tolist() == sorted({0, 1, 2, *used_features})
    write_library(integer_model, tmp_path)
    subprocess.run(["gcc", *STRICT_FLAGS, "m.c"], cwd=tmp_path, check=True)
    assert_features_match(integer_model, tmp_path)


@pytest.mark.parametrize("name", [name for name in CASES if "active" in name])
def test_vectors_reach_idle_active_and_invalid_results(name):
    integer_model = create_case_model(name)
    raw = compute_expected_output(integer_model, get_input_vectors(integer_model)).raw
    assert np.histogram(raw, [0, 1, 65535, 65536])[0].min() >= 5
