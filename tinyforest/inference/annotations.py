"""The text that accompanies an alarm: its reason, and the features that explain it."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from tinyforest.common.arrays import Rows
from tinyforest.data.batch import Batch
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.quantization.alarm_limits import compute_overshoot
from tinyforest.quantization.attribution import FeatureAttribution
from tinyforest.quantization.integer_model import IntegerModel

MAX_EXPLAINED_FEATURES = 3
MIN_RELATIVE_CONTRIBUTION = 1 / 8  # of the largest; noise in an unrelated feature gives less


def describe_range_alarms(integer_model: IntegerModel, features: Rows) -> list[str]:
    """Per row of `features` (rows, features): its first invalid value, or else the furthest out of range."""
    schema = integer_model.schema
    rows = schema.ranges.number_type.cast(features)
    is_invalid = integer_model.find_out_of_range(rows) | ~np.isfinite(features)
    has_invalid = is_invalid.any(axis=1)
    indices = np.where(
        has_invalid, is_invalid.argmax(axis=1), compute_overshoot(integer_model, rows).argmax(axis=1)
    )
    values = features[np.arange(len(features)), indices]
    alarm_schema = schema.replace(ranges=integer_model.alarm_limits)
    return [
        (schema if invalid else alarm_schema).describe_violation(feature, value)
        for invalid, feature, value in zip(
            has_invalid.tolist(), indices.tolist(), values.tolist(), strict=True
        )
    ]


def explain_rows(integer_model: IntegerModel, features: Batch) -> list[str]:
    """Name the largest contributors to the score of each row of `features`, joined by semicolons."""
    schema, attribution = integer_model.schema, FeatureAttribution.from_integer_model(integer_model)
    assert attribution
    contributions = attribution.compute_contributions(
        schema.ranges.number_type.cast(features.values), partial(compute_raw_scores, integer_model)
    )
    if integer_model.distance:
        largest = contributions.max(axis=1, keepdims=True)
        contributions = np.where(contributions >= MIN_RELATIVE_CONTRIBUTION * largest, contributions, 0)
    rankings = np.argsort(-contributions, axis=1, kind="stable")[:, :MAX_EXPLAINED_FEATURES]
    counts = np.count_nonzero(contributions, axis=1).tolist()
    explanations = [
        ";".join(schema.ranges.names[feature] for feature in ranking[:count])
        for ranking, count in zip(rankings.tolist(), counts, strict=True)
    ]
    if not schema.pipeline.is_identity:  # an invalid reading makes every feature NaN, but its error names it
        names = (*schema.input_ranges.names, *schema.pipeline.signal_names)
        for row in np.flatnonzero(np.isnan(features.values).all(axis=1)):
            explanations[row] = _find_subject(features.errors.get(int(features.positions[row]), ""), names)
    return explanations


def _find_subject(error: str, names: Iterable[str]) -> str:
    """The longest of `names` with which `error` starts; empty if it concerns a whole line."""
    return max((name for name in names if error.startswith((f"{name} ", f"{name}:"))), key=len, default="")
