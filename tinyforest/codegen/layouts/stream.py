"""Trees serialized as a byte stream, for any kind of split. docs/format.md specifies the format."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from tinyforest.codegen.layouts.base import MAX_ARRAY_BYTES, Layout
from tinyforest.common.arrays import Bools, Ints

LEFT_IS_LEAF, RIGHT_IS_LEAF = 0x80, 0x40
HEADER_PAYLOAD_BITS = 6  # the bits of a split's first byte below those two flags
MAX_NEAR_BYTES = (
    8192  # a longer stream is linked outside the first 64 KB of an ATmega2560, which PROGMEM needs
)


def get_uint_bytes(max_value: int | np.integer) -> int:
    """Return the size, 1, 2 or 4 bytes, of the smallest unsigned type that holds `max_value`."""
    return 1 if max_value <= 0xFF else 2 if max_value <= 0xFFFF else 4


class StreamLayout(Layout, ABC):
    """A subclass encodes the record of a split, and its template decodes it."""

    @property
    @abstractmethod
    def split_bytes(self) -> int:
        """The size of a split's record."""

    @abstractmethod
    def encode_splits(self) -> list[bytes]:
        """Return one record per element of `trees.split_nodes`, with both leaf flags clear."""

    @property
    def assembly_template(self) -> str | None:
        """The template of the loop over the trees in AVR assembly, if there is one."""
        return None

    @property
    def record_sizes(self) -> Ints:
        """Per node, the size of its record in bytes."""
        return np.where(self.trees.is_split, self.split_bytes, 1)

    def encode_records(self) -> list[bytes]:
        """Return the record of each node. Those of unreachable nodes are placeholders."""
        records = [bytes([value]) for value in self.trees.leaf_values.clip(0, 255).tolist()]
        for node, record in zip(self.trees.split_nodes, self.encode_splits(), strict=True):
            records[node] = record
        return records

    @cached_property
    def has_jump(self) -> Bools:
        """Per node, whether both children are splits, so that the left subtree's length is stored."""
        trees = self.trees
        return trees.is_split & trees.is_split[trees.left] & trees.is_split[trees.right]

    @cached_property
    def jump_bytes(self) -> int:
        """The size of a jump field. The jumped subtrees contain such fields themselves."""
        splits = self.trees.split_nodes
        jumped_nodes = self.trees.left[splits[self.has_jump[splits]]]
        for size in (1, 2):
            if get_uint_bytes(self._get_subtree_sizes(size)[jumped_nodes].max(initial=0)) <= size:
                return size
        return 4

    @cached_property
    def _tree_sizes(self) -> Ints:
        return self._get_subtree_sizes(self.jump_bytes)[self.trees.roots]

    def _get_subtree_sizes(self, jump_bytes: int) -> Ints:
        return self.trees.sum_subtrees(self.record_sizes + jump_bytes * self.has_jump)

    @property
    def max_tree_bytes(self) -> int:
        return int(self._tree_sizes.max(initial=0))

    @cached_property
    def length_bytes(self) -> int:
        """The size of a tree's length prefix."""
        return get_uint_bytes(self.max_tree_bytes)

    @cached_property
    def stream_bytes(self) -> int:
        """The size of all trees with their length prefixes and one terminator."""
        return int(self._tree_sizes.sum()) + (self.trees.tree_count + 1) * self.length_bytes

    @property
    def is_far(self) -> bool:
        return self.stream_bytes > MAX_NEAR_BYTES

    @property
    def max_read_bytes(self) -> int:
        """The size of the widest field that the kernel reads through a cursor."""
        return max(self.length_bytes, self.jump_bytes)

    @property
    def max_array_bytes(self) -> int:
        return max(super().max_array_bytes, self.max_tree_bytes + 2 * self.length_bytes)

    @cached_property
    def max_array_count(self) -> int:
        """An upper bound on len(arrays) for any order of the trees."""
        if self.stream_bytes <= MAX_ARRAY_BYTES:
            return 1
        min_filled_bytes = max(MAX_ARRAY_BYTES - self.max_array_bytes, MAX_ARRAY_BYTES // 2)
        return self.stream_bytes // min_filled_bytes + 1

    @property
    def table_bytes(self) -> int:
        return super().table_bytes + self.stream_bytes + (self.max_array_count - 1) * self.length_bytes

    @cached_property
    def arrays(self) -> list[list[bytes]]:
        """The length-prefixed trees, in groups that each fit one C array with its terminator."""
        arrays: list[list[bytes]] = [[]]
        records, free_bytes = self.encode_records(), MAX_ARRAY_BYTES
        for root in self.trees.evaluation_order:
            body = self._serialize_subtree(int(root), records)
            tree = len(body).to_bytes(self.length_bytes, "little") + body
            if arrays[-1] and len(tree) + self.length_bytes > free_bytes:
                arrays.append([])
                free_bytes = MAX_ARRAY_BYTES
            arrays[-1].append(tree)
            free_bytes -= len(tree)
        return arrays

    def _serialize_subtree(self, node: int, records: list[bytes]) -> bytes:
        trees, record = self.trees, records[node]
        if not trees.is_split[node]:
            return record
        children = int(trees.left[node]), int(trees.right[node])
        left, right = (self._serialize_subtree(child, records) for child in children)
        left_is_leaf, right_is_leaf = (not trees.is_split[child] for child in children)
        split = bytes([record[0] | left_is_leaf * LEFT_IS_LEAF | right_is_leaf * RIGHT_IS_LEAF]) + record[1:]
        if self.has_jump[node]:
            return split + len(left).to_bytes(self.jump_bytes, "little") + left + right
        return split + (left + right if left_is_leaf else right + left)
