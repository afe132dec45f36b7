"""The registry of integer models, by forest kind."""

from tinyforest.distance.term import DistanceTerm
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import Forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.quantization.axis import AxisIntegerModel
from tinyforest.quantization.hyperplane import HyperplaneIntegerModel
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel
from tinyforest.quantization.pairwise import PairwiseIntegerModel, choose_pool_size

INTEGER_MODEL_TYPES: dict[str, type[IntegerModel]] = {
    "standard": AxisIntegerModel,
    "extended": HyperplaneIntegerModel,
    "pairwise": PairwiseIntegerModel,
}


def quantize_forest(
    forest: Forest,
    schema: FeatureSchema,
    threshold: int = INVALID_SCORE - 1,
    distance: DistanceTerm | None = None,
) -> IntegerModel:
    """Return the integer model of `forest`. By default only invalid rows exceed the raw `threshold`."""
    return INTEGER_MODEL_TYPES[forest.kind](forest, schema, threshold, distance)


def limit_pool_to_budget(settings: ForestSettings, feature_count: int, flash: int | None) -> ForestSettings:
    """Return `settings` with the default pool, which alone could exceed `flash` bytes, reduced to fit."""
    if flash is None or not settings.stores_samples or settings.pool is not None:
        return settings
    return settings.replace(pool=choose_pool_size(feature_count, flash))
