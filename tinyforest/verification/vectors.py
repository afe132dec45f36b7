"""Test vectors for each function of the generated C, with the outputs that Python expects."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tinyforest.common.arrays import NUMBER_TYPES, Ints, NumberType, Rows
from tinyforest.quantization.attribution import FeatureAttribution
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.quantization.reference import TestOutput, compute_expected_features, compute_expected_output
from tinyforest.verification.distance_vectors import generate_feature_vectors
from tinyforest.verification.pipeline_vectors import generate_pipeline_vectors
from tinyforest.verification.profile_vectors import (
    PROFILE_FUNCTION,
    create_explain_script,
    create_vector_script,
)
from tinyforest.verification.threshold_vectors import generate_threshold_vectors
from tinyforest.verification.tree_vectors import generate_score_sweep

# One explanation scores the row again for every feature.
MAX_EXPLAINED_ROWS, MAX_EXPLAIN_TREE_EVALUATIONS = 64, 20_000


def create_input_vectors(integer_model: IntegerModel) -> Rows:
    """Return synthetic inputs (rows x inputs) that exercise every part of the C. None is a training row."""
    if integer_model.schema.pipeline.is_identity:
        return generate_feature_vectors(integer_model)
    return generate_pipeline_vectors(integer_model)


@dataclass(frozen=True)
class VectorSet:
    """Test vectors for the entry points (rows x inputs), and the expected output."""

    rows: Rows
    expected: TestOutput

    @classmethod
    def create(cls, integer_model: IntegerModel) -> Self:
        """Generate the input vectors and, if the inputs are the features, a sweep of the score range."""
        rows = create_input_vectors(integer_model)
        expected = compute_expected_output(integer_model, rows)
        if not integer_model.schema.pipeline.is_identity:
            return cls(rows, expected)
        sweep = generate_score_sweep(integer_model, rows, expected.raw)
        extra = compute_expected_output(integer_model, sweep)
        raw, anomaly = np.append(expected.raw, extra.raw), np.append(expected.anomaly, extra.anomaly)
        return cls(np.vstack([rows, sweep]), TestOutput(np.arange(len(raw)), raw, anomaly))

    def subsample(self, integer_model: IntegerModel, max_bytes: int) -> Self:
        """Keep about `max_bytes` of rows, in evenly spaced segments of two windows each."""
        if self.rows.nbytes <= max_bytes:
            return self
        pipeline = integer_model.schema.pipeline
        length = 1 if pipeline.is_identity else 2 * pipeline.settings.window_length
        if len(self.rows) < length:
            return self
        segment_count = max(max_bytes // self.rows[:length].nbytes, 2)
        starts = np.unique(np.linspace(0, len(self.rows) // length - 1, segment_count).astype(int)) * length
        rows = self.rows[np.add.outer(starts, np.arange(length)).ravel()]
        return type(self)(rows, compute_expected_output(integer_model, rows))


@dataclass(frozen=True)
class FunctionCase:
    """Inputs and expected values for one adapter in firmware/verify/driver-functions.h."""

    function: str
    rows: Rows
    expected: Ints


def create_function_cases(
    integer_model: IntegerModel, input_vectors: Rows, name: str, header_text: str
) -> list[FunctionCase]:
    """Return a case for each function that `header_text` declares for `name`, besides the entry points."""

    def is_declared(function: str) -> bool:
        return f" {name}_{function}(" in header_text

    schema = integer_model.schema
    setter_inputs = {"set": _generate_boundary_floats(), "set_int": _generate_boundary_integers()}
    cases = [
        FunctionCase(setter, values[:, None], _cast_to_bits(schema.input_ranges.number_type, values))
        for setter, values in setter_inputs.items()
    ]
    features, columns, explain = input_vectors, integer_model.computed_features, "explain"
    if not schema.pipeline.is_identity:
        # The score hides the features of an out-of-range window, and synthetic signals miss many leaves.
        checksums = _compute_checksums(integer_model, compute_expected_features(integer_model, input_vectors))
        cases.append(FunctionCase("features", input_vectors, checksums))
        if is_declared("queue_process"):
            output, codes = (
                compute_expected_output(integer_model, input_vectors),
                np.zeros(len(input_vectors), np.int64),
            )
            codes[output.row_indices] = 1 + 2 * output.raw + output.anomaly
            cases += [
                FunctionCase(reader, input_vectors, codes) for reader in ("queue_process", "queue_read")
            ]
        features, explain = generate_feature_vectors(integer_model), "explain_features"
        sweep = generate_score_sweep(integer_model, features, integer_model.compute_raw_scores(features))
        features = np.vstack([features, sweep])
        raw = integer_model.compute_raw_scores(features)
        cases.append(FunctionCase("score_features", features[:, columns], raw))
    if is_declared(explain) and (attribution := FeatureAttribution.from_integer_model(integer_model)):
        evaluations_per_row = integer_model.forest.tree_count * len(columns)
        row_count = np.clip(MAX_EXPLAIN_TREE_EVALUATIONS // evaluations_per_row, 2, MAX_EXPLAINED_ROWS)
        sample = features[np.linspace(0, len(features) - 1, row_count).astype(int)]
        cases.append(FunctionCase(explain, sample[:, columns], attribution.find_top_input(sample) & 0xFFFF))
    cases.append(FunctionCase("threshold_apply", *generate_threshold_vectors(integer_model)))
    if integer_model.learning:
        script = create_vector_script(integer_model, input_vectors).to_arrays()
        cases += [FunctionCase(function, *script) for function in (PROFILE_FUNCTION, "profile_queue_process")]
        if is_declared("profile_explain"):
            script = create_explain_script(integer_model, input_vectors).to_arrays()
            cases.append(FunctionCase("profile_explain", *script))
    cases.append(FunctionCase("self_test", np.zeros((1, 1), np.uint8), np.ones(1, np.int64)))
    return [case for case in cases if is_declared(case.function)]


def _generate_boundary_floats() -> Rows:
    """The neighbors of each power of two and of the rounding ties beside it, with infinity and NaN."""
    powers = 2.0 ** np.arange(-2, 34)
    centers = np.concatenate([powers, powers - 0.5, powers + 0.5, powers * 1.37, [2.0**-149, np.inf]])
    float_type = NUMBER_TYPES["float"]
    keys = np.add.outer(float_type.to_keys(float_type.cast(centers)), [-1, 0, 1]).ravel()
    return float_type.from_keys(np.concatenate([keys, -keys]))


def _generate_boundary_integers() -> Rows:
    values = np.add.outer(2 ** np.arange(32), [-1, 0, 1]).ravel()
    return NUMBER_TYPES["int32"].cast(np.concatenate([values, -values]))


def _cast_to_bits(number_type: NumberType, values: Rows) -> Ints:
    with np.errstate(invalid="ignore"):  # signaling NaNs
        return number_type.cast(values).view(f"u{number_type.dtype.itemsize}").astype(np.int64)


def _compute_checksums(integer_model: IntegerModel, features: Rows) -> Ints:
    """The checksum of driver_call_features, for each row of `features`."""
    stored = np.ascontiguousarray(integer_model.schema.ranges.number_type.cast(features))
    terms = stored.view(np.uint8) + np.int64(1)
    return np.where(np.isnan(features[:, 0]), 0, terms @ (2 * np.arange(terms.shape[1]) + 1) % 2**32)
