"""The integer model of a pairwise forest: hyperplanes, nearest-neighbor leaves, and decay outside the box."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Rows
from tinyforest.forest.forest import (
    MIN_RELATIVE_DISTANCE,
    Forest,
    average_path_length,
    compute_min_squared_distances,
)
from tinyforest.forest.settings import DEFAULT_SAMPLE_COUNT, MIN_SAMPLES_FROM_POOL, POOL_TO_SAMPLE_RATIO
from tinyforest.quantization.hyperplane import (
    CODE_BIAS,
    CODES_PER_SPAN,
    HyperplaneIntegerModel,
    InputQuantizer,
)
from tinyforest.quantization.integer_model import INVALID_SCORE

BOX_RADIUS = CODES_PER_SPAN // 2  # in codes
OVERSHOOT_SHIFT = 6  # the distance from the bounding box is in units of 1/256 span
BYTE_SHIFT, WORD_SHIFT = 6, 1  # from a code to a pool coordinate of 8 or 16 bits
MAX_DENSITY_RATIO = 15  # the bound on half_spacing / distance
MIN_HALF_SPACING = 512  # distances are scaled up until half_spacing is at least this
MAX_EFFECTIVE_COUNT = 0xFFFF

KERNEL_BYTES = 1800  # approximate code size; the rest of a flash budget holds the pool and the trees
BYTE_INDEX_COUNT = 256


@dataclass(frozen=True)
class NearestNeighborLeaves:
    """A leaf of m samples adds the number of `step_thresholds` that are <= m * half_spacing / d, where

    d = max(min_distance, isqrt(min(nearest squared distance, max_squared_distance) * 4^distance_shift)).
    """

    features: Ints  # the varying features
    shift: int  # a coordinate is code >> shift
    pool: Ints  # distinct points, (points, len(features))
    indices: Ints  # into the pool; a node's are indices[start:][:count]
    start: Ints
    count: Ints
    distance_shift: int
    half_spacing: int
    step_thresholds: Ints  # the smallest n at which round(c(n) * leaf_scale) reaches 1, 2, 3...

    @classmethod
    def from_forest(cls, forest: Forest, quantizer: InputQuantizer) -> Self:
        samples, box = forest.leaf_samples, forest.box
        assert samples and box
        features = np.flatnonzero(box.is_varying)
        spacing = samples.estimate_spacing(len(features))
        byte_error = np.sqrt(len(features) / 6) / (CODES_PER_SPAN >> BYTE_SHIFT)
        shift = BYTE_SHIFT if byte_error <= MIN_RELATIVE_DISTANCE * spacing else WORD_SHIFT
        codes = quantizer.encode(box.low + samples.points * box.span)[:, features].clip(
            -BOX_RADIUS, BOX_RADIUS - 1
        )
        pool, inverse = np.unique(codes >> shift, axis=0, return_inverse=True)
        indices, start, count = (
            inverse.ravel()[samples.indices.ravel()],
            forest.leaf_sample_start,
            forest.leaf_sample_count,
        )

        unscaled = spacing / 2 * (CODES_PER_SPAN >> shift)
        distance_shift = max(0, int(np.ceil(np.log2(MIN_HALF_SPACING / unscaled))))
        half_spacing = MAX_DENSITY_RATIO * round(unscaled * 2**distance_shift / MAX_DENSITY_RATIO)

        max_count = min(MAX_EFFECTIVE_COUNT, MAX_DENSITY_RATIO * int(count[~forest.topology.is_split].max()))
        steps = np.rint(average_path_length(np.arange(max_count + 1)) * forest.leaf_scale)
        step_thresholds = np.searchsorted(steps, np.arange(1, steps[-1] + 1))
        return cls(
            features, shift, pool, indices, start, count, distance_shift, half_spacing, step_thresholds
        )

    @property
    def min_distance(self) -> int:
        return self.half_spacing // MAX_DENSITY_RATIO

    @property
    def max_squared_distance(self) -> int:
        return 0xFFFFFFFF >> 2 * self.distance_shift

    @property
    def max_increments(self) -> Ints:
        return np.searchsorted(self.step_thresholds, MAX_DENSITY_RATIO * self.count, side="right")

    def compute_increments(self, codes: Ints, leaves: Ints) -> Ints:
        """Return what each of `leaves` (trees, n) adds to its value for `codes` (n, features)."""
        points, count = (codes[:, self.features] >> self.shift).astype(np.float64), self.count[leaves]
        squared = compute_min_squared_distances(
            points, self.pool.astype(float), self.indices, self.start[leaves], count
        )
        distance = np.sqrt(np.minimum(squared, self.max_squared_distance) * 4**self.distance_shift).astype(
            np.int64
        )
        effective_count = count * self.half_spacing // np.maximum(distance, self.min_distance)
        return np.searchsorted(self.step_thresholds, effective_count, side="right")


class PairwiseIntegerModel(HyperplaneIntegerModel):
    @property
    def is_empty(self) -> Bools:
        return self.forest.is_missing

    @cached_property
    def nearest(self) -> NearestNeighborLeaves | None:
        return NearestNeighborLeaves.from_forest(self.forest, self.quantizer) if self.stores_samples else None

    @property
    def max_node_values(self) -> Ints:
        return self.node_values + (self.nearest.max_increments if self.nearest else 0)

    @cached_property
    def decay_factors(self) -> Ints:
        """Per bit of the distance from the box, the Q0.16 factor applied to 65534 - score."""
        feature_count = max(1, int(self.box.is_varying.sum()))
        max_overshoot = ((CODE_BIAS - BOX_RADIUS) >> OVERSHOOT_SHIFT) * np.sqrt(feature_count)
        spans = 2.0 ** np.arange(int(max_overshoot).bit_length()) / (CODES_PER_SPAN >> OVERSHOOT_SHIFT)
        return np.minimum(np.rint(65536 * np.exp(-self.box.decay * spans)), 65535).astype(np.int64)

    def compute_tree_values(self, rows: Rows) -> Ints:
        codes = self.quantizer.encode(rows)
        leaves = self.find_leaves_from_codes(codes)
        return self.node_values.take(leaves) + (
            self.nearest.compute_increments(codes, leaves) if self.nearest else 0
        )

    def apply_decay(self, raw_scores: Ints, rows: Rows) -> Ints:
        """Raise the trees' `raw_scores` (n,) for those of `rows` that are outside the bounding box."""
        excess = np.maximum(np.abs(self.quantizer.encode(rows)[:, self.box.is_varying]) - BOX_RADIUS, 0)
        overshoot = np.sqrt(((excess >> OVERSHOOT_SHIFT) ** 2).sum(axis=1)).astype(np.int64)
        complement = INVALID_SCORE - 1 - raw_scores
        for bit, factor in enumerate(self.decay_factors):
            complement = np.where(overshoot >> bit & 1, complement * factor >> 16, complement)
        return np.where(raw_scores == INVALID_SCORE, INVALID_SCORE, INVALID_SCORE - 1 - complement)

    def compute_raw_scores(self, rows: Rows) -> Ints:
        scores = super().compute_raw_scores(rows)
        return scores if self.distance else self.apply_decay(scores, rows)


def choose_pool_size(feature_count: int, flash: int) -> int:
    """Return the pool size, in rows, that leaves the trees about half of the table space in `flash` bytes."""
    row_count = (flash - KERNEL_BYTES) // (2 * feature_count + 4)
    if row_count < 4 * BYTE_INDEX_COUNT:  # too few to justify 16-bit indices
        return int(np.clip(row_count, MIN_SAMPLES_FROM_POOL, BYTE_INDEX_COUNT))
    return min(row_count, POOL_TO_SAMPLE_RATIO * DEFAULT_SAMPLE_COUNT)
