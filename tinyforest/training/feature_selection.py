"""Chooses the features that the distance term watches."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from tinyforest.common.arrays import FloatType, Ints
from tinyforest.distance.fitting import HealthyData
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.window_roles import group_features
from tinyforest.forest.forest import Forest
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.quantization.quantize import quantize_forest
from tinyforest.training.context import SelectionContext
from tinyforest.training.learning_settings import create_placeholder_settings

MAX_DIMENSION_COUNT = 255
# The prototypes that must still fit: beside any feature, the core window features, and an optional one.
MIN_PROTOTYPE_COUNT, CORE_PROTOTYPE_COUNT, AMPLE_PROTOTYPE_COUNT = 2, 4, 16

type FitsFeatures = Callable[[Ints, int], bool]  # (sorted feature indices, prototype count)


def choose_distance_features(context: SelectionContext, data: HealthyData, fits_budget: FitsFeatures) -> Ints:
    """Return the sorted indices of as many varying features of `data` as `fits_budget` accepts."""
    pipeline, varying = context.schema.pipeline, np.flatnonzero(data.deviation > 0)
    if capacity := context.schema.capacity:
        varying = np.intersect1d(varying, capacity.features)
    core, optional = [varying], list[Ints]()
    if pipeline.windowing:
        # A constant signal's spectrum has a deviation too, from the tolerance of every feature in dB.
        is_silent = (np.ptp(data.rows, axis=0) == 0) & (pipeline.windowing.decibel_steps > 0)
        varying = varying[~is_silent[varying]]
        groups = group_features(pipeline.windowing, pipeline.settings.window_features)
        core, optional = ([np.intersect1d(group, varying) for group in each] for each in groups)

    def fits(features: Ints, prototype_count: int = MIN_PROTOTYPE_COUNT) -> bool:
        return len(features) <= MAX_DIMENSION_COUNT and fits_budget(np.sort(features), prototype_count)

    if not fits(chosen := np.concatenate(core)):
        ranked = np.concatenate([group[_rank_by_novelty(data, group)] for group in core])
        counts = range(1, len(ranked) + 1)
        return np.sort(ranked[: bisect_left(counts, True, key=lambda count: not fits(ranked[:count]))])
    for group in filter(len, optional):
        if fits(extended := np.append(chosen, group), AMPLE_PROTOTYPE_COUNT):
            chosen = extended
            if pipeline.windowing and pipeline.windowing.spectrum:
                break  # the envelope and kurtosis both measure impacts, and together they detect less
    return np.sort(chosen)


def create_core_model(pipeline: FeaturePipeline, can_learn: bool) -> IntegerModel:
    """Return an unfitted model on the core features of the window `pipeline`, to find out what one costs."""
    assert pipeline.windowing
    names, ones = pipeline.feature_names, np.ones(len(pipeline.feature_names))
    core, _ = group_features(pipeline.windowing, pipeline.settings.window_features)
    data = HealthyData(np.array([ones, -ones]), np.zeros((1, len(names))), -ones, ones)
    term = data.create_placeholder(np.sort(np.concatenate(core)[:MAX_DIMENSION_COUNT]), CORE_PROTOTYPE_COUNT)
    schema = FeatureSchema(ValidRanges.from_bounds(names, -ones, ones, pipeline.feature_type_name), pipeline)
    term = term.replace(learning=create_placeholder_settings(schema) if can_learn else None)
    return quantize_forest(Forest.create_empty(len(names)), schema, distance=term)


def _rank_by_novelty(data: HealthyData, features: Ints) -> Ints:
    """Pivoted Cholesky: each next feature is the one that those before it explain least."""
    rows, deviation = data.rows.take(features, axis=1), data.deviation[features]
    rows -= rows.mean(axis=0)
    covariance = rows.T @ rows / (len(rows) * np.outer(deviation, deviation))
    variances, order = covariance.diagonal().copy(), []
    factors = np.zeros((min(len(features), MAX_DIMENSION_COUNT), len(features)))
    for factor in factors:
        # In single precision, so that rounding errors do not decide between equal variances.
        order.append(best := int(variances.clip(max=FloatType.max_value).astype(np.float32).argmax()))
        factor[:] = (covariance[best] - factors[:, best] @ factors) / np.sqrt(max(variances[best], 1e-6))
        variances -= factor**2
        variances[best] = -np.inf
    return np.array(order, np.int64)
