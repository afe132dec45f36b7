"""Retrains a saved model: on more rows (`update`), or by selecting among its trees again (`select`)."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tinyforest.common.arrays import Ints, TypeName
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import UNLABELLED
from tinyforest.data.reservoir import Reservoir
from tinyforest.data.timing import is_recording_note
from tinyforest.features.pipeline import rescale_features
from tinyforest.inference.predictor import score_features
from tinyforest.inference.routing import CategoryBatch, open_model_table, route_batches
from tinyforest.model.options import Options
from tinyforest.model.schema import Category, CategoryEntry, CategoryModel, Model, format_category
from tinyforest.training.fit import MIN_ROW_COUNT, Trainer, require_labels_for_tiws
from tinyforest.training.planning import (
    CategoryPlan,
    get_sampling_pipelines,
    plan_categories,
    plan_for_firmware,
    plan_identity,
    replan_features,
    screen_categories,
    select_input_type,
)
from tinyforest.training.sampling import (
    hash_rows,
    sample_batches,
    sample_categories,
)
from tinyforest.training.screening import ScreenedReadings, screen_readings

RESELECTION_RANDOM_STREAM = 1  # training uses 0, and the two reservoirs may be merged


@dataclass(frozen=True)
class UpdateResult:
    categories: tuple[Category, ...]  # those that occur in the new data
    added_row_count: int
    skipped_row_count: int  # unusable rows, and alarms under `skip_alarms`


def update_model(
    model: Model, data: Any, options: Options, labels: Any = None, skip_alarms: bool = False
) -> tuple[Model, UpdateResult]:
    """Add `data` to the reservoirs of `model` and retrain the categories that occur in it.

    `labels` has one value per row. `skip_alarms` omits unlabelled rows that score above the threshold.
    """
    previous = {entry.category: entry.reservoir for entry in model.categories if entry.reservoir}
    if len(previous) < len(model.categories):
        raise TinyforestError(
            "this model holds no training rows (imports and exports never do): "
            "update the file that train wrote, or train again"
        )
    _require_fixed_limits(model, options)
    is_identity, pipelines = options.feature_settings.is_identity, model.pipelines
    with open_model_table(model, data, options, labels=labels, repeatable=not is_identity) as table:
        if not is_identity:
            readings = screen_categories(
                sample_batches(table.iter_batches(), model.columns, options), model.columns, options
            )
            plans, previous = _update_plans(model, readings, options, previous, rescale=not skip_alarms)
            pipelines = get_sampling_pipelines(plans)
        routed = route_batches(table.iter_batches(), options, pipelines)
        batches = (batch for batch in routed if is_identity or batch.category in pipelines)
        reservoirs = sample_categories(
            _skip_alarms(model, batches) if skip_alarms else batches, options, previous
        )
    if options.window and all(
        reservoir.received_count == (previous[category].received_count if category in previous else 0)
        for category, reservoir in reservoirs.items()
    ):
        message = (
            f"nothing was added, since the data holds no whole window of {options.window} rows: "
            "give a longer recording"
        )
        raise TinyforestError(". ".join([message, *filter(is_recording_note, table.notes)]))

    type_name, notes = model.input_type, list(table.notes)
    if is_identity:
        readings = screen_categories(previous | reservoirs, model.columns, options)
        type_name = select_input_type(
            options, map(readings.__getitem__, reservoirs), model.columns, type_name
        )
        plans = _plan_new_categories(model, readings, type_name, options)
    if type_name != model.input_type:
        notes.append(f"The input type is now {type_name}, to hold the new readings.")
    trainer = Trainer.from_model(model, options)
    retrain_all = trainer.options != model.options or type_name != model.input_type
    entries = dict(model.by_category)
    for entry in trainer.fit_categories(previous | reservoirs if retrain_all else reservoirs, plans):
        entries[entry.category] = entry.replace(last_seen=entries.get(entry.category, entry).last_seen)

    resumed = [model.by_category[category] for category in reservoirs if category in previous]
    added_count, skipped_count = (
        (_count_rows(map(entries.__getitem__, reservoirs)) - _count_rows(resumed)).clip(0).tolist()
    )
    updated = trainer.rebuild_model(model, [entries[category] for category in sorted(entries)], notes)
    return updated, UpdateResult(tuple(reservoirs), added_count, skipped_count)


def reselect_model(model: Model, data: Any, options: Options, labels: Any = None) -> Model:
    """Select among the trees of `model` and set its thresholds on `data`. `labels` has one value per row."""
    require_labels_for_tiws(options, labels)
    _require_fixed_limits(model, options)
    plans = {entry.category: CategoryPlan.from_entry(entry) for entry in model.categories}
    with open_model_table(model, data, options, labels=labels) as table:
        routed = route_batches(table.iter_batches(), options, get_sampling_pipelines(plans))
        batches = (batch for batch in routed if batch.category in model.by_category)
        reservoirs = sample_categories(batches, options, random_stream=RESELECTION_RANDOM_STREAM)
    trainer, entries = Trainer.from_model(model, options), dict(model.by_category)
    for entry in model.trained_categories:
        reservoir = reservoirs.get(entry.category)
        plan = reservoir and _plan_selection(model, entry, reservoir, options)
        if not (reservoir and plan) or len((sample := plan.get_sample(reservoir)).labels) < MIN_ROW_COUNT:
            subject = f"category {format_category(entry.category)!r}" if entry.category else "the model"
            raise TinyforestError(f"the data has too few usable rows for {subject}: add some of them")
        retained, schema = _combine_reservoirs(entry.reservoir, reservoir), entry.schema
        if retained and retained is not reservoir:  # the training range covers both logs
            plan = _plan_selection(model, entry, retained, options)
        # The saved ranges of a default detector are those of its codes, not the training range.
        needs_ranges = entry.distance or options.uses_distance_term(sample.has_labels)
        range_sample = plan.get_sample(retained or reservoir)
        if range_sample.extrema.row_count and (
            needs_ranges or options.column_limits != model.options.column_limits
        ):
            schema = plan.fit_schema(range_sample)
        forest = entry.forest if entry.forest.split_count or not entry.distance else None
        selected = trainer.select_trees(entry.category, schema, sample, forest)
        discarded = (other for other in (entry.reservoir, reservoir) if other and other is not retained)
        row_hashes = (*entry.row_hashes, *(hash_rows(other.values) for other in discarded))
        entries[entry.category] = plan.annotate(selected).replace(
            reservoir=retained, row_hashes=row_hashes, last_seen=entry.last_seen
        )
    return trainer.rebuild_model(model, entries.values(), table.notes)


def _require_fixed_limits(model: Model, options: Options) -> None:
    if options.column_limits != model.options.column_limits and not options.feature_settings.is_identity:
        raise TinyforestError(
            "--range and --tolerance set the scales of this model's windows, averages or expressions, "
            "so they cannot change here: give them to train"
        )


def _plan_selection(
    model: Model, entry: CategoryModel, reservoir: Reservoir, options: Options
) -> CategoryPlan:
    """Return the plan for the features in `reservoir`, which keeps the pipeline of `entry`."""
    if not entry.schema.pipeline.is_identity:
        return CategoryPlan.from_entry(entry)
    readings = screen_readings(reservoir.to_sample(), model.columns, options.column_limits)
    return replace(plan_identity(readings, model.columns, model.input_type), capacity=entry.schema.capacity)


def _plan_new_categories(
    model: Model, readings: Mapping[Category, ScreenedReadings], type_name: TypeName, options: Options
) -> dict[Category, CategoryPlan]:
    """Plan `readings` anew. A model that was trained with --compatible-with stays compatible."""
    for schema in (entry.schema for entry in model.categories):
        if schema.capacity:
            return plan_for_firmware(readings, schema.pipeline, schema.capacity)
    return plan_categories(readings, model.columns, type_name, options)


def _combine_reservoirs(previous: Reservoir | None, new: Reservoir) -> Reservoir | None:
    """Return the reservoir for later updates. A longer log is assumed to contain the previous one."""
    if previous is None:  # an update would replace the imported trees, so it must stay refused
        return None
    return new if new.rows_seen >= previous.rows_seen else previous.merge(new)


def _count_rows(entries: Iterable[CategoryEntry]) -> Ints:
    """Return the total numbers of accepted and skipped rows."""
    counts = (
        (
            entry.reservoir.rows_seen - entry.excluded_count,
            entry.reservoir.rows_left_out + entry.excluded_count,
        )
        for entry in entries
        if entry.reservoir
    )
    return np.sum([(0, 0), *counts], axis=0)


def _update_plans(
    model: Model,
    readings: Mapping[Category, ScreenedReadings],
    options: Options,
    previous: Mapping[Category, Reservoir],
    rescale: bool,
) -> tuple[dict[Category, CategoryPlan], dict[Category, Reservoir]]:
    """Return plans that cover the new `readings`, and the `previous` features on their scales."""
    trained = {entry.category for entry in model.trained_categories}
    untrained = {category: each for category, each in readings.items() if category not in trained}
    planned = _plan_new_categories(model, untrained, model.input_type, options)
    plans = {entry.category: CategoryPlan.from_entry(entry) for entry in model.categories} | planned
    reservoirs = {category: reservoir for category, reservoir in previous.items() if category not in planned}
    for category in trained & readings.keys() if rescale else ():
        if readings[category].sample.extrema.row_count and not plans[category].capacity:
            source = plans[category].pipeline
            plans[category] = replan_features(readings[category], source)
            convert = partial(rescale_features, source=source, target=plans[category].pipeline)
            reservoirs[category] = reservoirs[category].transform_values(convert)
    return plans, reservoirs


def _skip_alarms(model: Model, batches: Iterable[CategoryBatch]) -> Iterator[CategoryBatch]:
    """Mark unlabelled alarms as unusable. A label takes precedence over the prediction."""
    for batch in batches:
        entry, features = model.by_category.get(batch.category), batch.features
        if isinstance(entry, CategoryModel):
            alarms = (score_features(entry, features) > entry.threshold) & (features.labels == UNLABELLED)
            errors = dict.fromkeys(features.positions[alarms].tolist(), "alarms") | features.errors
            batch = replace(batch, features=replace(features, errors=errors))
        yield batch
