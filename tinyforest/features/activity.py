"""The pipeline stage of --active: which rows and windows are idle.

A row is idle only if its readings are usable and the condition is known to be false. In every other case it
is checked and scored as usual, so that a broken sensor cannot pass for a stopped machine.
"""

import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import numpy as np

from tinyforest.common.arrays import NUMBER_TYPES, Bools, Floats, Rows, TypeName
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require
from tinyforest.data.names import format_names
from tinyforest.features.condition import MAX_COMPARISONS, Clauses, get_column
from tinyforest.features.expression import NO_FAILURE, Expression, plan_expression
from tinyforest.features.formula import Formula
from tinyforest.features.ranges import ValidRanges

IDLE_SCORE = 0  # with --active, every other score is at least 1
EXPRESSION_NAME = "--active"
# Idle readings lie outside the training range, so an expression is scaled for these multiples of the
# largest valid reading, of either sign: the first that leaves it accurate.
HEADROOM_FACTORS = (64, 8, 1)
MAX_FLOAT_READING = 2.0**127  # a bound that the range check stores in 16 bits
FEATURE_VALUES = range(-32767, 32767)
OPERATORS: dict[str, Callable[[Rows, float], Bools]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}


class Comparison(Record, frozen=True):
    """The column at `index` against `threshold`, or `expression` against 0, which is true if undefined."""

    operator: str
    threshold: float = 0.0
    index: int = 0
    expression: Expression | None = None
    feature: str = ""  # a window feature's name, which stands for `index` until the features are known

    def __post_init__(self) -> None:
        require(self.operator in OPERATORS, f"the comparison operator {self.operator!r} is unknown")
        require(np.isfinite(self.threshold), "a comparison's threshold must be finite")
        require(not (self.expression and self.threshold), "an expression must be compared with 0")

    def evaluate(self, rows: Rows, type_name: TypeName) -> Bools:
        """The result for each of `rows` (rows x columns), whose values have the type `type_name`."""
        if not self.expression:
            return OPERATORS[self.operator](
                rows[:, self.index].astype(np.float64), self.round_threshold(type_name)
            )
        values, failed_steps = self.expression.evaluate(rows)
        return OPERATORS[self.operator](values, 0) | (failed_steps != NO_FAILURE)

    def round_threshold(self, type_name: TypeName) -> float:
        """A float threshold is rounded like a reading, so that a logged 0.1 equals a typed 0.1."""
        is_float = type_name == "float"
        return float(NUMBER_TYPES["float"].cast(np.array(self.threshold))) if is_float else self.threshold

    def resolve_feature(self, names: Sequence[str], to_physical: Callable[[int, float], float]) -> Self:
        """This comparison on the integers of the features `names`, in the units of `to_physical`."""
        if self.feature not in names:
            choices = [name for name in names if name.partition(".")[0] == self.feature.partition(".")[0]]
            raise TinyforestError(
                f"--active: there is no feature {self.feature!r}: add it with --window-features, "
                f"or use {format_names(choices)}"
            )
        index = names.index(self.feature)
        value = FEATURE_VALUES.start + bisect_left(
            FEATURE_VALUES, self.threshold, key=partial(to_physical, index)
        )
        is_exact = to_physical(index, value) == self.threshold
        return type(self)(self.operator, value if is_exact else value - 0.5, index)


type Condition = tuple[tuple[Comparison, ...], ...]  # true if all comparisons of any one clause are


