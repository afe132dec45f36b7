"""Trains on a Spark DataFrame and scores one, with the local reservoirs and the local scoring loop."""

import pickle
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tinyforest.common.boards import load_board
from tinyforest.common.errors import TinyforestError, import_extra
from tinyforest.data.batch import Batch
from tinyforest.data.options import ReadOptions
from tinyforest.data.reservoir import Reservoir
from tinyforest.data.source import get_head_row_count
from tinyforest.data.table import open_table
from tinyforest.detector import Detector
from tinyforest.inference.predictor import BatchPredictor
from tinyforest.inference.routing import Pipelines, open_data
from tinyforest.model.options import Options
from tinyforest.model.schema import Category, Model
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.training.fit import fit_model, require_labels_for_tiws
from tinyforest.training.sampling import sample_batches

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

pyspark = import_extra("pyspark", "spark", "tinyforest.spark")

RESULT_COLUMNS = {"score": "double", "raw": "long", "anomaly": "boolean", "reason": "string"}


def fit(frame: DataFrame, **given: Any) -> Detector:
    """Train on `frame`, with the options of `tinyforest.train` except `window`, `smooth` and `steady`.

    Each partition fills reservoirs, and only those are sent to the driver.
    """
    options = Options().override(given)
    _require_stateless_pipeline(options)
    require_labels_for_tiws(options, None)
    board = load_board(options.board) if options.board else None
    first_rows = frame.limit(get_head_row_count(len(frame.columns))).toArrow()
    with open_table(first_rows, options.read_options) as head:
        model = fit_model(
            head, options, board, partial(_sample_frame, frame, options, head.options, head.columns)
        )
    skipped_count = sum(entry.reservoir.rows_left_out for entry in model.categories if entry.reservoir)
    notes = [f"Left out {skipped_count:,} rows with a missing or infinite reading."] if skipped_count else []
    return Detector(model.replace(notes=(*head.notes, *notes)))


def score(detector: Detector, frame: DataFrame) -> DataFrame:
    """Return `frame` with the columns score (0 to 1), raw (0 to 65535), anomaly and reason from `detector`.

    An input column with one of those names is renamed to input_NAME.
    """
    model, names = detector.model.to_shareable(), frame.columns
    _require_stateless_pipeline(model.options)
    with open_data(model, frame.limit(0).toArrow(), read_labels=False):
        pass  # reports a missing column once, on the driver, instead of on every executor
    renamed = _rename_columns_by_index(frame)
    schema = pyspark.sql.types.StructType(list(renamed.schema.fields))
    for name, type_name in RESULT_COLUMNS.items():
        schema.add(name, type_name)
    scored = renamed.mapInArrow(partial(_score_partition, model, names), schema)
    input_names = (f"input_{name}" if name.lower() in RESULT_COLUMNS else name for name in names)
    return scored.toDF(*input_names, *RESULT_COLUMNS)


def _require_stateless_pipeline(options: Options) -> None:
    if options.feature_settings.is_stateful:
        raise TinyforestError(
            "--window, --smooth and --steady need rows in order, which partitions do not keep: "
            "use tinyforest locally"
        )


def _rename_columns_by_index(frame: DataFrame) -> DataFrame:
    """Spark parses a dot in a column name as a nested field."""
    return frame.toDF(*(f"column{index}" for index in range(len(frame.columns))))


def _sample_frame(
    frame: DataFrame,
    options: Options,
    read_options: ReadOptions,
    columns: tuple[str, ...],
    pipelines: Pipelines | None,
) -> dict[Category, Reservoir]:
    names = frame.columns

    def read_batches(record_batches: Iterable[pa.RecordBatch]) -> Iterator[Batch]:
        for record_batch in record_batches:
            with open_table(record_batch.rename_columns(names), read_options, columns) as table:
                yield from table.iter_batches()

    def sample_partition(record_batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        partition_id = pyspark.TaskContext.get().partitionId()
        results: Iterable[object]
        try:
            results = sample_batches(
                read_batches(record_batches), columns, options, pipelines, partition_id
            ).items()
        except TinyforestError as error:
            results = [error]
        for result in results:
            yield pa.record_batch({"pickled": [pickle.dumps(result)]})

    merged: dict[Category, Reservoir] = {}
    samples = _rename_columns_by_index(frame).mapInArrow(sample_partition, "pickled binary").persist()
    try:
        samples.count()  # runs the partitions in parallel; the driver then fetches one at a time
        for row in samples.toLocalIterator():
            if isinstance(result := pickle.loads(row.pickled), TinyforestError):
                raise result
            category, reservoir = result
            merged[category] = merged[category].merge(reservoir) if category in merged else reservoir
    finally:
        samples.unpersist()
    return dict(sorted(merged.items()))


def _score_partition(
    model: Model, names: list[str], record_batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    predictor = BatchPredictor(model, ["reason"])
    for record_batch in record_batches:
        for predictions in predictor.predict_data(record_batch.rename_columns(names)):
            raw, reasons = predictions.raw, predictions.get_annotation("reason")
            results = map(pa.array, (raw / INVALID_SCORE, raw, predictions.anomaly, reasons))
            inputs = record_batch.slice(predictions.batch.positions[0], len(predictions.batch))
            yield pa.record_batch([*inputs.columns, *results], [*inputs.column_names, *RESULT_COLUMNS])
