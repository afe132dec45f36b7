import numpy as np
import pytest

from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.data.error_codes import find_error_codes
from tinyforest.data.sample import Sample

ROW_COUNT = 2000
SCATTERED, RUN = slice(0, None, 50), slice(500, 560)


def generate_rows(seed=0):
    return np.random.default_rng(seed).normal([20, 45, 3.3], [0.5, 2, 0.03], (ROW_COUNT, 3)).round(2)


def find_codes(rows, labels=None):
    codes = find_error_codes(Sample.from_rows(rows, labels))
    return {column: values.round(1).tolist() for column, values in codes.items()}


@pytest.mark.parametrize("code", [-127, 85, -999, 65535, 327.67])
@pytest.mark.parametrize("indices", [slice(1), slice(0, None, 500), SCATTERED, slice(0, None, 5), RUN])
def test_conventional_code_is_found_at_any_frequency(code, indices):
    rows = generate_rows()
    rows[indices, 0] = code
    assert find_codes(rows) == {0: [round(code, 1)]}


@pytest.mark.parametrize("code", [0, -45, 382.1])
def test_other_value_is_a_code_only_if_scattered(code):
    scattered, run = generate_rows(), generate_rows()
    scattered[SCATTERED, 0] = run[RUN, 0] = code
    assert (find_codes(scattered), find_codes(run)) == ({0: [code]}, {})


def test_several_codes_are_found_beside_a_glitch():
    rows = generate_rows()
    rows[0::100, 0], rows[1::100, 0], rows[2::100, 0], rows[3, 0], rows[4::100, 2] = 85, -127, -999, 1e9, 0
    assert find_codes(rows) == {0: [-999, -127, 85], 2: [0]}


def test_dropout_of_every_column_is_found():
    rows = generate_rows()
    rows[SCATTERED] = 0
    assert find_codes(rows) == {0: [0], 1: [0], 2: [0]}


@pytest.mark.parametrize(("value", "indices"), [(0, SCATTERED), (0, RUN), (85, RUN), (255, RUN)])
def test_state_that_changes_another_column_is_kept(value, indices):
    rows = generate_rows()
    rows[indices, 0] = value
    rows[indices, 1] -= 15
    assert find_codes(rows) == {}


@pytest.mark.parametrize(
    "levels", [[0] * 30 + [1], [0] * 9 + [255], [1, 2, 3] * 10 + [20], [*range(500, 520)] * 2 + [0] * 9]
)
def test_discrete_or_frequent_state_is_kept(levels):
    rows = generate_rows()
    rows[:, 0] = np.random.default_rng(1).choice(levels, ROW_COUNT)
    assert find_codes(rows) == {}


def test_rare_state_with_noise_is_kept():
    rows = generate_rows()
    rows[SCATTERED, 0] = np.random.default_rng(1).choice([84.9, 85, 85.1], 40)
    assert find_codes(rows) == {}


@pytest.mark.parametrize(
    ("value", "label", "other_label", "expected"),
    [(-127, NORMAL, NORMAL, {0: [-127]}), (-127, NORMAL, UNLABELLED, {}), (30, NORMAL, NORMAL, {}),
     (-127, FAULT, NORMAL, {})],
)  # fmt: skip
def test_labels_override_all_but_a_conventional_code(value, label, other_label, expected):
    rows, labels = generate_rows(), np.full(ROW_COUNT, other_label)
    rows[SCATTERED, 0], labels[SCATTERED] = value, label
    assert find_codes(rows, labels) == expected


@pytest.mark.parametrize("seed", range(5))
def test_clean_readings_have_no_code(seed):
    rng = np.random.default_rng(seed)
    columns = [
        rng.normal(85, 1, ROW_COUNT).round(),
        rng.integers(0, 1024, ROW_COUNT),
        rng.poisson(0.2, ROW_COUNT),
        rng.lognormal(0, 2, ROW_COUNT),
        rng.normal(250, 4, ROW_COUNT).round().clip(max=255),
        rng.standard_cauchy(ROW_COUNT),
    ]
    assert find_codes(np.column_stack(columns)) == {}
