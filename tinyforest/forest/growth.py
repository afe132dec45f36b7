"""Level-wise growth of all trees at once. A forest kind supplies only the splitter."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows, concatenate_ranges
from tinyforest.forest.forest import Forest, average_path_length, compute_leaf_scale
from tinyforest.forest.settings import ForestSettings
from tinyforest.forest.splits import AxisSplits, BoundingBox, HyperplaneSplits
from tinyforest.forest.topology import TreeTopology

SAMPLE_VALUES_PER_CHUNK = 1 << 18


@dataclass(frozen=True)
class NodeBatch:
    """Nodes of one depth, with the training samples in each."""

    depth: int
    tree_index: Ints
    sample_count: Ints
    row_indices: Ints  # of the samples, grouped by node

    def __len__(self) -> int:
        return len(self.tree_index)

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.sample_count) - self.sample_count

    def repeat_per_sample(self, node_values: Rows) -> Rows:
        return np.repeat(node_values, self.sample_count, axis=0)

    def count_per_node(self, sample_mask: Bools) -> Ints:
        return np.add.reduceat(sample_mask, self.starts, dtype=np.int64)

    def select_nodes(self, mask: Bools) -> NodeBatch:
        row_indices = self.row_indices[self.repeat_per_sample(mask)]
        return NodeBatch(self.depth, self.tree_index[mask], self.sample_count[mask], row_indices)

    def take_nodes(self, indices: Ints) -> NodeBatch:
        count = self.sample_count[indices]
        row_indices = self.row_indices[concatenate_ranges(self.starts[indices], count)]
        return NodeBatch(self.depth, self.tree_index[indices], count, row_indices)

    def gather_values(self, rows: Rows, features: Ints) -> Rows:
        """Return each sample's values in `rows` of its node's `features` (nodes, features per split)."""
        if features.shape[1] == rows.shape[1]:
            return rows[self.row_indices]
        return rows[self.row_indices[:, None], self.repeat_per_sample(features)]

    def route_samples(self, splits: HyperplaneSplits, values: Rows) -> Bools:
        """Return whether each sample, with `values` from `gather_values`, goes right at its node's split."""
        projections = np.einsum("ij,ij->i", values, self.repeat_per_sample(splits.weights))
        return projections >= self.repeat_per_sample(splits.offset)

    def create_children(self, is_valid: Bools, goes_right: Bools) -> NodeBatch:
        """Partition the samples of the nodes in `is_valid` by the per-sample mask `goes_right`."""
        right_count = self.count_per_node(goes_right)
        count = np.column_stack([self.sample_count - right_count, right_count]).ravel()
        left_child = np.arange(0, len(count), 2, dtype=np.min_scalar_type(len(count)))  # 16-bit: radix sort
        order = np.argsort(self.repeat_per_sample(left_child) + goes_right, kind="stable")
        children = NodeBatch(
            self.depth + 1, np.repeat(self.tree_index, 2), count, self.row_indices.take(order)
        )
        return children if is_valid.all() else children.select_nodes(np.repeat(is_valid, 2))


# Nodes of two or more samples -> (a split per node, whether it is valid, whether each sample goes right).
type Splitter[SplitsT] = Callable[[NodeBatch], tuple[SplitsT, Bools, Bools]]


@dataclass(frozen=True)
class Subsamples:
    """The rows and features of each tree, and the generator that continues into split sampling."""

    rng: np.random.Generator
    row_indices: Ints  # (trees, samples per tree)
    features: Ints  # (trees, features per tree), ascending
    max_depth: int


def compute_max_depth(samples_per_tree: int) -> int:
    return math.ceil(math.log2(samples_per_tree))