class Activity(Record, frozen=True):
    """An empty condition is always true."""

    input_ranges: ValidRanges  # the readings that can be idle; the expressions are scaled for these
    row_condition: Condition  # on the readings. A window is idle if any of its rows is
    window_condition: Condition  # on window features, by name and in their physical units

    def __post_init__(self) -> None:
        comparisons = list_comparisons(self.row_condition)
        require(
            len(comparisons + list_comparisons(self.window_condition)) <= MAX_COMPARISONS,
            "too many comparisons",
        )
        require(all(self.row_condition + self.window_condition), "a clause has no comparison")
        require(
            all(each.index in range(len(self.input_ranges.names)) for each in comparisons),
            "a column index is out of range",
        )
        require(
            not any(each.expression for each in list_comparisons(self.window_condition)),
            "a window condition has an expression",
        )
        for expression in self.expressions:
            expression.check_overflow(self.input_ranges)

    @property
    def expressions(self) -> list[Expression]:
        return [each.expression for each in list_comparisons(self.row_condition) if each.expression]

    @property
    def feature_names(self) -> list[str]:
        """The window features that the condition reads."""
        return [comparison.feature for comparison in list_comparisons(self.window_condition)]

    def find_idle_rows(self, readings: Rows) -> Bools:
        """Which of `readings` (rows x inputs, cast to the input type) are idle."""
        ranges = self.input_ranges
        violations = ranges.find_violations(readings)
        rows = np.where(violations, ranges.low, readings) if self.expressions else readings
        return ~violations.any(axis=1) & ~evaluate_condition(self.row_condition, rows, ranges.type_name)


def list_comparisons(condition: Condition) -> list[Comparison]:
    return [comparison for clause in condition for comparison in clause]


def evaluate_condition(condition: Condition, rows: Rows, type_name: TypeName) -> Bools:
    """Whether `condition` holds for each of `rows` (rows x columns) of the type `type_name`."""
    result = np.full(len(rows), not condition)
    with np.errstate(invalid="ignore"):  # signaling NaNs
        for clause in condition:
            result |= np.all([comparison.evaluate(rows, type_name) for comparison in clause], axis=0)
    return result


def build_row_condition(clauses: Clauses, create_expression: Callable[[Formula], Expression]) -> Condition:
    """The comparisons of readings in `clauses`. `create_expression` scales each compound formula."""

    def build_comparison(formula: Formula, symbol: str, threshold: float) -> Comparison:
        if (column := get_column(formula)) is not None:
            return Comparison(symbol, threshold, column)
        return Comparison(symbol, expression=create_expression(formula))

    built = (
        tuple(
            build_comparison(operand, symbol, threshold)
            for operand, symbol, threshold in clause
            if not isinstance(operand, str)
        )
        for clause in clauses
    )
    return tuple(filter(None, built))


def plan_activity(clauses: Clauses, ranges: ValidRanges, rows: Rows) -> Activity:
    """Scale the comparisons in `clauses`, from the `ranges` and a sample of `rows` of the running machine."""
    formulas = [each.operand for clause in clauses for each in clause if not isinstance(each.operand, str)]
    columns = [
        column
        for formula in formulas
        if get_column(formula) is None
        for column in create_float_expression(formula).input_columns
    ]
    window_condition = tuple(
        filter(
            None,
            (
                tuple(
                    Comparison(symbol, threshold, feature=name)
                    for name, symbol, threshold in clause
                    if isinstance(name, str)
                )
                for clause in clauses
            ),
        )
    )
    for factor in HEADROOM_FACTORS:
        limits = np.full(len(ranges.names), MAX_FLOAT_READING)
        magnitudes = np.maximum(-ranges.low, ranges.high)[columns]
        limits[columns] = np.ldexp(float(factor), np.frexp(magnitudes)[1]).clip(max=MAX_FLOAT_READING)
        idle_ranges = _create_idle_ranges(ranges, limits)
        plan = partial(plan_expression, EXPRESSION_NAME, input_ranges=idle_ranges, rows=rows)
        activity = Activity(idle_ranges, build_row_condition(clauses, plan), window_condition)
        if not any(expression.unsupported_reason for expression in activity.expressions):
            break
    return activity


def create_float_expression(formula: Formula) -> Expression:
    """`formula` in floating point, for the first pass over a log, which precedes the choice of scales."""
    return Expression(EXPRESSION_NAME, formula, 0, "it has no scales")


def _create_idle_ranges(ranges: ValidRanges, limits: Floats) -> ValidRanges:
    """The readings up to `limits` in magnitude that are within the type and the sensor range of `ranges`."""
    idle_ranges = ValidRanges.from_bounds(ranges.names, -limits, limits, ranges.type_name)
    return idle_ranges.with_sensor_range(ranges.sensor_range)
