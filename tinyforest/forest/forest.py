"""A forest of any kind, and its floating-point anomaly score."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tinyforest.common.arrays import Bools, Floats, Ints, Rows, concatenate_ranges
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require
from tinyforest.forest.splits import AxisSplits, BoundingBox, Splits
from tinyforest.forest.topology import TreeTopology

MAX_LEAF_VALUE = 255
MIN_LEAF_SAMPLES = 3  # the pairwise kind creates no node for fewer samples
MIN_RELATIVE_DISTANCE = 0.033333  # lower clamp of nearest-neighbor distance / sample spacing
VALUES_PER_CHUNK = 1 << 21
DISTANCES_PER_CHUNK = 1 << 19
# Whether a kind has (axis-aligned splits, a bounding box, decay outside that box).
KIND_TRAITS = {
    "standard": (True, False, False),
    "extended": (False, True, False),
    "pairwise": (False, True, True),
}


def average_path_length(sample_counts: ArrayLike) -> Floats:
    """c(n) of Liu, Ting and Zhou: the expected remaining depth below a leaf of n samples."""
    n = np.asarray(sample_counts, np.float64)
    clamped = np.maximum(n, 2)
    return np.where(n > 2, 2 * (np.log(clamped - 1) + np.euler_gamma) - 2 * (clamped - 1) / clamped, n == 2)


def compute_leaf_scale(max_path_length: float) -> int:
    """Return the largest integer factor with which `max_path_length` still fits a byte."""
    return max(1, int(MAX_LEAF_VALUE / max(max_path_length, 1)))


def compute_min_squared_distances(
    points: Floats, pool: Floats, indices: Ints, start: Ints, count: Ints
) -> Floats:
    """Return the minimum squared distance from `points` (n, features) to pool[indices[start:][:count]].

    `start`, `count` and the result have shape (trees, n). Exact for integers; infinite where `count` is 0.
    """
    minima = np.full(count.shape, np.inf)
    pool_squares = np.einsum("ij,ij->i", pool, pool)
    chunk_size = max(1, DISTANCES_PER_CHUNK // (len(pool) + int(count.sum(axis=0).max(initial=0))))
    for offset in range(0, len(points), chunk_size):
        chunk = slice(offset, offset + chunk_size)
        distances = pool_squares - 2 * points[chunk] @ pool.T
        point, tree = np.nonzero(count[:, chunk].T)
        sizes = count[:, chunk][tree, point]
        neighbors = indices.take(concatenate_ranges(start[:, chunk][tree, point], sizes))
        candidates = distances.take(neighbors + np.repeat(point * len(pool), sizes))
        minima[tree, offset + point] = np.minimum.reduceat(candidates, np.cumsum(sizes) - sizes)
    return np.maximum(minima + np.einsum("ij,ij->i", points, points), 0)


class LeafSamples(Record, frozen=True):
    """The training rows stored in nearest-neighbor leaves, in one pool for all trees."""

    pool: Floats  # (samples, features), normalized to the bounding box
    indices: Ints  # (trees, samples per tree) into the pool; a left child's precede its sibling's
    means: Floats | None = None  # of five rows near each of `pool`; they replace it in the integer model

    def __post_init__(self) -> None:
        require(self.pool.ndim == self.indices.ndim == 2, "the leaf samples' pool and indices must be 2-D")
        require(self.points.shape == self.pool.shape, "each leaf sample needs one mean")
        in_box = (((values >= 0) & (values <= 1)).all() for values in (self.pool, self.points))
        require(all(in_box), "a leaf sample is outside the bounding box")
        in_range = (self.indices >= 0) & (self.indices < len(self.pool))
        require(in_range.all(), "a leaf sample index is out of range")

    @property
    def points(self) -> Floats:
        """What the integer model and the generated C store in place of `pool`."""
        return self.pool if self.means is None else self.means

    def take_trees(self, tree_indices: Ints) -> Self:
        """Return the samples of the trees at `tree_indices`, dropping the rest from the pool."""
        used, indices = np.unique(self.indices[tree_indices], return_inverse=True)
        means = None if self.means is None else self.means[used]
        return type(self)(self.pool[used], indices.reshape(len(tree_indices), -1), means)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        offsets = np.cumsum([0, *(len(part.pool) for part in parts[:-1])])
        indices = np.vstack([part.indices + offset for part, offset in zip(parts, offsets, strict=True)])
        pairs = np.vstack([np.hstack([part.pool, part.points]) for part in parts])
        pairs, inverse = np.unique(pairs, axis=0, return_inverse=True)
        pool, means = np.hsplit(pairs, 2)
        return cls(pool, inverse.ravel()[indices], None if parts[0].means is None else means)

    def estimate_spacing(self, dimension_count: int) -> float:
        """Return S, in spans: the distance between one tree's samples if they filled the box uniformly."""
        d = dimension_count
        return float(np.sqrt(d / 1.5 + 1 / (2.4 * d) - 1 / 12) / self.indices.shape[1] ** (1 / d))


