"""Limits on flash, RAM and cycles, and a model's cost against them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tinyforest.codegen.cost import Cost, Usage, compute_cost, compute_marginal_cost
from tinyforest.codegen.fragments import count_increments, count_layout, count_pipeline
from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.layouts.base import MAX_ARRAY_BYTES, Layout
from tinyforest.codegen.layouts.loadable import LOADABLE_LAYOUT, LoadableLayout
from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.boards import CORES
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require
from tinyforest.features.schema import FeatureSchema
from tinyforest.quantization.integer_model import IntegerModel

LAYOUTS = ("size", "speed", LOADABLE_LAYOUT)
UNAVAILABLE_COST = 1e6  # of a feature that the loading firmware does not compute
TYPICAL_NODE_COUNT = 600  # linear costs are taken at about the size of a model for a small board


@dataclass(frozen=True)
class LinearCost:
    """An additive approximation. For cycles, a tree costs `per_tree` plus the nodes of its slowest path."""

    base: float
    per_tree: float
    per_node: Floats  # (node_count,); 0 at a leaf
    per_feature: Floats  # (feature_count,); charged when a tree first reads the feature


class LinearCosts(NamedTuple):
    flash: LinearCost
    ram: LinearCost
    cycles: LinearCost


class Budget(Record, frozen=True, eq=True):
    core: str | None = None  # None: the model must fit on every measured core
    optimize: str = "size"
    flash: int | None = None  # bytes
    ram: int | None = None  # bytes
    cycles: int | None = None

    def __post_init__(self) -> None:
        require(self.core is None or self.core in CORES, f"there is no core {self.core!r}")
        require(self.optimize in LAYOUTS, f"there is no layout {self.optimize!r}")

    def estimate_cost(self, integer_model: IntegerModel) -> Cost:
        """Upper bounds for `integer_model` on this core and layout. They do not depend on its threshold."""
        return compute_cost(count_layout(create_layout(integer_model, self.optimize)), self.core)

    def fits(self, integer_model: IntegerModel) -> bool:
        """Whether `integer_model` is within every limit, and the core's compiler accepts its arrays."""
        layout = create_layout(integer_model, self.optimize)
        cost = compute_cost(count_layout(layout), self.core)
        pairs = ((cost.flash, self.flash), (cost.ram, self.ram), (cost.cycles, self.cycles))
        return all(limit is None or amount <= limit for amount, limit in pairs) and self._arrays_fit(layout)

    def check_array_sizes(self, integer_model: IntegerModel) -> None:
        """Raise TinyforestError if an array of `integer_model` is too large for the core's compiler."""
        if isinstance(layout := create_layout(integer_model, self.optimize), LoadableLayout):
            layout.require_loadable()
        elif not self._arrays_fit(layout):
            raise TinyforestError(
                f"one tree or table takes {layout.max_array_bytes:,} B, over the 32 KB limit of an AVR "
                "array: train with fewer --samples or columns, or for another board"
            )

    def _arrays_fit(self, layout: Layout) -> bool:
        if isinstance(layout, LoadableLayout):
            return layout.is_loadable
        is_avr = self.core is not None and CORES[self.core].family == "avr"
        return not is_avr or layout.max_array_bytes <= MAX_ARRAY_BYTES

    def estimate_linear_costs(
        self, integer_model: IntegerModel, used_features: Ints | None = None
    ) -> LinearCosts:
        """Approximate costs for ranking the trees of `integer_model`; only `estimate_cost` is a bound.

        `used_features` are the indices already paid for: features that share their code cost less.
        """
        forest, schema = integer_model.forest, integer_model.schema
        tree_count = 1 + int(np.searchsorted(forest.topology.node_counts.cumsum()[:-1], TYPICAL_NODE_COUNT))
        typical = replace(integer_model, forest=forest.take_trees(np.arange(tree_count)))
        layout, typical_features = create_layout(typical, self.optimize), typical.forest.used_features
        per_split, per_tree, per_feature = map(self._compute_cost_vector, count_increments(layout))

        trees, total = layout.trees, compute_cost(count_layout(layout), self.core)
        base = np.array([total.flash, total.ram, total.cycles]) - self._compute_pipeline_cost(
            schema, typical_features
        )
        base -= per_split * [trees.split_count, trees.split_count, trees.max_comparison_count]
        base -= per_tree * trees.tree_count + per_feature * len(typical_features)

        paid_features = typical_features[:0] if used_features is None else used_features
        base += self._compute_pipeline_cost(schema, paid_features)
        features = per_feature + self._compute_feature_costs(schema, paid_features)
        is_split = forest.topology.is_split
        return LinearCosts(
            *(LinearCost(base[i], per_tree[i], per_split[i] * is_split, features[:, i]) for i in range(3))
        )

    def _compute_cost_vector(self, usage: Usage) -> Floats:
        return np.array(compute_marginal_cost(usage, self.core))

    def _compute_pipeline_cost(self, schema: FeatureSchema, used_features: Ints) -> Floats:
        usage = Usage()
        count_pipeline(usage, schema.pipeline, schema.get_computed_features(used_features))
        return self._compute_cost_vector(usage)

    def _compute_feature_costs(self, schema: FeatureSchema, used_features: Ints) -> Floats:
        """What computing each further feature adds to the pipeline's cost: (feature_count, 3)."""
        costs, signals = np.zeros((len(schema.ranges.names), 3)), schema.pipeline.feature_signals
        computed = schema.get_computed_features(used_features)
        candidates = np.setdiff1d(np.arange(len(costs)), computed)
        if schema.capacity:
            costs[candidates] = UNAVAILABLE_COST
            return costs
        # The cost depends only on a feature's statistic, and on whether its signal already has state.
        statistic_count = len(costs) // len(schema.pipeline.signal_names)
        keys = 2 * (candidates % statistic_count) + np.isin(signals[candidates], signals[computed])
        _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
        totals = [
            self._compute_pipeline_cost(schema, np.append(used_features, feature))
            for feature in candidates[first_indices]
        ]
        increments = np.reshape(totals, (-1, 3)) - self._compute_pipeline_cost(schema, used_features)
        costs[candidates] = increments[groups].clip(0)
        return costs
