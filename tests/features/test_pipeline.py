import numpy as np
import pytest

from tests.features.pipelines import create_batch, create_pipeline, run_pipeline
from tinyforest.data.sample import Extrema
from tinyforest.features.pipeline import FeaturePipeline, rescale_features, rescale_pipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.stream import FeatureStream

OLD, NEW = np.random.default_rng(0).normal([20, 5], 1, (2, 2000, 2))


def test_rescale_keeps_pipeline_without_drift():
    pipeline = create_pipeline(OLD, window=32)
    assert rescale_pipeline(pipeline, Extrema.from_rows(NEW), NEW) is pipeline


@pytest.mark.parametrize("window", [None, 32])
def test_rescale_covers_drift_and_converts_old_features(window):
    pipeline, drifted = create_pipeline(OLD, window=window, expressions=("p=x*y",)), NEW + np.array([25, 0])
    assert not run_pipeline(pipeline, drifted).get_usable_mask().any()
    rescaled = rescale_pipeline(pipeline, Extrema.from_rows(drifted), drifted)
    assert run_pipeline(rescaled, drifted).get_usable_mask().all()

    expected = run_pipeline(rescaled, OLD).values
    error = abs(rescale_features(run_pipeline(pipeline, OLD).values, pipeline, rescaled) - expected).mean(
        axis=0
    )
    is_continuous = [not name.endswith("flat") for name in pipeline.feature_names]
    assert (error < 0.5 * expected.std(axis=0))[is_continuous].all()


def test_identity_passes_batches_and_verdicts_through_without_copying():
    pipeline = create_pipeline(OLD)
    stream, batch, verdicts = FeatureStream(pipeline), create_batch([[np.nan, 1e30]]), np.array([True])
    assert pipeline.is_identity
    assert stream.push(batch) is batch and stream.debounce(verdicts) is verdicts
    assert rescale_pipeline(pipeline, Extrema.from_rows(NEW + 100), NEW + 100) is pipeline


def test_identity_fits_ranges_one_span_beyond_the_extrema():
    extrema = Extrema.from_rows(np.array([[10.0, -2], [20, 2]]))
    ranges = FeaturePipeline.identity(("x", "y"), "int16").fit_feature_ranges(extrema)
    assert (ranges.low.tolist(), ranges.high.tolist()) == ([0, -6], [30, 6])


@pytest.mark.parametrize("type_name", ["int16", "int32", "float"])
def test_identity_schema_checks_every_input_after_a_type_change(type_name):
    ranges = ValidRanges(("x", "y"), "int32", np.array([0.0, -6]), np.array([32.0, 6]))
    schema = FeatureSchema.from_ranges(ranges).with_input_type(type_name)
    assert schema.pipeline.is_identity and schema.pipeline.input_ranges.is_unbounded
    assert (schema.input_ranges.type_name, schema.input_ranges.high.tolist()) == (type_name, [32, 6])
    assert schema.get_computed_features(np.array([1])).tolist() == [0, 1]
