"""The floating-point forest that the Python API shows, also for a detector that has no trees."""

from tinyforest.common.errors import TinyforestError
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import Forest
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.model.schema import CategoryModel
from tinyforest.quantization.quantize import quantize_forest


def get_or_grow_forest(entry: CategoryModel, settings: ForestSettings) -> Forest:
    """Return the trees of `entry` or, if it has none, those that `--select none` grows with `settings`."""
    if entry.tree_count:
        return entry.forest
    if not entry.reservoir:
        raise TinyforestError(
            "this detector has no trees, and no training rows to grow them from: "
            'load the model that train saved, or train with select="none"'
        )
    sample, pipeline = entry.reservoir.to_sample(), entry.schema.pipeline
    schema = FeatureSchema(pipeline.fit_feature_ranges(sample.extrema), pipeline)
    rows = schema.ranges.number_type.cast(sample.values[sample.uniform_mask])
    return quantize_forest(grow_forest(rows, settings), schema).snap_thresholds(rows)
