"""Test vectors for a model with a distance term. They derive from its parameters, not from training rows."""

from dataclasses import replace

import numpy as np

from tinyforest.common.arrays import Floats, Ints, Rows, get_key_limits, to_dense_matrix
from tinyforest.distance.coding import MAX_CODE
from tinyforest.distance.term import WHITENING_SHIFT, DistanceTerm
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.verification.tree_vectors import generate_tree_vectors, substitute_values

PROTOTYPE_OFFSETS = (0.5, 4.0)  # deviations of the noise around each prototype, in whitened units
SCALE_COUNT = 64  # rows at geometrically spaced distances, inside the alarm limits and again outside


def generate_feature_vectors(integer_model: IntegerModel) -> Rows:
    """Return feature rows (rows, features) for the whole kernel: the trees, and the distance term if any."""
    if not (term := integer_model.distance):
        return generate_tree_vectors(integer_model)
    rng, ranges, coding = np.random.default_rng(0), integer_model.schema.ranges, term.coding
    # Only a row within the alarm limits reaches the trees, so those limits bound the vectors.
    alarm_limits = integer_model.alarm_limits
    forest_model = replace(
        integer_model, schema=integer_model.schema.replace(ranges=alarm_limits), distance=None
    )
    number_type = ranges.number_type
    key_limits = get_key_limits(number_type)
    bounds = np.unique([(ranges.low_keys, ranges.high_keys), coding.get_scale_keys(number_type)], axis=0)
    boundary_keys = np.vstack([*bounds, *(bounds + np.array([[-1], [1]]))]).clip(*key_limits)
    inside = np.vstack(
        [_create_prototype_codes(term, rng), _create_extreme_codes(term), _scale_codes(term, 1, rng)]
    )
    outside = _scale_codes(term, MAX_CODE / np.maximum(coding.high, -coding.low).max(initial=1), rng)
    values = [
        coding.decode(inside).clip(alarm_limits.low, alarm_limits.high),
        coding.decode(outside).clip(ranges.low, ranges.high),
    ]
    return np.vstack(
        [
            generate_tree_vectors(forest_model),
            substitute_values(alarm_limits, number_type.from_keys(boundary_keys), rng),
            *map(number_type.cast, values),
        ]
    )


def _create_weight_matrix(term: DistanceTerm) -> Floats:
    return (
        to_dense_matrix(term.term_features, term.term_weights, len(term.coding.centers)) / 2**WHITENING_SHIFT
    )


def _create_prototype_codes(term: DistanceTerm, rng: np.random.Generator) -> Floats:
    """Codes whose whitened values lie close to each prototype."""
    points = np.vstack([rng.normal(term.prototypes, offset) for offset in PROTOTYPE_OFFSETS])
    return np.rint(points @ np.linalg.pinv(_create_weight_matrix(term)).T)


def _create_extreme_codes(term: DistanceTerm) -> Ints:
    """The corners of the alarm limits at which each whitened value is highest and lowest."""
    matrix, coding = _create_weight_matrix(term), term.coding
    signs = np.vstack([matrix, np.ones(matrix.shape[1])])
    return np.vstack([(sign > 0) * coding.high + (sign < 0) * coding.low for sign in (signs, -signs)])


def _scale_codes(term: DistanceTerm, max_factor: float, rng: np.random.Generator) -> Floats:
    """Random codes within the alarm limits, times factors that rise to `max_factor`."""
    factors = np.geomspace(1 if max_factor > 1 else 2**-9, max_factor, SCALE_COUNT)[:, None]
    return np.rint(
        factors * rng.uniform(term.coding.low, term.coding.high, (SCALE_COUNT, len(term.coding.low)))
    )
