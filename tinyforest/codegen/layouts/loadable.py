"""The layout whose parameters are one blob, which firmware can replace. docs/format.md specifies it."""

import struct
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np

from tinyforest.codegen.layouts.base import Layout, PrunedTrees
from tinyforest.codegen.layouts.code_trees import CodeStreamLayout
from tinyforest.codegen.layouts.coding_table import BoundsTable, CodingTable
from tinyforest.codegen.layouts.distance import DistanceLayout
from tinyforest.codegen.layouts.loadable_tables import (
    FixedCodeStreamLayout,
    FixedCodingTable,
    FixedStreamLayout,
    FullBoundsTable,
    get_code_offset_bytes,
)
from tinyforest.common.arrays import to_little_endian
from tinyforest.common.capacity import MAX_BLOB_BYTES, Capacity
from tinyforest.common.checksum import CRC_BYTES, append_crc
from tinyforest.common.errors import TinyforestError
from tinyforest.distance.term import (
    DISTANCE_FLOOR,
    LOG_DISTANCE_GAIN,
    MAX_DISTANCE,
    MAX_TERMS_PER_ROW,
    MIN_GAIN,
    OUT_OF_RANGE_SCORE,
    DistanceTerm,
    compute_log2,
)
from tinyforest.quantization.axis import AxisIntegerModel
from tinyforest.quantization.integer_model import IntegerModel

LOADABLE_LAYOUT = "loadable"
BLOB_MAGIC, BLOB_VERSION = b"M", 1
BLOB_PREFIX = struct.Struct("<cBHIHI")  # magic, version, format flags, pipeline hash, length, model id
MAX_TREE_DEPTH = 16  # the loader's stack has one element per level
CAPACITY_HEADROOM, CAPACITY_STEP = 1.25, 64
MAX_SHORT_TREE_BYTES = 128  # leaves a retrained tree room to double within a one-byte length


def list_header_fields(capacity: Capacity) -> list[str]:
    """Return the names of the 16-bit fields after BLOB_PREFIX. A table's field holds its byte offset."""
    is_present = {
        "threshold": True,
        "offset_low": True,
        "offset_high": capacity.has_trees,
        "limit_low": capacity.has_prototypes and not capacity.has_trees,
        "limit_high": capacity.has_prototypes and not capacity.has_trees,
        "normal_sum": capacity.has_trees and not capacity.has_prototypes,
        "counts": capacity.has_prototypes,
        "weights": capacity.has_prototypes,
        "bounds": capacity.has_bounds,
        "trees": capacity.has_trees,
        "scores": not capacity.has_term,
    }
    return [name for name, present in is_present.items() if present]


@dataclass(frozen=True)
class FixedDistanceLayout(DistanceLayout):
    """The term's tables in the form that `capacity` reads."""

    capacity: Capacity

    @cached_property
    def term(self) -> DistanceTerm:
        term = super().term
        if term.dimension_count or not self.capacity.has_prototypes:
            return term
        # The kernel always searches, so it gets one prototype at a constant distance.
        zeros, constant = np.zeros((1, 1), np.int64), int(compute_log2(np.array(DISTANCE_FLOOR)))
        offset = term.offset - LOG_DISTANCE_GAIN * constant
        return DistanceTerm(term.coding, zeros, zeros, zeros, np.array([MIN_GAIN]), offset, term.tree_gain)

    @cached_property
    def coding_table(self) -> CodingTable:
        table = super().coding_table
        return FixedCodingTable(table.coding, table.ranges, self.capacity)

    @property
    def has_trees(self) -> bool:
        return self.capacity.has_trees

    @property
    def skips_small_codes(self) -> bool:
        return False

    @property
    def can_exit_search(self) -> bool:
        return self.capacity.has_prototypes

    @property
    def has_wide_product(self) -> bool:
        return True

    @property
    def has_gains(self) -> bool:
        return self.capacity.has_prototypes

    @property
    def code_offset_bytes(self) -> int:
        return get_code_offset_bytes(self.capacity)


