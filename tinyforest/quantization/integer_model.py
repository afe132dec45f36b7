"""The integer model common to all forest kinds, and the table that maps its leaf sum to a score."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Rows
from tinyforest.distance.coding import MAX_CODE
from tinyforest.distance.profile import LearningSettings, Profile
from tinyforest.distance.profile_scoring import Observations, ProfileSpace, score_observations
from tinyforest.distance.term import DistanceTerm
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import VALUES_PER_CHUNK, Forest

INVALID_SCORE = 65535  # the raw score of a row that fails the range check; the trees never produce it
MAX_INTERPOLATION_ERROR = 2e-4  # on a score from 0 to 1
FRACTION_BITS = 8


@dataclass(frozen=True)
class ScoreTable:
    """A non-increasing, linearly interpolated lookup table from the leaf sum to the raw score."""

    shift: int  # each entry covers 2^shift sums
    entries: Ints

    @classmethod
    def fit(cls, min_total: int, max_sum: int, half_life: float) -> Self:
        """Approximate 65535 * 2^(-(min_total + sum) / half_life) for sums from 0 to `max_sum`."""
        # A chord exceeds the exponential by at most slope^2 / 8 of its value; the bias halves that error.
        max_slope = 4 * np.sqrt(MAX_INTERPOLATION_ERROR / 2.0 ** (-min_total / half_life))
        shift = int(np.clip(np.log2(max_slope * half_life / np.log(2)), 0, max_sum.bit_length()))
        bias = (2**shift * np.log(2) / half_life) ** 2 / 16 if shift else 0
        totals = min_total + (np.arange((max_sum >> shift) + 2) << shift)
        entries = np.rint(INVALID_SCORE * 2.0 ** (-totals / half_life) * (1 - bias))
        return cls(shift, np.clip(entries, 0, INVALID_SCORE - 1).astype(np.int64))

    def interpolate(self, sums: Ints) -> Ints:
        """Return the raw score, 0 to 65534, of each of `sums`."""
        index = sums >> self.shift
        fraction = (sums << FRACTION_BITS >> self.shift) & (1 << FRACTION_BITS) - 1
        start = self.entries[index]
        return start - ((start - self.entries[index + 1]) * fraction >> FRACTION_BITS)


@dataclass(frozen=True, eq=False)
class IntegerModel(ABC):
    """A forest in integer arithmetic, with the forest's node indices.

    Every `rows` parameter has shape (n, features) and is already cast to the type of `schema.ranges`.
    """

    forest: Forest
    schema: FeatureSchema
    threshold: int  # a row is anomalous when its raw score exceeds this
    distance: DistanceTerm | None = None  # None for a pure forest, whose score comes from `score_table`

    @abstractmethod
    def find_leaves(self, rows: Rows) -> Ints:
        """Return the leaf index of each of `rows`, shape (trees, n)."""

    def snap_thresholds(self, rows: Rows) -> Forest:
        """Return the forest with its splits rounded to a grid that encodes compactly and suits `rows`."""
        return self.forest

    @property
    def stores_samples(self) -> bool:
        """Whether the generated C contains training rows."""
        return self.forest.leaf_samples is not None

    @property
    def has_constant_leaves(self) -> bool:
        """Whether a leaf's value is the same for every row."""
        return not self.stores_samples

    @property
    def forced_child(self) -> Ints | None:
        """Per node, 0 or 1 if every valid row goes left or right, otherwise -1. None if not analyzed."""
        return None

    @cached_property
    def used_features(self) -> Ints:
        """The sorted indices of the features that the trees or the distance term read."""
        used = self.forest.used_features
        return np.union1d(used, self.distance.used_features) if self.distance else used

    @cached_property
    def computed_features(self) -> Ints:
        """The indices of the features that the generated C computes. Only these are range-checked."""
        return self.schema.get_computed_features(self.used_features)

    @property
    def learning(self) -> LearningSettings | None:
        """The settings of a detector that can learn on the device."""
        return self.distance.learning if self.distance and self.distance.dimension_count else None

    @property
    def profile(self) -> Profile | None:
        """The learnt profile that scores instead of the trained prototypes and range, if there is one."""
        return self.learning.profile if self.learning else None

    def with_profile(self, profile: Profile | None) -> Self:
        """Return this model scoring with `profile`, or as trained. `threshold` is unchanged."""
        assert self.distance and self.learning
        return replace(self, distance=self.distance.replace(learning=self.learning.replace(profile=profile)))

    @cached_property
    def profile_space(self) -> ProfileSpace:
        """A profile replaces the alarm limits, so it watches the features that only those limits did."""
        assert self.distance and self.learning
        features = np.setdiff1d(self.computed_features, self.distance.term_features[:, 0])
        if windowing := self.schema.pipeline.windowing:
            features = features[windowing.max_repeats[features] == 0]  # stuck checks keep their bounds
        return ProfileSpace(self.distance, self.learning, features)

    @cached_property
    def ranges(self) -> ValidRanges:
        """The valid ranges of `computed_features`."""
        return self.schema.ranges.select_columns(self.computed_features)

    @cached_property
    def alarm_limits(self) -> ValidRanges:
        """For each feature of the schema, the valid values that are not scored as out of range."""
        ranges = self.schema.ranges
        if not self.distance or self.profile:
            return ranges
        coding, features = self.distance.coding, np.arange(len(ranges.names))
        low, end = (
            coding.find_first_keys(ranges.number_type, features, codes)
            for codes in (coding.low, coding.high + 1)
        )
        keys = np.clip([low, np.maximum(low, end - 1)], ranges.low_keys, ranges.high_keys)
        bounds = ranges.number_type.from_keys(keys).astype(np.float64)
        return ranges.replace(low=bounds[0], high=bounds[1])

    @cached_property
    def node_values(self) -> Ints:
        """Each node's path length, in units of 1 / `forest.leaf_scale`."""
        return np.rint(self.forest.path_length * self.forest.leaf_scale).astype(np.int64)

    @property
    def max_node_values(self) -> Ints:
        """The largest value that each node can give any row."""
        return self.node_values

    @cached_property
    def tree_value_bounds(self) -> tuple[Ints, Ints]:
        """The minimum and maximum value of each tree."""
        topology, values = self.forest.topology, self.node_values
        minima = np.minimum.reduceat(np.where(topology.is_split, values.max(), values), topology.roots)
        return minima, np.maximum.reduceat(
            np.where(topology.is_split, 0, self.max_node_values), topology.roots
        )

    @cached_property
    def min_total(self) -> int:
        """The total of the trees' minimum values, which a leaf sum excludes."""
        return int(self.tree_value_bounds[0].sum())

    @cached_property
    def max_sum(self) -> int:
        return int(self.tree_value_bounds[1].sum()) - self.min_total

    @cached_property
    def score_table(self) -> ScoreTable:
        half_life = self.forest.tree_count * self.forest.leaf_scale * self.forest.normaliser
        return ScoreTable.fit(self.min_total, self.max_sum, half_life)

    @cached_property
    def exit_sum(self) -> int:
        """The smallest leaf sum that is normal. Trees only add, so the verdict can exit early there."""
        return int((self.score_table.interpolate(np.arange(self.max_sum + 1)) > self.threshold).sum())

    def compute_tree_values(self, rows: Rows) -> Ints:
        """Return the path lengths of `rows`, shape (trees, n), in units of 1 / `forest.leaf_scale`."""
        return self.node_values.take(self.find_leaves(rows))

    def compute_sums(self, rows: Rows) -> Ints:
        """Return the leaf sum of each of `rows`, from 0 to `max_sum`."""
        chunks = np.array_split(rows, 1 + len(rows) * self.forest.tree_count // VALUES_PER_CHUNK)
        return (
            np.concatenate([self.compute_tree_values(chunk).sum(axis=0) for chunk in chunks]) - self.min_total
        )

    def find_out_of_range(self, rows: Rows) -> Bools:
        """Return which values of `rows` fail the range check, shape (n, features)."""
        is_checked = np.zeros(rows.shape[1], bool)
        is_checked[self.computed_features] = True
        violations = self.schema.ranges.find_violations(rows)
        if self.distance:
            violations |= abs(self.distance.coding.encode(rows)) > MAX_CODE
        return violations & is_checked

    def observe_rows(self, rows: Rows) -> Observations:
        """Return what a profile needs of `rows`."""
        coding = self.profile_space.term.coding
        codes = coding.encode(rows)
        overshoot = coding.compute_overshoot(codes)[:, self.computed_features].sum(axis=1)
        return self.profile_space.observe_rows(codes, overshoot, self.compute_sums(rows))

    def compute_profile_scores(self, rows: Rows, profile: Profile) -> Ints:
        """Return the raw score of each of `rows` under the learnt `profile`."""
        scores = score_observations(profile, self.observe_rows(rows))
        return np.where(self.find_out_of_range(rows).any(axis=1), INVALID_SCORE, scores)

    def compute_raw_scores(self, rows: Rows) -> Ints:
        """Return the raw score of each of `rows`: 0 to 65534, or `INVALID_SCORE`."""
        if self.profile:
            return self.compute_profile_scores(rows, self.profile)
        sums = self.compute_sums(rows)
        if self.distance:
            codes = self.distance.coding.encode(rows)
            overshoot = self.distance.coding.compute_overshoot(codes)[:, self.computed_features].sum(axis=1)
            scores = self.distance.compute_scores(codes, overshoot, sums)
        else:
            scores = self.score_table.interpolate(sums)
        return np.where(self.find_out_of_range(rows).any(axis=1), INVALID_SCORE, scores)
