import numpy as np
import pytest

from tinyforest.common.arrays import NUMBER_TYPES

FLOAT, INT16 = NUMBER_TYPES["float"], NUMBER_TYPES["int16"]


def test_integer_cast_rounds_halves_away_from_zero_and_saturates():
    readings = np.array([0.49999999999999994, 0.5, -0.5, 2.5, -2.4, 1e9, -np.inf, np.inf, np.nan])
    assert INT16.cast(readings).tolist() == [0, 1, -1, 3, -2, 32767, -32768, 32767, -32768]


def test_float_keys_preserve_order():
    bits = np.random.default_rng(0).integers(2**32, size=5000, dtype=np.uint32).view(np.float32)
    readings = np.sort(np.append(bits[~np.isnan(bits)], np.float32([0, -0.0, 1e-45, np.inf, -np.inf])))
    keys = FLOAT.to_keys(readings).astype(np.int64)
    assert np.array_equal(np.diff(keys) > 0, readings[1:] > readings[:-1])
    assert np.array_equal(FLOAT.from_keys(keys), readings)


@pytest.mark.parametrize("number_type", NUMBER_TYPES.values(), ids=NUMBER_TYPES)
def test_ceil_to_keys_returns_first_value_at_or_above_bound(number_type):
    bounds = np.append(np.random.default_rng(0).normal(0, 3000, 500), [0, 1, -7, 1e-50, -1e-50])
    keys = number_type.ceil_to_keys(bounds)
    assert (number_type.from_keys(keys) >= bounds).all()
    assert (number_type.from_keys(keys - 1) < bounds).all()
