"""The score of a row under a learnt profile. templates/profile/scoring.c.j2 is its C form."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinyforest.common.arrays import Bools, Ints
from tinyforest.distance.profile import MAX_UINT16, LearningSettings, Profile
from tinyforest.distance.term import (
    DISTANCE_FLOOR,
    LOG_DISTANCE_GAIN,
    MAX_DISTANCE,
    OUT_OF_RANGE_SCORE,
    DistanceTerm,
    compute_log2,
)

VALUE_SHIFT = 4  # 3 bits finer than the trained term, so that running means do not stall
VALUE_BIAS = 0x8000
DRIFT_STEP = 2  # in units of a value
MAX_RESIDUAL = 4096  # its square alone saturates the distance
MAX_LOG_DISTANCE = 49144  # of MAX_DISTANCE
MIN_PROTOTYPE_ROWS = 5  # a prototype of fewer rows may be an outlier, so it does not score
CODE_STEP = 2048  # the largest power of two whose values fit 16 bits with every weight and drift


class Observations(NamedTuple):
    """What a profile needs of each row. It does not depend on the profile."""

    codes: Ints  # rows x features
    values: Ints  # rows x dimensions: the whitened codes plus VALUE_BIAS
    tree_scores: Ints  # 0 unless the trees find the row more anomalous than healthy training rows


@dataclass(frozen=True)
class ProfileSpace:
    """A profile's dimensions: those of `term`, then the codes of `extra_features`, which `term` lacks."""

    term: DistanceTerm
    settings: LearningSettings
    extra_features: Ints

    @property
    def dimension_count(self) -> int:
        return self.term.dimension_count + len(self.extra_features)

    def create_empty_profile(self) -> Profile:
        return Profile.create_empty(self.dimension_count, self.settings.min_threshold)

    def whiten_codes(self, codes: Ints) -> Ints:
        """Return the unbiased values (rows, dimensions) of `codes` (rows, features)."""
        return np.hstack([self.term.whiten(codes, VALUE_SHIFT), codes[:, self.extra_features]])

    def observe_rows(self, codes: Ints, overshoot: Ints, leaf_sums: Ints) -> Observations:
        """Whiten `codes` (rows, features). A row with `overshoot` gets the trees' highest score."""
        shortfall = self.settings.healthy_leaf_sum - np.where(overshoot > 0, 0, leaf_sums)
        tree_scores = (self.term.tree_gain * shortfall).clip(0, OUT_OF_RANGE_SCORE - 1)
        return Observations(codes, self.whiten_codes(codes) + VALUE_BIAS, tree_scores)


def remove_drift(values: Ints, drifts: Ints) -> tuple[Ints, Bools]:
    """Return `values` (..., dimensions) less the tracked `drifts`, and whether each row fits 16 bits."""
    values = values - DRIFT_STEP * drifts
    return values, ((values >= 0) & (values <= MAX_UINT16)).all(axis=-1)


def compute_residuals(values: Ints, prototypes: Ints, gains: Ints) -> Ints:
    """Return the magnitude of each difference between `values` and `prototypes`, scaled by `gains`."""
    return np.minimum(abs(values - prototypes) * gains >> 16, MAX_RESIDUAL)


def compute_distances(values: Ints, prototypes: Ints, gains: Ints) -> Ints:
    """Return 2048 * log2 of the squared distances over the last axis, at most MAX_LOG_DISTANCE."""
    residuals = compute_residuals(values, prototypes, gains)
    distances = np.minimum(DISTANCE_FLOOR + np.vecdot(residuals, residuals), MAX_DISTANCE)
    return LOG_DISTANCE_GAIN * compute_log2(distances)


def score_observations(profile: Profile, observations: Observations) -> Ints:
    """Return the raw score of each row, or 65535 where a value does not fit 16 bits."""
    values, is_valid = remove_drift(observations.values, profile.drifts)
    distances = np.full(len(values), MAX_LOG_DISTANCE)
    for prototype in profile.prototypes[profile.row_counts >= MIN_PROTOTYPE_ROWS]:
        distances = np.minimum(distances, compute_distances(values, prototype, profile.gains))
    scores = distances + profile.uses_trees * observations.tree_scores
    return np.where(is_valid, np.minimum(scores, OUT_OF_RANGE_SCORE - 1), MAX_UINT16)


def compute_distance_drops(space: ProfileSpace, profile: Profile, values: Ints) -> Ints:
    """Return how far each feature alone can lower the squared distance to the prototypes, (rows, features).

    `values` (rows, dimensions) are those of `Observations`. Changing one feature moves a row along a line,
    so the best change is the projection of the residual on that line. No distance saturates here.
    """

    def scale_differences(differences: Ints) -> Ints:
        return np.sign(differences) * (abs(differences) * profile.gains >> 16)

    steps = CODE_STEP * np.eye(len(space.term.coding.centers), dtype=np.int64)
    slopes = scale_differences(space.whiten_codes(steps))
    prototypes = profile.prototypes[profile.row_counts >= MIN_PROTOTYPE_ROWS]
    if not len(prototypes):
        return np.zeros((len(values), len(slopes)), np.int64)
    residuals = scale_differences(remove_drift(values, profile.drifts)[0] - prototypes[:, None])
    distances, products = np.vecdot(residuals, residuals)[..., None], abs(residuals @ slopes.T)
    projections = (products << 16) // np.maximum(np.vecdot(slopes, slopes), 1) * products >> 16
    return distances.min(axis=0) - (distances - projections).min(axis=0)