def draw_subsamples(
    rows: Rows, settings: ForestSettings, max_depth: int | None = None, probabilities: Floats | None = None
) -> Subsamples:
    """Sample each tree's rows and features. The parameters are those of `grow_forest`."""
    rng, (row_count, feature_count) = np.random.default_rng(settings.seed), rows.shape
    tree_count, sample_count = settings.tree_count, settings.get_samples_per_tree(row_count)
    features_per_tree = settings.get_features_per_tree(feature_count)
    pool_size = settings.get_pool_size(row_count)
    if probabilities is not None:
        indices = np.asarray(rng.choice(row_count, (tree_count, sample_count), p=probabilities), np.int64)
    else:
        indices = np.array(
            [rng.choice(pool_size, sample_count, settings.bootstrap) for _ in range(tree_count)]
        )
        if pool_size < row_count:  # independent of the seed, so that concatenated forests share one pool
            indices = np.random.default_rng(0).permutation(row_count)[indices]
    features = np.broadcast_to(np.arange(feature_count), (tree_count, feature_count))
    if features_per_tree < feature_count:
        features = np.sort(rng.permuted(features, axis=1)[:, :features_per_tree], axis=1)
    return Subsamples(rng, indices, features, min(compute_max_depth(sample_count), max_depth or sample_count))


def grow_levels[SplitsT: (AxisSplits, HyperplaneSplits)](
    kind: str,
    feature_count: int,
    subsamples: Subsamples,
    splitter: Splitter[SplitsT],
    box: BoundingBox | None = None,
) -> tuple[Forest, list[NodeBatch]]:
    """Return the forest that `splitter` grows, and its nodes' samples in the order of `iterate_levels`."""
    tree_count, sample_count = subsamples.row_indices.shape
    level = NodeBatch(
        0, np.arange(tree_count), np.full(tree_count, sample_count), subsamples.row_indices.ravel()
    )
    levels, split_masks, split_indices, candidate_count = [], [], [], 0
    candidates: list[Any] = []
    while len(level):
        is_split, split_index = np.zeros(len(level), bool), np.zeros(len(level), np.int64)
        levels.append(level)
        split_masks.append(is_split)
        split_indices.append(split_index)
        is_splittable = level.sample_count > 1
        if level.depth == subsamples.max_depth or not is_splittable.any():
            break
        nodes = level.select_nodes(is_splittable)
        splits, is_valid, goes_right = splitter(nodes)
        is_split[is_splittable], split_index[is_splittable] = (
            is_valid,
            candidate_count + np.arange(len(nodes)),
        )
        candidates.append(splits)
        candidate_count += len(nodes)
        level = nodes.create_children(is_valid, goes_right)

    tree_index = np.concatenate([level.tree_index for level in levels])
    order = np.argsort(tree_index, kind="stable")
    counts = np.concatenate([level.sample_count for level in levels])[order]
    topology = TreeTopology(np.bincount(tree_index), np.concatenate(split_masks)[order])
    splits = type(candidates[0]).concatenate(candidates)
    splits = splits.take(np.concatenate(split_indices)[order] * topology.is_split)
    remaining_depth = average_path_length(np.arange(sample_count + 1))
    normaliser = float(remaining_depth[-1])
    leaf_scale = compute_leaf_scale(subsamples.max_depth + normaliser)
    path_length = topology.depth + remaining_depth[counts]
    return Forest(
        kind, feature_count, normaliser, leaf_scale, topology, splits, path_length, counts, box
    ), levels


def chunk_splitter(splitter: Splitter[HyperplaneSplits], feature_count: int) -> Splitter[HyperplaneSplits]:
    """Apply `splitter` to a few nodes at a time, so that memory is not samples * `feature_count`."""

    def split_nodes(nodes: NodeBatch) -> tuple[HyperplaneSplits, Bools, Bools]:
        boundaries = np.flatnonzero(np.diff(nodes.starts * feature_count // SAMPLE_VALUES_PER_CHUNK)) + 1
        results = [splitter(nodes.take_nodes(chunk)) for chunk in np.split(np.arange(len(nodes)), boundaries)]
        splits, is_valid, goes_right = zip(*results, strict=True)
        return HyperplaneSplits.concatenate(splits), np.concatenate(is_valid), np.concatenate(goes_right)

    return split_nodes
