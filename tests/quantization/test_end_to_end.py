"""Every kind through the public API: selected under a budget, saved, exported and verified."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import tinyforest
from benchmarks.kinds_shapes import sample_ring, sample_ring_hole
from tests.quantization.support import generate_sensor_data
from tests.support import get_cli_error, require_compiler, write_csv
from tinyforest.codegen.library import LibraryInterface
from tinyforest.forest.kinds import FOREST_KINDS
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.verify import verify_export

ROWS, FAULTS = generate_sensor_data()
ORDER = np.random.default_rng(0).permutation(len(ROWS) + len(FAULTS))
ALL_ROWS, LABELS = np.vstack([ROWS, FAULTS])[ORDER], len(ROWS) <= ORDER


def measure_uno_flash(detector, directory):
    require_compiler("avr")
    detector.export(directory, name="k")
    return measure_linked_size(
        directory / "lib/k/src", LibraryInterface.from_model(detector.integer_model, "k"), "avr"
    ).flash


@pytest.mark.parametrize("kind", FOREST_KINDS)
@pytest.mark.parametrize("select", ["greedy", "tiws"])
def test_selected_detector_fits_budget_and_survives_save_and_load(kind, select, tmp_path):
    trained = tinyforest.train(
        ALL_ROWS[:400], LABELS[:400], kind=kind, select=select, board="uno", flash="4KB"
    )
    trained.save(tmp_path / "model.json")
    loaded = tinyforest.load(tmp_path / "model.json")
    assert (loaded.raw(ALL_ROWS) == trained.raw(ALL_ROWS)).all()
    assert roc_auc_score(LABELS[400:], loaded.raw(ALL_ROWS[400:])) > 0.95
    assert measure_uno_flash(loaded, tmp_path / "out") <= 4096


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_select_reduces_forest_to_budget(kind):
    full = tinyforest.train(ROWS, kind=kind, trees=20, samples=32)
    small = full.select(ALL_ROWS, LABELS, board="uno", flash="3KB")
    assert small.model.explicit_budget.estimate_cost(small.integer_model).flash <= 3072
    assert roc_auc_score(LABELS, small.raw(ALL_ROWS)) > 0.9


@pytest.mark.parametrize("kind", FOREST_KINDS)
def test_window_features_export_and_verify(kind, tmp_path):
    signal = (300 * np.sin(np.arange(4000) / 3) + np.random.default_rng(0).normal(0, 20, 4000)).round()
    tinyforest.train(signal[:, None], kind=kind, window=20, hop=20, trees=3).export(tmp_path / "out")
    assert verify_export(tmp_path / "out").built_rows > 100


def test_pairwise_ring_detector_fits_4_kb_on_uno(tmp_path):
    rng = np.random.default_rng(0)
    detector = tinyforest.train(sample_ring(rng, 2000), kind="pairwise", board="uno", flash="4KB")
    raw = detector.raw(np.vstack([sample_ring(rng, 1000), sample_ring_hole(rng, 1000)]))
    assert roc_auc_score(np.repeat([0, 1], 1000), raw) >= 0.99
    assert measure_uno_flash(detector, tmp_path / "out") <= 4096


def test_cli_rejects_option_of_another_kind(tmp_path):
    log = write_csv(tmp_path / "log.csv", ROWS)
    assert "--kind extended" in get_cli_error("train", log, "--extension", 1, "-o", tmp_path / "model.json")
