"""Opens data for a model, splits it by category and runs each category's feature pipeline."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tinyforest.common.arrays import Bools
from tinyforest.data.batch import Batch, group_by_category
from tinyforest.data.table import Table, open_table
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.stream import FeatureStream
from tinyforest.model.option_table import READ_OPTIONS
from tinyforest.model.options import Options
from tinyforest.model.schema import Category, Model

MAX_READINGS_PER_HOP = 1 << 18

type Pipelines = Mapping[Category, FeaturePipeline]


@dataclass(frozen=True)
class CategoryBatch:
    """The features of one category's rows in a batch."""

    category: Category
    features: Batch
    stream: FeatureStream | None  # None if the category has no pipeline: `features` are then its readings
    idle_count: int = 0  # of the rows or windows that `drop_idle` has removed

    def drop_idle(self, is_idle: Bools) -> Self:
        """This batch without the rows of `features` that `is_idle` marks."""
        features = self.features.take(np.flatnonzero(~is_idle))
        return replace(self, features=features, idle_count=int(is_idle.sum()))


class CategoryRouter:
    """Holds one feature stream per category, so windows continue across batches."""

    def __init__(self, options: Options, pipelines: Pipelines) -> None:
        self._category_columns, self._recording_column = options.category, options.recording
        self._pipelines = pipelines
        self._streams: dict[Category, FeatureStream] = {}

    def route_batch(self, batch: Batch) -> Iterator[CategoryBatch]:
        """Yield the features of each category that occurs in `batch`."""
        if not self._category_columns:
            yield self.transform_batch((), batch)
            return
        text = {name: cells for name, cells in batch.text.items() if name == self._recording_column}
        readings = replace(batch, text=text)
        for category, rows in group_by_category(batch, self._category_columns):
            yield self.transform_batch(category, readings.take(rows))

    def transform_batch(self, category: Category, batch: Batch) -> CategoryBatch:
        """Run every row of `batch` through the pipeline of `category`."""
        if category not in self._pipelines:
            return CategoryBatch(category, batch, None)
        if category not in self._streams:
            self._streams[category] = FeatureStream(self._pipelines[category])
        stream = self._streams[category]
        return CategoryBatch(category, stream.push(batch), stream)


def limit_batch_size(batches: Iterable[Batch], options: Options) -> Iterator[Batch]:
    """Split `batches` to bound memory: with a short hop, each reading yields many feature values."""
    hop_length = options.feature_settings.hop_length
    for batch in batches:
        max_rows = max(1, MAX_READINGS_PER_HOP * hop_length // batch.values.shape[1])
        if not options.window or len(batch) <= max_rows:
            yield batch
        else:
            yield from map(batch.take, np.split(np.arange(len(batch)), range(max_rows, len(batch), max_rows)))


def route_batches(
    batches: Iterable[Batch], options: Options, pipelines: Pipelines
) -> Iterator[CategoryBatch]:
    """Yield the features of `batches` by category. Idle rows and empty category values are skipped."""
    router = CategoryRouter(options, pipelines)
    for batch in limit_batch_size(batches, options):
        for routed in router.route_batch(batch):
            if all(routed.category):
                stream = routed.stream
                yield routed.drop_idle(stream.idle_mask) if stream and stream.idle_mask.any() else routed


def open_model_table(
    model: Model, data: Any, options: Options, **table_options: Any
) -> AbstractContextManager[Table]:
    """Open `data` under `options`, with the columns of `model`. `table_options` go to `open_table`."""
    read_options = options.read_options.replace(saved_dialect=model.dialect, timing=model.timing)
    return open_table(data, read_options, model.columns, by_position=model.by_position, **table_options)


def open_data(
    model: Model, data: Any, given: Mapping[str, Any] | None = None, **table_options: Any
) -> AbstractContextManager[Table]:
    """Call `open_model_table` with the saved options, overridden by the read options in `given`."""
    return open_model_table(model, data, model.options.override(given or {}, READ_OPTIONS), **table_options)
