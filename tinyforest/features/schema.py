"""The features that a forest reads, and the pipeline that computes them."""

from typing import Self

import numpy as np

from tinyforest.common.arrays import Ints, TypeName
from tinyforest.common.capacity import Capacity
from tinyforest.common.records import Record, require
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.ranges import ValidRanges


class FeatureSchema(Record, frozen=True):
    ranges: ValidRanges  # the names, type and valid ranges of the features
    pipeline: FeaturePipeline
    capacity: Capacity | None = None  # of the firmware that the detector was trained to be loaded into

    def __post_init__(self) -> None:
        outputs = (self.pipeline.feature_names, self.pipeline.feature_type_name)
        require(outputs == (self.ranges.names, self.ranges.type_name), "the ranges do not match the features")
        require(
            not self.capacity or max(self.capacity.features) < len(self.ranges.names),
            "a feature index of the capacity is out of range",
        )

    @classmethod
    def from_ranges(cls, ranges: ValidRanges) -> Self:
        """The schema of plain rows, whose input columns `ranges` are the features."""
        return cls(ranges, FeaturePipeline.identity(ranges.names, ranges.type_name))

    @classmethod
    def unbounded(cls, pipeline: FeaturePipeline) -> Self:
        """The schema of `pipeline` before the ranges of its features are known."""
        return cls(ValidRanges.unbounded(pipeline.feature_names, pipeline.feature_type_name), pipeline)

    @property
    def input_ranges(self) -> ValidRanges:
        """The columns that the generated C takes, with the ranges that it checks."""
        return self.ranges if self.pipeline.is_identity else self.pipeline.input_ranges

    @property
    def is_stateful(self) -> bool:
        return self.pipeline.is_stateful

    def get_computed_features(self, used_features: Ints) -> Ints:
        """The sorted indices, at least one, that the C computes and checks if trees read `used_features`."""
        if self.capacity:
            return np.union1d(used_features, self.capacity.features).astype(np.int64)
        features = np.union1d(used_features, self.pipeline.get_monitored_features(self.ranges))
        return features.astype(np.int64) if len(features) else np.zeros(1, np.int64)

    def describe_violation(self, feature: int, value: float) -> str:
        """A message, in the readings' units, that says why `value` is invalid for the index `feature`."""
        ranges, windowing, suffix = self.ranges, self.pipeline.windowing, ""
        if not self.pipeline.quantizer:
            return ranges.describe_violation(feature, value)
        if windowing:
            suffix = " (stuck?)" if windowing.max_repeats[feature] else windowing.get_unit(feature)
        actual, low, high = self.pipeline.to_physical(feature, np.append(value, ranges.bounds[:, feature]))
        return f"{ranges.names[feature]} is {actual:.5g}{suffix}: outside {low:.5g} to {high:.5g}"

    def with_input_type(self, type_name: TypeName) -> Self:
        """The schema for readings of `type_name`."""
        pipeline = self.pipeline.with_input_type(type_name)
        return self.replace(ranges=self.ranges.with_type(pipeline.feature_type_name), pipeline=pipeline)