@dataclass(frozen=True)
class LoadableLayout(Layout):
    """The code depends only on `capacity`, and everything else is in the blob."""

    template = "loadable/kernel.c.j2"
    integer_model: AxisIntegerModel
    capacity: Capacity

    @classmethod
    def from_model(cls, integer_model: IntegerModel) -> Self:
        """Use the capacity that `integer_model` was trained for, or else the one that it implies."""
        if not isinstance(integer_model, AxisIntegerModel):
            raise TinyforestError(
                f"{integer_model.forest.kind} trees cannot be loaded at run time: train with --kind standard"
            )
        if integer_model.distance and integer_model.distance.learning:
            raise TinyforestError(
                "a blob cannot hold a model for --learn-on-device: train without that option"
            )
        return cls(integer_model, integer_model.schema.capacity or _derive_capacity(integer_model))

    @cached_property
    def firmware_capacity(self) -> Capacity:
        """`capacity` with its size limit. A new one has headroom, but not past a power of two."""
        if self.integer_model.schema.capacity:
            return self.capacity
        size = int(np.ceil(CAPACITY_HEADROOM * self.table_bytes / CAPACITY_STEP)) * CAPACITY_STEP
        power_of_two = 1 << (self.table_bytes - 1).bit_length()
        return self.capacity.replace(max_blob_bytes=min(size, power_of_two, MAX_BLOB_BYTES))

    @cached_property
    def tree_layout(self) -> FixedStreamLayout:
        reads_codes = self.integer_model.distance and self.capacity.tree_operand != "features"
        return (FixedCodeStreamLayout if reads_codes else FixedStreamLayout)(
            self.integer_model, self.capacity
        )

    @cached_property
    def trees(self) -> PrunedTrees:
        return self.tree_layout.trees

    @cached_property
    def distance_layout(self) -> FixedDistanceLayout | None:
        model = self.integer_model
        return FixedDistanceLayout(model, self.tree_layout, self.capacity) if model.distance else None

    @cached_property
    def bounds_table(self) -> BoundsTable:
        layout = self.distance_layout
        return layout.coding_table if layout else FullBoundsTable(self.integer_model.ranges)

    @cached_property
    def field_offsets(self) -> dict[str, int]:
        """The byte offset of each header field."""
        return {name: BLOB_PREFIX.size + 2 * i for i, name in enumerate(list_header_fields(self.capacity))}

    @property
    def header_bytes(self) -> int:
        return BLOB_PREFIX.size + 2 * len(self.field_offsets)

    @property
    def limits(self) -> dict[str, int]:
        """The bounds that the loader checks, by macro name."""
        return {"MAX_TERM_COUNT": MAX_TERMS_PER_ROW, "MIN_GAIN": MIN_GAIN, "MAX_TREE_DEPTH": MAX_TREE_DEPTH}

    @property
    def max_dimension_count(self) -> int:
        return self.capacity.has_prototypes * min(len(self.capacity.features), 0xFF)

    @cached_property
    def _tables(self) -> dict[str, bytes]:
        """Every table but the trees, which are slow to serialize."""
        tables, layout = dict[str, bytes](), self.distance_layout
        if layout:
            tables["codings"] = layout.coding_table.entries.tobytes()
        if layout and layout.term.dimension_count:
            tables["prototypes"] = layout.prototype_entries.tobytes()
            tables["weights"] = b"".join(layout.whitening_entries)
        if self.capacity.has_bounds:
            tables["bounds"] = _prefix_count(self.bounds_table.bound_entries)
        if not layout:
            tables["scores"] = _prefix_count(to_little_endian(self.integer_model.score_table.entries, 2))
        return tables

    @cached_property
    def table_bytes(self) -> int:
        """The size of the blob."""
        tree_bytes = self.capacity.has_trees * self.tree_layout.stream_bytes
        return self.header_bytes + sum(map(len, self._tables.values())) + tree_bytes + CRC_BYTES

    @property
    def max_array_bytes(self) -> int:
        return self.table_bytes

    @property
    def buffer_bytes(self) -> int:
        layout = self.distance_layout
        return (
            2 * (layout.stores_codes * len(self.capacity.features) + self.max_dimension_count)
            if layout
            else 0
        )

    @property
    def helpers(self) -> frozenset[str]:
        if self.distance_layout:
            return self.distance_layout.helpers
        return self.tree_layout.helpers  # the bounds of floats call the same one

    @property
    def _score_offset(self) -> int:
        """The offset of the term less the constant leaves or, in a pure forest, the sum of those leaves."""
        layout, constant = self.distance_layout, self.trees.constant_sum
        return layout.term.offset - layout.term.tree_gain * constant if layout else constant

    @property
    def _verdict_limit(self) -> int:
        """Without trees: the least anomalous distance in 24 bits, under a byte that is 0 if there is none."""

        def is_anomalous(distance: int) -> bool:
            score = self._score_offset + LOG_DISTANCE_GAIN * int(compute_log2(np.array(distance)))
            return min(score, OUT_OF_RANGE_SCORE - 1) > self.integer_model.threshold

        if not is_anomalous(MAX_DISTANCE):
            return MAX_DISTANCE
        return 0xFF << 24 | bisect_left(range(MAX_DISTANCE), True, 1, key=is_anomalous)

    @cached_property
    def unsupported_reason(self) -> str | None:
        """Why the kernel of `capacity` cannot score the model, whatever its size. None if it can."""
        model, capacity, trees, layout = (
            self.integer_model,
            self.capacity,
            self.tree_layout,
            self.distance_layout,
        )
        if capacity.has_term != bool(layout):
            return f"it is {'not ' * bool(layout)}a pure forest"
        problems = {
            "it reads other features": tuple(model.computed_features.tolist()) != capacity.features,
            "it has trees": self.trees.tree_count and not capacity.has_trees,
            f"a tree is over {MAX_TREE_DEPTH} splits deep": len(self.trees.levels) > MAX_TREE_DEPTH,
            "a tree is too large": trees.max_tree_bytes >= 1 << 8 * capacity.length_bytes,
            "its leaf sum exceeds 16 bits": self.sum_bits > 16,
            "its score's offset is too large": abs(self._score_offset) >> (23 if capacity.has_trees else 15),
        }
        if isinstance(trees, CodeStreamLayout):
            problems["its thresholds or leaves need more bits"] = not trees.is_exact
        if layout:
            table = CodingTable(layout.coding_table.coding, model.ranges)
            is_bounded = len(layout.coding_table.bounded_columns) and not capacity.has_bounds
            problems |= {
                "it has more dimensions": layout.term.dimension_count > self.max_dimension_count,
                "a feature is too large for its spread": table.center_bytes > capacity.center_bytes,
                "a feature's scale is too large": table.exponent_bytes > capacity.exponent_bytes,
                "it needs a check of valid ranges": is_bounded,
                "an integer extreme is valid in it": capacity.rejects_extremes
                and not table.excludes_extremes,
            }
        return next((reason for reason, is_present in problems.items() if is_present), None)

    @property
    def is_loadable(self) -> bool:
        return self.table_bytes <= self.capacity.max_blob_bytes and not self.unsupported_reason

    def require_loadable(self) -> None:
        """Raise TinyforestError unless `is_loadable`."""
        if self.is_loadable:
            return
        reason = self.unsupported_reason or (
            f"its blob takes {self.table_bytes:,} B of {self.capacity.max_blob_bytes:,}"
        )
        if self.integer_model.schema.capacity:
            raise TinyforestError(
                f"the firmware of --compatible-with cannot load this detector, as {reason}: "
                "train on data and labels like that model's, or train with --loadable and flash it"
            )
        raise TinyforestError(f"this detector cannot be loadable, as {reason}: train with a smaller --flash")

    def encode_parts(self, pipeline_hash: int, model_hash: str) -> dict[str, bytes]:
        """Return the header, each table and the CRC, by name. Joined in order, they are the blob."""
        self.require_loadable()
        model, layout, tables = self.integer_model, self.distance_layout, dict(self._tables)
        if self.capacity.has_trees:
            tables["trees"] = b"".join(self.tree_layout.arrays[0]) + bytes(self.capacity.length_bytes)
        offsets = accumulate(map(len, tables.values()), initial=self.header_bytes)
        scale = layout.term.tree_gain if layout else model.score_table.shift
        values = dict(zip(tables, offsets, strict=False)) | {
            "threshold": model.threshold,
            "offset_low": self._score_offset & 0xFFFF,
            "offset_high": (self._score_offset >> 16 & 0xFF) | scale << 8,
            "limit_low": self._verdict_limit & 0xFFFF,
            "limit_high": self._verdict_limit >> 16,
            "normal_sum": max((layout or model).exit_sum - self.trees.constant_sum, 0),
            "counts": layout.term.dimension_count | len(layout.term.gains) << 8 if layout else 0,
        }
        identity = BLOB_MAGIC, BLOB_VERSION, self.capacity.format_flags, pipeline_hash
        header = BLOB_PREFIX.pack(*identity, self.table_bytes, int(model_hash[:8], 16))
        header += b"".join(values[name].to_bytes(2, "little") for name in self.field_offsets)
        parts = {"header": header} | tables
        return parts | {"CRC": append_crc(b"".join(parts.values()))[-CRC_BYTES:]}


