"""Small integer models and adversarial rows, for scorers that must agree with the reference."""

import numpy as np

from tinyforest.common.arrays import NUMBER_TYPES
from tinyforest.data.sample import Extrema
from tinyforest.distance.coding import FeatureCoding
from tinyforest.distance.term import DistanceTerm
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import Forest
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.quantization.quantize import quantize_forest

DISTANCE_VARIANTS = {  # arguments of create_distance_model
    "no trees": {},
    "saturated": {"column_count": 70, "dimension_count": 60, "max_weight": 127},
    "no dimensions": {"dimension_count": 0, "trees": 9},
    "standard": {"trees": 9},
    "extended": {"trees": 9, "kind": "extended"},
    "pairwise": {"trees": 9, "kind": "pairwise"},
}


def train_integer_model(type_name="float", column_count=4, has_ranges=True, **settings):
    rng, names = np.random.default_rng(0), tuple(f"x{column}" for column in range(column_count))
    rows = NUMBER_TYPES[type_name].cast(
        rng.normal(size=(settings.get("samples", 0) + 700, column_count)) * 900
    )
    ranges = (
        ValidRanges.fit(names, Extrema.from_rows(rows), type_name)
        if has_ranges
        else ValidRanges.unbounded(names, type_name)
    )
    forest = grow_forest(rows, ForestSettings(**settings))
    return quantize_forest(forest, FeatureSchema.from_ranges(ranges)), rows[:700]


def create_distance_model(type_name="float", column_count=4, dimension_count=4, max_weight=12, **settings):
    """Return a model with a random distance term, and rows of which some exceed its alarm limits.

    It has trees only if `settings` are given.
    """
    trees, rows = train_integer_model(type_name, column_count, False, **settings or {"trees": 1})
    rng, values = np.random.default_rng(2), rows[:200].astype(np.float64)
    coding = FeatureCoding.fit(np.median(values, 0), values.min(0), values.max(0), values.std(0))
    prototype_count, shape = 9 if dimension_count else 0, (dimension_count, 3)
    term = DistanceTerm(
        coding,
        rng.integers(column_count, size=shape),
        rng.integers(-max_weight, max_weight + 1, shape),
        rng.integers(-128, 128, (prototype_count, dimension_count)),
        rng.integers(64, 256, prototype_count),
        offset=3000 if dimension_count else 30_000,
        tree_gain=9 if settings else 0,
    )
    ranges = ValidRanges.from_bounds(
        trees.schema.ranges.names, np.full(column_count, -2e4), np.full(column_count, 1e9), type_name
    )
    forest = trees.forest if settings else Forest.create_empty(column_count)
    return quantize_forest(forest, FeatureSchema.from_ranges(ranges), distance=term), rows


def append_random_bit_rows(rows):
    """Return `rows`, followed by a copy with random bits in one cell of each row."""
    rng, corrupted = np.random.default_rng(1), rows.copy()
    bits = np.frombuffer(rng.bytes(len(rows) * rows.itemsize), rows.dtype)
    corrupted[np.arange(len(rows)), rng.integers(rows.shape[1], size=len(rows))] = bits
    return np.vstack([rows, corrupted])
