"""Sparse triangular whitening: each feature is regressed on a few others and divided by its residual."""

import numpy as np

from tinyforest.common.arrays import EPSILON, Floats
from tinyforest.distance.term import MAX_TERMS_PER_ROW

MIN_LOG_VARIANCE_GAIN = 0.02  # a weight must shrink a residual deviation by 1%


def fit_whitening(covariance: Floats, row_count: int, max_weight_count: int) -> Floats:
    """Return a matrix (features, features) that whitens `covariance`, estimated from `row_count` rows.

    It has at most `max_weight_count` weights off the diagonal. Each is the one that lowers a log residual
    variance most without closing a cycle, so some order of the features makes the matrix triangular.
    """
    # Among size^2 pairs of independent features, about one gains this much by chance.
    min_gain = max(MIN_LOG_VARIANCE_GAIN, 4 * np.log(len(covariance) + 1) / row_count)
    matrix = np.eye(len(covariance))
    for feature, others in enumerate(_choose_regressors(covariance, min_gain, max_weight_count)):
        if others:
            covariances = covariance.take(others, axis=0)
            matrix[feature, others] = -np.linalg.solve(
                covariances.take(others, axis=1), covariances[:, feature]
            )
    return matrix / np.sqrt((matrix @ covariance * matrix).sum(axis=1, keepdims=True))


def _choose_regressors(covariance: Floats, min_gain: float, max_count: int) -> list[list[int]]:
    """Return each feature's regressors. Each lowers a log residual variance by `min_gain` or more."""
    size, min_fraction = len(covariance), -np.expm1(-min_gain)
    regressors: list[list[int]] = [[] for _ in range(size)]
    is_dependent = np.eye(size, dtype=bool)  # [i, j]: feature j is regressed on feature i, perhaps indirectly
    # Row i holds what remains of each feature, given the regressors of feature i: a partial Cholesky factor.
    cross, variances = covariance.copy(), np.tile(covariance.diagonal(), (size, 1))
    factors = np.zeros((size, MAX_TERMS_PER_ROW, size))
    fractions = _compute_explained_fractions(cross, variances, covariance.diagonal()[:, None]) * ~is_dependent
    upper_bounds, count = fractions.max(axis=1), 0  # a cycle may since have ruled out a row's maximum
    while count < max_count and upper_bounds[feature := int(upper_bounds.argmax())] >= min_fraction:
        row, chosen = fractions[feature], regressors[feature]
        row[is_dependent[feature]] = 0
        if row[regressor := int(row.argmax())] == upper_bounds[feature]:
            factor = covariance[regressor] - factors[feature, :, regressor] @ factors[feature]
            factor /= np.sqrt(max(factor[regressor], EPSILON))
            factors[feature, len(chosen)] = factor
            cross[feature] -= factor[feature] * factor
            variances[feature] -= factor**2
            chosen.append(regressor)
            count += 1
            is_dependent[is_dependent[:, regressor]] |= is_dependent[feature]
            row[:] = _compute_explained_fractions(cross[feature], variances[feature], cross[feature, feature])
            row[chosen if len(chosen) + 1 < MAX_TERMS_PER_ROW else slice(None)] = 0
            row[is_dependent[feature]] = 0
        upper_bounds[feature] = row.max()
    return regressors


def _compute_explained_fractions(cross: Floats, variances: Floats, own_variance: Floats) -> Floats:
    """Return the squared correlations, in single precision so that rounding errors do not decide a tie."""
    return (cross**2 / np.maximum(variances * own_variance, EPSILON)).astype(np.float32)
