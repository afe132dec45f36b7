"""The model hash: SHA-256 of an explicit MessagePack encoding. docs/model-file.md specifies it.

Exports embed the hash, so the encoding of an existing model must never change.
"""

import hashlib
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import msgspec
import numpy as np

from tinyforest.common.records import Record
from tinyforest.features.expression import Expression
from tinyforest.features.formula import Step
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.ranges import FeatureStatistics, ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.windowing import Windowing
from tinyforest.forest.forest import Forest, LeafSamples
from tinyforest.forest.splits import AxisSplits, BoundingBox, Float32HyperplaneSplits, HyperplaneSplits
from tinyforest.forest.topology import TreeTopology
from tinyforest.quantization.integer_model import IntegerModel

HASH_DIGITS = 16

# The fields that are always encoded, in order, as "key" or "key:attribute". The keys are frozen.
# Do not list a new field: it is encoded under its own name whenever it is not at its default.
_BASE_FIELDS: dict[type[Record], str] = {
    Forest: "kind n_features:feature_count normaliser steps:leaf_scale shape:topology splits "
    "length:path_length count:sample_count box kept:leaf_samples",
    TreeTopology: "sizes:node_counts is_split",
    AxisSplits: "feature threshold",
    HyperplaneSplits: "features weights offset",
    Float32HyperplaneSplits: "features weights offset",
    BoundingBox: "low high wide:wide_weights decay",
    LeafSamples: "pool members:indices",
    FeatureSchema: "guards:ranges front:pipeline",
    ValidRanges: "names type_name low high habits:statistics",
    FeatureStatistics: "usual:baseline_values ends:histogram_range weights:bin_weights",
    FeaturePipeline: "settings inputs:input_ranges expressions windowing",
    FeatureSettings: "window hop window_features expressions steady recording recording_rows",
    Expression: "name steps exponent obstacle:unsupported_reason",
    Step: "operation value shift",
    Windowing: "size:length statistic_names exponent:exponents low:offsets span:spans centre:centers",
}
_get_fields = cache(msgspec.structs.fields)


def compute_model_hash(
    forest: Forest, schema: FeatureSchema, threshold: int, added_fields: Mapping[str, Any]
) -> str:
    """The hash of one detector. `added_fields` holds its optional parts that are present, by field name."""
    encoded_schema = _encode_record(schema)
    identity = FeaturePipeline.identity(schema.ranges.names, schema.ranges.type_name)
    if encoded_schema["front"] == _encode_record(identity):
        encoded_schema["front"] = None
    content = [_encode_record(forest), encoded_schema, int(threshold)]
    if added_fields:
        content.append(_encode_value(added_fields))
    return hashlib.sha256(msgspec.msgpack.encode(content)).hexdigest()[:HASH_DIGITS]


def compute_pipeline_hash(integer_model: IntegerModel) -> int:
    """A 32-bit hash of how `integer_model` turns readings into the features that its C computes."""
    ranges, pipeline = integer_model.schema.ranges, integer_model.schema.pipeline
    # Where the recordings of a log start does not change the C.
    pipeline = pipeline.replace(settings=pipeline.settings.replace(recording=None, recording_rows=None))
    definition = (ranges.names, ranges.type_name) if pipeline.is_identity else pipeline
    parts: list[Any] = [definition, integer_model.computed_features]
    if integer_model.distance and integer_model.learning:  # a profile builds on the trained term too
        parts.append(integer_model.distance.replace(learning=integer_model.learning.replace(profile=None)))
    content = _encode_value(parts)
    return int.from_bytes(hashlib.sha256(msgspec.msgpack.encode(content)).digest()[:4])


def get_added_fields(record: Record, excluded: Collection[str]) -> dict[str, Any]:
    """The fields of `record` that are neither in `excluded` nor at their default, by name."""
    return {
        field.name: value
        for field in _get_fields(type(record))
        if field.name not in excluded and not _is_default(value := getattr(record, field.name), field)
    }


def _is_default(value: Any, field: msgspec.structs.FieldInfo) -> bool:
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return default is not msgspec.NODEFAULT and _encode_value(value) == _encode_value(default)


def _encode_record(record: Record) -> dict[str, Any]:
    tag = record.__struct_config__.tag
    encoded: dict[str, Any] = {} if tag is None else {"type": tag}
    field_types = {field.name: field.type for field in _get_fields(type(record))}
    attributes = []
    for item in _BASE_FIELDS.get(type(record), "").split():
        key, attribute = item.partition(":")[0], item.rpartition(":")[2]
        encoded[key] = _encode_value(getattr(record, attribute), field_types[attribute] is not float)
        attributes.append(attribute)
    if added_fields := get_added_fields(record, attributes):
        encoded["+"] = _encode_value(added_fields)  # nested, so that no name can collide with a frozen key
    return encoded


def _encode_value(value: Any, keep_integers: bool = False) -> Any:
    """Numbers become floats unless `keep_integers`, since a float field that holds 1 reloads as 1.0."""
    match value:
        case Record():
            return _encode_record(value)
        case np.ndarray() if value.ndim:
            return [value.shape, value.astype("<f8").tobytes()]
        case np.ndarray() | np.generic():
            return _encode_value(value.item(), keep_integers)
        case tuple() | list():
            return [_encode_value(item, keep_integers) for item in value]
        case Mapping():
            return {key: _encode_value(value[key]) for key in sorted(value)}
        case int() if not (keep_integers or isinstance(value, bool)):
            return float(value)
        case _:
            return value
