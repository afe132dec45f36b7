"""Which features of a row are invalid, or outside the alarm limits, and by how much."""

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Rows
from tinyforest.features.ranges import ValidRanges
from tinyforest.quantization.integer_model import IntegerModel


def compute_valid_ranges(integer_model: IntegerModel) -> ValidRanges:
    """Return each feature's lowest and highest value that passes the range check."""
    ranges = integer_model.schema.ranges
    if not (term := integer_model.distance):
        return ranges
    keys = np.clip(term.coding.get_scale_keys(ranges.number_type), ranges.low_keys, ranges.high_keys)
    return ValidRanges(ranges.names, ranges.type_name, *ranges.number_type.from_keys(keys).astype(np.float64))


def compute_overshoot(integer_model: IntegerModel, rows: Rows) -> Ints:
    """Return how many codes each value of `rows` (n, features) lies outside the alarm limits.

    It is 0 for a feature that the model does not compute, for a pure forest and under a profile.
    """
    overshoot = np.zeros(rows.shape, np.int64)
    if integer_model.distance and not integer_model.profile:
        coding, computed = integer_model.distance.coding, integer_model.computed_features
        overshoot[:, computed] = coding.compute_overshoot(coding.encode(rows))[:, computed]
    return overshoot


def find_range_alarms(integer_model: IntegerModel, rows: Rows) -> Bools:
    """Return which values of `rows` (n, features) are invalid or outside the alarm limits."""
    return integer_model.find_out_of_range(rows) | (compute_overshoot(integer_model, rows) > 0)
