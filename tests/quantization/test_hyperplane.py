"""The integer arithmetic of hyperplanes, against manually calculated values."""

import numpy as np
import pytest

from tests.codegen.support import quantize_unbounded
from tinyforest.forest.forest import Forest
from tinyforest.forest.splits import BoundingBox, HyperplaneSplits
from tinyforest.forest.topology import TreeTopology
from tinyforest.quantization.hyperplane import InputQuantizer


def test_training_range_maps_to_plus_minus_8192_and_codes_saturate():
    quantizer = InputQuantizer.from_box(BoundingBox(np.array([100.0]), np.array([108.0])))
    readings = np.array([100, 104, 108, 119, 121, 87, 3e38, -np.inf], np.float32)
    assert quantizer.encode(readings[:, None]).T.tolist() == [
        [-8192, 0, 8192, 30720, 32767, -32768, 32767, -32768]
    ]


def test_code_error_is_below_4_at_any_scale():
    rng = np.random.default_rng(0)
    span = 10 ** rng.uniform(-25, 25, 500)
    low = span * rng.normal(size=500) * 10 ** rng.uniform(-1, 3, 500)
    fractions = rng.uniform(-1, 2, (200, 500))
    codes = InputQuantizer.from_box(BoundingBox(low, low + span)).encode(low + fractions * span)
    assert np.abs(codes - (fractions - 0.5) * 16384).max() < 4


def create_stump(box, weights, offset, counts):
    splits = HyperplaneSplits(np.tile([0, 1], (3, 1)), np.tile(weights, (3, 1)), np.full(3, offset))
    topology = TreeTopology(np.array([3]), np.array([True, False, False]))
    return quantize_unbounded(
        Forest("extended", 2, 1.0, 1, topology, splits, np.ones(3), np.array(counts), box)
    )


def test_int8_weights_are_preserved():
    box = BoundingBox(np.zeros(2), np.array([1.0, 10]))
    hyperplanes = create_stump(box, np.array([76, -10.2]) / 127, 25 / 127, [2, 1, 1]).hyperplanes
    assert hyperplanes.weights[0].tolist() == [76, -102]
    assert hyperplanes.offset[0] == (25 - 38 + 51) * 16384


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("counts", "leaf"), [([5, 0, 5], 2), ([5, 5, 0], 1)])
def test_row_on_hyperplane_is_not_rounded_into_empty_leaf(wide, counts, leaf):
    weights, box = np.array([76, -102]) / 127, BoundingBox(np.zeros(2), np.ones(2), wide)
    for row in np.random.default_rng(0).random((30, 2), np.float32):
        assert create_stump(box, weights, row @ weights, counts).find_leaves(row[None]) == leaf
