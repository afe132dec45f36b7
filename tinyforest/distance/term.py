"""The distance term in integers, and how it joins the trees' leaf sum in one score."""

from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.records import Record, require
from tinyforest.distance.coding import FeatureCoding
from tinyforest.distance.profile import LearningSettings

MAX_TERMS_PER_ROW = 5  # so that a whitened value fits 16 bits, and the sum before it 24
MAX_WEIGHT = 127
WHITENING_SHIFT = 7
MAX_PROTOTYPE_COUNT = 255
FEW_PROTOTYPES = 4  # beside trees, up to this many get a smaller kernel, with no early exit

DISTANCE_FLOOR = 4  # added to every squared distance, so that its logarithm exists
GAIN_SHIFT = 6
MIN_GAIN, MAX_GAIN = 1 << GAIN_SHIFT, 255
MAX_DISTANCE = (1 << 24) - 1

LOG_FRACTION_BITS = 8
LOG_DISTANCE_GAIN = 8  # a doubled squared distance adds 2048 to the raw score
MAX_TREE_GAIN = 255
OUT_OF_RANGE_SCORE = 57344  # 0.875: rows within the alarm limits score below this, the others from here up
OVERSHOOT_SHIFT = 2
MAX_VALID_SCORE = 65534

DISTANCES_PER_CHUNK = 1 << 18


class DistanceTerm(Record, frozen=True):
    """For a row whose codes all lie within the alarm limits:

    whitened[i] = (sum over t of term_weights[i, t] * code[term_features[i, t]]) >> 7
    distance    = min(2^24 - 1, min over k of (4 + |whitened - prototypes[k]|^2) * gains[k] >> 6)
    raw         = clip(offset + 8 * log2(distance) - tree_gain * leaf sum, 0, 57343)

    With no dimension there is no prototype, and the logarithm is left out.
    Any other valid row scores min(57344 + (total overshoot >> 2), 65534).
    """

    coding: FeatureCoding
    term_features: Ints  # dimensions x terms
    term_weights: Ints  # dimensions x terms; the first term is the dimension's own feature, and 0 is padding
    prototypes: Ints  # prototypes x dimensions, those that cover the most training rows first
    gains: Ints  # per prototype; larger for a tighter cluster
    offset: int
    tree_gain: int = 0
    learning: LearningSettings | None = None  # with --learn-on-device

    def __post_init__(self) -> None:
        features, weights, prototypes = self.term_features, self.term_weights, self.prototypes
        require(
            features.ndim == 2
            and features.shape == weights.shape
            and 1 <= weights.shape[1] <= MAX_TERMS_PER_ROW
            and prototypes.shape == (len(self.gains), len(weights))
            and self.gains.ndim == 1
            and (len(prototypes) > 0) == (len(weights) > 0)
            and len(prototypes) <= MAX_PROTOTYPE_COUNT,
            "the whitening weights and the prototypes do not match",
        )
        require(
            ((features >= 0) & (features < len(self.coding.centers))).all(), "a feature index is out of range"
        )
        require((abs(weights) <= MAX_WEIGHT).all(), f"a whitening weight exceeds {MAX_WEIGHT}")
        require(((prototypes >= -128) & (prototypes <= 127)).all(), "a prototype does not fit a signed byte")
        require(
            ((self.gains >= MIN_GAIN) & (self.gains <= MAX_GAIN)).all(), "a prototype's gain is out of range"
        )
        require(
            abs(self.offset) < 1 << 30 and 0 <= self.tree_gain <= MAX_TREE_GAIN,
            "the score's scale is out of range",
        )

    @property
    def dimension_count(self) -> int:
        return len(self.term_weights)

    @cached_property
    def used_features(self) -> Ints:
        """The sorted indices of the features that have a weight."""
        return np.unique(self.term_features[self.term_weights != 0])

    def take_prototypes(self, indices: Ints) -> Self:
        """Return the term with only the prototypes at `indices`, in that order."""
        return self.replace(prototypes=self.prototypes[indices], gains=self.gains[indices])

    def take_dimensions(self, indices: Ints) -> Self:
        """Return the term with only the dimensions at `indices`, in that order."""
        features, weights = self.term_features[indices], self.term_weights[indices]
        return self.replace(
            term_features=features, term_weights=weights, prototypes=self.prototypes[:, indices]
        )

    def whiten(self, codes: Ints, shift: int = WHITENING_SHIFT) -> Ints:
        """Return the whitened values (rows, dimensions) of in-range `codes` (rows, features)."""
        totals = np.zeros((len(codes), self.dimension_count), np.int64)
        for features, weights in zip(self.term_features.T, self.term_weights.T, strict=True):
            totals += codes.take(features, axis=1) * weights
        return totals >> shift

    def compute_prototype_distances(self, whitened: Ints) -> Floats:
        """Return the distances (rows, prototypes) of `whitened` (rows, dimensions), as exact floats."""
        points, prototypes = whitened.astype(np.float64), self.prototypes.astype(np.float64)
        squared = (points**2).sum(axis=1)[:, None] - 2 * points @ prototypes.T + (prototypes**2).sum(axis=1)
        return np.floor((squared + DISTANCE_FLOOR) * (self.gains / MIN_GAIN))

    def compute_log_distances(self, codes: Ints) -> Ints:
        """Return log2 of the distance of each row of `codes` (rows, features), in 256ths."""
        if not self.dimension_count:
            return np.zeros(len(codes), np.int64)
        codes = codes.clip(self.coding.low, self.coding.high)
        chunks = np.array_split(codes, 1 + len(codes) * len(self.prototypes) // DISTANCES_PER_CHUNK)
        distances = [self.compute_prototype_distances(self.whiten(chunk)).min(axis=1) for chunk in chunks]
        return compute_log2(np.minimum(np.concatenate(distances), MAX_DISTANCE).astype(np.int64))

    def compute_scores(self, codes: Ints, overshoot: Ints, leaf_sums: Ints) -> Ints:
        """Return the raw scores of valid rows from their `codes`, total `overshoot` and `leaf_sums`."""
        scores = (
            self.offset + LOG_DISTANCE_GAIN * self.compute_log_distances(codes) - self.tree_gain * leaf_sums
        )
        out_of_range = np.minimum(OUT_OF_RANGE_SCORE + (overshoot >> OVERSHOOT_SHIFT), MAX_VALID_SCORE)
        return np.where(overshoot > 0, out_of_range, scores.clip(0, OUT_OF_RANGE_SCORE - 1))


def compute_log2(values: Ints) -> Ints:
    """Return log2 of positive `values` in 256ths: the exponent, then the 8 bits after the leading one."""
    fraction, exponent = np.frexp(values)
    mantissa = np.ldexp(fraction, LOG_FRACTION_BITS + 1).astype(np.int64)
    return ((exponent.astype(np.int64) - 2) << LOG_FRACTION_BITS) + mantissa
