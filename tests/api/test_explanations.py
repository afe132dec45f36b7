import subprocess

import numpy as np
import pytest

import tinyforest
from tests.support import require_compiler, require_program
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.inference.predictor import predict_categories
from tinyforest.toolchain.linker import measure_linked_size


def draw_normal(rng, row_count):
    return rng.normal(size=(row_count, 8))


def draw_lognormal(rng, row_count):
    return rng.lognormal(0, 0.6, (row_count, 8))


def draw_bimodal(rng, row_count):
    return rng.choice([-3, 3], (row_count, 1)) + rng.normal(0, 0.7, (row_count, 8))


def measure_top1_accuracy(detector, rows, perturbed_columns):
    top_columns = np.array([each.partition(";")[0] for each in detector.explain(rows)])
    assert (top_columns != "").sum() > 100
    return (top_columns == np.char.add("x", perturbed_columns.astype(str)))[top_columns != ""].mean()


@pytest.mark.parametrize("options", [{}, {"board": "uno"}], ids=["plain", "2 KB"])
@pytest.mark.parametrize("draw", [draw_normal, draw_lognormal, draw_bimodal])
def test_explain_ranks_perturbed_in_range_column_first(draw, options):
    rng = np.random.default_rng(1)
    train, rows, perturbed_columns = draw(rng, 4000), draw(rng, 3000), rng.integers(8, size=3000)
    rows[np.arange(3000), perturbed_columns] = (0.03 * train.min(axis=0) + 0.97 * train.max(axis=0))[
        perturbed_columns
    ]
    assert measure_top1_accuracy(tinyforest.train(train, **options), rows, perturbed_columns) >= 0.9


def test_explain_ranks_column_that_contradicts_others_first():
    rng = np.random.default_rng(1)
    detector, rows, perturbed_columns = (
        tinyforest.train(draw_bimodal(rng, 4000)),
        draw_bimodal(rng, 2000),
        rng.integers(8, size=2000),
    )
    rows[np.arange(2000), perturbed_columns] *= -1
    assert measure_top1_accuracy(detector, rows, perturbed_columns) >= 0.8


def draw_related(rng, row_count):
    """x0, x1 and x2 follow one load closely; the other three are independent."""
    rows = rng.normal(size=(row_count, 6))
    rows[:, :3] = rng.uniform(-2, 2, (row_count, 1)) + 0.08 * rows[:, :3]
    return rows


@pytest.fixture(scope="module")
def related_detector():
    return tinyforest.train(draw_related(np.random.default_rng(0), 2000))


def test_explain_ranks_column_that_breaks_a_relation_first(related_detector):
    rng = np.random.default_rng(1)
    rows, columns = draw_related(rng, 600), rng.integers(3, size=600)
    rows[np.arange(600), columns] -= 0.8 * np.sign(rows[:, 0])  # toward the median, so never a rare value
    assert measure_top1_accuracy(related_detector, rows, columns) >= 0.9


@pytest.mark.parametrize("offsets", [(-7, 6), (-90, 40), (np.nan, 40), (1e30, -np.inf)])
def test_explain_names_both_deviating_columns(related_detector, offsets):
    rows = draw_related(np.random.default_rng(1), 50)
    rows[:, [3, 5]] = offsets
    assert {frozenset(each.split(";")[:2]) for each in related_detector.explain(rows)} == {
        frozenset({"x3", "x5"})
    }


def test_explain_omits_negligible_columns(related_detector):
    rows = draw_related(np.random.default_rng(1), 50)
    rows[:, 4] = 8
    assert related_detector.raw(rows).max() < 57344
    assert related_detector.explain(rows).count("x4") >= 45


def test_explain_ranks_invalid_then_furthest_column_first(related_detector):
    rows = np.array([[0, 0, 0, 20, -60, 0], [0, 0, 0, 20, -60, np.nan]])
    assert related_detector.explain(rows) == ["x4;x3", "x5;x4;x3"]


@pytest.mark.parametrize(
    "options", [{"window": 4}, {"feature": "power=x0*x1"}, {"window": 4, "select": "none"}]
)
@pytest.mark.parametrize("reading", [np.nan, 1e9])
def test_explain_names_invalid_reading_behind_a_pipeline(options, reading):
    rows = np.random.default_rng(0).normal(size=(400, 3))
    detector = tinyforest.train(rows, **options)
    rows[3, 2] = reading
    assert detector.explain(rows[:4])[-1] == "x2"


CALLER_SOURCE = """
#include <stdio.h>
#include "model.h"
int main(void) {
    model_input_t x[MODEL_N_INPUTS];
#ifdef MODEL_WINDOW
    model_state_t state;
    model_result_t result;
    model_init(&state);
    while (fread(x, sizeof x, 1, stdin))
        if (model_push(&state, x, &result) && result.anomaly) printf("%d\\n", model_explain(&state));
#else
    while (fread(x, sizeof x, 1, stdin))
        if (model_is_anomaly(x)) printf("%d\\n", model_explain(x));
#endif
}
"""


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"input": "int16"},
        {"input": "int32"},
        {"window": 4},
        {"feature": "x2=x2*x2"},
        {"kind": "extended", "trees": 20},
        {"trees": 20},
        {"trees": 20, "window": 4},
    ],
)
def test_c_explain_matches_python_top_column(tmp_path, options):
    require_program("cc", "gcc")
    rng = np.random.default_rng(0)
    detector = tinyforest.train(draw_normal(rng, 2000) * 100, **options)
    detector.export(tmp_path / "model")
    rows = np.clip(draw_normal(rng, 400) * 170, -600, 600)
    rows[7, [3, 5]] = 1e6
    rows[21, [1, 6]], rows[33, [4, 7]] = (1200, -1900), (1500, 1e7)
    (tmp_path / "caller.c").write_text(CALLER_SOURCE)
    source = tmp_path / "model" / "lib" / "model" / "src"
    subprocess.run(
        ["cc", f"-I{source}", "caller.c", source / "model.c", "-o", "caller"], cwd=tmp_path, check=True
    )
    inputs = detector.category_model.schema.input_ranges.number_type.cast(rows).tobytes()
    top_columns = subprocess.run(
        tmp_path / "caller", input=inputs, capture_output=True, check=True
    ).stdout.split()
    expected = np.array([int(each[1:2] or -1) for each in detector.explain(rows)])
    if not detector.category_model.schema.pipeline.is_identity:  # the C keeps no trace of an invalid reading
        features = np.vstack([each.features.values for each in predict_categories(detector.model, rows)])
        expected[np.isnan(features).all(axis=1)] = -1
    assert list(map(int, top_columns)) == expected[detector.predict(rows)].tolist()
    assert len(set(top_columns)) > 4


@pytest.mark.parametrize("core", ["avr", "cortex-m0"])
def test_unused_explain_adds_no_flash(tmp_path, core):
    require_compiler(core)
    detector = tinyforest.train(draw_normal(np.random.default_rng(0), 500), trees=10)
    detector.export(tmp_path / "model")
    for file, text in render_library(detector.integer_model, "model", detector.hash).items():
        assert "explain" not in text
        (tmp_path / file).write_text(text)
    interface = LibraryInterface.from_model(detector.integer_model, "model")
    source = tmp_path / "model" / "lib" / "model" / "src"
    assert "model_explain" in (source / "model.c").read_text()
    assert measure_linked_size(source, interface, core) == measure_linked_size(tmp_path, interface, core)
