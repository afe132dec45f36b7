"""Derives from the training rows the constants with which a device learns its own baseline."""

from statistics import NormalDist

import numpy as np

from tinyforest.common.arrays import Rows
from tinyforest.distance.profile import (
    INITIAL_GAIN,
    MAX_GAIN,
    MAX_THRESHOLD,
    MIN_THRESHOLD,
    REQUIRED_COUNT,
    LearningSettings,
)
from tinyforest.distance.profile_scoring import VALUE_SHIFT
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.window_roles import match_statistics
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.training.learner import Learner, observe_features

THRESHOLD_MARGIN = 1.2  # for the error of a mean and a deviation that come from under 100 scores
QUANTILE_COUNT, MIN_CUBE_ROOT = 1000, 0.05  # the approximation fails nearer to 0
MAX_TAIL_RATIO = 1.5  # of the measured factor to the chi-square one: unlabelled faults also lengthen the tail
MIN_TAIL_COUNT = 5  # rows above the quantile, for it to be measured
MIN_CHANGE_FRACTION = 0.5  # of consecutive training rows, for a feature that must vary during learning
MAX_VARIATION_ROWS = 4096
QUIET_DECIBELS, MAX_QUIET_SIGNALS = 20, 3


def create_placeholder_settings(schema: FeatureSchema) -> LearningSettings:
    """Return settings that cost at least as much on a device as any that are fitted for `schema`."""
    if (windowing := schema.pipeline.windowing) and windowing.max_repeats.any():  # then stuck is invalid
        return LearningSettings(quiet_limits=tuple((feature, 0) for feature in _find_amplitudes(schema)))
    return LearningSettings(varying_features=tuple(range(len(schema.ranges.names))))


def fit_learning_settings(
    integer_model: IntegerModel, rows: Rows, false_alarm_rate: float
) -> LearningSettings:
    """Fit the settings of `integer_model` to its healthy `rows` (rows, features), which are in time order."""
    space, schema = integer_model.profile_space, integer_model.schema
    rows = schema.ranges.number_type.cast(rows)
    codes = space.term.coding.encode(rows[:MAX_VARIATION_ROWS])
    is_varying = np.count_nonzero(np.diff(codes, axis=0), axis=0) > MIN_CHANGE_FRACTION * len(codes)
    if (windowing := schema.pipeline.windowing) and windowing.floors is not None:
        is_varying[:] = False  # a quieter unit stays at the floors
    candidates = np.intersect1d(space.settings.varying_features, integer_model.computed_features)
    healthy_sum = np.quantile(integer_model.compute_sums(rows), false_alarm_rate / 2, method="lower")
    has_tolerance = schema.ranges.tolerance is not None
    factor = compute_threshold_factor(space.term.dimension_count, false_alarm_rate)
    measured_factor = _measure_threshold_factor(integer_model, rows, false_alarm_rate)
    return LearningSettings(
        threshold_factor=int(np.clip(measured_factor, factor, min(MAX_TAIL_RATIO * factor, 0xFF))),
        min_threshold=_compute_tolerance_score(integer_model) if has_tolerance else MIN_THRESHOLD,
        max_gain=INITIAL_GAIN if has_tolerance else MAX_GAIN,
        healthy_leaf_sum=int(healthy_sum),
        varying_features=tuple(int(feature) for feature in candidates if is_varying[int(feature)]),
        quiet_limits=tuple(
            (feature, _compute_quiet_limit(schema, feature, float(np.median(rows[:, feature]))))
            for feature, _ in space.settings.quiet_limits
            if feature in integer_model.computed_features
        ),
    )


def compute_threshold_factor(dimension_count: int, false_alarm_rate: float) -> int:
    """Return, in Q4.4, how many mean deviations above its mean a log distance has `false_alarm_rate`.

    The squared distance is taken as chi-square with `dimension_count` degrees, by Wilson and Hilferty.
    """
    degrees = max(dimension_count, 2)  # below that, rounding dominates the logarithm's long lower tail
    levels = [*((np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT), 1 - max(false_alarm_rate, 1e-12)]
    variance = 2 / (9 * degrees)
    roots = 1 - variance + np.sqrt(variance) * np.array([NormalDist().inv_cdf(level) for level in levels])
    logarithms = np.log(roots.clip(min=MIN_CUBE_ROOT))
    mean = logarithms[:-1].mean()
    factor = (logarithms[-1] - mean) / abs(logarithms[:-1] - mean).mean()
    return int(np.clip(round(16 * THRESHOLD_MARGIN * factor), 0, 0xFF))


def _measure_threshold_factor(integer_model: IntegerModel, rows: Rows, false_alarm_rate: float) -> float:
    """The same factor for the real tail of `rows`, under a profile of some of them; 0 if they are too few."""
    learnt, scored = np.split(
        np.random.default_rng(0).permutation(rows)[:MAX_VARIATION_ROWS], [REQUIRED_COUNT]
    )
    if len(scored) * false_alarm_rate < MIN_TAIL_COUNT:
        return 0
    learner = Learner(LearningSettings(), integer_model.profile_space.create_empty_profile())
    for observation in observe_features(integer_model, learnt):
        learner.learn_row(observation)
    scores = integer_model.compute_profile_scores(scored, learner.profile.replace(uses_trees=0))
    deviations = scores - scores.mean()
    return float(16 * np.quantile(deviations, 1 - false_alarm_rate) / max(abs(deviations).mean(), 1))


def _compute_tolerance_score(integer_model: IntegerModel) -> int:
    """The score of twice the tolerance in every feature, which leaves as much again for noise."""
    space, tolerance = integer_model.profile_space, integer_model.schema.ranges.tolerance
    assert tolerance is not None
    codes = np.ldexp(tolerance[integer_model.schema.pipeline.source_features], space.term.coding.exponents)
    values = np.vecdot(codes[space.term.term_features], abs(space.term.term_weights)) / 2**VALUE_SHIFT
    residuals = 2 * np.append(values, codes[space.extra_features]) * INITIAL_GAIN / 2**16
    return int(np.clip(2048 * np.log2(1 + residuals @ residuals), MIN_THRESHOLD, MAX_THRESHOLD))


def _find_amplitudes(schema: FeatureSchema) -> list[int]:
    """One amplitude of each vibrating signal; none with --active or --allow-quieter."""
    pipeline, windowing = schema.pipeline, schema.pipeline.windowing
    if not windowing or pipeline.activity or windowing.floors is not None:
        return []
    features = np.flatnonzero(match_statistics(windowing, ("power", "rms")))
    features = features[np.isin(pipeline.feature_signals[features], windowing.oscillating_signals)]
    _, first_indices = np.unique(pipeline.feature_signals[features], return_index=True)
    return features[first_indices][:MAX_QUIET_SIGNALS].tolist()


def _compute_quiet_limit(schema: FeatureSchema, feature: int, median: float) -> int:
    assert schema.pipeline.windowing
    steps = schema.pipeline.windowing.decibel_steps[feature]
    return max(
        int(median - QUIET_DECIBELS * steps if steps else median / 10 ** (QUIET_DECIBELS / 20)), -32767
    )
