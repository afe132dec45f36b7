"""From a log to a bounded sample of features for each category."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence

import numpy as np

from tinyforest.common import limits
from tinyforest.common.arrays import NUMBER_TYPES, Ints, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import Batch
from tinyforest.data.reservoir import Reservoir, ReservoirSampler
from tinyforest.features.activity import build_row_condition, create_float_expression, evaluate_condition
from tinyforest.features.condition import parse_condition
from tinyforest.features.formula import parse_signals
from tinyforest.features.settings import FeatureSettings
from tinyforest.forest.settings import DEFAULT_SAMPLE_COUNT, DEFAULT_TREE_COUNT
from tinyforest.inference.routing import CategoryBatch, Pipelines, route_batches
from tinyforest.model.options import Options
from tinyforest.model.schema import Category, format_category

MIN_EXPECTED_ALARMS = 30  # a false-alarm rate of 1 in n is estimated on at least 30 n rows
MAX_RESERVOIR_ROWS = 1_000_000
HASH_MULTIPLIER = -0x61C8864680B583EB  # 2^64 divided by the golden ratio, as a signed integer


def get_reservoir_capacity(options: Options) -> int:
    """Return the rows per reservoir: trees x rows per tree, or more for a low false-alarm rate."""
    sample_count = options.samples if isinstance(options.samples, int) else DEFAULT_SAMPLE_COUNT
    false_alarm_rate = max(options.selection_settings.false_alarms, 1 / MAX_RESERVOIR_ROWS)
    row_count = max(
        options.forest_settings.tree_count * sample_count,
        DEFAULT_TREE_COUNT * DEFAULT_SAMPLE_COUNT,
        MIN_EXPECTED_ALARMS / false_alarm_rate,
    )
    return min(math.ceil(row_count), MAX_RESERVOIR_ROWS)


def sample_categories(
    category_batches: Iterable[CategoryBatch],
    options: Options,
    resume: Mapping[Category, Reservoir] | None = None,
    random_stream: int = 0,
) -> dict[Category, Reservoir]:
    """Return a reservoir for each category in `category_batches`, continuing from those in `resume`.

    Reservoirs that may be merged later need different values of `random_stream`.
    """
    resume = resume or {}
    samplers: dict[Category, ReservoirSampler] = {}
    categories, capacity = set(resume), get_reservoir_capacity(options)
    for batch in category_batches:
        if batch.category not in samplers:
            categories.add(batch.category)
            limits.require_at_most(len(categories), limits.MAX_CATEGORIES, "categories", "check --category")
            samplers[batch.category] = ReservoirSampler(
                batch.features.values.shape[1],
                capacity,
                options.seed,
                resume.get(batch.category),
                random_stream,
            )
        samplers[batch.category].add_batch(batch.features, batch.idle_count)
    _require_distinct_names(categories)
    return {category: samplers.pop(category).get_reservoir() for category in sorted(samplers)}


def _require_distinct_names(categories: Iterable[Category]) -> None:
    by_name: dict[str, Category] = {}
    for category in sorted(categories):
        if (other := by_name.setdefault(name := format_category(category), category)) != category:
            raise TinyforestError(
                f"the categories {other} and {category} would both be named {name!r}: "
                "replace the / in their values"
            )


def sample_batches(
    batches: Iterable[Batch],
    columns: Sequence[str],
    options: Options,
    pipelines: Pipelines | None = None,
    random_stream: int = 0,
) -> dict[Category, Reservoir]:
    """Sample every category's readings `columns` or, given `pipelines`, the features of those with one."""
    routed = route_batches(batches, options, pipelines or {})
    selected = (batch for batch in routed if pipelines is None or batch.category in pipelines)
    if pipelines is None and options.active is not None:
        selected = _drop_idle_readings(selected, columns, options.feature_settings)
    return sample_categories(selected, options, random_stream=random_stream)


def _drop_idle_readings(
    batches: Iterable[CategoryBatch], columns: Sequence[str], settings: FeatureSettings
) -> Generator[CategoryBatch]:
    """The fixed-point scales are chosen from the rows that remain, so this test is in floating point."""
    formulas, _ = parse_signals(columns, settings.expressions)
    clauses = parse_condition(settings.active or "", formulas, bool(settings.window))
    condition = build_row_condition(clauses, create_float_expression)
    for batch in batches:
        is_active = evaluate_condition(condition, NUMBER_TYPES["float"].cast(batch.features.values), "float")
        yield batch.drop_idle(~is_active & batch.features.get_usable_mask())


def hash_rows(rows: Rows) -> Ints:
    """Return a 64-bit hash of each of `rows` (rows, features). Models save these, so it must not change."""
    float_type = NUMBER_TYPES["float"]
    cells = float_type.to_keys(float_type.cast(rows)) + (np.arange(rows.shape[1], dtype=np.int64) << 32)
    for _ in range(2):
        cells *= HASH_MULTIPLIER
        cells ^= cells >> 32
    return cells.sum(axis=1)
