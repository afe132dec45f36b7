"""No export holds a training row, unless the user asks for that."""

import re

import numpy as np
import pytest
from sklearn.neighbors import KDTree

import tinyforest
from tests.support import require_program
from tinyforest.forest.averaging import average_pool
from tinyforest.forest.splits import BoundingBox

ROWS = np.random.default_rng(1).normal([0, 40, 900], [1, 3, 50], (300, 3)).astype(np.float32)
NUMBER = re.compile(r"0x[0-9a-f]{8}(?![0-9a-f])|-?\d+\.?\d*(?:e[-+]?\d+)?", re.IGNORECASE)


def count_matching_rows(points, rows, tolerance=1e-5):
    """Count the `rows` that equal one of `points`, within `tolerance` of each column's span."""
    span, points = np.ptp(rows, axis=0), points[(abs(points) < 1e30).all(axis=1)]
    return int((KDTree(points / span, metric="chebyshev").query(rows / span)[0] < tolerance).sum())


def read_number_triples(path):
    """Every three consecutive numbers in the file. An integer is also read as the bits of a float."""
    tokens = NUMBER.findall(path.read_text("latin-1"))
    values = np.array([int(each, 16) if "x" in each.lower() else float(each) for each in tokens] + [0.0] * 3)
    with np.errstate(invalid="ignore"):
        floats = (
            values.clip(-(2**31), 2**32).astype(np.int64).astype(np.uint32).view(np.float32).astype(float)
        )
    return np.lib.stride_tricks.sliding_window_view(np.append(values, floats), 3)


def list_stored_points(entry):
    """The points of the saved detector `entry`, in the units of the readings."""
    points, forest = [entry.schema.ranges.statistics.baseline_values], entry.forest
    if samples := forest.leaf_samples:
        points += [forest.box.low + values * forest.box.span for values in (samples.pool, samples.points)]
    return np.vstack(points)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "standard", "trees": 5},
        {"kind": "extended", "trees": 5},
        {"kind": "pairwise", "trees": 5},
        {"kind": "pairwise", "trees": 5, "select": "tiws", "labels": ROWS[:, 0] > 1.8},
        {"kind": "pairwise", "trees": 5, "samples": 32, "board": "uno", "flash": "6KB"},
    ],
    ids=["default", "standard", "extended", "pairwise", "pairwise tiws", "pairwise greedy"],
)
def test_export_holds_no_training_row(options, tmp_path):
    require_program("cc", "gcc")
    detector = tinyforest.train(ROWS, **options)
    detector.export(tmp_path / "out")
    exported = tinyforest.load(tmp_path / "out" / "model.json")
    assert exported.hash == detector.hash and np.array_equal(exported.raw(ROWS), detector.raw(ROWS))
    assert count_matching_rows(list_stored_points(exported.category_model), ROWS) == 0
    assert exported.category_model.reservoir is None
    for path in filter(lambda each: each.is_file(), (tmp_path / "out").rglob("*")):
        assert count_matching_rows(read_number_triples(path), ROWS, 1e-4) == 0, path
        content = path.read_bytes()
        assert not any(row.tobytes() in content for row in (*ROWS, *ROWS.astype(float))), path


def test_number_scan_finds_decimal_and_hexadecimal_rows(tmp_path):
    bits = ", ".join(f"0x{value:08X}u" for value in ROWS[1].view(np.uint32))
    (tmp_path / "leak.c").write_text(f"{{{ROWS[0, 0]}f, {ROWS[0, 1]}f, {ROWS[0, 2]}f}}, {{{bits}}}")
    assert count_matching_rows(read_number_triples(tmp_path / "leak.c"), ROWS) == 2


def test_baseline_values_of_monotonic_columns_are_not_rows():
    rows = np.sort(ROWS, axis=0)[np.random.default_rng(0).permutation(len(ROWS))]
    assert count_matching_rows(list_stored_points(tinyforest.train(rows, trees=2).category_model), rows) == 0


def test_isolated_rows_get_no_prototype():
    isolated = np.array([[4.5, 40, 900], [0, 27, 900], [0, 40, 1130]], np.float32)
    term = tinyforest.train(np.vstack([ROWS, isolated])).category_model.distance
    offsets = term.whiten(term.coding.encode(isolated))[:, None] - term.prototypes
    assert abs(offsets).max(axis=2).min() > 1


def test_store_rows_exports_the_published_forest():
    averaged, stored = (
        tinyforest.train(ROWS, kind="pairwise", trees=20, store_rows=flag) for flag in (False, True)
    )
    assert np.array_equal(averaged.forest.score(ROWS), stored.forest.score(ROWS))
    assert np.allclose(stored.score(ROWS), stored.forest.score(ROWS), atol=0.01)
    assert count_matching_rows(list_stored_points(stored.model.to_shareable().categories[0]), ROWS) == len(
        ROWS
    )


def test_each_mean_averages_its_own_five_rows():
    rows = np.eye(40)  # a mean then shows which rows it averages
    means = np.unique(average_pool(rows, rows, BoundingBox(np.zeros(40), np.ones(40)), 40), axis=0)
    assert ((means == 0.2).sum(axis=1) == 5).all() and (means > 0).sum(axis=0).max() == 1


def test_four_rows_are_not_stored():
    (entry,) = tinyforest.train(ROWS[:4], kind="pairwise", trees=2).model.to_shareable().categories
    assert count_matching_rows(list_stored_points(entry), ROWS[:4]) == 0
