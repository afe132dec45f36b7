"""The default detector for a table with labelled faults: its dimensions, its trees and their cost."""

import numpy as np
import pytest

import tinyforest
from tests.codegen.support import build_axis_model, write_library
from tests.support import require_compiler
from tests.training.scenarios import mask_labels, simulate_log
from tinyforest.codegen.layouts import create_layout
from tinyforest.distance.coding import FeatureCoding
from tinyforest.distance.reduction import choose_dimensions
from tinyforest.distance.term import DistanceTerm
from tinyforest.features.ranges import ValidRanges
from tinyforest.quantization.quantize import quantize_forest
from tinyforest.toolchain.emulator import run_on_emulator


def simulate_wide_log(seed, row_count=3000):
    """Sixteen int16 columns in eight correlated pairs. A fault raises the first pair."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(rng.normal(0, 1500, (row_count, 8)), 2, axis=1) + rng.normal(0, 200, (row_count, 16))
    is_fault = rng.random(row_count) < 0.05
    rows[is_fault, :2] += 9000
    return rows.astype(np.int16), is_fault.astype(np.int8)


def train_wide(flash):
    rows, truth = simulate_wide_log(0)
    return tinyforest.train(rows, mask_labels(truth), board="uno", flash=flash, input="int16")


def test_packed_tree_has_the_documented_bytes():
    tree = (1, 25.0, (0, -1.0, 0, 15), (0, 4.0, 7, (1, 100.0, 2, 9)))
    pure = build_axis_model([tree], ValidRanges.unbounded(("a", "b"), "int16"))
    zeros, none = np.zeros(2, np.int64), np.zeros((0, 1), np.int64)
    coding = FeatureCoding(zeros, zeros, zeros - 512, zeros + 512)
    term = DistanceTerm(coding, none, none, np.zeros((0, 0), np.int64), zeros[:0], 0, 1)
    layout = create_layout(quantize_forest(pure.forest, pure.schema, distance=term), "size")
    assert layout.tree_layout.arrays == [[bytes.fromhex("0c 010a03 c0fe0f 800470 c11429")]]


def test_chosen_dimensions_are_the_residuals_of_related_columns():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2000, 6))
    rows[:, [2, 5]] = rows[:, [1, 4]] + 0.1 * rng.normal(size=(2000, 2))
    whitening = np.eye(6)
    whitening[2, 1:3] = whitening[5, 4:6] = -10, 10
    assert choose_dimensions(rows, whitening, 1, 2, rng).tolist() == [2, 5]


@pytest.mark.parametrize("flash", [1024, 2048])
def test_small_detector_finds_the_labelled_fault_and_a_broken_relation(flash):
    detector, (rows, truth) = train_wide(flash), simulate_wide_log(1)
    assert detector.predict(rows[truth == 1]).mean() > 0.6
    normal = rows[truth == 0]
    swapped = np.where(np.arange(16) % 4 == 1, normal[::-1], normal)
    assert detector.predict(swapped).mean() > 0.8
    assert detector.predict(normal).mean() < 0.03


def test_2kb_verdict_on_sixteen_columns_takes_under_3000_avr_cycles(tmp_path):
    require_compiler("avr")
    detector, (rows, truth) = train_wide(2048), simulate_wide_log(1, 300)
    normal = rows[truth == 0]
    run = run_on_emulator(tmp_path, write_library(detector.integer_model, tmp_path), "avr", normal)
    np.testing.assert_array_equal(run.outputs.raw, detector.raw(normal))
    assert run.cycles["is_anomaly"].mean() < 3000


def test_note_names_a_budget_that_watches_every_column():
    category = train_wide(2048).model.get_single_category()
    (note,) = (note for note in category.metrics.notes if "distance term watches" in note)
    flash = int(note.split("--flash ")[1].split()[0])
    category = train_wide(flash).model.get_single_category()
    assert len(category.distance.used_features) == 16
    assert not any("distance term watches" in note for note in category.metrics.notes)


def test_unlabelled_state_after_the_labelled_rows_stays_normal():
    rows, truth = simulate_log(0, 4000)
    rows[3200:, 2:4] += 6
    labels = np.where(np.arange(4000) < 1000, truth, -1)
    term = tinyforest.train(rows, labels, board="uno", flash=2048).integer_model.distance
    distances = term.compute_log_distances(term.coding.encode(rows))
    first, second = (
        np.median(distances[part][truth[part] == 0]) for part in (slice(3200), slice(3200, None))
    )
    assert second < first + 2 * 256  # within a factor of 4 in squared distance; 6 deviations would be 12


def test_many_trees_that_fill_the_budget_keep_their_distance_term():
    rows, _ = simulate_log(0, 1000)
    labels = np.random.default_rng(0).random(1000) < 0.05  # noise, which boosting never finishes fitting
    integer_model = tinyforest.train(
        rows, labels, board="uno", flash=5500, learn_on_device=True
    ).integer_model
    assert integer_model.distance.dimension_count == 6
    assert integer_model.forest.tree_count > 15  # about where the scaled sum needs 32 bits
