"""The layout of a model with a distance term. docs/format.md specifies its tables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinyforest.codegen.layouts.base import Layout, PrunedTrees
from tinyforest.codegen.layouts.code_trees import CodeLayout
from tinyforest.codegen.layouts.coding_table import CodingTable
from tinyforest.codegen.layouts.stream import StreamLayout, get_uint_bytes
from tinyforest.common.arrays import Bools, Ints, Rows, to_little_endian
from tinyforest.distance.coding import FeatureCoding
from tinyforest.distance.term import FEW_PROTOTYPES, MIN_GAIN, OUT_OF_RANGE_SCORE, DistanceTerm

COORDINATE_BIAS = 128  # added to whitened values and prototypes, so that a coordinate is an unsigned byte
SMALL_CODE_LIMIT = 256
LARGE_TERM_BYTES = 512  # of prototypes; with fewer, each byte of code costs detection
LAST_TERM_FLAG = 1  # in the byte offset of a 16-bit code, which is even


@dataclass(frozen=True)
class DistanceLayout(Layout):
    """Encodes the features, sums the leaves of `tree_layout`, whitens, and searches the prototypes."""

    template = "distance/kernel.c.j2"
    tree_layout: Layout

    @cached_property
    def term(self) -> DistanceTerm:
        """The model's term, with the dimensions that separate the prototypes best first, to skip sooner."""
        term = self.integer_model.distance
        assert term
        if not term.dimension_count or term.learning:  # a stored profile depends on the order
            return term
        return term.take_dimensions(np.argsort(-term.prototypes.var(axis=0), kind="stable"))

    @cached_property
    def trees(self) -> PrunedTrees:
        return self.tree_layout.trees

    @cached_property
    def coding_table(self) -> CodingTable:
        coding, features = self.term.coding, self.integer_model.computed_features
        arrays = (array[features] for array in (coding.exponents, coding.centers, coding.low, coding.high))
        return CodingTable(FeatureCoding(*arrays), self.integer_model.ranges)

    @property
    def has_trees(self) -> bool:
        return self.trees.tree_count > 0

    @property
    def trees_read_codes(self) -> bool:
        """Whether the trees compare the codes rather than the features."""
        return self.has_trees and isinstance(self.tree_layout, CodeLayout)

    @property
    def stores_codes(self) -> bool:
        return self.trees_read_codes or self.term.dimension_count > 0

    @property
    def has_assembly_search(self) -> bool:
        """Whether whitening and search have AVR assembly, which counts the dimensions in one byte."""
        return 0 < self.term.dimension_count <= 0xFF

    @property
    def has_assembly(self) -> bool:
        """Whether any loop has AVR assembly."""
        has_assembly_trees = self._stream and self._stream.assembly_template
        return self.coding_table.has_assembly or self.has_assembly_search or bool(has_assembly_trees)

    @property
    def can_exit_search(self) -> bool:
        """Whether a verdict stops at the first prototype within reach. Beside trees, finding the reach takes
        code that a few prototypes do not repay."""
        return len(self.term.gains) > (FEW_PROTOTYPES if self.has_trees else 0)

    @property
    def skips_small_codes(self) -> bool:
        """Whether the AVR assembly passes a small code without reading its limits. That takes more flash."""
        coding = self.coding_table.coding
        is_wide = bool(np.minimum(-coding.low, coding.high).min() >= SMALL_CODE_LIMIT)
        is_large = self.can_exit_search if self.has_trees else self.term.prototypes.size >= LARGE_TERM_BYTES
        return is_wide and is_large and self.coding_table.has_assembly

    @property
    def has_wide_product(self) -> bool:
        """Whether the leaf sum times the tree gain can exceed 16 bits."""
        return self.integer_model.max_sum * self.term.tree_gain > 0xFFFF

    @property
    def offset(self) -> int:
        """Without trees: the term's offset less the constant leaf sum, clipped where no score changes."""
        offset = self.term.offset - self.term.tree_gain * self.trees.constant_sum
        return min(max(offset, -OUT_OF_RANGE_SCORE), OUT_OF_RANGE_SCORE - 1)

    @property
    def can_exit_trees(self) -> bool:
        """Whether a verdict stops summing leaves at `exit_sum`. With prototypes, no fixed sum is normal."""
        return self._stream is not None and not self.term.dimension_count

    @property
    def exit_sum(self) -> int:
        """Without prototypes: the smallest leaf sum that is normal, or one more than the largest."""
        model = self.integer_model
        scores = self.term.offset - self.term.tree_gain * np.arange(model.max_sum + 1)
        return int((scores > model.threshold).sum())

    @cached_property
    def is_term_stored(self) -> Bools:
        """Per whitening term, whether the table holds it. Each dimension keeps at least one."""
        is_stored = self.term.term_weights != 0
        is_stored[:, 0] |= ~is_stored.any(axis=1)
        return is_stored

    @cached_property
    def _code_offsets(self) -> Ints:
        columns = np.searchsorted(self.integer_model.computed_features, self.term.term_features)
        return 2 * columns * (self.term.term_weights != 0)

    @property
    def code_offset_bytes(self) -> int:
        return get_uint_bytes(self._code_offsets.max(initial=0))

    @property
    def whitening_entries(self) -> list[bytes]:
        """Per dimension, the byte offset of each term's code, and its weight."""
        entries = []
        for index, is_stored in enumerate(self.is_term_stored):
            offsets, weights = self._code_offsets[index, is_stored], self.term.term_weights[index, is_stored]
            offsets[-1] |= LAST_TERM_FLAG
            fields = to_little_endian(offsets, self.code_offset_bytes), to_little_endian(weights, 1)
            entries.append(np.hstack(fields).tobytes())
        return entries

    @property
    def has_gains(self) -> bool:
        """Whether any prototype's gain changes its distance."""
        return bool((self.term.gains != MIN_GAIN).any())

    @property
    def prototype_entries(self) -> Rows:
        """Per prototype, its coordinates and, with `has_gains`, its gain."""
        coordinates = self.term.prototypes + COORDINATE_BIAS
        entries = np.column_stack([coordinates, self.term.gains]) if self.has_gains else coordinates
        return entries.astype(np.uint8)

    @property
    def array_sizes(self) -> list[int]:
        """The bytes of each table of the term."""
        whitening_bytes = int(self.is_term_stored.sum()) * (self.code_offset_bytes + 1)
        prototype_bytes = self.term.prototypes.size + self.has_gains * self.term.gains.size
        return [*self.coding_table.array_sizes, whitening_bytes, prototype_bytes]

    @property
    def _stream(self) -> StreamLayout | None:
        return self.tree_layout if self.has_trees and isinstance(self.tree_layout, StreamLayout) else None

    @property
    def is_far(self) -> bool:
        return self._stream is not None and self._stream.is_far

    @property
    def max_read_bytes(self) -> int:
        return max(self.coding_table.max_read_bytes, self._stream.max_read_bytes if self._stream else 0)

    @property
    def table_bytes(self) -> int:
        return sum(self.array_sizes) + self.has_trees * self.tree_layout.table_bytes

    @property
    def max_array_bytes(self) -> int:
        return max(*self.array_sizes, self.tree_layout.max_array_bytes)

    @property
    def buffer_bytes(self) -> int:
        code_count = self.stores_codes * self.coding_table.feature_count
        return 2 * (code_count + self.term.dimension_count) + self.has_trees * self.tree_layout.buffer_bytes

    @property
    def helpers(self) -> frozenset[str]:
        tree_helpers = self.tree_layout.helpers if self.has_trees else frozenset()
        return self.coding_table.helpers | tree_helpers
