"""The byte-stream layouts of hyperplane trees: plain, with score decay, and with nearest-neighbor leaves."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinyforest.codegen.layouts.base import PrunedTrees, prune_trees
from tinyforest.codegen.layouts.stream import HEADER_PAYLOAD_BITS, StreamLayout, get_uint_bytes
from tinyforest.common.arrays import Ints, Rows, concatenate_ranges, to_little_endian
from tinyforest.quantization.hyperplane import (
    CODES_PER_SPAN,
    GAIN_BITS,
    MAX_FIXED,
    OFFSET_UNIT,
    HyperplaneIntegerModel,
)
from tinyforest.quantization.pairwise import BYTE_SHIFT, NearestNeighborLeaves, PairwiseIntegerModel


@dataclass(frozen=True)
class HyperplaneLayout(StreamLayout):
    """A split's record is its offset, then one weight per code or, if sparse, (code index, weight) pairs."""

    template = "hyperplane/stream.c.j2"
    integer_model: HyperplaneIntegerModel

    @cached_property
    def coded_features(self) -> Ints:
        """The indices of the features that the kernel quantizes to codes."""
        hyperplanes, splits = self.integer_model.hyperplanes, self.trees.split_nodes
        return np.unique(hyperplanes.features[splits][hyperplanes.weights[splits] != 0])

    @property
    def code_count(self) -> int:
        return len(self.coded_features)

    @property
    def is_wide(self) -> bool:
        """Whether codes and weights have 32 bits, rather than 16 and 8."""
        return self.integer_model.quantizer.wide

    @property
    def code_bytes(self) -> int:
        return 4 if self.is_wide else 2

    @property
    def weight_bytes(self) -> int:
        return 4 if self.is_wide else 1

    @property
    def index_bytes(self) -> int:
        """The size of a term's code index, or 0 if dense weights are no larger."""
        size = get_uint_bytes(self.code_count - 1)
        sparse_bytes = self.integer_model.hyperplanes.weights.shape[1] * (size + self.weight_bytes)
        return size if sparse_bytes < self.code_count * self.weight_bytes else 0

    @property
    def term_count(self) -> int:
        return self.integer_model.hyperplanes.weights.shape[1] if self.index_bytes else self.code_count

    @property
    def term_bytes(self) -> int:
        return self.index_bytes + self.weight_bytes

    @cached_property
    def _offsets(self) -> Ints:
        return self.integer_model.hyperplanes.offset[self.trees.split_nodes]

    @cached_property
    def offset_bytes(self) -> int:
        """The size of the offset after the header byte, which holds the top 6 bits of a narrow offset."""
        if self.is_wide:
            return 8
        max_magnitude = np.abs(self._offsets).max(initial=0) // OFFSET_UNIT
        return 1 if max_magnitude < 1 << HEADER_PAYLOAD_BITS + 7 else 2

    @property
    def offset_bias(self) -> int:
        """Added to each stored offset to make it non-negative."""
        return 1 << 62 if self.is_wide else 1 << HEADER_PAYLOAD_BITS + 8 * self.offset_bytes - 1

    @property
    def split_bytes(self) -> int:
        return 1 + self.offset_bytes + self.term_count * self.term_bytes

    def encode_splits(self) -> list[bytes]:
        hyperplanes, splits = self.integer_model.hyperplanes, self.trees.split_nodes
        offsets = self._offsets // (1 if self.is_wide else OFFSET_UNIT) + self.offset_bias
        if self.index_bytes:
            weights = hyperplanes.weights[splits]
            indices = np.searchsorted(self.coded_features, hyperplanes.features[splits]) * (weights != 0)
            terms = np.dstack(
                [to_little_endian(indices, self.index_bytes), to_little_endian(weights, self.weight_bytes)]
            )
        else:
            weights = self.integer_model.dense_weights[np.ix_(splits, self.coded_features)]
            terms = to_little_endian(weights, self.weight_bytes)
        # The most significant byte goes first, as the header.
        offset_fields = np.roll(to_little_endian(offsets, self.offset_bytes + 1), 1, axis=1)
        term_fields = terms.reshape(len(splits), self.term_count * self.term_bytes)
        return [record.tobytes() for record in np.hstack([offset_fields, term_fields])]

    @property
    def column_bytes(self) -> int:
        """The size of a code's index into the input array, or 0 if every input has a code."""
        column_count = len(self.integer_model.computed_features)
        return 0 if self.code_count == column_count else get_uint_bytes(column_count - 1)

    @property
    def quantizer_bytes(self) -> int:
        """The table bytes per code."""
        return self.column_bytes + (1 if self.is_wide else 8)

    @cached_property
    def has_variable_shift(self) -> bool:
        shifts = self.integer_model.quantizer.shift[self.coded_features]
        return not self.is_wide and bool((shifts != GAIN_BITS).any())

    @cached_property
    def needs_saturation(self) -> bool:
        """Whether a valid reading times 2^exponent can overflow 32 bits."""
        ranges, exponents = self.integer_model.schema.ranges, self.integer_model.quantizer.exponent
        magnitudes = np.maximum(np.maximum(-ranges.low, ranges.high), ranges.type_name != "float")
        return bool((np.ldexp(magnitudes, exponents)[self.coded_features] > MAX_FIXED).any())

    @cached_property
    def is_left_shift_only(self) -> bool:
        """Whether every reading converts to fixed point by a plain left shift."""
        is_integer = self.integer_model.ranges.type_name != "float"
        exponents = self.integer_model.quantizer.exponent[self.coded_features]
        return is_integer and not self.needs_saturation and bool((exponents >= 0).all())

    @property
    def max_read_bytes(self) -> int:
        return 4 if self.is_wide else max(super().max_read_bytes, self.offset_bytes, self.index_bytes)

    @property
    def max_array_bytes(self) -> int:
        return max(super().max_array_bytes, self.code_count * self.quantizer_bytes)

    @property
    def table_bytes(self) -> int:
        return super().table_bytes + self.code_count * self.quantizer_bytes

    @property
    def buffer_bytes(self) -> int:
        return self.code_count * self.code_bytes

    @property
    def helpers(self) -> frozenset[str]:
        converts_floats = self.code_count and self.integer_model.ranges.type_name == "float"
        return super().helpers | {"get_upper_bits"} if converts_floats else super().helpers


