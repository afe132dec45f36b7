"""Decodes a blob to an integer model, which is the reference for `verify --blob`."""

import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tinyforest.codegen.layouts.code_trees import CodeStreamLayout
from tinyforest.codegen.layouts.coding_table import FLOAT_EXPONENT_BIAS, LEADING_MANTISSA_BITS
from tinyforest.codegen.layouts.distance import COORDINATE_BIAS, LAST_TERM_FLAG
from tinyforest.codegen.layouts.loadable import (
    BLOB_MAGIC,
    BLOB_PREFIX,
    BLOB_VERSION,
    MAX_TREE_DEPTH,
    LoadableLayout,
)
from tinyforest.codegen.layouts.loadable_tables import get_code_offset_bytes, get_index_bytes
from tinyforest.codegen.layouts.stream import HEADER_PAYLOAD_BITS, LEFT_IS_LEAF, RIGHT_IS_LEAF
from tinyforest.common.arrays import Ints, get_key_limits
from tinyforest.common.capacity import MAX_BLOB_BYTES
from tinyforest.common.checksum import has_valid_crc
from tinyforest.common.errors import TinyforestError
from tinyforest.common.files import read_prefix
from tinyforest.common.records import require
from tinyforest.distance.coding import (
    GRID_THRESHOLDS,
    LIMIT_STEP,
    MIN_GRID_ROOT,
    PACKED_LEAF_BITS,
    FeatureCoding,
)
from tinyforest.distance.term import MAX_TERMS_PER_ROW, DistanceTerm
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import Forest
from tinyforest.forest.splits import AxisSplits
from tinyforest.forest.topology import TreeTopology
from tinyforest.model.hashing import compute_pipeline_hash
from tinyforest.quantization.axis import AxisIntegerModel, ordered_bits_to_keys
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel, ScoreTable

type Node = int | tuple[int, int, Node, Node]  # a leaf's value, or (operand, threshold, left, right)


@dataclass(frozen=True)
class Blob:
    content: bytes
    model_hash: str  # its first 8 digits
    integer_model: IntegerModel


@dataclass(frozen=True, eq=False)
class _BlobModel(AxisIntegerModel):
    """A blob holds what a trained forest derives from its path lengths."""

    constant_sum: int = 0
    stored_table: ScoreTable | None = None

    @cached_property
    def min_total(self) -> int:
        return -self.constant_sum

    @cached_property
    def score_table(self) -> ScoreTable:
        assert self.stored_table
        return self.stored_table


def read_blob(path: Path, firmware: IntegerModel) -> Blob:
    """Read the blob at `path`, as the loadable export of `firmware` would."""
    return decode_blob(read_prefix(path, MAX_BLOB_BYTES), firmware, str(path))


def decode_blob(content: bytes, firmware: IntegerModel, subject: str = "the blob") -> Blob:
    """Decode `content` for the loadable export of `firmware`. Errors call it `subject`."""
    layout = LoadableLayout.from_model(firmware)
    capacity, hint = layout.firmware_capacity, "write it with tinyforest export MODEL --format blob"
    if len(content) < BLOB_PREFIX.size or content[:2] != BLOB_MAGIC + bytes([BLOB_VERSION]):
        raise TinyforestError(f"{subject} is not a blob of version {BLOB_VERSION}: {hint}")
    _, _, flags, pipeline_hash, length, model_id = BLOB_PREFIX.unpack_from(content)
    retrain_hint = "train its model with --compatible-with this export"
    if (flags, pipeline_hash) != (capacity.format_flags, compute_pipeline_hash(firmware)):
        raise TinyforestError(f"{subject} is for another pipeline or kernel: {retrain_hint}")
    if length > len(content) or not has_valid_crc(content := content[:length]):
        raise TinyforestError(f"{subject} is truncated or fails its CRC: {hint}")
    if length > capacity.max_blob_bytes:
        raise TinyforestError(
            f"{subject} takes {length:,} B and the capacity is {capacity.max_blob_bytes:,}: {retrain_hint}"
        )
    try:
        return Blob(content, f"{model_id:08x}", _BlobDecoder(content, layout).decode_model())
    except (ValueError, IndexError, RecursionError) as error:
        raise TinyforestError(f"{subject} has invalid content ({error}): {hint}") from error


