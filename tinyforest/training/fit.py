"""Trains a model: samples a log, then fits a detector for each category."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, Self

import numpy as np

from tinyforest.codegen.budget import Budget
from tinyforest.common import progress
from tinyforest.common.arrays import Rows
from tinyforest.common.boards import Board, load_board
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import FAULT
from tinyforest.data.error_codes import round_to_single
from tinyforest.data.names import format_names, generate_names
from tinyforest.data.reservoir import Reservoir
from tinyforest.data.sample import Sample
from tinyforest.data.table import Table, open_table
from tinyforest.data.timing import is_recording_note
from tinyforest.features.ranges import FeatureStatistics, ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.tolerance import add_jitter
from tinyforest.forest.forest import Forest
from tinyforest.inference.native.scoring import get_thread_count
from tinyforest.inference.routing import Pipelines, open_model_table
from tinyforest.model.budgets import get_implied_limits, get_training_budget, widen_budget
from tinyforest.model.options import Options
from tinyforest.model.schema import Category, CategoryEntry, CategoryModel, Model, UntrainedCategory
from tinyforest.training.combined import estimate_useful_cost
from tinyforest.training.compatibility import (
    get_capacity,
    get_pipeline,
    inherit_options,
    load_firmware_model,
    require_same_rate,
)
from tinyforest.training.context import SelectionContext
from tinyforest.training.learning_settings import create_placeholder_settings
from tinyforest.training.planning import (
    CategoryPlan,
    get_sampling_pipelines,
    plan_categories,
    plan_for_firmware,
    plan_identity,
    screen_categories,
    select_input_type,
)
from tinyforest.training.sampling import sample_batches
from tinyforest.training.screening import EXCLUSION_PREFIX
from tinyforest.training.selection import ONLY_FAULTS_MESSAGE, BudgetTooSmallError, select_detector
from tinyforest.training.window_planning import plan_windows, widen_for_windows

MIN_ROW_COUNT = 2
MIN_CATEGORY_ROW_COUNT = 20
MAX_WIDENED_DIMENSIONS = 64
MAX_CATEGORIES_WITH_CURVES = 20  # the report's curves take a quarter of the training time
MIN_CATEGORIES_PER_PROCESS = 12  # starting a process takes as long as fitting a few
TASKS_PER_PROCESS = 8  # in one batch

type CategoryTask = tuple[Category, Reservoir, CategoryPlan]
# One pass over the log: samples the output of the pipelines or, given None, the readings.
type SamplingPass = Callable[[Pipelines | None], dict[Category, Reservoir]]


def train_model(data: Any, options: Options, labels: Any = None) -> Model:
    """Train on `data`, any source that `open_table` reads. `labels` has one value per row."""
    firmware = load_firmware_model(Path(options.compatible_with)) if options.compatible_with else None
    open_log: Callable[..., AbstractContextManager[Table]]
    if firmware:
        options = inherit_options(firmware, options)
        board, open_log = firmware.resolve_board(options), partial(open_model_table, firmware, data, options)
    else:
        board = load_board(options.board) if options.board else None
        open_log = partial(open_table, data, options.read_options)
    require_labels_for_tiws(options, labels)
    repeatable = not options.feature_settings.is_identity or bool(options.buffer_per_line)
    with open_log(labels=labels, repeatable=repeatable) as table:
        if firmware:
            require_same_rate(firmware, table.options.timing.rate or options.rate)
        window = table.options.window  # --buffer-per-line implies one
        options = options.replace(window=window, rate=options.rate or table.options.timing.rate)
        model = fit_model(
            table,
            options,
            board,
            lambda pipelines: sample_batches(table.iter_batches(), table.columns, options, pipelines),
            firmware,
        )
    return model.replace(notes=tuple(table.notes))


def fit_model(
    table: Table,
    options: Options,
    board: Board | None,
    sample_log: SamplingPass,
    firmware: Model | None = None,
) -> Model:
    """Train on the rows from `sample_log`; `table` supplies the column names and roles.

    Windows and expressions take a second pass, because their scales come from the first.
    Given a `firmware`, the pipeline and the capacity are that model's.
    """
    columns, reservoirs = tuple(table.columns), sample_log(None)
    readings = screen_categories(reservoirs, columns, options)
    type_name = select_input_type(options, readings.values(), columns)
    if firmware:
        plans = plan_for_firmware(readings, get_pipeline(firmware, options), get_capacity(firmware))
    else:
        plans = plan_categories(readings, columns, type_name, options)
    if not plans:  # no category can be trained; the readings show why
        plans = {category: plan_identity(each, columns, type_name) for category, each in readings.items()}
    elif not options.feature_settings.is_identity:
        if options.window and not firmware:
            plans = plan_windows(plans, readings, options, board, sample_log)
        readings.clear()  # frees their memory for the second pass
        reservoirs = sample_log(get_sampling_pipelines(plans))
    trainer = Trainer(options, board, get_training_budget(options, board), len(reservoirs))
    entries = trainer.fit_categories(reservoirs, plans)
    reasons = [
        ". ".join(
            [entry.untrained_reason, *(note for note in entry.notes if note.startswith(EXCLUSION_PREFIX))]
        )
        for entry in entries
        if isinstance(entry, UntrainedCategory)
    ]
    if len(reasons) == len(entries):
        raise TinyforestError(_describe_failure(reasons, table.notes, options))
    saved_options = options.without_dialect().replace(id=table.options.ids, names=table.options.names)
    by_position = columns == generate_names(len(columns))
    return Model(
        columns,
        entries,
        saved_options,
        board,
        trainer.budget,
        by_position,
        dialect=table.options.saved_dialect,
        timing=table.options.timing,
    )


def _describe_failure(reasons: list[str], table_notes: list[str], options: Options) -> str:
    if reasons:
        return ". ".join([reasons[0], *filter(is_recording_note, table_notes)])
    if options.category:
        return f"no row has a value in {format_names(options.category)}: fill that in, or remove --category"
    return "there is no usable row: check the file"


def require_labels_for_tiws(options: Options, labels: Any) -> None:
    if options.select == "tiws" and options.label is None and labels is None and not options.label_from_path:
        raise TinyforestError("--select tiws ranks trees on labelled rows: name their column with --label")


@dataclass
class Trainer:
    """Fits categories under one budget, which widens if an implied limit is too small for any detector."""

    options: Options
    board: Board | None
    budget: Budget
    category_count: int

    @classmethod
    def from_model(cls, model: Model, options: Options) -> Self:
        """Create a trainer that retrains the saved `model` under `options`."""
        board = model.resolve_board(options)
        budget = get_training_budget(options, board)
        return cls(options.without_dialect(), board, budget, len(model.categories))

    def rebuild_model(self, model: Model, entries: Iterable[CategoryEntry], notes: Iterable[str]) -> Model:
        """Return `model` with `entries`, `notes` and this trainer's options, board and budget."""
        settings = {"options": self.options, "board": self.board, "budget": self.budget}
        return model.replace(categories=tuple(entries), notes=tuple(notes), **settings)

    def fit_categories(
        self, reservoirs: Mapping[Category, Reservoir], plans: Mapping[Category, CategoryPlan]
    ) -> tuple[CategoryEntry, ...]:
        """Fit each category in `reservoirs`, which hold the output of the pipelines in `plans`.

        Many categories are fitted in several processes, with the same result.
        """
        tasks = [(category, reservoir, plans[category]) for category, reservoir in reservoirs.items()]
        process_count = min(get_thread_count(), len(tasks) // MIN_CATEGORIES_PER_PROCESS)
        entries: list[CategoryEntry] = []
        with progress.track_task("Training", len(tasks) if len(tasks) > 1 else None) as advance:
            while len(entries) < len(tasks):
                # One runs in this process: the first, and then any that failed or changed the budget.
                entries.append(self._fit_category(*tasks[len(entries)]))
                advance(1)
                if process_count > 1:
                    for entry in self._fit_in_processes(tasks[len(entries) :], process_count):
                        entries.append(entry)
                        advance(1)
        return tuple(entries)

    def select_trees(
        self, category: Category, schema: FeatureSchema, sample: Sample, forest: Forest | None = None
    ) -> CategoryModel:
        """Select among the trees of `forest`, or among new ones, and set the threshold on `sample`."""
        uses_distance_term = self.options.uses_distance_term(sample.has_labels)
        if schema.capacity:
            uses_distance_term = schema.capacity.has_term
        # A distance term takes the tolerance into its metric; trees alone must see it in the rows.
        if schema.ranges.tolerance is not None and not uses_distance_term:
            sample = replace(
                sample, values=add_jitter(sample.values, schema.ranges.tolerance, self.options.seed)
            )
        sample = replace(sample, values=_saturate_to_type(sample.values, schema.ranges))
        if len(inliers := sample.values[sample.uniform_mask & (sample.labels != FAULT)]):
            ranges = schema.ranges.replace(statistics=FeatureStatistics.from_rows(inliers))
            schema = schema.replace(ranges=ranges)
        compute_curves = self.category_count <= MAX_CATEGORIES_WITH_CURVES
        settings = self.options.selection_settings.replace(compute_curves=compute_curves)
        if uses_distance_term:
            self.budget = widen_for_windows(self.budget, schema.pipeline, self.options, self.board)
        context = SelectionContext(
            sample,
            schema,
            self.options.forest_settings,
            self.budget,
            forest,
            contamination=settings.contamination,
            uses_distance_term=uses_distance_term,
            learning=create_placeholder_settings(schema) if self.options.learn_on_device else None,
        )
        if (
            uses_distance_term
            and not schema.pipeline.windowing
            and get_implied_limits(self.options, self.board)
        ):
            # A limit that only the board implies must not cost the detector its distance term.
            self.budget = widen_budget(
                self.budget, estimate_useful_cost(context, MAX_WIDENED_DIMENSIONS), self.options, self.board
            )
            context = replace(context, budget=self.budget)
        try:
            selected = select_detector(context, settings)
        except BudgetTooSmallError as error:
            wider = widen_budget(self.budget, error.minimum_cost, self.options, self.board)
            if (wider.flash, wider.ram) == (self.budget.flash, self.budget.ram):
                raise
            self.budget = wider
            selected = select_detector(replace(context, budget=wider), settings)
        return selected.replace(category=category)

    def _fit_in_processes(self, tasks: list[CategoryTask], process_count: int) -> Iterator[CategoryEntry]:
        """Yield the entries of `tasks` in order, up to the first one that fails or changes the budget."""
        from joblib import Parallel, delayed

        # Batches bound the work that is discarded, and the memory of the results that wait.
        for batch in batched(tasks, TASKS_PER_PROCESS * process_count, strict=False):
            calls = (delayed(self._fit_within_budget)(task) for task in batch)
            for entry in Parallel(process_count, max_nbytes=None)(calls):
                if entry is None:
                    return
                yield entry

    def _fit_within_budget(self, task: CategoryTask) -> CategoryEntry | None:
        trainer = replace(self)
        try:
            entry = trainer._fit_category(*task)
        except TinyforestError:
            return None
        return entry if trainer.budget == self.budget else None

    def _fit_category(self, category: Category, reservoir: Reservoir, plan: CategoryPlan) -> CategoryEntry:
        sample = plan.get_sample(reservoir)
        if reason := self._find_untrained_reason(sample, reservoir.rows_idle):
            schema = FeatureSchema.unbounded(plan.pipeline).replace(capacity=plan.capacity)
            return plan.annotate(
                UntrainedCategory(
                    category=category, schema=schema, reservoir=reservoir, untrained_reason=reason
                )
            )
        schema = plan.fit_schema(sample)
        if schema.ranges.type_name == "float":  # more precision is never used, and doubles the file size
            reservoir = reservoir.replace(values=round_to_single(reservoir.values).astype(np.float64))
        return plan.annotate(self.select_trees(category, schema, sample).replace(reservoir=reservoir))

    def _find_untrained_reason(self, sample: Sample, idle_count: int) -> str | None:
        row_count, min_row_count = len(sample.labels), MIN_ROW_COUNT
        if row_count and not sample.extrema.row_count:
            return ONLY_FAULTS_MESSAGE
        if self.options.category:
            requested = self.options.samples if isinstance(self.options.samples, int) else 0
            min_row_count = max(MIN_CATEGORY_ROW_COUNT, requested)
        if row_count < min_row_count:
            unit = "windows" if self.options.window else "rows"
            shortfall = f"too few usable {unit} ({row_count} of the {min_row_count} needed)"
            if idle_count:
                return (
                    f"{shortfall}, as {idle_count:,} are idle: check --active, or record the running machine"
                )
            return f"{shortfall}: record a longer log"
        return None


def _saturate_to_type(values: Rows, ranges: ValidRanges) -> Rows:
    number_type = ranges.number_type
    return number_type.cast(np.clip(values, number_type.min_value, number_type.max_value))
