"""Predictions as the table that `score` prints."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from tinyforest.inference.predictor import BatchPredictions, BatchPredictor
from tinyforest.inference.routing import open_data
from tinyforest.quantization.integer_model import INVALID_SCORE

SCORE_DECIMALS = 6
LAST_ROW_COLUMN = "last_row"  # locates a window among several files that have no id column


def write_predictions(
    predictor: BatchPredictor,
    data: Any,
    given: Mapping[str, Any],
    echo: tuple[str, ...],
    writer: Callable[[BinaryIO, list[str]], Any] | None,
    stream: BinaryIO,
    only_anomalies: bool,
) -> list[str]:
    """Score `data` under the read options in `given`, write each batch at once and return the reader's notes.

    `echo` names input columns to copy. `writer` is a writer class for `stream`, or None to only count.
    """
    model, classify = predictor.model, "best_fit" in predictor.annotations
    with open_data(
        model, data, given, echo=echo, read_labels=False, require_categories=not classify
    ) as table:
        text_columns = list(dict.fromkeys([*table.ids, *model.options.category, *echo]))
        needs_last_row = bool(model.options.window) and set(table.ids) == {table.file_column}
        result_columns = [LAST_ROW_COLUMN] * needs_last_row + [
            "score",
            "raw",
            "anomaly",
            *predictor.annotations,
        ]
        header = [f"input_{name}" if name in result_columns else name for name in text_columns]
        output = writer and writer(stream, header + result_columns)
        for predictions in predictor.predict_table(table):
            if output:
                output.write(_build_columns(predictions, text_columns, needs_last_row, only_anomalies))
        predictor.require_predictions(table)
        return table.notes


def _build_columns(
    predictions: BatchPredictions, text_columns: Iterable[str], needs_last_row: bool, only_anomalies: bool
) -> list[Any]:
    batch, rows, raw, anomaly = (
        predictions.batch,
        predictions.row_indices,
        predictions.raw,
        predictions.anomaly,
    )
    annotations = list(predictions.annotations.values())
    if only_anomalies:
        new_index = np.cumsum(anomaly) - 1
        annotations = [
            {int(new_index[index]): text for index, text in annotation.items() if anomaly[index]}
            for annotation in annotations
        ]
        rows, raw, anomaly = rows[anomaly], raw[anomaly], anomaly[anomaly]
    cells = batch.text if len(rows) == len(batch) else batch.take(rows).text
    score = np.round(raw / INVALID_SCORE, SCORE_DECIMALS)
    last_rows = [batch.positions[rows] - batch.file_position + 1] if needs_last_row else []
    return [*(cells[name] for name in text_columns), *last_rows, score, raw, anomaly, *annotations]
