"""Axis-aligned trees that compare the distance term's codes, so that each feature is converted once."""

from functools import cached_property

import numpy as np

from tinyforest.codegen.layouts.axis import AxisLayout, AxisStreamLayout, BranchLayout, ThresholdEncoding
from tinyforest.codegen.layouts.stream import LEFT_IS_LEAF, RIGHT_IS_LEAF
from tinyforest.common.arrays import NUMBER_TYPES, Ints, NumberType
from tinyforest.distance.coding import GRID_THRESHOLDS, MIN_GRID_ROOT, PACKED_LEAF_BITS

MAX_PACKED_TREE_BYTES = 128


class CodeLayout(AxisLayout):
    """Replaces each threshold by the highest of GRID_THRESHOLDS at or below its code."""

    @property
    def number_type(self) -> NumberType:
        return NUMBER_TYPES["int16"]

    @cached_property
    def node_grid_indices(self) -> Ints:
        """Per node, the index of its threshold in GRID_THRESHOLDS."""
        model = self.integer_model
        assert model.distance
        coding, features = model.distance.coding, model.splits.feature
        values = model.ranges.number_type.from_keys(model.threshold_keys).astype(np.float64)
        codes = np.trunc(np.ldexp(values, coding.exponents[features])) - coding.centers[features]
        return (np.searchsorted(GRID_THRESHOLDS, codes, "right") - 1).clip(0)

    @cached_property
    def node_thresholds(self) -> Ints:
        return GRID_THRESHOLDS[self.node_grid_indices]

    @property
    def is_exact(self) -> bool:
        """Whether this layout gives each row the same leaf values as the trees on the features do."""
        model, splits = self.integer_model, self.trees.split_nodes
        assert model.distance
        features, codes = model.splits.feature[splits], self.node_thresholds[splits]
        keys = model.distance.coding.find_first_keys(model.ranges.number_type, features, codes)
        return np.array_equal(keys, model.threshold_keys[splits])


class CodeBranchLayout(CodeLayout, BranchLayout):
    """The speed layout, on 16-bit codes."""

    operand_type = "int16_t"


class CodeStreamLayout(CodeLayout, AxisStreamLayout):
    """The size layout. A split is a header, a one-byte threshold, and one byte for its leaves or its jump."""

    template = "distance/code_stream.c.j2"
    operand_type = "int16_t"

    @cached_property
    def encoding(self) -> ThresholdEncoding:
        splits = self.trees.split_nodes
        roots = self.node_grid_indices[splits] + MIN_GRID_ROOT
        return ThresholdEncoding("direct", "int8", self.node_columns[splits], roots)

    @property
    def is_exact(self) -> bool:
        trees = self.trees
        children = np.concatenate([trees.left[trees.split_nodes], trees.right[trees.split_nodes]])
        is_packable = not (trees.leaf_values[children[~trees.is_split[children]]] >> PACKED_LEAF_BITS).any()
        return is_packable and self.max_tree_bytes <= MAX_PACKED_TREE_BYTES and super().is_exact

    @property
    def assembly_template(self) -> str | None:
        is_short = self.encoding.header_bytes == 1 and self.sum_bits == 16 and self.max_array_count == 1
        return "distance/code_stream_avr.c.j2" if is_short else None

    def _get_subtree_sizes(self, jump_bytes: int) -> Ints:
        return self.trees.sum_subtrees(self.trees.is_split * (self.split_bytes + 1))

    def _serialize_subtree(self, node: int, records: list[bytes]) -> bytes:
        trees, record = self.trees, records[node]
        if not trees.is_split[node]:
            return b""
        children = [int(trees.left[node]), int(trees.right[node])]
        left, right = (self._serialize_subtree(child, records) for child in children)
        left_value, right_value = (trees.leaf_values[children] * ~trees.is_split[children]).tolist()
        header = record[0] | (not left) * LEFT_IS_LEAF | (not right) * RIGHT_IS_LEAF
        last = len(left) if left and right else left_value << PACKED_LEAF_BITS | right_value
        return bytes([header, *record[1:], last]) + left + right
