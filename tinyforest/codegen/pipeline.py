"""The C of a feature pipeline: its tables and state, and the entry points of a model that has one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from tinyforest.codegen.activity import ActivityLayout
from tinyforest.codegen.layouts.range_table import RangeTable
from tinyforest.codegen.library import LibraryContext, LibrarySection
from tinyforest.codegen.smoothing import SmoothingLayout
from tinyforest.codegen.spectrum import SpectrumLayout, pack_mask_rows
from tinyforest.codegen.templating import escape_comment
from tinyforest.common.arrays import Bools, Ints
from tinyforest.features.conditioning import Conditioning
from tinyforest.features.expression import Expression
from tinyforest.features.fft import SQRT_HALF
from tinyforest.features.fixed_point import MAX_SHIFT, scale_to_integers
from tinyforest.features.formula import NUMBER
from tinyforest.features.operations import OPERATIONS, SQRT_SHIFT, Operation
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.window_statistics import (
    Accumulator,
    WindowStatistic,
    compute_crest_gain,
    compute_mean_shift,
    compute_slope_shifts,
)
from tinyforest.features.windowing import Windowing
from tinyforest.quantization.axis import keys_to_ordered_bits

C_TYPE_BYTES = {"uint8_t": 1, "int8_t": 1, "uint16_t": 2, "int16_t": 2, "uint32_t": 4, "int32_t": 4}
MAX_UNROLLED_SIGNALS = 3
SOURCE_FIELD_BYTES, STEP_BYTES = 2, 8  # in the tables of templates/pipeline
TEMPLATE_GLOBALS = {
    "SQRT_HALF": SQRT_HALF,
    "SQRT_SHIFT": SQRT_SHIFT,
    "compute_crest_gain": compute_crest_gain,
    "compute_mean_shift": compute_mean_shift,
    "compute_slope_shifts": compute_slope_shifts,
}

# Accumulators for a single window or for overlapping ones, or a ring buffer of samples if that is smaller.
type Storage = Literal["none", "single", "overlapping", "ring"]


class SourceEntry(NamedTuple):
    """Without windows: where a feature comes from."""

    name: str
    column: int | None  # None for an expression
    exponent: int


def render_pipeline_section(library: LibraryContext) -> LibrarySection | None:
    """The pipeline's part of the header and source of `library`. The identity needs no C."""
    pipeline = library.integer_model.schema.pipeline
    if pipeline.is_identity:
        return None
    pipeline.require_exportable()
    layout = PipelineLayout(pipeline, library.integer_model.computed_features)
    variables = TEMPLATE_GLOBALS | {"layout": layout, "settings": pipeline.settings}
    header, source = (library.render(f"pipeline/pipeline.{suffix}.j2", **variables) for suffix in "hc")
    float_helpers = {"get_bits"} if "float_to_fixed" in layout.helpers else set()
    if layout.activity_layout:
        float_helpers |= layout.activity_layout.helpers
    if not layout.is_unrolled:
        float_helpers |= layout.range_table.helpers
    elif pipeline.input_ranges.type_name == "float":
        float_helpers.add("get_bits")
    return LibrarySection(header, source, frozenset(float_helpers))