@dataclass(frozen=True)
class DecayLayout(HyperplaneLayout):
    """Pairwise trees, whose score rises with the distance outside the training bounding box."""

    template = "hyperplane/decay.c.j2"
    integer_model: PairwiseIntegerModel

    @cached_property
    def coded_features(self) -> Ints:
        return np.flatnonzero(self.integer_model.box.is_varying)

    @property
    def table_bytes(self) -> int:
        model = self.integer_model
        return super().table_bytes + (0 if model.distance else 2 * len(model.decay_factors))


class NearestNeighborLayout(DecayLayout):
    """A leaf's record is its value, its point count, and the pool index of each point."""

    template = "hyperplane/nearest.c.j2"

    @property
    def nearest(self) -> NearestNeighborLeaves:
        assert self.integer_model.nearest
        return self.integer_model.nearest

    @cached_property
    def _pruned_trees(self) -> PrunedTrees:
        return prune_trees(self.integer_model)

    @cached_property
    def trees(self) -> PrunedTrees:
        """A single-leaf tree depends on the row here, so it becomes a split between two copies of the leaf.

        The hyperplane of that split is all zeros, which sends every row right.
        """
        trees = self._pruned_trees
        leaf_roots, node_count = trees.leaf_roots, len(trees.left)
        copies = np.arange(node_count, node_count + 2 * len(leaf_roots))
        left, right = np.append(trees.left, copies), np.append(trees.right, copies)
        left[leaf_roots], right[leaf_roots] = copies[::2], copies[1::2]
        leaf_values, sample_counts = (
            np.append(values, np.repeat(values[leaf_roots], 2))
            for values in (trees.leaf_values, trees.sample_counts)
        )
        roots = np.append(trees.roots, leaf_roots)
        return PrunedTrees(roots, leaf_roots[:0], left, right, left != right, leaf_values, sample_counts)

    def _map_to_leaves(self, values: Ints) -> Ints:
        """Map `values` (forest nodes,) to the nodes of `trees`, with 0 at splits and at left copies."""
        copies = values[self._pruned_trees.leaf_roots, None] * [0, 1]
        return np.where(self.trees.is_split, 0, np.append(values, copies))

    @cached_property
    def leaf_point_counts(self) -> Ints:
        return self._map_to_leaves(self.nearest.count)

    @cached_property
    def _compact_pool(self) -> tuple[Ints, Ints]:
        """The points that some leaf references, and the indices into them, concatenated leaf by leaf."""
        positions = concatenate_ranges(self._map_to_leaves(self.nearest.start), self.leaf_point_counts)
        referenced, indices = np.unique(self.nearest.indices[positions], return_inverse=True)
        return self.nearest.pool[referenced], indices

    @property
    def coordinate_bytes(self) -> int:
        return 1 if self.nearest.shift == BYTE_SHIFT else 2

    @property
    def pool(self) -> Rows:
        """The points (points, bytes), with coordinates relative to the low corner of the bounding box."""
        points = self._compact_pool[0] + (CODES_PER_SPAN // 2 >> self.nearest.shift)
        return to_little_endian(points, self.coordinate_bytes).reshape(len(points), -1)

    @property
    def count_bytes(self) -> int:
        return get_uint_bytes(self.leaf_point_counts.max())

    @property
    def pool_index_bytes(self) -> int:
        return get_uint_bytes(len(self._compact_pool[0]) - 1)

    @property
    def record_sizes(self) -> Ints:
        point_list_sizes = self.count_bytes + self.leaf_point_counts * self.pool_index_bytes
        return super().record_sizes + ~self.trees.is_split * point_list_sizes

    def encode_records(self) -> list[bytes]:
        counts = to_little_endian(self.leaf_point_counts, self.count_bytes)
        indices = to_little_endian(self._compact_pool[1], self.pool_index_bytes)
        index_lists = np.split(indices, np.cumsum(self.leaf_point_counts)[:-1])
        nodes = zip(super().encode_records(), self.trees.is_split, counts, index_lists, strict=True)
        return [
            record if is_split else record + count.tobytes() + index_list.tobytes()
            for record, is_split, count, index_list in nodes
        ]

    @property
    def max_read_bytes(self) -> int:
        return max(super().max_read_bytes, self.count_bytes, self.pool_index_bytes, self.coordinate_bytes)

    @property
    def max_array_bytes(self) -> int:
        return max(super().max_array_bytes, self.pool.size)

    @property
    def table_bytes(self) -> int:
        return super().table_bytes + self.pool.size + 2 * len(self.nearest.step_thresholds)

    @property
    def buffer_bytes(self) -> int:
        return super().buffer_bytes + 2 * self.code_count
