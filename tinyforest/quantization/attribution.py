"""Feature attribution by ablation.

Each feature in turn is replaced by its baseline values while the rest of the row is unchanged, which also
detects a fault in a combination of features. The score drop is weighted by the rarity of the value,
because a detector discriminates poorly near the edge of its training range. A distance term gets more
baseline values, since one of them must restore a narrow relation between features.

The baseline values describe the training unit, so a learnt profile uses its own prototypes instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from tinyforest.common.arrays import Ints, Rows
from tinyforest.distance.profile import Profile
from tinyforest.distance.profile_scoring import compute_distance_drops, score_observations
from tinyforest.distance.term import MAX_VALID_SCORE, OUT_OF_RANGE_SCORE, OVERSHOOT_SHIFT
from tinyforest.forest.forest import VALUES_PER_CHUNK
from tinyforest.quantization.alarm_limits import compute_overshoot
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel

SCORE_DROP_OFFSET = 256  # added to every drop, so that rarity counts even where the score barely changes
NO_COLUMN = -1
MAX_GRID_SIZE, MAX_GRID_VALUES = 13, 512  # evenly spaced baseline values: per feature, and in total


@dataclass(frozen=True)
class FeatureAttribution:
    """The arrays have one column per feature, like the generated tables."""

    integer_model: IntegerModel
    baseline_values: Rows
    bin_edges: Ints  # sort keys
    weights: Ints  # per histogram bin; zero for a feature that the detector does not read

    @classmethod
    def from_integer_model(cls, integer_model: IntegerModel) -> Self | None:
        """Return None if `integer_model` has no feature statistics."""
        ranges, forest = integer_model.schema.ranges, integer_model.forest
        if not (statistics := ranges.statistics):
            return None
        number_type, limits = ranges.number_type, integer_model.alarm_limits
        baseline_values = statistics.baseline_values
        if integer_model.distance:
            size = min(MAX_GRID_SIZE, MAX_GRID_VALUES // len(integer_model.computed_features))
            low, high = statistics.histogram_range
            grid = low + (high - low) * ((np.arange(size) + 0.5) / size)[:, None]
            baseline_values = np.vstack([baseline_values, grid])
        baseline_values = number_type.cast(baseline_values.clip(limits.low, limits.high))
        bin_edges = number_type.ceil_to_keys(statistics.bin_edges.clip(limits.low, limits.high))
        is_used = np.isin(np.arange(forest.feature_count), integer_model.used_features)
        return cls(integer_model, baseline_values, bin_edges, statistics.bin_weights * is_used)

    def compute_contributions(self, rows: Rows, score_rows: Callable[[Rows], Ints] | None = None) -> Ints:
        """Return the unnormalized contribution of each value in `rows` (n, features).

        In a row that is invalid or outside the alarm limits, it is the score that each such value would
        give alone, and 0 for the others. `score_rows` replaces the NumPy scorer.
        """
        integer_model = self.integer_model
        if integer_model.profile:
            return self._attribute_to_profile(rows, integer_model.profile)
        overshoot = compute_overshoot(integer_model, rows)
        graded = np.minimum(OUT_OF_RANGE_SCORE + (overshoot >> OVERSHOOT_SHIFT), MAX_VALID_SCORE)
        contributions = np.where(
            integer_model.find_out_of_range(rows), INVALID_SCORE, graded * (overshoot > 0)
        )
        in_range = ~contributions.any(axis=1)
        if in_range.any():
            contributions[in_range] = self._ablate_features(
                rows[in_range], score_rows or integer_model.compute_raw_scores
            )
        return contributions

    def _attribute_to_profile(self, rows: Rows, profile: Profile) -> Ints:
        """Invalid input and an alarm that needs the trees come from the trained model, which explains it."""
        model = self.integer_model
        observations, scores = model.observe_rows(rows), model.compute_profile_scores(rows, profile)
        distances = score_observations(profile.replace(uses_trees=0), observations)
        is_trained = (scores == INVALID_SCORE) | (distances <= profile.threshold) & (
            scores > profile.threshold
        )
        contributions = np.zeros(rows.shape, np.int64)
        contributions[~is_trained] = compute_distance_drops(
            model.profile_space, profile, observations.values[~is_trained]
        )
        if is_trained.any() and (trained := self.from_integer_model(model.with_profile(None))):
            contributions[is_trained] = trained.compute_contributions(rows[is_trained])
        return contributions

    def _ablate_features(self, rows: Rows, score_rows: Callable[[Rows], Ints]) -> Ints:
        integer_model, baseline_count = self.integer_model, len(self.baseline_values)
        scores, drops = score_rows(rows), np.zeros(rows.shape, np.int64)
        chunk_size = max(1, VALUES_PER_CHUNK // self.baseline_values.size)
        for chunk in (slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size)):
            ablated = np.repeat(rows[None, chunk], baseline_count, axis=0)
            for feature in integer_model.used_features:
                ablated[..., feature] = self.baseline_values[:, feature, None]
                ablated_scores = score_rows(ablated.reshape(-1, rows.shape[1])).reshape(baseline_count, -1)
                drops[chunk, feature] = np.maximum(scores[chunk] - ablated_scores.min(axis=0), 0)
                ablated[..., feature] = rows[chunk, feature]
        keys = integer_model.schema.ranges.number_type.to_keys(rows)
        for feature in integer_model.used_features:
            bins = np.searchsorted(self.bin_edges[:, feature], keys[:, feature], "right")
            drops[:, feature] = (drops[:, feature] + SCORE_DROP_OFFSET) * self.weights[bins, feature]
        return drops

    @property
    def input_indices(self) -> Ints:
        """Per feature, the input column that the generated C reports: the first that it is computed from."""
        pipeline, features = (
            self.integer_model.schema.pipeline,
            range(self.integer_model.forest.feature_count),
        )
        return np.array([next(iter(pipeline.get_input_columns(feature)), NO_COLUMN) for feature in features])

    def find_top_input(self, rows: Rows) -> Ints:
        """Return the input column with the largest contribution to each of `rows`, or `NO_COLUMN`."""
        contributions = self.compute_contributions(rows)
        return np.where(
            contributions.any(axis=1), self.input_indices[contributions.argmax(axis=1)], NO_COLUMN
        )