def _compute_struct_bytes(*member_bytes: int) -> int:
    """Members are ordered so that a 32-bit core pads only the end."""
    return -(-sum(member_bytes) // 4) * 4


@dataclass(frozen=True)
class PipelineLayout:
    """The contents of the C that computes the features at `feature_indices`. Its text and cost follow."""

    pipeline: FeaturePipeline
    feature_indices: Ints

    @property
    def windowing(self) -> Windowing | None:
        return self.pipeline.windowing

    @property
    def conditioning(self) -> Conditioning | None:
        return self.windowing.conditioning if self.windowing else None

    @cached_property
    def spectrum(self) -> SpectrumLayout | None:
        """The buffered part, if any of its features is computed."""
        if not (self.windowing and self.windowing.spectrum):
            return None
        mask = self._all_features_mask[:, len(self.windowing.statistic_names) :]
        names = self.pipeline.signal_names
        return (
            SpectrumLayout(self.windowing.spectrum, mask, names, self.windowing.length)
            if mask.any()
            else None
        )

    @property
    def has_highpass(self) -> bool:
        return bool(self.conditioning and self.conditioning.highpass)

    @property
    def is_always_buffering(self) -> bool:
        """Whether every sample belongs to a segment of the single window."""
        settings = self.pipeline.settings
        return bool(
            self.spectrum and not self.spectrum.skipped_count and settings.hop_length == settings.window
        )

    @cached_property
    def is_unrolled(self) -> bool:
        """Whether each reading goes straight into its segment, with no table and no loop."""
        spectrum, pipeline = self.spectrum, self.pipeline
        if not spectrum or spectrum.has_unbuffered_signal or spectrum.signal_count > MAX_UNROLLED_SIGNALS:
            return False
        has_other_stage = self.accumulators or self.has_highpass or pipeline.expressions or self.has_idle_rows
        return self.is_always_buffering and not has_other_stage

    @property
    def input_bounds(self) -> list[list[int]]:
        """Each input's inclusive bounds; those of a float as ordered bits."""
        ranges, to_exclusive = self.pipeline.input_ranges, np.array([0, 1])
        keys = np.column_stack([ranges.low_keys, ranges.high_keys]) + to_exclusive
        bounds: list[list[int]] = (keys_to_ordered_bits(ranges.number_type, keys) - to_exclusive).tolist()
        return bounds

    @property
    def stage(self) -> str:
        """The template in templates/pipeline that computes the features from the signals."""
        return "windows" if self.windowing else "smoothing" if self.pipeline.smoothing else "rows"

    @cached_property
    def smoothing_layout(self) -> SmoothingLayout | None:
        smoothing, derived_signals = self.pipeline.smoothing, list(self.pipeline.expressions_by_signal)
        return SmoothingLayout(smoothing, self.feature_indices, derived_signals) if smoothing else None

    @cached_property
    def range_table(self) -> RangeTable:
        return RangeTable(self.pipeline.input_ranges)

    @cached_property
    def expressions(self) -> list[Expression]:
        """All fixed-point expressions: an undefined value is an anomaly even if no tree reads it."""
        by_signal = sorted(self.pipeline.expressions_by_signal.items())
        return [expression for _, expression in by_signal if not expression.unsupported_reason]

    @cached_property
    def all_expressions(self) -> list[Expression]:
        """The contents of the table of steps: `expressions`, then those of --active."""
        return self.expressions + (self.pipeline.activity.expressions if self.pipeline.activity else [])

    @cached_property
    def activity_layout(self) -> ActivityLayout | None:
        if not (activity := self.pipeline.activity):
            return None
        first_step = sum(len(expression.steps) + 1 for expression in self.expressions)
        return ActivityLayout(activity, self.pipeline.window_condition, self.feature_indices, first_step)

    @property
    def has_idle_rows(self) -> bool:
        """Whether --active has a condition on the readings."""
        return bool(self.pipeline.activity and self.pipeline.activity.row_condition)

    @cached_property
    def operations(self) -> list[str]:
        """The operations that the expressions use, sorted by arity."""
        used = {step.operation for expression in self.all_expressions for step in expression.steps}
        return sorted((name for name in OPERATIONS if name in used), key=lambda name: OPERATIONS[name].arity)

    @property
    def has_numbers(self) -> bool:
        """Whether an expression loads a constant."""
        return any(step.operation == NUMBER for each in self.all_expressions for step in each.steps)

    def get_operations(self, arity: int) -> list[str]:
        """The used operations that take `arity` operands."""
        return [name for name in self.operations if OPERATIONS[name].arity == arity]

    @property
    def stack_depth(self) -> int:
        depths = (
            accumulate(1 - step.arity for step in expression.steps) for expression in self.all_expressions
        )
        return max(map(max, depths), default=0)

    @property
    def input_converter(self) -> str:
        """The helper that converts a reading to fixed point."""
        return "float_to_fixed" if self.pipeline.input_ranges.type_name == "float" else "shift"

    @property
    def converts_readings(self) -> bool:
        return self.pipeline.feature_type_name != self.pipeline.input_ranges.type_name

    @cached_property
    def helpers(self) -> list[str]:
        """The required files of templates/pipeline/helpers, each after those that it calls."""
        names = (
            [self.input_converter]
            if self.all_expressions or (self.pipeline.quantizer and self.scales_readings)
            else []
        )
        if self.is_unrolled and self.input_converter == "float_to_fixed":
            return []  # its range check and conversion share their work
        if self.has_highpass:
            names.append("highpass")
        if self.expressions:
            names.append("shift" if self.pipeline.quantizer else "fixed_to_float")
        if "log2_column" in self.operations and self.input_converter == "shift":
            names.append("fixed_to_float")
        callers: list[Operation | Accumulator | WindowStatistic]
        callers = [*(OPERATIONS[name] for name in self.operations), *self.accumulators, *self.statistics]
        return list(dict.fromkeys([*names, *(name for caller in callers for name in caller.helpers)]))

    @cached_property
    def _all_features_mask(self) -> Bools:
        """Which features are computed: signals x the features of each."""
        is_computed = np.isin(np.arange(len(self.pipeline.feature_names)), self.feature_indices)
        return is_computed.reshape(len(self.pipeline.signal_names), -1)

    @property
    def _feature_mask(self) -> Bools:
        """The same for the running sums alone."""
        return self._all_features_mask[:, : len(self.windowing.statistic_names) if self.windowing else None]

    @cached_property
    def statistic_mask(self) -> Bools:
        """Which features are computed: signals x `statistics`."""
        return self._feature_mask[:, self._feature_mask.any(axis=0)]

    @property
    def active_signal_count(self) -> int:
        """The number of signals that need running sums."""
        return int(self.statistic_mask.any(axis=1).sum())

    @cached_property
    def statistics(self) -> list[WindowStatistic]:
        """The statistics that are computed for any signal."""
        if not self.windowing:
            return []
        return [self.windowing.statistics[index] for index in np.flatnonzero(self._feature_mask.any(axis=0))]

    @cached_property
    def accumulators(self) -> list[Accumulator]:
        by_name = {each.name: each for statistic in self.statistics for each in statistic.accumulators}
        return list(by_name.values())

    @cached_property
    def accumulator_fields(self) -> dict[str, str]:
        """The name and C type of each field that a signal has in each window, widest first."""
        fields = (field for accumulator in self.accumulators for field in accumulator.fields.items())
        return dict(sorted(fields, key=lambda field: -C_TYPE_BYTES[field[1]]))

    @cached_property
    def accumulator_bytes(self) -> int:
        sizes = [C_TYPE_BYTES[c_type] for c_type in self.accumulator_fields.values()]
        return _compute_struct_bytes(*sizes) if 4 in sizes else sum(sizes)

    @property
    def window_count(self) -> int:
        """The number of windows that accumulate at the same time."""
        return self.pipeline.settings.overlap_count + 1

    @property
    def position_type(self) -> str:
        return "int16_t" if self.pipeline.settings.hop_length < 1 << 15 else "int32_t"

    @cached_property
    def storage(self) -> Storage:
        if not self.windowing:
            return "none"
        if self.window_count == 1:
            return "single"
        if self.spectrum:
            return "overlapping"
        return "ring" if self._ring_bytes + self.accumulator_bytes < self._window_bytes else "overlapping"

    @property
    def state_bytes(self) -> int:
        if not self.pipeline.is_stateful:
            return 0
        storage_bytes = {"none": 0, "ring": self._ring_bytes + 6}.get(self.storage, self._window_bytes + 4)
        storage_bytes += 8 * len(self.pipeline.signal_names) * self.has_highpass
        storage_bytes += 2 * bool(self.windowing and self.has_idle_rows)
        if self.smoothing_layout:
            storage_bytes = self.smoothing_layout.state_bytes
        return _compute_struct_bytes(storage_bytes, 6 if self.pipeline.settings.steady else 0)

    @property
    def _window_bytes(self) -> int:
        sums_bytes = self.active_signal_count * self.accumulator_bytes
        if self.spectrum:
            sums_bytes = _compute_struct_bytes(sums_bytes) + self.spectrum.state_bytes
        return self.window_count * _compute_struct_bytes(sums_bytes, C_TYPE_BYTES[self.position_type])

    @property
    def _ring_bytes(self) -> int:
        return 2 * self.active_signal_count * self.pipeline.settings.window_length

    @property
    def floors(self) -> list[int]:
        """The lowest value of each computed feature, if the windows have floors."""
        floors = self.windowing.floors if self.windowing else None
        return [] if floors is None else floors[self.feature_indices].tolist()

    @property
    def table_bytes(self) -> int:
        """The exact size of all constant tables."""
        step_count = sum(len(expression.steps) + 1 for expression in self.all_expressions)
        if self.windowing:
            sizes = [C_TYPE_BYTES[c_type] for c_type, _ in self.signal_columns.values()]
            entry_bytes = -(-sum(sizes) // sizes[0]) * sizes[0] * len(self.pipeline.signal_names)
            entry_bytes += self.spectrum.table_bytes if self.spectrum else 0
            entry_bytes += 2 * len(self.floors)
        elif self.smoothing_layout:
            entry_bytes = self.smoothing_layout.table_bytes
        else:
            entry_bytes = SOURCE_FIELD_BYTES * (1 + bool(self.expressions)) * len(self.feature_indices)
        entry_bytes += self.activity_layout.table_bytes if self.activity_layout else 0
        entry_bytes += 0 if self.is_unrolled else self.range_table.table_bytes
        return entry_bytes + STEP_BYTES * step_count

    def encode_steps(self, expression: Expression) -> list[tuple[str, int, int]]:
        """The operation, shift and value of each table entry of `expression`, then its terminator."""
        entries = []
        for step in expression.steps:
            shift, value = step.shift, int(step.value)
            if step.operation == NUMBER:
                shift, value = 0, int(scale_to_integers(np.array(step.value), step.shift))
            elif step.operation not in OPERATIONS:
                shift = self._clamp_reading_shift(shift)
            entries.append((step.operation, shift, value))
        return [*entries, ("end", 0, 0)]

    @property
    def source_entries(self) -> list[SourceEntry]:
        names, expressions = self.pipeline.signal_names, self.pipeline.expressions_by_signal
        return [
            SourceEntry(names[signal], None, expressions[signal].exponent)
            if signal in expressions
            else SourceEntry(names[signal], signal, 0)
            for signal in self.feature_indices.tolist()
        ]

    @cached_property
    def value_shifts(self) -> list[int]:
        """With a quantizer, each signal's left shift from its reading or its expression's result."""
        assert self.pipeline.quantizer
        exponents = (self.conditioning or self.pipeline.quantizer).exponents.tolist()
        expressions = self.pipeline.expressions_by_signal
        return [
            max(expressions[signal].exponent - exponent, -MAX_SHIFT)
            if signal in expressions
            else self._clamp_reading_shift(-exponent)
            for signal, exponent in enumerate(exponents)
        ]

    @property
    def scales_readings(self) -> bool:
        """Otherwise integer readings are the conditioned values."""
        is_scaled = self.input_converter != "shift" or self.expressions or not self.conditioning
        return bool(is_scaled or any(self.value_shifts))

    @cached_property
    def signal_columns(self) -> dict[str, tuple[str, Sequence[int | None]]]:
        """The C type of each field in the table of signals, widest first, and its value for each signal."""
        windowing, conditioning, pipeline = self.windowing, self.conditioning, self.pipeline
        assert windowing
        columns: dict[str, tuple[str, Sequence[int | None]]] = {}
        if self.accumulators:
            columns["offset"] = "int32_t", windowing.offsets.tolist()
            columns["statistic_mask"] = "uint32_t", pack_mask_rows(self.statistic_mask)
        if self.expressions or not conditioning:
            signals = range(len(pipeline.signal_names))
            columns["column"] = "uint16_t", [i if i in pipeline.raw_signals else None for i in signals]
        if self.scales_readings and not self.is_unrolled:
            columns["shift"] = "int8_t" if conditioning else "int16_t", self.value_shifts
        if self.accumulators and (conditioning or self.expressions):
            columns["span"] = "uint16_t", windowing.spans.tolist()
        if any(accumulator.name == "crossings" for accumulator in self.accumulators):
            columns["center"] = "uint16_t", windowing.centers.tolist()
        if conditioning and self.accumulators:
            columns["sample_shift"] = "uint8_t", windowing.sample_shifts.tolist()
        if conditioning and self.expressions:
            columns |= {
                "low": ("int32_t", conditioning.low.tolist()),
                "high": ("int32_t", conditioning.high.tolist()),
            }
        if self.spectrum:
            columns |= self.spectrum.signal_columns
        return dict(sorted(columns.items(), key=lambda column: -C_TYPE_BYTES[column[1][0]]))

    @property
    def feature_descriptions(self) -> list[str]:
        """Each computed feature's escaped name and, if quantized, its conversion to the signal's units."""
        names = [escape_comment(name) for name in self.pipeline.feature_names]
        if not self.pipeline.quantizer:
            return [names[feature] for feature in self.feature_indices]
        scales, offsets = self.pipeline.quantizer.feature_scales
        return [
            f"{names[i]} = value x {scales[i]:.6g}"
            + (f" {offsets[i]:+.9g}" if offsets[i] else "")
            + (self.windowing.get_unit(i) if self.windowing else "")
            for i in self.feature_indices
        ]

    def _clamp_reading_shift(self, shift: int) -> int:
        """C cannot shift an integer reading by more than MAX_SHIFT, which already gives 0."""
        return min(max(shift, -MAX_SHIFT), MAX_SHIFT) if self.input_converter == "shift" else shift
