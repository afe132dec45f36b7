"""The parent and child structure of a forest's trees, independent of the split type."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Rows, concatenate_ranges
from tinyforest.common.records import Record, require

type BranchTest = Callable[[Rows, Ints], Bools]  # rows (n, columns), nodes (trees, n) -> goes right
NODES_PER_CHUNK = 1 << 16  # keeps a traversal's arrays in the CPU cache


class TreeTopology(Record, frozen=True):
    """Concatenated binary trees, each in breadth-first order.

    The order implies every link: a tree's k-th split has its children at 2k + 1 and 2k + 2.
    """

    node_counts: Ints  # per tree
    is_split: Bools  # per node

    def __post_init__(self) -> None:
        counts = self.node_counts
        require(counts.ndim == self.is_split.ndim == 1 and len(counts), "a forest needs a tree")
        in_range = ((counts > 0) & (counts <= self.node_count)).all()
        require(in_range and counts.sum() == self.node_count, "node_counts does not match is_split")
        split_counts = np.add.reduceat(self.is_split, self.roots, dtype=np.int64)
        require((counts == 2 * split_counts + 1).all(), "a node lacks a parent or a child")
        require((self.left > np.arange(self.node_count))[self.is_split].all(), "a tree has a cycle")

    @property
    def tree_count(self) -> int:
        return len(self.node_counts)

    @property
    def node_count(self) -> int:
        return len(self.is_split)

    @cached_property
    def roots(self) -> Ints:
        return np.cumsum(self.node_counts) - self.node_counts

    @property
    def tree_index(self) -> Ints:
        """The tree that each node belongs to."""
        return np.repeat(np.arange(self.tree_count), self.node_counts)

    @cached_property
    def left(self) -> Ints:
        """Each split's left child; the right child is the next node. A leaf points to itself."""
        preceding_splits: Ints = np.cumsum(self.is_split) - self.is_split
        return np.where(self.is_split, 2 * preceding_splits + self.tree_index + 1, np.arange(self.node_count))

    @cached_property
    def depth(self) -> Ints:
        depth = np.zeros(self.node_count, np.int64)
        for level, nodes in enumerate(self.iterate_levels()):
            depth[nodes] = level
        return depth

    @property
    def heights(self) -> Ints:
        """The depth of each tree's deepest leaf."""
        return np.maximum.reduceat(self.depth, self.roots)

    def iterate_levels(self) -> Iterator[Ints]:
        """Yield the node indices at depth 0, 1, and so on."""
        nodes = self.roots
        while len(nodes):
            yield nodes
            nodes = (self.left[nodes[self.is_split[nodes]], None] + np.arange(2)).ravel()

    def list_split_levels(self) -> list[Ints]:
        """Return the indices of the split nodes at depth 0, 1, and so on."""
        return [level[self.is_split[level]] for level in self.iterate_levels()]

    def find_leaves(self, rows: Rows, goes_right: BranchTest) -> Ints:
        """Return the leaf index, shape (trees, rows), that `goes_right` routes each of `rows` to."""
        leaves = np.empty((self.tree_count, len(rows)), np.int64)
        chunk_size, height = max(1, NODES_PER_CHUNK // self.tree_count), int(self.depth.max())
        for start in range(0, len(rows), chunk_size):
            chunk = np.ascontiguousarray(rows[start : start + chunk_size])
            nodes = np.repeat(self.roots[:, None], len(chunk), axis=1)
            for _ in range(height):
                nodes = self.left.take(nodes) + (goes_right(chunk, nodes) & self.is_split.take(nodes))
            leaves[:, start : start + chunk_size] = nodes
        return leaves

    def take_trees(self, tree_indices: Ints) -> tuple[Self, Ints]:
        """Return the trees at `tree_indices`, in that order, and the original index of each node."""
        counts = self.node_counts[tree_indices]
        nodes = concatenate_ranges(self.roots[tree_indices], counts)
        return type(self)(counts, self.is_split[nodes]), nodes

    def prune(self, leaf_mask: Bools) -> tuple[Self, Ints]:
        """Turn the nodes in `leaf_mask` into leaves. Also return each remaining node's original index."""
        is_split, is_retained = self.is_split & ~leaf_mask, np.zeros(self.node_count, bool)
        is_retained[self.roots] = True
        for level in self.iterate_levels():
            left = self.left[level[is_retained[level] & is_split[level]]]
            is_retained[left] = is_retained[left + 1] = True
        counts = np.add.reduceat(is_retained, self.roots, dtype=np.int64)
        return type(self)(counts, is_split[is_retained]), np.flatnonzero(is_retained)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        counts = np.concatenate([part.node_counts for part in parts])
        return cls(counts, np.concatenate([part.is_split for part in parts]))

    @classmethod
    def from_links(cls, roots: Ints, left: Ints, right: Ints) -> tuple[Self, Ints]:
        """Order nodes given by child indices (-1 at a leaf). Also return each node's original index."""
        levels, tree_indices, visited_count = [roots], [np.arange(len(roots))], len(roots)
        while (is_split := left[levels[-1]] >= 0).any():
            parents = levels[-1][is_split]
            children = np.column_stack([left[parents], right[parents]]).ravel()
            visited_count += len(children)
            require(((children >= 0) & (children < len(left))).all(), "a child index is out of range")
            require(visited_count <= len(left), "a tree has a cycle")
            levels.append(children)
            tree_indices.append(np.repeat(tree_indices[-1][is_split], 2))
        tree_index = np.concatenate(tree_indices)
        nodes = np.concatenate(levels)[np.argsort(tree_index, kind="stable")]
        return cls(np.bincount(tree_index), left[nodes] >= 0), nodes
