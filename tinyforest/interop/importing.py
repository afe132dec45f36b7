"""The code that all importers share, and the conversion of an imported forest to a `Model`."""

from dataclasses import dataclass

import numpy as np

from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.data.names import generate_names
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import Forest, compute_leaf_scale
from tinyforest.forest.splits import AxisSplits, BoundingBox, Splits
from tinyforest.forest.topology import TreeTopology
from tinyforest.model.options import Options
from tinyforest.model.schema import CategoryModel, Model

FLOAT32_OVERFLOW = 2.0**128
DEFAULT_THRESHOLD = 0.6


@dataclass(frozen=True)
class ImportedForest:
    """A forest read from another library."""

    forest: Forest
    names: tuple[str, ...] | None  # None: columns are matched by position
    threshold: float | None  # the source library alarms above this score


def create_imported_model(imported: ImportedForest, options: Options) -> Model:
    """Wrap `imported` in a model with unbounded ranges. `options` may set names, input type and threshold."""
    column_count, names = imported.forest.feature_count, options.read_options.names or imported.names
    if names and not len(names) == len(set(names)) == column_count:
        raise TinyforestError(
            f"the forest takes {column_count} columns: give --names {column_count} different names"
        )
    columns = names or generate_names(column_count)
    schema = FeatureSchema.from_ranges(ValidRanges.unbounded(columns, options.input or "float"))
    category_model = CategoryModel(category=(), schema=schema, forest=imported.forest)
    saved_options = options.replace(names=(), kind=imported.forest.kind)
    model = Model(columns, (category_model,), saved_options, by_position=not names)
    if options.threshold is not None:
        return model.with_threshold(str(options.threshold))
    if imported.threshold is None:
        note = f"The source has no threshold, so it is {DEFAULT_THRESHOLD}: run select on a log to set one."
        model = model.replace(notes=(note,))
    threshold = DEFAULT_THRESHOLD if imported.threshold is None else min(max(imported.threshold, 0), 1)
    return model.with_threshold(f"{threshold:.9f}").replace(options=saved_options)


def build_forest(
    feature_count: int,
    normaliser: float,
    topology: TreeTopology,
    splits: Splits,
    sample_counts: Ints,
    remaining_lengths: Floats,
) -> Forest:
    """Assemble a forest from per-node arrays.

    `remaining_lengths` (nodes,) is the source's own c(`sample_counts`), since libraries define c differently.
    """
    path_lengths = topology.depth + remaining_lengths
    kind, box = "standard", None
    if not isinstance(splits, AxisSplits):
        kind, box = "extended", BoundingBox.from_hyperplanes(splits, topology.is_split, feature_count)
    leaf_scale = compute_leaf_scale(path_lengths.max())
    return Forest(
        kind, feature_count, normaliser, leaf_scale, topology, splits, path_lengths, sample_counts, box
    )


def convert_float32_thresholds(thresholds: Floats) -> Floats:
    """Return, per threshold, the minimum float64 that exceeds it after rounding to float32.

    Both source libraries round readings to float32 before they compare, which also moves integers above 2^24.
    """
    max_float32 = np.finfo(np.float32).max
    nearest = np.clip(thresholds, -max_float32, max_float32).astype(np.float32)
    with np.errstate(over="ignore"):
        below = np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
        above = np.nextafter(below, np.float32(np.inf))
    midpoint = np.clip(np.array([below, above], np.float64), -FLOAT32_OVERFLOW, FLOAT32_OVERFLOW).mean(axis=0)
    tie_rounds_down = below.view(np.int32) % 2 == 0
    return np.where(tie_rounds_down, np.nextafter(midpoint, np.inf), midpoint)
