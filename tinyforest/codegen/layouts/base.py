"""The base class of layouts, and the pruned trees that every layout encodes."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from tinyforest.codegen.layouts.range_table import RangeTable
from tinyforest.common.arrays import Bools, Ints
from tinyforest.quantization.integer_model import IntegerModel

MAX_ARRAY_BYTES = 32_760  # avr-gcc rejects an array of 32 KB


@dataclass(frozen=True)
class PrunedTrees:
    """Trees without the splits that cannot change a score.

    Per-node arrays keep the forest's node indices, so they also hold unreachable nodes.
    """

    roots: Ints  # of the trees that have a split
    leaf_roots: Ints  # of the trees that are a single leaf
    left: Ints
    right: Ints
    is_split: Bools
    leaf_values: Ints  # relative to the minimum leaf value of the same tree
    sample_counts: Ints  # training rows per node

    @property
    def tree_count(self) -> int:
        return len(self.roots)

    @property
    def split_count(self) -> int:
        return len(self.split_nodes)

    @property
    def constant_sum(self) -> int:
        """The contribution of the single-leaf trees, which is the same for every row."""
        return int(self.leaf_values[self.leaf_roots].sum())

    @cached_property
    def levels(self) -> list[Ints]:
        """The reachable split nodes, grouped by depth."""
        levels, nodes = [], self.roots
        while len(splits := nodes[self.is_split[nodes]]):
            levels.append(splits)
            nodes = np.concatenate([self.left[splits], self.right[splits]])
        return levels

    @cached_property
    def split_nodes(self) -> Ints:
        return np.concatenate([self.roots[:0], *self.levels])

    @cached_property
    def max_comparison_count(self) -> int:
        """An upper bound on the number of splits evaluated for one row."""
        return self.get_worst_case_sum(self.is_split.astype(np.int64))

    @cached_property
    def evaluation_order(self) -> Ints:
        """The roots by descending mean leaf value per visited node, so that a verdict exits early."""
        leaf_totals = np.where(self.is_split, 0, self.leaf_values * self.sample_counts)
        value_totals = self.sum_subtrees(leaf_totals)[self.roots]
        visit_counts = self.sum_subtrees(self.sample_counts)[self.roots]
        return self.roots[np.argsort(-value_totals / np.maximum(visit_counts, 1), kind="stable")]

    def sum_subtrees(self, weights: Ints) -> Ints:
        """Return, for each node, the sum of `weights` (nodes,) over its subtree."""
        sums = weights.copy()
        for nodes in reversed(self.levels):
            sums[nodes] += sums[self.left[nodes]] + sums[self.right[nodes]]
        return sums

    def get_max_path_sums(self, weights: Ints) -> Ints:
        """Return, for each node, the maximum sum of `weights` (nodes, ...) on a path from it to a leaf."""
        sums = weights.copy()
        for nodes in reversed(self.levels):
            sums[nodes] += np.maximum(sums[self.left[nodes]], sums[self.right[nodes]])
        return sums

    def get_worst_case_sum(self, weights: Ints) -> int:
        """Return the maximum sum of `weights` (nodes,) over one root-to-leaf path per tree."""
        return int(self.get_max_path_sums(weights)[self.roots].sum())


def prune_trees(integer_model: IntegerModel) -> PrunedTrees:
    """Merge equal sibling leaves of `integer_model`, and bypass the splits that its range check decides."""
    topology, forced_child = integer_model.forest.topology, integer_model.forced_child
    left, right = topology.left.copy(), topology.left + topology.is_split
    values = integer_model.node_values - integer_model.tree_value_bounds[0][topology.tree_index]
    is_split, replacement = topology.is_split.copy(), np.arange(topology.node_count)
    for level in reversed(list(topology.iterate_levels())):
        nodes = level[topology.is_split[level]]
        lefts, rights = left[nodes], right[nodes] = replacement[left[nodes]], replacement[right[nodes]]
        if integer_model.has_constant_leaves:
            is_redundant = ~is_split[lefts] & ~is_split[rights] & (values[lefts] == values[rights])
            is_split[nodes[is_redundant]], values[nodes[is_redundant]] = False, values[lefts[is_redundant]]
        if forced_child is not None:
            replacement[nodes] = np.choose(forced_child[nodes] + 1, (nodes, lefts, rights))
    roots = replacement[topology.roots]
    has_split, sample_counts = is_split[roots], integer_model.forest.sample_count
    return PrunedTrees(roots[has_split], roots[~has_split], left, right, is_split, values, sample_counts)


@dataclass(frozen=True)
class Layout:
    """The tables and parameters from which `template` renders the kernel: range check, trees and score.

    If the model has a distance term, a layout of trees renders only the function that sums their leaves.
    """

    template: ClassVar[str]
    operand_type: ClassVar[str | None] = None  # the C type that the trees compare, if not the features'
    integer_model: IntegerModel

    @cached_property
    def trees(self) -> PrunedTrees:
        return prune_trees(self.integer_model)

    @cached_property
    def range_table(self) -> RangeTable:
        return RangeTable(self.integer_model.ranges, is_omitted=self.integer_model.distance is not None)

    @property
    def sum_bits(self) -> int:
        """The accumulator width. Its maximum value is reserved to disable the early exit."""
        return 16 if self.integer_model.max_sum < 0xFFFF else 32

    @property
    def table_bytes(self) -> int:
        """The total size of the kernel's constant tables."""
        model = self.integer_model
        return 0 if model.distance else self.range_table.table_bytes + 2 * len(model.score_table.entries)

    @property
    def max_array_bytes(self) -> int:
        """The size of the largest table that cannot be divided into several arrays."""
        return self.range_table.table_bytes

    @property
    def buffer_bytes(self) -> int:
        """The total size of the kernel's arrays on the stack."""
        return 0

    @property
    def helpers(self) -> frozenset[str]:
        """The float helpers of c/library.c.j2 that the kernel calls."""
        return self.range_table.helpers
