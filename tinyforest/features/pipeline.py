"""The feature pipeline: every stage between the readings and the features that the trees read.

The *signals* are the input columns, some replaced by expressions, then the columns that expressions add.
Without windows they are the features; with windows, each gives one feature per statistic.
Smoothing adds the moving average of each signal.
"""

from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from tinyforest.common.arrays import NUMBER_TYPES, Bools, Floats, FloatType, Ints, Rows, TypeName
from tinyforest.common.errors import TinyforestError
from tinyforest.common.limits import MAX_COLUMNS, require_at_most
from tinyforest.common.records import Record, require
from tinyforest.data.sample import Extrema
from tinyforest.features.activity import Activity, Condition, list_comparisons, plan_activity
from tinyforest.features.condition import parse_condition
from tinyforest.features.conditioning import Conditioning, design_highpass
from tinyforest.features.expression import NO_FAILURE, Expression, plan_expression
from tinyforest.features.fixed_point import EXPONENTS, choose_exponent
from tinyforest.features.formula import Formula, parse_signals
from tinyforest.features.ranges import ValidRanges, compute_spans, widen_bounds
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.smoothing import AVERAGE_SUFFIX, HEADROOM_SPANS, Smoothing
from tinyforest.features.spectrum import Spectrum
from tinyforest.features.window_request import choose_running_sums
from tinyforest.features.window_statistics import STATISTICS
from tinyforest.features.windowing import WINDOW_HEADROOM_SPANS, Windowing

RESCALE_MARGIN = 1 / 6  # of a valid range, so half a span; a smaller drift keeps the scales
OPERAND_HEADROOM_SPANS = (16, 4, 1)  # tried in turn if an expression is inaccurate over the full headroom