def _prefix_count(rows: np.ndarray) -> bytes:
    return len(rows).to_bytes(2, "little") + rows.tobytes()


def _derive_capacity(model: AxisIntegerModel) -> Capacity:
    """The parts that `model` uses, with fields wide enough for a retrained model."""
    capacity = Capacity(
        features=tuple(model.computed_features.tolist()),
        has_term=False,
        has_bounds=True,
        tree_operand="features",
    )
    if model.distance:
        code_trees = CodeStreamLayout(model)
        table = DistanceLayout(model, code_trees).coding_table
        capacity = capacity.replace(
            has_term=True,
            has_prototypes=model.distance.dimension_count > 0,
            rejects_extremes=table.excludes_extremes,
            center_bytes=max(table.center_bytes, 3),
            exponent_bytes=table.exponent_bytes,
        )
        if not code_trees.trees.tree_count:
            capacity = capacity.replace(tree_operand="none")
        elif code_trees.is_exact:
            capacity = capacity.replace(tree_operand="codes")
        bounded_columns = FixedCodingTable(table.coding, table.ranges, capacity).bounded_columns
        capacity = capacity.replace(
            has_bounds=len(bounded_columns) > 0 or model.ranges.sensor_range is not None
        )
    is_long = LoadableLayout(model, capacity).tree_layout.max_tree_bytes > MAX_SHORT_TREE_BYTES
    return capacity.replace(length_bytes=2) if is_long else capacity