class _BlobDecoder:
    def __init__(self, content: bytes, layout: LoadableLayout) -> None:
        self.stream, self.layout, self.capacity = io.BytesIO(content), layout, layout.firmware_capacity
        self.features, self.schema = np.array(self.capacity.features), layout.integer_model.schema
        self.number_type = self.schema.ranges.number_type
        self.stream.seek(BLOB_PREFIX.size)
        self.fields = {name: self._read_integer(2) for name in layout.field_offsets}

    def decode_model(self) -> IntegerModel:
        fields, capacity = self.fields, self.capacity
        require(fields["threshold"] < INVALID_SCORE, f"the threshold is {INVALID_SCORE}")
        sign_extension = 0xFF * (fields["offset_low"] >> 15)
        scale, high_byte = divmod(fields.get("offset_high", sign_extension), 256)
        offset = fields["offset_low"] + (((high_byte ^ 0x80) - 0x80) << 16)
        term = self._read_term(offset, scale) if capacity.has_term else None
        schema = FeatureSchema(self._read_ranges(term), self.schema.pipeline, capacity)
        forest = self._read_forest(term)
        if term:
            return _BlobModel(forest, schema, fields["threshold"], term)
        entries = np.array([self._read_integer(2) for _ in range(self._read_row_count("scores"))], np.int64)
        model = _BlobModel(forest, schema, fields["threshold"], None, offset, ScoreTable(scale, entries))
        require(offset >= 0 and (model.max_sum >> scale) + 2 <= len(entries), "the score table is too short")
        return model

    def _read_integer(self, size: int, is_signed: bool = False) -> int:
        require(len(data := self.stream.read(size)) == size, "a table extends past the end")
        return int.from_bytes(data, "little", signed=is_signed)

    def _read_row_count(self, table: str) -> int:
        self.stream.seek(self.fields[table])
        return self._read_integer(2)

    def _read_coding(self) -> FeatureCoding:
        layout = self.layout.distance_layout
        assert layout
        table, values = layout.coding_table, np.zeros((4, len(self.schema.ranges.names)), np.int64)
        for feature in self.features:
            exponent = self._read_integer(table.exponent_bytes, is_signed=not table.is_float)
            if table.is_float:
                exponent = FLOAT_EXPONENT_BIAS + LEADING_MANTISSA_BITS[table.center_bytes] - exponent
            center = table.center_bias - self._read_integer(table.center_bytes)
            below, above = (LIMIT_STEP * self._read_integer(1) for _ in range(2))
            values[:, feature] = exponent, center, -below, above
        return FeatureCoding(*values)

    def _read_term(self, offset: int, tree_gain: int) -> DistanceTerm:
        coding = self._read_coding()
        prototype_count, dimension_count = divmod(self.fields.get("counts", 0), 256)
        is_counted = 0 < dimension_count <= self.layout.max_dimension_count
        require(is_counted or not self.capacity.has_prototypes, f"it has {dimension_count} dimensions")
        values = [self._read_integer(1) for _ in range(prototype_count * (dimension_count + 1))]
        rows = np.array(values, np.int64).reshape(prototype_count, dimension_count + 1)
        features, weights = np.zeros((2, dimension_count, MAX_TERMS_PER_ROW), np.int64)
        self.stream.seek(self.fields.get("weights", 0))
        for dimension in range(dimension_count):
            index, code_offset = 0, 0
            while not code_offset & LAST_TERM_FLAG:
                code_offset = self._read_integer(get_code_offset_bytes(self.capacity))
                features[dimension, index] = self.features[code_offset >> 1]
                weights[dimension, index] = self._read_integer(1, is_signed=True)
                index += 1
        return DistanceTerm(
            coding, features, weights, rows[:, :-1] - COORDINATE_BIAS, rows[:, -1], offset, tree_gain
        )

    def _read_ranges(self, term: DistanceTerm | None) -> ValidRanges:
        number_type, ranges = self.number_type, self.schema.ranges
        keys = np.array(
            term.coding.get_scale_keys(number_type) if term else [ranges.low_keys, ranges.high_keys]
        )
        if self.capacity.rejects_extremes:
            keys = keys.clip(int(number_type.min_value) + 1, int(number_type.max_value) - 1)
        size = number_type.dtype.itemsize
        for _ in range(self._read_row_count("bounds") if self.capacity.has_bounds else 0):
            feature = self.features[self._read_integer(get_index_bytes(self.capacity))]
            low = self._read_integer(size, is_signed=True)
            bounds = ordered_bits_to_keys(number_type, np.array([low, low + self._read_integer(size) + 1]))
            keys[:, feature] = bounds[0], bounds[1] - 1
        return ValidRanges(ranges.names, ranges.type_name, *number_type.from_keys(keys).astype(np.float64))

    @property
    def _has_packed_leaves(self) -> bool:
        return isinstance(self.layout.tree_layout, CodeStreamLayout)

    def _read_forest(self, term: DistanceTerm | None) -> Forest:
        feature_count, operands, nodes, node_counts = len(self.schema.ranges.names), self.features, [], []
        self.stream.seek(self.fields.get("trees", 0))
        while self.capacity.has_trees and (length := self._read_integer(self.capacity.length_bytes)):
            queue = [self._read_sized_subtree(length, 1)]
            for node in queue:
                queue += node[2:] if isinstance(node, tuple) else ()
            nodes += queue
            node_counts.append(len(queue))
        if not nodes:
            return Forest.create_empty(feature_count)
        is_split = np.array([isinstance(node, tuple) for node in nodes])
        indices, stored, values = np.array(
            [(node[0], node[1], 0) if isinstance(node, tuple) else (0, 0, node) for node in nodes], np.int64
        ).T
        splits = AxisSplits(operands[indices], self._decode_thresholds(term, operands[indices], stored))
        topology, sample_counts = TreeTopology(np.array(node_counts), is_split), np.ones(len(nodes), np.int64)
        return Forest("standard", feature_count, 1.0, 1, topology, splits, values * 1.0, sample_counts)

    def _decode_thresholds(self, term: DistanceTerm | None, features: Ints, stored: Ints) -> np.ndarray:
        number_type = self.number_type
        if term and self._has_packed_leaves:
            keys = term.coding.find_first_keys(number_type, features, GRID_THRESHOLDS[stored - MIN_GRID_ROOT])
        else:
            keys = ordered_bits_to_keys(number_type, stored)
        limits = get_key_limits(number_type)
        return number_type.from_keys(keys.clip(*limits)).astype(np.float64)

    def _read_sized_subtree(self, length: int, depth: int) -> Node:
        require(depth <= MAX_TREE_DEPTH, f"a tree is over {MAX_TREE_DEPTH} splits deep")
        end = self.stream.tell() + length
        node = self._read_subtree(depth)
        require(self.stream.tell() == end, f"a tree does not end at its length of {length}")
        return node

    def _read_subtree(self, depth: int) -> Node:
        encoding, header = self.layout.tree_layout.encoding, self._read_integer(1)
        operand = header % (1 << HEADER_PAYLOAD_BITS)
        if encoding.header_bytes > 1:
            operand = operand << 8 | self._read_integer(1)
        split = operand, self._read_integer(encoding.bits // 8, is_signed=True)
        if header & LEFT_IS_LEAF and header & RIGHT_IS_LEAF and self._has_packed_leaves:
            return *split, *divmod(self._read_integer(1), 1 << PACKED_LEAF_BITS)
        if header & LEFT_IS_LEAF:
            left = self._read_integer(1) >> PACKED_LEAF_BITS * self._has_packed_leaves
            return (
                *split,
                left,
                self._read_integer(1) if header & RIGHT_IS_LEAF else self._read_subtree(depth),
            )
        if header & RIGHT_IS_LEAF:
            right = self._read_integer(1) % (1 << PACKED_LEAF_BITS if self._has_packed_leaves else 0x100)
            return *split, self._read_subtree(depth), right
        subtree = self._read_sized_subtree(self._read_integer(self.capacity.length_bytes), depth + 1)
        return *split, subtree, self._read_subtree(depth)
