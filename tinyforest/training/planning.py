"""From the sampled readings of a category to its pipeline, and to the sample and ranges of its features."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from tinyforest.common.arrays import NUMBER_TYPES, Bools, Floats, Rows, TypeName
from tinyforest.common.capacity import Capacity
from tinyforest.data.batch import FAULT
from tinyforest.data.reservoir import Reservoir
from tinyforest.data.sample import Sample
from tinyforest.features.input_types import MIN_TRAINING_SPAN, require_type_fits
from tinyforest.features.pipeline import FeaturePipeline, plan_pipeline, rescale_pipeline
from tinyforest.features.ranges import ValidRanges, find_narrowest_type
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.tolerance import measure_feature_tolerance
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.model.options import Options
from tinyforest.model.schema import Category, CategoryEntry, CategoryModel
from tinyforest.quantization.alarm_limits import compute_valid_ranges
from tinyforest.training.code_notes import describe_code_scores
from tinyforest.training.screening import (
    ScreenedReadings,
    describe_rare_readings,
    include_normal_states,
    include_tolerance,
    screen_readings,
)


@dataclass(frozen=True)
class CategoryPlan:
    """What the readings of one category determine, before any detector is fitted."""

    pipeline: FeaturePipeline
    tolerance: Floats | None = None  # per feature
    notes: tuple[str, ...] = ()
    readings: ScreenedReadings | None = None  # only for the identity, whose features they are
    capacity: Capacity | None = None  # of the firmware that holds `pipeline`, which then cannot change

    @classmethod
    def from_entry(cls, entry: CategoryEntry) -> CategoryPlan:
        """The plan of a saved category whose pipeline is not the identity."""
        return cls(
            entry.schema.pipeline, entry.schema.ranges.tolerance, entry.notes, capacity=entry.schema.capacity
        )

    def get_sample(self, reservoir: Reservoir) -> Sample:
        """Return the rows to fit on, given the `reservoir` of features that this plan was made for."""
        if self.readings:
            return self.readings.sample
        sample = reservoir.to_sample()
        if not sample.extrema.row_count:
            return sample
        return replace(sample, extrema=include_tolerance(include_normal_states(sample), self.tolerance))

    def fit_schema(self, sample: Sample) -> FeatureSchema:
        """Return the schema whose ranges reach one span beyond the extrema of `sample`."""
        ranges = self.pipeline.fit_feature_ranges(sample.extrema).replace(tolerance=self.tolerance)
        sensor_range = self.readings.sensor_range if self.readings else None
        return FeatureSchema(ranges.with_sensor_range(sensor_range), self.pipeline, self.capacity)

    def annotate[Entry: CategoryEntry](self, entry: Entry) -> Entry:
        """Return `entry`, which was fitted under this plan, with the notes on its readings."""
        notes = self.notes
        if self.readings and isinstance(trained := entry, CategoryModel):
            integer_model, ranges = trained.integer_model, trained.schema.ranges

            def predict(rows: Rows) -> Bools:
                return (
                    compute_raw_scores(integer_model, ranges.number_type.cast(rows)) > integer_model.threshold
                )

            notes += describe_code_scores(self.readings, self.pipeline, compute_valid_ranges(integer_model))
            notes += describe_rare_readings(self.readings.sample, ranges.names, predict)
        excluded_count = self.readings.excluded_count if self.readings else 0
        return cast(Entry, entry.replace(notes=notes, excluded_count=excluded_count))


def screen_categories(
    reservoirs: Mapping[Category, Reservoir], columns: tuple[str, ...], options: Options
) -> dict[Category, ScreenedReadings]:
    """Screen each of `reservoirs`, which hold the readings `columns`."""
    return {
        category: screen_readings(reservoir.to_sample(), columns, options.column_limits)
        for category, reservoir in reservoirs.items()
    }


def select_input_type(
    options: Options,
    readings: Iterable[ScreenedReadings],
    columns: tuple[str, ...],
    min_type: TypeName = "int16",
) -> TypeName:
    """Return one type, `min_type` or wider, for all `readings`, so that one firmware serves a fleet."""
    all_extrema = [each.sample.extrema for each in readings if each.sample.extrema.row_count]
    if not options.input:
        return max([min_type, *map(find_narrowest_type, all_extrema)], key=list(NUMBER_TYPES).index)
    for extrema in all_extrema:
        bounds = np.array(extrema.get_robust_range())
        require_type_fits(options.input, columns, bounds, extrema.is_integer, MIN_TRAINING_SPAN)
    return options.input


def plan_identity(readings: ScreenedReadings, columns: tuple[str, ...], type_name: TypeName) -> CategoryPlan:
    """Return the plan whose features are the `readings` themselves."""
    pipeline = FeaturePipeline.identity(columns, type_name)
    return CategoryPlan(pipeline, readings.tolerance, readings.notes, readings)


def _plan_features(
    readings: ScreenedReadings, columns: tuple[str, ...], type_name: TypeName, options: Options
) -> CategoryPlan:
    """Scale the pipeline of `options` to `readings`, which must hold a row that is not a fault."""
    sample, settings = readings.sample, options.feature_settings
    ranges = ValidRanges.fit(columns, sample.extrema, type_name).with_sensor_range(readings.sensor_range)
    if options.uses_distance_term(sample.has_labels):
        ranges = ranges.widen()
    is_inlier = sample.labels != FAULT
    pipeline = plan_pipeline(settings, ranges, sample.values[is_inlier], sample.positions[is_inlier])
    return _complete_plan(pipeline, readings)


def plan_categories(
    readings: Mapping[Category, ScreenedReadings],
    columns: tuple[str, ...],
    type_name: TypeName,
    options: Options,
) -> dict[Category, CategoryPlan]:
    """Plan each category of `readings`. One that has only faults gets no pipeline but the identity."""
    if options.feature_settings.is_identity:
        return {category: plan_identity(each, columns, type_name) for category, each in readings.items()}
    return {
        category: _plan_features(each, columns, type_name, options)
        for category, each in readings.items()
        if each.sample.extrema.row_count
    }


def plan_for_firmware(
    readings: Mapping[Category, ScreenedReadings], pipeline: FeaturePipeline, capacity: Capacity
) -> dict[Category, CategoryPlan]:
    """Plan each category of `readings` for a firmware that holds `pipeline` and `capacity`."""
    if pipeline.is_identity:
        return {
            category: CategoryPlan(pipeline, each.tolerance, each.notes, each, capacity)
            for category, each in readings.items()
        }
    return {
        category: replace(_complete_plan(pipeline, each), capacity=capacity)
        for category, each in readings.items()
        if each.sample.extrema.row_count
    }


def get_sampling_pipelines(plans: Mapping[Category, CategoryPlan]) -> dict[Category, FeaturePipeline]:
    """Return the pipelines for training rows. They reject far readings, which would distort the features.

    A pipeline that was scaled on another unit's readings keeps its full range.
    """
    return {
        category: plan.pipeline
        if plan.capacity
        else plan.pipeline.replace(input_ranges=plan.pipeline.input_ranges.narrow())
        for category, plan in plans.items()
    }


def replan_features(readings: ScreenedReadings, pipeline: FeaturePipeline) -> CategoryPlan:
    """Return the plan of the saved `pipeline`, rescaled if the new `readings` have drifted."""
    sample = readings.sample
    rescaled = rescale_pipeline(pipeline, sample.extrema, sample.values[sample.labels != FAULT])
    return _complete_plan(rescaled, readings)


def _complete_plan(pipeline: FeaturePipeline, readings: ScreenedReadings) -> CategoryPlan:
    sample, tolerance = readings.sample, readings.tolerance
    if tolerance is not None:
        tolerance = measure_feature_tolerance(pipeline, sample.values[sample.labels != FAULT], tolerance)
        if pipeline.windowing:
            tolerance[pipeline.windowing.max_repeats > 0] = 0
    notes = readings.notes + describe_code_scores(readings, pipeline, pipeline.input_ranges)
    notes += describe_rare_readings(sample, pipeline.input_ranges.names)
    return CategoryPlan(pipeline, tolerance, notes)
