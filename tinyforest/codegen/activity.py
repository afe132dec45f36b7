"""The comparisons of --active, as the generated C makes them: on integers only."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from tinyforest.codegen.layouts.range_table import RangeTable
from tinyforest.common.arrays import NUMBER_TYPES, Ints, NumberType
from tinyforest.features.activity import Activity, Comparison, Condition
from tinyforest.quantization.axis import keys_to_ordered_bits


@dataclass(frozen=True)
class ComparisonEntry:
    """A test of the column or feature at `index`, or of the expression that starts at the step `index`."""

    index: int
    is_expression: bool
    operator: str
    threshold: float
    first_equal: int  # the lowest integer that is at or above the threshold
    first_above: int


@dataclass(frozen=True)
class ActivityLayout:
    activity: Activity
    window_condition: Condition  # on the integer features
    feature_indices: Ints  # of the features that the C computes
    first_step: int  # the index of the first condition's expression in the table of steps

    @cached_property
    def range_table(self) -> RangeTable:
        return RangeTable(self.activity.input_ranges)

    @property
    def checks_ranges(self) -> bool:
        return bool(self.activity.row_condition)

    @property
    def table_bytes(self) -> int:
        return self.range_table.table_bytes if self.checks_ranges else 0

    @property
    def row_clauses(self) -> list[list[ComparisonEntry]]:
        lengths = (len(expression.steps) + 1 for expression in self.activity.expressions)
        step_indices = accumulate(lengths, initial=self.first_step)
        number_type = self.activity.input_ranges.number_type
        return [
            [
                ComparisonEntry(next(step_indices), True, each.operator, 0, 0, 1)
                if each.expression
                else _encode_comparison(each, each.index, number_type)
                for each in clause
            ]
            for clause in self.activity.row_condition
        ]

    @property
    def window_clauses(self) -> list[list[ComparisonEntry]]:
        indices = self.feature_indices.tolist()
        return [
            [_encode_comparison(each, indices.index(each.index), NUMBER_TYPES["int16"]) for each in clause]
            for clause in self.window_condition
        ]

    @property
    def helpers(self) -> frozenset[str]:
        """The float helpers of c/library.c.j2 that the conditions call."""
        if not self.checks_ranges:
            return frozenset()
        reads_columns = not all(each.is_expression for clause in self.row_clauses for each in clause)
        reads_floats = reads_columns and self.activity.input_ranges.type_name == "float"
        return self.range_table.helpers | ({"get_ordered_bits"} if reads_floats else set())


def _encode_comparison(comparison: Comparison, index: int, number_type: NumberType) -> ComparisonEntry:
    """No valid value is an integer type's limit, so bounds are clipped to avoid a compiler warning."""
    threshold = np.clip(
        comparison.round_threshold(number_type.name), number_type.min_value, number_type.max_value
    )
    keys = number_type.ceil_to_keys(np.array([threshold, np.nextafter(threshold, np.inf)]))
    if number_type.name != "float":
        keys = keys.clip(int(number_type.min_value) + 1, int(number_type.max_value))
    first_equal, first_above = keys_to_ordered_bits(number_type, keys).tolist()
    return ComparisonEntry(index, False, comparison.operator, comparison.threshold, first_equal, first_above)
