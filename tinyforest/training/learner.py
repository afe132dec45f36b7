"""Learns a profile one row at a time, in the integers of templates/profile/learning.c.j2."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinyforest.codegen.status import Status
from tinyforest.common.arrays import Ints, Rows
from tinyforest.distance.profile import (
    DITHER_STEP,
    MAX_DRIFT,
    MAX_LEARNT_RESIDUAL,
    MAX_ROW_COUNT,
    MAX_SCORE_EXCESS,
    MAX_THRESHOLD,
    MAX_TRACKED_RESIDUAL,
    MAX_UINT16,
    MEAN_RESIDUAL,
    PROTOTYPE_COUNT,
    REQUIRED_COUNT,
    ROWS_PER_TREE_ALARM,
    WARM_UP_COUNT,
    LearningSettings,
    Profile,
)
from tinyforest.distance.profile_scoring import (
    DRIFT_STEP,
    MAX_LOG_DISTANCE,
    MIN_PROTOTYPE_ROWS,
    compute_distances,
    compute_residuals,
    remove_drift,
)
from tinyforest.features.fixed_point import count_bits
from tinyforest.quantization.integer_model import IntegerModel

_PAIRS = np.triu_indices(PROTOTYPE_COUNT + 1, 1)  # the last index is the new row


class Observation(NamedTuple):
    """One row of `Observations`."""

    codes: Ints
    values: Ints
    tree_score: int
    is_valid: bool
    is_quiet: bool  # as if the machine had stopped


def observe_features(integer_model: IntegerModel, rows: Rows) -> Iterator[Observation]:
    """Yield what a profile sees of each of `rows` (rows, features). A row of NaN is invalid."""
    rows, limits = (
        integer_model.schema.ranges.number_type.cast(rows),
        integer_model.profile_space.settings.quiet_limits,
    )
    is_valid = ~integer_model.find_out_of_range(rows).any(axis=1)
    is_quiet = np.full(len(rows), bool(limits))
    for feature, limit in limits:
        is_quiet &= rows[:, feature] < limit
    return map(Observation, *integer_model.observe_rows(rows), is_valid, is_quiet, strict=True)


def compute_weight(count: int, total: int) -> int:
    """Return about `count` / `total` in Q0.16: a power of two, which needs no division."""
    weight = MAX_UINT16
    while weight and (total := total >> 1) >= count:
        weight >>= 1
    return weight


def blend_values(start: Ints | int, end: Ints | int, weight: int, dither: int) -> Ints:
    """Move `start` toward `end` by the Q0.16 `weight`, rounding with the fraction `dither`."""
    difference = np.asarray(end - start)
    return start + np.sign(difference) * (np.abs(difference) * weight + dither >> 16)


def find_nearest(profile: Profile, distances: Ints) -> tuple[int | None, int]:
    """Return the index of the nearest prototype that scores, if any, and the score of its distance."""
    distances = np.where(profile.row_counts >= MIN_PROTOTYPE_ROWS, distances, MAX_LOG_DISTANCE)
    index = int(distances.argmin())
    return (index if distances[index] < MAX_LOG_DISTANCE else None), int(distances[index])


@dataclass
class Learner:
    """Learns one state of the machine into a copy of `profile`, like name_learner_t."""

    settings: LearningSettings
    profile: Profile
    row_count: int = 0
    mean_score: int = 0
    score_deviation: int = 0
    tree_alarm_count: int = 0

    def __post_init__(self) -> None:
        profile = self.profile
        self._earlier_state_count, self._min_threshold = profile.state_count, profile.threshold
        self.profile = profile.replace(
            row_counts=profile.row_counts.copy(),
            prototypes=profile.prototypes.copy(),
            gains=profile.gains.copy(),
        )
        self._varying_features = np.array(self.settings.varying_features, np.int64)
        self._first_codes = np.zeros(len(self._varying_features), np.int64)
        self._has_varied = np.zeros(len(self._varying_features), bool)

    @property
    def stuck_features(self) -> Ints:
        """The indices of the features that varied in training, and have not changed since the first row."""
        return self._varying_features[~self._has_varied]

    @property
    def status(self) -> Status:
        if self.row_count < REQUIRED_COUNT:
            return Status.LEARNING
        return Status.OK if self._has_varied.all() else Status.NO_VARIATION

    def learn_row(self, row: Observation) -> Status:
        """Score `row`, then add it, like name_profile_learn. Rows after the 32767th change nothing."""
        profile, codes = self.profile, row.codes
        values, is_in_scale = remove_drift(row.values, profile.drifts)
        if not (row.is_valid and is_in_scale):
            return Status.INVALID_INPUT
        if row.is_quiet:
            return Status.IDLE
        if self.row_count == MAX_ROW_COUNT:
            return self.status
        if not self.row_count:
            self._first_codes = codes[self._varying_features]
        self._has_varied |= codes[self._varying_features] != self._first_codes
        self.row_count += 1
        self.tree_alarm_count += int(row.tree_score > 0)
        dither = self.row_count * DITHER_STEP & MAX_UINT16

        distances = compute_distances(values, profile.prototypes, profile.gains)
        nearest, score = find_nearest(profile, distances)
        if self.row_count > WARM_UP_COUNT and nearest is not None:
            self._update_scales(
                score, compute_residuals(values, profile.prototypes[nearest], profile.gains), dither
            )
        else:
            self.mean_score = score
        self._merge_cheapest_pair(values, distances, dither)

        if (status := self.status) == Status.OK:
            threshold = self.mean_score + (self.score_deviation * self.settings.threshold_factor >> 4)
            do_trees_transfer = self.tree_alarm_count * ROWS_PER_TREE_ALARM <= self.row_count
            fields = {
                "state_count": self._earlier_state_count + 1,
                "uses_trees": profile.uses_trees * do_trees_transfer,
                "threshold": max(min(threshold, MAX_THRESHOLD), self._min_threshold),
            }
            if any(getattr(profile, name) != value for name, value in fields.items()):  # validation is slow
                self.profile = profile.replace(**fields)
        return status

    def _update_scales(self, score: int, residuals: Ints, dither: int) -> None:
        """Update the score's statistics and the gains. Later rows weigh more, as the profile improves."""
        weight, score = compute_weight(2, self.row_count), min(score, self.mean_score + MAX_SCORE_EXCESS)
        self.score_deviation = int(
            blend_values(self.score_deviation, abs(score - self.mean_score), weight, dither)
        )
        self.mean_score = int(blend_values(self.mean_score, score, weight, dither))
        gains, residuals = self.profile.gains, np.minimum(residuals, MAX_LEARNT_RESIDUAL)
        updated = gains + (gains * (weight // MEAN_RESIDUAL) >> 16) * (MEAN_RESIDUAL - residuals)
        # A further state only lowers a gain, on an outlier, so that no earlier state starts to alarm.
        is_updated = (residuals == MAX_LEARNT_RESIDUAL) | (not self._earlier_state_count)
        gains[:] = np.where(is_updated, np.minimum(updated, self.settings.max_gain), gains)

    def _merge_cheapest_pair(self, values: Ints, row_distances: Ints, dither: int) -> None:
        """Add `values` as a prototype, then merge the two whose merge adds the least variance."""
        prototypes, row_counts = self.profile.prototypes, self.profile.row_counts
        counts, (firsts, seconds) = np.append(row_counts, 1), _PAIRS
        distances = compute_distances(prototypes[:, None], prototypes, self.profile.gains)
        distances = np.column_stack([distances, row_distances])[firsts, seconds]
        # Ward's cost within a factor of four: the distance times the smaller count, in halved logarithms.
        bit_counts = count_bits(counts.take(_PAIRS).min(axis=0))
        pair = np.where(bit_counts > 0, (distances >> 1) + 1024 * bit_counts, 0).argmin()
        first, second = firsts[pair], seconds[pair]
        total = int(counts[first] + counts[second])
        weight = compute_weight(int(counts[second]), total)
        is_new_row = second == PROTOTYPE_COUNT
        merged = values if is_new_row else prototypes[second]
        prototypes[first] = blend_values(prototypes[first], merged, weight, dither)
        row_counts[first] = min(total, MAX_ROW_COUNT)
        if not is_new_row:
            prototypes[second], row_counts[second] = values, 1


def track_row(profile: Profile, row: Observation) -> tuple[Profile, Status]:
    """Move each drift of `profile` one step toward `row`, unless it alarms, like name_profile_track."""
    if not profile.state_count:
        return profile, Status.LEARNING
    values, is_in_scale = remove_drift(row.values, profile.drifts)
    if not (row.is_valid and is_in_scale):
        return profile, Status.INVALID_INPUT
    nearest, score = find_nearest(profile, compute_distances(values, profile.prototypes, profile.gains))
    if nearest is None or score + profile.uses_trees * row.tree_score > profile.threshold:
        return profile, Status.ANOMALY
    drifts = profile.drifts + np.sign(values - profile.prototypes[nearest])
    is_beyond = (abs(drifts) > MAX_DRIFT) | (
        abs(drifts) * DRIFT_STEP * profile.gains >> 16 > MAX_TRACKED_RESIDUAL
    )
    tracked = profile.replace(drifts=np.where(is_beyond, profile.drifts, drifts))
    return tracked, Status.AT_LIMIT if is_beyond.any() else Status.OK
