import numpy as np

from tinyforest.data.sample import Extrema

ROWS = np.column_stack([np.linspace(20, 30, 101), np.zeros(101)])


def test_valid_range_extends_one_span_beyond_the_readings():
    assert np.array_equal(Extrema.from_rows(ROWS).get_valid_range(), [[10, 0], [40, 0]])


def test_valid_range_ignores_a_single_glitch():
    extrema = Extrema.from_rows(np.vstack([ROWS, [1e6, -1e6]]))
    assert np.array_equal(extrema.get_valid_range(), [[10, 0], [40, 0]])


def test_merged_extrema_equal_those_of_all_rows():
    rows = np.random.default_rng(0).normal(size=(500, 3))
    merged = Extrema.from_rows(rows[:0]).merge(Extrema.from_rows(rows[:7])).merge(Extrema.from_rows(rows[7:]))
    assert np.array_equal(merged.lowest, np.sort(rows, axis=0)[:32])
    assert np.array_equal(merged.highest, -np.sort(-rows, axis=0)[:32])
