"""The prototypes as rows of features, and how much the score around them depends on each feature."""

import numpy as np

from tinyforest.common.arrays import Floats, to_dense_matrix
from tinyforest.distance.term import WHITENING_SHIFT
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.quantization.attribution import FeatureAttribution
from tinyforest.quantization.integer_model import IntegerModel

MAX_VARIED_VALUES = 256  # prototypes times features; beyond it, fewer prototypes are used


def decode_prototypes(integer_model: IntegerModel) -> Floats:
    """Return the prototypes (prototypes, features), with the median in each feature that has no dimension."""
    term, statistics = integer_model.distance, integer_model.schema.ranges.statistics
    if not (term and term.dimension_count and statistics) or integer_model.profile:
        return np.zeros((0, integer_model.forest.feature_count))
    weights = to_dense_matrix(term.term_features, term.term_weights, len(term.coding.centers))
    codes = np.tile(term.coding.encode(statistics.baseline_values[0]), (len(term.prototypes), 1)).astype(
        float
    )
    whitened = (term.prototypes + 0.5) * (1 << WHITENING_SHIFT)
    codes[:, term.used_features] = np.linalg.lstsq(weights[:, term.used_features], whitened.T)[0].T
    return term.coding.decode(codes.clip(term.coding.low, term.coding.high))


def compute_sensitivities(integer_model: IntegerModel, prototypes: Floats) -> Floats:
    """Each feature's fraction of the score variance, as it alone varies from `prototypes` (n, features)."""
    variances = np.zeros(integer_model.forest.feature_count)
    if attribution := FeatureAttribution.from_integer_model(integer_model):
        values, features = attribution.baseline_values, integer_model.used_features
        centers = prototypes[: 1 + MAX_VARIED_VALUES // len(variances)] if len(prototypes) else values[:1]
        for feature in features:
            rows = np.repeat(centers, len(values), axis=0)
            rows[:, feature] = np.tile(values[:, feature], len(centers))
            variances[feature] = (
                compute_raw_scores(integer_model, rows).reshape(len(centers), -1).var(axis=1).sum()
            )
    return variances / (variances.sum() or 1)