class FeaturePipeline(Record, frozen=True):
    """Every model has one. For plain rows it is the identity, which has no scales and checks no range."""

    settings: FeatureSettings
    input_ranges: ValidRanges  # the fixed-point scales are proved for these; unbounded in the identity
    expressions: tuple[Expression, ...] = ()
    windowing: Windowing | None = None
    smoothing: Smoothing | None = None
    activity: Activity | None = None

    def __post_init__(self) -> None:
        hint = "leave columns out with --ignore, or name fewer --window-features"
        require_at_most(len(self.feature_names), MAX_COLUMNS, "features", hint)
        require(len(self.expressions_by_signal) == len(self.expressions), "two expressions share a name")
        for expression in self.expressions:
            expression.check_overflow(self.input_ranges)
        length = self.windowing and self.windowing.length
        require(self.settings.window == length, f"window length must be {self.settings.window}, got {length}")
        if self.windowing:
            require(len(self.windowing.offsets) == len(self.signal_names), "each signal needs a window scale")
            signals, _ = self.compute_signals(self.input_ranges.bounds)
            _, is_clipped = self.windowing.quantize_signals(signals)
            is_coarse = (
                (self.windowing.conditioning or self.windowing).exponents >= self.min_exponents
            ).all()
            require(is_coarse and not is_clipped[:, self.raw_signals].any(), "a window's sums can overflow")
        require(
            self.settings.smooth == (self.smoothing and self.smoothing.length),
            "the smoothing differs from its settings",
        )
        if self.smoothing:
            self._validate_smoothing(self.smoothing)
        if self.activity:
            inputs = {
                (each.names, each.type_name) for each in (self.input_ranges, self.activity.input_ranges)
            }
            require(len(inputs) == 1, "the --active condition has other inputs than the pipeline")

    def _validate_smoothing(self, smoothing: Smoothing) -> None:
        require(len(smoothing.offsets) == len(self.signal_names), "each signal needs a smoothing scale")
        require((smoothing.exponents >= self.min_smoothing_exponents).all(), "a smoothed signal can overflow")
        for name in sorted(set(self.feature_names[len(self.signal_names) :]).intersection(self.signal_names)):
            raise TinyforestError(f"--smooth adds {name!r}, which is already a column: rename or --ignore it")

    @classmethod
    def identity(cls, names: tuple[str, ...], type_name: TypeName = "float") -> Self:
        """The pipeline whose features are the input columns `names`, of type `type_name`."""
        return cls(FeatureSettings(), ValidRanges.unbounded(names, type_name))

    @property
    def is_identity(self) -> bool:
        return self.settings.is_identity and not self.expressions

    @property
    def is_stateful(self) -> bool:
        return self.settings.is_stateful

    @property
    def quantizer(self) -> Windowing | Smoothing | None:
        """The stage that converts the signals to integers, and so defines the units of the features."""
        return self.windowing or self.smoothing

    @cached_property
    def signal_names(self) -> tuple[str, ...]:
        names = self.input_ranges.names
        return (*names, *(each.name for each in self.expressions if each.name not in names))

    @cached_property
    def expressions_by_signal(self) -> dict[int, Expression]:
        return {self.signal_names.index(expression.name): expression for expression in self.expressions}

    @cached_property
    def raw_signals(self) -> list[int]:
        """The indices of the signals that are unmodified input columns."""
        return [
            index for index in range(len(self.input_ranges.names)) if index not in self.expressions_by_signal
        ]

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        if self.smoothing:
            return (*self.signal_names, *(name + AVERAGE_SUFFIX for name in self.signal_names))
        if not (windowing := self.windowing):
            return self.signal_names
        signals = enumerate(self.signal_names)
        return tuple(
            f"{name}.{suffix}" for signal, name in signals for suffix in windowing.get_feature_names(signal)
        )

    @property
    def feature_type_name(self) -> TypeName:
        return "int16" if self.quantizer else "float" if self.expressions else self.input_ranges.type_name

    @cached_property
    def feature_signals(self) -> Ints:
        """The index of each feature's signal."""
        signal_count = len(self.signal_names)
        if self.smoothing:
            return np.tile(np.arange(signal_count), 2)
        return np.repeat(np.arange(signal_count), len(self.feature_names) // signal_count)

    @property
    def source_features(self) -> Ints:
        """For a moving average, the index of the feature that it averages; for any other, its own index."""
        return self.feature_signals if self.smoothing else np.arange(len(self.feature_names))

    @cached_property
    def window_condition(self) -> Condition:
        """The part of --active that reads window features, on their integers."""
        if not (self.activity and self.windowing):
            return ()
        return tuple(
            tuple(comparison.resolve_feature(self.feature_names, self.to_physical) for comparison in clause)
            for clause in self.activity.window_condition
        )

    @property
    def min_exponents(self) -> Ints:
        """Each signal's finest scale. An expression's result is never shifted left: it could overflow."""
        exponents = np.full(len(self.signal_names), EXPONENTS.start)
        for signal, expression in self.expressions_by_signal.items():
            if not expression.unsupported_reason:
                exponents[signal] = expression.exponent
        return exponents

    @property
    def min_smoothing_exponents(self) -> Ints:
        """`min_exponents`, raised until every valid reading converts to fixed point without overflow."""
        exponents, ranges = self.min_exponents, self.input_ranges
        magnitudes = np.maximum(-ranges.low, ranges.high)[self.raw_signals]
        exponents[self.raw_signals] = [choose_exponent(magnitude) for magnitude in magnitudes]
        return exponents

    def to_physical(self, feature: int, values: Floats | float) -> Any:
        """`values` of the feature at index `feature`, in the units of its signal and in the same shape."""
        if not self.quantizer:
            return values
        scales, offsets = self.quantizer.feature_scales
        return np.float64(values) * scales[feature] + offsets[feature]

    def get_input_columns(self, feature: int) -> list[int]:
        """The indices of the input columns that the feature at index `feature` is computed from."""
        signal = int(self.feature_signals[feature])
        expression = self.expressions_by_signal.get(signal)
        return expression.input_columns if expression else [signal]

    def compute_signals(self, readings: Rows) -> tuple[Floats, Ints]:
        """For valid `readings` (rows x inputs): values and failed step indices, each rows x signals."""
        values = np.zeros((len(readings), len(self.signal_names)), order="F")
        values[:, : readings.shape[1]] = readings
        failed_steps = np.full(values.shape, NO_FAILURE, order="F")
        for signal, expression in self.expressions_by_signal.items():
            values[:, signal], failed_steps[:, signal] = expression.evaluate(readings)
        return values, failed_steps

    def fit_feature_ranges(self, extrema: Extrema) -> ValidRanges:
        """The valid ranges of the features, from their `extrema` in training."""
        if self.windowing:
            low, high = self.windowing.compute_feature_bounds(extrema, self.settings.overlap_count)
            if self.windowing.floors is not None:  # --active's features have none, and may fall to idle
                for each in list_comparisons(self.window_condition):
                    low[each.index] = min(low[each.index], np.floor(each.threshold))
            return ValidRanges.from_bounds(self.feature_names, low, high, self.feature_type_name)
        if self.smoothing:
            low, high = self.smoothing.compute_feature_bounds(extrema)
            return ValidRanges.from_bounds(self.feature_names, low, high, self.feature_type_name)
        if self.expressions or self.is_identity:
            return ValidRanges.fit(self.feature_names, extrema, self.feature_type_name)
        return self.input_ranges.narrow()

    def get_monitored_features(self, ranges: ValidRanges) -> Ints:
        """The features that are checked against their `ranges` even if no tree reads them."""
        if self.is_identity or self.smoothing or (self.input_ranges.has_headroom and not self.windowing):
            return np.arange(len(self.signal_names))
        if not self.windowing:
            return np.array(sorted(self.expressions_by_signal), np.int64)
        max_repeats = self.windowing.max_repeats
        is_monitored = (max_repeats > 0) & (ranges.high < max_repeats)
        is_monitored[[comparison.index for comparison in list_comparisons(self.window_condition)]] = True
        return np.flatnonzero(is_monitored)

    def with_spectrum(self, spectrum: Spectrum | None, statistic_names: tuple[str, ...]) -> Self:
        """This window pipeline with the features of `spectrum`, and the running sums `statistic_names`."""
        assert self.windowing
        windowing = self.windowing
        required = {name.rpartition(".")[2] for name in self.activity.feature_names} if self.activity else ()
        statistic_names = tuple(
            name
            for name in STATISTICS
            if name in statistic_names or (name in required and name in windowing.statistic_names)
        )
        if spectrum and not windowing.conditioning:
            windowing = _add_conditioning(self, windowing, self.settings, 1)
        conditioning = windowing.conditioning
        is_unscaled = self.input_ranges.type_name != "float" and not (self.expressions or statistic_names)
        if conditioning and is_unscaled and not conditioning.highpass:  # the C then converts no reading
            conditioning = Conditioning.fit(conditioning.bounds, np.zeros_like(conditioning.exponents), 0)
        return self.replace(
            windowing=windowing.replace(
                statistic_names=statistic_names, conditioning=conditioning, spectrum=spectrum
            )
        )

    def with_input_type(self, type_name: TypeName) -> Self:
        """The pipeline for readings of `type_name`. Ranges only narrow, since the scales depend on them."""
        if self.is_identity:
            return self.replace(input_ranges=self.input_ranges.with_type(type_name))
        activity = self.activity and self.activity.replace(
            input_ranges=_convert_ranges(self.activity.input_ranges, type_name)
        )
        return self.replace(input_ranges=_convert_ranges(self.input_ranges, type_name), activity=activity)

    def require_exportable(self) -> None:
        """Raise TinyforestError if an expression runs on the host only."""
        for expression in self.expressions:
            if expression.unsupported_reason:
                raise TinyforestError(
                    f"cannot export --feature {expression.name}: {expression.unsupported_reason}. Compute it "
                    f"in your own code, log it as a column, and train on that column without the --feature"
                )
        for expression in self.activity.expressions if self.activity else ():
            if expression.unsupported_reason:
                raise TinyforestError(
                    f"cannot export --active: {expression.unsupported_reason}. Compute that value in your "
                    f"own code, log it as a column, and compare the column"
                )


def _convert_ranges(current: ValidRanges, type_name: TypeName) -> ValidRanges:
    """The values of `type_name` within `current`."""
    converted = current.with_type(type_name)
    number_type = NUMBER_TYPES[type_name]
    low = number_type.from_keys(number_type.ceil_to_keys(np.maximum(converted.low, current.low)))
    high = -number_type.from_keys(number_type.ceil_to_keys(-np.minimum(converted.high, current.high)))
    if (low > high).any():
        name = current.names[(low > high).argmax()]
        raise TinyforestError(f"no {type_name} is a normal reading of {name}: keep the model's input type")
    return converted.replace(low=low.astype(float), high=high.astype(float))


def plan_pipeline(
    settings: FeatureSettings, input_ranges: ValidRanges, sample: Rows, positions: Ints | None = None
) -> FeaturePipeline:
    """Choose every fixed-point scale, from `input_ranges` and a `sample` (rows x inputs) without faults.

    `positions` has each row's index in the log. By default the rows are consecutive.
    Widened `input_ranges` ask for a graded score: each stage keeps as much headroom as it can.
    """
    if settings.is_identity:
        return FeaturePipeline.identity(input_ranges.names, input_ranges.type_name)
    rows = input_ranges.number_type.cast(sample)
    is_valid = ~input_ranges.narrow().find_violations(rows).any(axis=1)
    rows, positions = rows[is_valid], np.flatnonzero(is_valid) if positions is None else positions[is_valid]
    if not len(rows):
        raise TinyforestError(f"no row is usable as {input_ranges.type_name}: choose another --input")
    formulas, defined_names = parse_signals(input_ranges.names, settings.expressions)
    if settings.smooth and input_ranges.has_headroom:
        input_ranges = input_ranges.widen(HEADROOM_SPANS)
    unwindowed = _plan_expressions({name: formulas[name] for name in defined_names}, input_ranges, rows)
    if settings.active is not None:
        clauses = parse_condition(settings.active, formulas, bool(settings.window))
        unwindowed = unwindowed.replace(activity=plan_activity(clauses, input_ranges.narrow(), rows))
    if settings.smooth:
        return _add_smoothing(settings, unwindowed, rows, positions)
    return (
        _add_windowing(settings, unwindowed, rows)
        if settings.window
        else unwindowed.replace(settings=settings)
    )


def _plan_expressions(formulas: dict[str, Formula], ranges: ValidRanges, rows: Rows) -> FeaturePipeline:
    """The pipeline of `formulas` alone. Their operands give up headroom until fixed point is accurate."""

    def plan_within(limits: ValidRanges) -> FeaturePipeline:
        expressions = tuple(
            plan_expression(name, formula, limits, rows) for name, formula in formulas.items()
        )
        return FeaturePipeline(FeatureSettings(), limits, expressions)

    pipeline = plan_within(ranges)
    if not (ranges.has_headroom and any(each.unsupported_reason for each in pipeline.expressions)):
        return pipeline
    is_fixable = [not each.unsupported_reason for each in plan_within(ranges.narrow()).expressions]
    is_operand = np.zeros(len(ranges.names), bool)
    for span_count in OPERAND_HEADROOM_SPANS:
        inaccurate = [each for each in compress(pipeline.expressions, is_fixable) if each.unsupported_reason]
        if not inaccurate:
            break
        is_operand[[column for each in inaccurate for column in each.input_columns]] = True
        narrower = ranges.widen(span_count)
        low, high = np.where(is_operand, narrower.bounds, ranges.bounds)
        pipeline = plan_within(ranges.replace(low=low, high=high))
    return pipeline


def _sample_signals(pipeline: FeaturePipeline, rows: Rows) -> tuple[Floats, Bools, Floats]:
    """The signals of the `rows` in which all are defined, a mask of those rows, and the valid ranges."""
    signals, failed_steps = pipeline.compute_signals(rows)
    signals = signals[is_defined := (failed_steps == NO_FAILURE).all(axis=1)]
    if not len(signals):
        raise TinyforestError("no row has a value for every --feature: correct or drop one of them")
    limit, raw_signals = FloatType.max_value / 4, pipeline.raw_signals
    bounds = np.array(Extrema.from_rows(signals.clip(-limit, limit)).get_valid_range())
    bounds[:, raw_signals] = pipeline.input_ranges.narrow().bounds[:, raw_signals]
    return signals, is_defined, bounds


def _add_smoothing(
    settings: FeatureSettings, pipeline: FeaturePipeline, rows: Rows, positions: Ints
) -> FeaturePipeline:
    assert settings.smooth
    signals, is_defined, bounds = _sample_signals(pipeline, rows)
    spans, min_exponents = compute_spans(bounds), pipeline.min_smoothing_exponents
    smoothing = Smoothing.fit(
        settings.smooth, spans, min_exponents, signals.clip(*bounds), positions[is_defined]
    )
    return pipeline.replace(settings=settings, smoothing=smoothing)


def _add_windowing(settings: FeatureSettings, pipeline: FeaturePipeline, rows: Rows) -> FeaturePipeline:
    """Input ranges that were widened ask for a graded score, so the windows get headroom too."""
    assert settings.window
    signals, _, bounds = _sample_signals(pipeline, rows)
    statistic_names = choose_running_sums(settings.window_features, settings.window)
    windowing = Windowing.fit(settings.window, statistic_names, bounds, pipeline.min_exponents, signals)
    ranges = pipeline.input_ranges
    if is_graded := ranges.has_headroom:
        wide, operands = (
            ranges.widen(WINDOW_HEADROOM_SPANS),
            [i for each in pipeline.expressions for i in each.input_columns],
        )
        is_operand = np.isin(np.arange(len(ranges.names)), operands)  # the expressions are proved for those
        low, high = np.where(is_operand, ranges.bounds, wide.bounds)
        pipeline = pipeline.replace(input_ranges=ranges.replace(low=low, high=high))
    if is_graded or settings.highpass_cutoff:
        windowing = _add_conditioning(
            pipeline, windowing, settings, WINDOW_HEADROOM_SPANS if is_graded else 1
        )
    return pipeline.replace(settings=settings, windowing=windowing)


def _add_conditioning(
    pipeline: FeaturePipeline, windowing: Windowing, settings: FeatureSettings, span_count: float
) -> Windowing:
    bounds, raw_signals = widen_bounds(windowing.sample_bounds, span_count), pipeline.raw_signals
    bounds[:, raw_signals] = pipeline.input_ranges.bounds[:, raw_signals]
    highpass = design_highpass(settings.highpass_cutoff) if settings.highpass_cutoff else 0
    return windowing.with_conditioning(Conditioning.fit(bounds, pipeline.min_exponents, highpass), span_count)


def rescale_pipeline(pipeline: FeaturePipeline, extrema: Extrema, sample: Rows) -> FeaturePipeline:
    """`pipeline` itself, or one whose ranges also cover drifted readings.

    `extrema` and `sample` (rows x inputs) describe the new normal readings.
    """
    ranges, (low, high) = pipeline.input_ranges.narrow(), extrema.get_valid_range()
    if ranges.sensor_range is not None:
        low, high = np.clip([low, high], *ranges.sensor_range)
    margin = RESCALE_MARGIN * (ranges.high - ranges.low)
    if pipeline.is_identity or ((low >= ranges.low - margin) & (high <= ranges.high + margin)).all():
        return pipeline
    low, high = np.minimum(low, ranges.low), np.maximum(high, ranges.high)
    input_ranges = ValidRanges.from_bounds(ranges.names, low, high, ranges.type_name)
    input_ranges = input_ranges.with_sensor_range(ranges.sensor_range)
    if pipeline.input_ranges.has_headroom:
        input_ranges = input_ranges.widen()
    rescaled = plan_pipeline(pipeline.settings, input_ranges, sample)
    if not ((old := pipeline.windowing) and (new := rescaled.windowing)):
        return rescaled
    if old.conditioning and not new.conditioning:
        new = _add_conditioning(rescaled, new, pipeline.settings, 1)
    return rescaled.replace(windowing=old.merge_scales(new))


def rescale_features(features: Floats, source: FeaturePipeline, target: FeaturePipeline) -> Floats:
    """Convert `features` (rows x features) from the scales of `source` to those of `target`."""
    if not (source.quantizer and target.quantizer):
        return features
    source_scales, source_offsets = source.quantizer.feature_scales
    target_scales, target_offsets = target.quantizer.feature_scales
    return np.rint((features * source_scales + source_offsets - target_offsets) / target_scales)
