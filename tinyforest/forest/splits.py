"""Axis-aligned and hyperplane splits, and the bounding box that gives hyperplanes a common scale."""

from collections.abc import Sequence
from typing import ClassVar, Self

import msgspec
import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows
from tinyforest.common.records import Record, require
from tinyforest.data.sample import Extrema

INT8_WEIGHT_NORM = 127  # the Euclidean norm of a weight vector whose elements must fit int8
SUMMATION_TOLERANCE = 1e-13  # relative to the sum of |terms|; exceeds the error of any summation order
MAX_FLOAT_SCORE = 1 - 1e-6


def gather_columns(rows: Rows, columns: Ints) -> Rows:
    """Return rows[i, columns[t, i]] for C-contiguous `rows`; faster than indexing by pairs."""
    return rows.ravel().take(columns + np.arange(len(rows)) * rows.shape[1])


def normalize_rows(vectors: Floats) -> Floats:
    """Scale each row of `vectors` to unit Euclidean norm. A zero row stays zero."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def round_to_int8_weights(weights: Floats) -> Floats:
    """Normalize each row of `weights` and round it to multiples of 1/127, which int8 holds exactly."""
    return np.rint(normalize_rows(weights) * INT8_WEIGHT_NORM) / INT8_WEIGHT_NORM


class NodeArrays(Record, frozen=True):
    """Every field has one entry per node. The entries of a leaf are unused."""

    def take(self, node_indices: Ints) -> Self:
        return type(self)(*(array[node_indices] for array in msgspec.structs.astuple(self)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*map(msgspec.structs.astuple, parts), strict=True)))


class AxisSplits(NodeArrays, frozen=True, tag="axis"):
    """A row goes right when row[feature] >= threshold."""

    feature: Ints
    threshold: Floats

    def __post_init__(self) -> None:
        shapes_match = self.feature.ndim == 1 and self.feature.shape == self.threshold.shape
        require(shapes_match, "the splits' feature and threshold differ in shape")
        require(np.isfinite(self.threshold).all(), "a split threshold is not finite")

    @property
    def features(self) -> Ints:
        """The features that each node reads, shape (nodes, 1)."""
        return self.feature[:, None]

    def goes_right(self, rows: Rows, nodes: Ints) -> Bools:
        """Test `rows` (n, features) at `nodes` (trees, n)."""
        return gather_columns(rows, self.feature.take(nodes)) >= self.threshold.take(nodes)


class HyperplaneSplits(NodeArrays, frozen=True, tag="plane"):
    """A row goes right when dot(row[features], weights) >= offset."""

    PRODUCT_DTYPE: ClassVar[type] = np.float64

    features: Ints  # (nodes, features per split), ascending
    weights: Floats
    offset: Floats

    def __post_init__(self) -> None:
        features, weights = self.features, self.weights
        shapes_match = features.shape == weights.shape and self.offset.shape == weights.shape[:1]
        require(
            features.ndim == 2 and shapes_match, "the splits' features, weights and offset differ in shape"
        )
        require(np.isfinite(weights).all() and np.isfinite(self.offset).all(), "a hyperplane is not finite")
        preceding_max = np.maximum.accumulate(features[:, :-1], axis=1)
        is_ascending = (features[:, 1:] > preceding_max) | (weights[:, 1:] == 0)
        require(features.shape[1] and is_ascending.all(), "a hyperplane's features are out of order")

    @classmethod
    def from_points(cls, points: Floats, features: Ints, weights: Floats) -> Self:
        """Create hyperplanes through `points`; all three arrays have shape (nodes, features per split).

        A row on its hyperplane, as duplicates are, goes right regardless of rounding.
        """
        terms = weights * points
        return cls(features, weights, terms.sum(axis=1) - SUMMATION_TOLERANCE * np.abs(terms).sum(axis=1))

    def goes_right(self, rows: Rows, nodes: Ints) -> Bools:
        """Test `rows` (n, features) at `nodes` (trees, n)."""
        total = np.zeros(nodes.shape)
        for feature, weight in zip(self.features.T, self.weights.T, strict=True):
            product = gather_columns(rows, feature[nodes]) * weight[nodes]
            total += product.astype(self.PRODUCT_DTYPE, copy=False)
        return total >= self.offset.take(nodes)


class Float32HyperplaneSplits(HyperplaneSplits, frozen=True, tag="plane32"):
    """Hyperplanes imported from Spark, which rounds each product to float32."""

    PRODUCT_DTYPE: ClassVar[type] = np.float32


Splits = AxisSplits | HyperplaneSplits | Float32HyperplaneSplits


class BoundingBox(Record, frozen=True):
    """The per-feature range of the training rows. A span is high - low."""

    low: Floats
    high: Floats
    wide_weights: bool = False  # the hyperplanes were not drawn with int8 weights, so they need int32
    decay: float = 0.0  # outside the box, 1 - score is multiplied by exp(-decay * distance in spans)

    def __post_init__(self) -> None:
        require(
            self.low.ndim == 1 and self.low.shape == self.high.shape, "box.low and box.high differ in shape"
        )
        require(
            (np.isfinite(self.span) & (self.span >= 0)).all(), "box.high - box.low must be finite and >= 0"
        )
        require(0 <= self.decay <= 1, f"box.decay must be 0 to 1, got {self.decay}")

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """Bound `rows` (n, features) without outliers, one of which would compress its whole column."""
        return cls(*Extrema.from_rows(rows).get_robust_range())

    @classmethod
    def from_hyperplanes(cls, splits: HyperplaneSplits, is_split: Bools, feature_count: int) -> Self:
        """Estimate an unknown training range: as far from zero as any hyperplane that reads the feature."""
        norms = np.linalg.norm(splits.weights[is_split], axis=1)
        distances = np.abs(splits.offset[is_split]) / np.where(norms > 0, norms, np.inf)
        magnitude = np.zeros(feature_count)
        np.maximum.at(magnitude, splits.features[is_split], distances[:, None])
        magnitude[magnitude == 0] = 1
        return cls(-magnitude, magnitude, wide_weights=True)

    @property
    def span(self) -> Floats:
        return self.high - self.low

    @property
    def max_magnitude(self) -> Floats:
        return np.maximum(-self.low, self.high)

    @property
    def is_varying(self) -> Bools:
        return self.high > self.low

    @property
    def inverse_span(self) -> Floats:
        """1 / span, and 0 for a constant feature."""
        return 1 / np.where(self.is_varying, self.span, np.inf)

    def normalize(self, rows: Rows) -> Floats:
        """Min-max scale `rows` (n, features), so that the box maps to [0, 1]."""
        return (rows - self.low) * self.inverse_span

    def apply_decay(self, scores: Floats, rows: Rows) -> Floats:
        """Raise `scores` (n,) toward 1 with the distance of `rows` (n, features) from the box."""
        overshoot = np.linalg.norm(np.maximum(np.abs(self.normalize(rows) - 0.5) - 0.5, 0), axis=1)
        return np.minimum(1 - (1 - scores) * np.exp(-self.decay * overshoot), MAX_FLOAT_SCORE)
