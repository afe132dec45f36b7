"""The input and the output of a tree selector."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.codegen.budget import Budget
from tinyforest.codegen.cost import Cost
from tinyforest.common.arrays import Bools, Floats, Ints, Rows
from tinyforest.data.batch import FAULT, NORMAL
from tinyforest.data.sample import Sample
from tinyforest.distance.profile import LearningSettings
from tinyforest.distance.term import OUT_OF_RANGE_SCORE, DistanceTerm
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import VALUES_PER_CHUNK, Forest
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.inference.native.scoring import compute_tree_values
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel
from tinyforest.quantization.quantize import limit_pool_to_budget, quantize_forest

REFERENCE_TREE_COUNT = 200
GAIN_TOLERANCE_DECIBELS = 0.2  # 2% in amplitude: about the drift of a sensor's gain with temperature


@dataclass(frozen=True)
class SelectionContext:
    sample: Sample  # features, in the number type of `schema`
    schema: FeatureSchema  # its ranges reach about one span beyond the training range
    requested_settings: ForestSettings
    budget: Budget
    given_forest: Forest | None = None  # a saved or imported forest to select from, instead of growing one
    contamination: float | None = None  # the fraction of the unlabelled rows that are faults
    uses_distance_term: bool = False  # whether the default selector may fit one
    distance: DistanceTerm | None = None  # the term that the trees join
    learning: LearningSettings | None = None  # a placeholder, so that every term is costed with the learner
    prototypes_per_row: float | None = None  # in a fold, the final detector's, so that both overfit alike

    @cached_property
    def forest_settings(self) -> ForestSettings:
        """`requested_settings`, with the pool of stored rows limited to the flash budget."""
        return limit_pool_to_budget(self.requested_settings, self.sample.values.shape[1], self.budget.flash)

    @property
    def has_budget(self) -> bool:
        return any(limit is not None for limit in (self.budget.flash, self.budget.ram, self.budget.cycles))

    @property
    def has_both_labels(self) -> bool:
        return FAULT in self.sample.labels and NORMAL in self.sample.labels

    @property
    def requests_trees(self) -> bool:
        """Whether the user gave a forest, or an option that only applies to one."""
        return bool(self.given_forest) or self.requested_settings.replace(seed=0) != ForestSettings()

    @property
    def tolerances(self) -> Floats:
        """Per feature, the largest change that is never a reason to alarm."""
        ranges, windowing = self.schema.ranges, self.schema.pipeline.windowing
        tolerances = np.zeros(len(ranges.names)) if ranges.tolerance is None else ranges.tolerance
        return (
            np.maximum(tolerances, GAIN_TOLERANCE_DECIBELS * windowing.decibel_steps)
            if windowing
            else tolerances
        )

    @property
    def source_features(self) -> Ints:
        """Per feature, the index of the feature that it smooths, or else its own."""
        return self.schema.pipeline.source_features

    @property
    def stuck_features(self) -> Ints:
        """The features that only detect a stuck sensor. Their range check stays as it is."""
        if not (windowing := self.schema.pipeline.windowing):
            return np.zeros(0, np.int64)
        return np.flatnonzero(windowing.max_repeats)

    @cached_property
    def model_schema(self) -> FeatureSchema:
        """The detector's schema. With a distance term, only the values that it cannot code are invalid."""
        if not self.distance:
            return self.schema
        ranges, number_type = self.schema.ranges, self.schema.ranges.number_type
        keys = np.array(self.distance.coding.get_scale_keys(number_type))
        bounds = number_type.from_keys(keys).astype(np.float64)
        if number_type.name != "float":  # the setters saturate to these
            bounds = bounds.clip(number_type.min_value + 1, number_type.max_value - 1)
        stuck = self.stuck_features
        bounds[:, stuck] = ranges.low[stuck], ranges.high[stuck]
        scale_ranges = ranges.replace(low=bounds[0], high=bounds[1])
        return self.schema.replace(ranges=scale_ranges.with_sensor_range(ranges.sensor_range))

    @property
    def score_limit(self) -> int:
        """The lowest raw score of a row that is out of range."""
        return OUT_OF_RANGE_SCORE if self.distance else INVALID_SCORE

    def with_distance(self, distance: DistanceTerm) -> Self:
        return replace(self, distance=distance.replace(learning=self.learning))

    @cached_property
    def valid_mask(self) -> Bools:
        """The rows that pass the range check; all rows if only faults pass it."""
        is_valid = np.count_nonzero(self.schema.ranges.find_violations(self.sample.values), axis=1) == 0
        return is_valid if (is_valid & (self.sample.labels != FAULT)).any() else np.ones_like(is_valid)

    @cached_property
    def inlier_rows(self) -> Rows:
        """The valid rows that are not labelled as faults."""
        return self.sample.values[self.valid_mask & (self.sample.labels != FAULT)]

    def quantize_forest(self, forest: Forest) -> IntegerModel:
        return quantize_forest(forest, self.model_schema, distance=self.distance)

    def estimate_cost(self, forest: Forest) -> Cost:
        return self.budget.estimate_cost(self.quantize_forest(forest))

    def fits_budget(self, forest: Forest) -> bool:
        return not self.has_budget or self.budget.fits(self.quantize_forest(forest))

    def count_fitting_trees(self, forest: Forest) -> int:
        """Return the length of the longest prefix of `forest` that fits the budget, at least 1."""
        if self.fits_budget(forest):
            return forest.tree_count
        counts = range(2, forest.tree_count)
        return 1 + bisect_left(
            counts, True, key=lambda count: not self.fits_budget(take_prefix(forest, count))
        )

    def build_unsupervised_forest(self) -> Forest:
        """Return `given_forest`, or grow a forest on the uniform sample, ignoring labels."""
        if self.given_forest:
            return self.given_forest
        rows = self.sample.values[self.sample.uniform_mask]
        return self.quantize_forest(grow_forest(rows, self.forest_settings)).snap_thresholds(rows)

    def build_reference_model(self) -> IntegerModel:
        """Return the unsupervised model that boosting distils. It has no range check and no budget."""
        settings, ranges = self.requested_settings.replace(trees=REFERENCE_TREE_COUNT), self.schema.ranges
        forest = self.given_forest or grow_forest(self.sample.values[self.sample.uniform_mask], settings)
        unbounded = ValidRanges.unbounded(ranges.names, ranges.type_name)
        return quantize_forest(forest, FeatureSchema.from_ranges(unbounded))

    def take_rows(self, indices: Ints) -> Self:
        """Return this context with only the sample rows at `indices`."""
        sample, settings = self.sample, self.requested_settings
        subset = sample.take(indices)
        row_count, total_count = int(subset.uniform_mask.sum()), int(sample.uniform_mask.sum())
        if settings.stores_samples:  # stored rows score very low, so both forests store the same fraction
            full = self.forest_settings
            sizes = full.get_samples_per_tree(total_count), full.get_pool_size(total_count)
            samples, pool = (max(2, size * row_count // total_count) for size in sizes)
            settings = settings.replace(samples=samples, pool=pool)
        elif isinstance(settings.samples, int):
            settings = settings.replace(samples=min(settings.samples, max(2, row_count)))
        return replace(self, sample=subset, requested_settings=settings)


@dataclass(frozen=True)
class Selection:
    context: SelectionContext  # with the distance term, if the selector fitted one
    forest: Forest
    # The selected trees, followed by those that a larger budget would add. Only the report's curves use it.
    get_extended_forest: Callable[[], Forest]

    @cached_property
    def integer_model(self) -> IntegerModel:
        return self.context.quantize_forest(self.forest)


type Selector = Callable[[SelectionContext], Selection]


def take_prefix(forest: Forest, tree_count: int) -> Forest:
    """Return the first `tree_count` trees of `forest`."""
    return forest if tree_count == forest.tree_count else forest.take_trees(np.arange(tree_count))


def compute_compact_tree_values(integer_model: IntegerModel, rows: Rows) -> Rows:
    """Return the integer path lengths of `rows` as int16 (trees, rows), computed in chunks."""
    chunks = np.array_split(rows, 1 + len(rows) * integer_model.forest.tree_count // VALUES_PER_CHUNK)
    return np.hstack([compute_tree_values(integer_model, chunk).astype(np.int16) for chunk in chunks])
