"""Builds and runs feature pipelines, for tests."""

import numpy as np

from tinyforest.data.batch import UNLABELLED, Batch
from tinyforest.data.sample import Extrema
from tinyforest.features.pipeline import plan_pipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.stream import FeatureStream


def create_pipeline(rows, names="xyzuvw", type_name=None, **settings):
    input_ranges = ValidRanges.fit(tuple(names)[: rows.shape[1]], Extrema.from_rows(rows), type_name)
    return plan_pipeline(FeatureSettings(**settings), input_ranges, rows)


def create_batch(rows, labels=None, first_position=0, **fields):
    labels = np.full(len(rows), UNLABELLED) if labels is None else labels
    return Batch(
        np.asarray(rows), np.asarray(labels, np.int8), first_position + np.arange(len(rows)), **fields
    )


def run_pipeline(pipeline, rows, **fields):
    return FeatureStream(pipeline).push(create_batch(rows, **fields))


def compute_physical_features(pipeline, rows):
    """Each window feature's values in the units of the readings, by name."""
    scales, offsets = pipeline.windowing.feature_scales
    values = run_pipeline(pipeline, rows).values * scales + offsets
    return dict(zip(pipeline.feature_names, values.T, strict=True))
