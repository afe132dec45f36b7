"""The expected output of the generated C for a sequence of inputs, starting from the initial state."""

from dataclasses import dataclass

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Rows
from tinyforest.features.stream import stream_readings, transform_readings
from tinyforest.quantization.integer_model import IntegerModel


@dataclass(frozen=True)
class TestOutput:
    __test__ = False  # not a pytest test class

    row_indices: Ints  # the inputs that produced a result: all of them, or the last of each window
    raw: Ints
    anomaly: Bools


def compute_expected_output(integer_model: IntegerModel, inputs: Rows) -> TestOutput:
    """Return the raw scores and debounced verdicts of `inputs` (n, columns), cast to the input type."""
    schema, chunks = integer_model.schema, []
    for stream, batch in stream_readings(schema.pipeline, inputs):
        raw = integer_model.compute_raw_scores(schema.ranges.number_type.cast(batch.values))
        raw = stream.mark_idle(raw)
        chunks.append((batch.positions, raw, stream.debounce(raw > integer_model.threshold)))
    return TestOutput(*map(np.concatenate, zip(*chunks, strict=True)))


def compute_expected_features(integer_model: IntegerModel, inputs: Rows) -> Rows:
    """Return the output of name_features for `inputs`, shape (results, computed features); NaN if none."""
    return transform_readings(integer_model.schema.pipeline, inputs)[:, integer_model.computed_features]
