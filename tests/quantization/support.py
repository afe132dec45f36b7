"""Test data and integer models for every forest kind."""

import numpy as np

from benchmarks.random_models import create_names
from tinyforest.data.sample import Extrema
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.settings import ForestSettings
from tinyforest.quantization.quantize import quantize_forest

VARIANTS = {
    "standard": ForestSettings(),
    "extended": ForestSettings("extended"),
    "extended, sparse": ForestSettings("extended", extension=1),
    "extended, unscaled": ForestSettings("extended", scale=False),
    "pairwise": ForestSettings("pairwise", store_rows=True),
    "pairwise, constant leaves": ForestSettings("pairwise", nearest=False),
}


def generate_sensor_data():
    """Normal rows and faults, in columns near 0.002, 40, 101,325 and -3."""
    rng = np.random.default_rng(0)
    normal, faults = rng.normal(size=(600, 4)), rng.choice([-1, 1], (60, 4)) * rng.uniform(2, 4, (60, 4))
    return (
        (rows * [1e-4, 2, 50, 1] + [0.002, 40, 101325, -3]).astype(np.float32) for rows in (normal, faults)
    )


def quantize_with_ranges(forest, rows, type_name=None):
    return quantize_forest(
        forest,
        FeatureSchema.from_ranges(
            ValidRanges.fit(create_names(forest.feature_count), Extrema.from_rows(rows), type_name)
        ),
    )