class Forest(Record, frozen=True):
    """Isolation trees. `splits`, `path_length` and `sample_count` have one entry per node."""

    kind: str
    feature_count: int
    normaliser: float  # c(samples per tree)
    leaf_scale: (
        int  # integer leaf = round(path_length * leaf_scale); fixed, so dropping trees changes no leaf
    )
    topology: TreeTopology
    splits: Splits
    path_length: Floats  # of a row that ends at the node; splits have one too, so that trees can be pruned
    sample_count: Ints  # the tree's training samples that reached the node
    box: BoundingBox | None = None  # with hyperplane splits
    leaf_samples: LeafSamples | None = None  # with nearest-neighbor leaves, which add to `path_length`

    def __post_init__(self) -> None:
        features, box, scale = self.splits.features, self.box, self.leaf_scale
        shapes = {self.path_length.shape, self.sample_count.shape, features.shape[:1]}
        require(shapes == {(self.topology.node_count,)}, "the per-node arrays differ in length")
        require(((features >= 0) & (features < self.feature_count)).all(), "a feature index is out of range")
        require(self.normaliser > 0, f"normaliser must be positive, got {self.normaliser}")
        require(1 <= scale <= MAX_LEAF_VALUE, f"leaf_scale must be 1 to {MAX_LEAF_VALUE}, got {scale}")
        leaf_values = np.rint(self.path_length * scale)
        require(((leaf_values >= 0) & (leaf_values <= MAX_LEAF_VALUE)).all(), "a path length is out of range")
        require(box is None or len(box.low) == self.feature_count, "box does not match feature_count")
        traits = isinstance(self.splits, AxisSplits), bool(box), bool(box and box.decay)
        require(KIND_TRAITS.get(self.kind) == traits, f"the trees are not of kind {self.kind!r}")
        if self.leaf_samples:
            self._validate_leaf_samples(self.leaf_samples)

    def _validate_leaf_samples(self, samples: LeafSamples) -> None:
        topology, count = self.topology, self.sample_count
        left = topology.left[topology.is_split]
        has_distances = self.box and self.box.decay and self.box.is_varying.any()
        require(
            has_distances and samples.pool.shape[1] == self.feature_count,
            "the leaf samples do not match the bounding box",
        )
        require(
            len(samples.indices) == self.tree_count
            and (count >= 0).all()
            and (count[topology.roots] == samples.indices.shape[1]).all()
            and (count[topology.is_split] == count[left] + count[left + 1]).all(),
            "the leaf samples do not match the trees",
        )

    @classmethod
    def create_empty(cls, feature_count: int) -> Self:
        """Return one bare leaf, which adds nothing to any score: the forest of a detector without trees."""
        topology = TreeTopology(np.ones(1, np.int64), np.zeros(1, bool))
        splits = AxisSplits(np.zeros(1, np.int64), np.zeros(1))
        return cls("standard", feature_count, 1.0, 1, topology, splits, np.zeros(1), np.zeros(1, np.int64))

    @property
    def tree_count(self) -> int:
        return self.topology.tree_count

    @property
    def split_count(self) -> int:
        return int(self.topology.is_split.sum())

    @property
    def used_features(self) -> Ints:
        """The ascending indices of the features that can affect the score."""
        if self.box and self.box.decay:  # distances read every varying feature
            return np.flatnonzero(self.box.is_varying)
        return np.unique(self.splits.features[self.topology.is_split])

    @cached_property
    def is_missing(self) -> Bools:
        """The children that the pairwise kind does not create, represented as leaves without samples."""
        return (self.sample_count < MIN_LEAF_SAMPLES) & (self.topology.depth > 0)

    @cached_property
    def leaf_sample_start(self) -> Ints:
        """Each node's start offset in the flattened `leaf_samples.indices`."""
        topology, start = self.topology, np.zeros(self.topology.node_count, np.int64)
        start[topology.roots] = np.arange(self.tree_count) * self.sample_count[topology.roots]
        for parents in topology.list_split_levels():
            left = topology.left[parents]
            start[left], start[left + 1] = start[parents], start[parents] + self.sample_count[left]
        return start

    @cached_property
    def leaf_sample_count(self) -> Ints:
        return np.where(self.is_missing, 0, self.sample_count)

    @property
    def min_score(self) -> float:
        """The lower bound of `score`: that of a row with the longest path in every tree."""
        lengths = self.path_length
        if self.leaf_samples:
            lengths = lengths + average_path_length(self.leaf_sample_count / (2 * MIN_RELATIVE_DISTANCE))
        longest = np.maximum.reduceat(np.where(self.topology.is_split, 0, lengths), self.topology.roots)
        return float(2.0 ** (-longest.mean() / self.normaliser))

    def find_leaves(self, rows: Rows) -> Ints:
        """Return the leaf index, shape (trees, n), of each of `rows` (n, features)."""
        if rows.ndim != 2 or rows.shape[1] != self.feature_count:
            raise TinyforestError(f"expected rows of {self.feature_count} features, got shape {rows.shape}")
        return self.topology.find_leaves(rows, self.splits.goes_right)

    def compute_path_lengths(self, rows: Rows) -> Floats:
        """Return the path length in edges, shape (trees, n), of each of `rows` (n, features)."""
        leaves = self.find_leaves(rows)
        if not (self.leaf_samples and self.box):
            return self.path_length.take(leaves)
        samples, count = self.leaf_samples, self.leaf_sample_count[leaves]
        squared = compute_min_squared_distances(
            self.box.normalize(rows), samples.pool, samples.indices, self.leaf_sample_start[leaves], count
        )
        spacing = samples.estimate_spacing(int(self.box.is_varying.sum()))
        relative_distance = 2 * np.maximum(np.sqrt(squared) / spacing, MIN_RELATIVE_DISTANCE)
        return self.path_length[leaves] + average_path_length(np.floor(count / relative_distance))

    def score(self, rows: Rows) -> Floats:
        """Return 2^(-mean path length / c) for `rows` (n, features): 0 to 1, higher is more anomalous."""
        chunks = np.array_split(rows, 1 + len(rows) * self.tree_count // VALUES_PER_CHUNK)
        mean_length = np.concatenate([self.compute_path_lengths(chunk).mean(axis=0) for chunk in chunks])
        scores = 2.0 ** (-mean_length / self.normaliser)
        return self.box.apply_decay(scores, rows) if self.box and self.box.decay else scores

    def to_shareable(self) -> Self:
        """Return the forest with its training rows overwritten by their means, which changes no integer."""
        samples = self.leaf_samples
        return self.replace(leaf_samples=samples.replace(pool=samples.points)) if samples else self

    def take_trees(self, tree_indices: ArrayLike) -> Self:
        """Return the forest of the trees at `tree_indices`, in that order."""
        indices = np.asarray(tree_indices, np.int64)
        topology, nodes = self.topology.take_trees(indices)
        return self._take_nodes(topology, nodes, self.leaf_samples and self.leaf_samples.take_trees(indices))

    def prune(self, leaf_mask: Bools) -> Self:
        """Return the same trees with the nodes in `leaf_mask` (nodes,) turned into leaves."""
        return self._take_nodes(*self.topology.prune(leaf_mask), self.leaf_samples)

    def _take_nodes(self, topology: TreeTopology, nodes: Ints, leaf_samples: LeafSamples | None) -> Self:
        return self.replace(
            topology=topology,
            splits=self.splits.take(nodes),
            path_length=self.path_length[nodes],
            sample_count=self.sample_count[nodes],
            leaf_samples=leaf_samples,
        )

    @classmethod
    def concatenate(cls, forests: Sequence[Self]) -> Self:
        """Combine the trees of `forests`, which were grown on the same rows with the same settings."""
        boxes = [(forest.box.low, forest.box.high) for forest in forests if forest.box]
        require(all(np.array_equal(box, boxes[0]) for box in boxes), "the trees grew on different rows")
        splits: list[Any] = [forest.splits for forest in forests]
        samples = [forest.leaf_samples for forest in forests if forest.leaf_samples]
        return forests[0].replace(
            topology=TreeTopology.concatenate([forest.topology for forest in forests]),
            splits=type(splits[0]).concatenate(splits),
            path_length=np.concatenate([forest.path_length for forest in forests]),
            sample_count=np.concatenate([forest.sample_count for forest in forests]),
            leaf_samples=forests[0].leaf_samples and LeafSamples.concatenate(samples),
        )
