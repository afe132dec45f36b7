"""A derived column: its evaluation, and the range analysis that gives each step a fixed-point scale."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require
from tinyforest.features.fixed_point import (
    EXPONENTS,
    MAX_SHIFT,
    MAX_VALUE,
    choose_exponent,
    scale_to_integers,
)
from tinyforest.features.formula import COLUMN, MAX_STEPS, NUMBER, Formula, Step
from tinyforest.features.operations import OPERATIONS
from tinyforest.features.ranges import ValidRanges

NO_FAILURE = -1  # instead of the index of the step at which a row failed
QUOTIENT_HEADROOM = 64  # times the largest quotient in training, where a divisor can reach zero
ERROR_TOLERANCE = 0.01  # of the spread of the floating-point values
MAX_INACCURATE_FRACTION = 0.002  # of the sample's rows


class Expression(Record, frozen=True):
    """Evaluated in fixed point, or in floating point and on the host only if it has `unsupported_reason`."""

    name: str
    steps: Formula
    exponent: int = 0  # the fixed-point result is in units of 2^exponent
    unsupported_reason: str = ""

    def __post_init__(self) -> None:
        is_known = all(step.operation in (COLUMN, NUMBER, *OPERATIONS) for step in self.steps)
        require(is_known and len(self.steps) <= 2 * MAX_STEPS, "an expression has unknown or too many steps")
        require(self.exponent in EXPONENTS, f"an expression's exponent {self.exponent} is out of range")
        _execute_steps(self.steps, lambda step, operands: None)

    @property
    def input_columns(self) -> list[int]:
        return sorted({int(step.value) for step in self.steps if step.operation != NUMBER and not step.arity})

    def check_overflow(self, input_ranges: ValidRanges) -> None:
        """Prove by range analysis that no reading within `input_ranges` overflows, or raise ValueError."""
        column_indices = range(len(input_ranges.names))
        require(
            all(column in column_indices for column in self.input_columns), "a column index is out of range"
        )
        message = f"expression {self.name!r} can overflow"

        def propagate_bounds(step: Step, operands: list[Ints]) -> Ints:
            # A sum may use the 31st bit, if the next operation on it is "coarsen".
            max_operand = max((abs(bounds).max() for bounds in operands), default=0)
            require(max_operand <= MAX_VALUE or step.operation == "coarsen", message)
            bounds = _compute_step_bounds(step, operands, input_ranges)
            require(abs(bounds).max() <= 2 * MAX_VALUE, message)
            return bounds

        if not self.unsupported_reason:
            require(abs(_execute_steps(self.steps, propagate_bounds)).max() <= MAX_VALUE, message)

    def evaluate(self, rows: Rows) -> tuple[Floats, Ints]:
        """Each row's value, and the index of its first failed step (the value is then 0) or NO_FAILURE.

        `rows` is rows x input columns, within the valid ranges.
        """
        failed_steps, step_indices = np.full(len(rows), NO_FAILURE), count()
        compute_step = _compute_float_step if self.unsupported_reason else _compute_fixed_step

        def evaluate_step(step: Step, operands: list[Rows]) -> Rows:
            values, is_defined = compute_step(step, operands, rows)
            failed_steps[(failed_steps == NO_FAILURE) & ~is_defined] = next(step_indices)
            return np.where(is_defined, values, 0)

        with np.errstate(all="ignore"):
            values = np.ldexp(_execute_steps(self.steps, evaluate_step), self.exponent)
        return np.where(failed_steps == NO_FAILURE, values, 0.0), failed_steps

    def describe_failure(self, step_index: int) -> str:
        """A message that says why the step at `step_index` had no value."""
        return f"{self.name} is undefined: {OPERATIONS[self.steps[step_index].operation].domain_error}"


def plan_expression(name: str, formula: Formula, input_ranges: ValidRanges, rows: Rows) -> Expression:
    """`formula` in fixed point if that is accurate on `rows`, and otherwise in floating point.

    `rows` is a sample of readings (rows x input columns) within `input_ranges`.
    """
    float_expression = Expression(name, formula, 0, "its values span too wide a range for fixed point")
    expected, failed_steps = float_expression.evaluate(rows)
    if not (is_defined := failed_steps == NO_FAILURE).any():
        failure = float_expression.describe_failure(failed_steps[0])
        raise TinyforestError(f"in every row, {failure}; correct that --feature")
    for step in formula:
        if step.operation in OPERATIONS and not OPERATIONS[step.operation].compute_fixed:
            return float_expression.replace(unsupported_reason=f"the board has no {step.operation}()")
    rows, expected = rows[is_defined], expected[is_defined]
    try:
        with np.errstate(all="ignore"):
            result = _execute_steps(formula, _ScalePlanner(input_ranges, rows).plan_step)
        fixed_expression = Expression(name, result.steps, result.exponent)
        fixed_expression.check_overflow(input_ranges)
    except ValueError:  # a scale is beyond the exponents of a float
        return float_expression
    return fixed_expression if _is_accurate(fixed_expression, rows, expected) else float_expression


def _is_accurate(expression: Expression, rows: Rows, expected: Floats) -> bool:
    values, failed_steps = expression.evaluate(rows)
    low, high = np.quantile(expected, [0.01, 0.99])
    tolerance = ERROR_TOLERANCE * (high - low) + 1e-5 * abs(expected) if high > low else np.inf
    is_inaccurate = (failed_steps != NO_FAILURE) | (abs(values - expected) > tolerance)
    return bool(is_inaccurate.mean() <= MAX_INACCURATE_FRACTION)


def _execute_steps[Value](steps: Formula, execute_step: Callable[[Step, list[Value]], Value]) -> Value:
    """Run the stack machine on values of any type."""
    stack: list[Value] = []
    for step in steps:
        start = len(stack) - step.arity
        require(start >= 0, "a step of an expression lacks an operand")
        stack[start:] = [execute_step(step, stack[start:])]
    require(len(stack) == 1, "an expression must leave one value on the stack")
    return stack[0]


def _load_operand(step: Step, rows: Rows) -> Floats:
    """For a step of arity 0: its number or its column's reading, for each row."""
    if step.operation == NUMBER:
        return np.full(len(rows), step.value)
    return rows[:, int(step.value)].astype(np.float64)


def _compute_float_step(step: Step, operands: list[Rows], rows: Rows) -> tuple[Floats, Bools]:
    """The step's values in floating point, and which of them are defined."""
    operands = operands or [_load_operand(step, rows)]
    values = (
        OPERATIONS[step.operation].compute_float(*operands) if step.operation in OPERATIONS else operands[0]
    )
    return values, np.isfinite(values)


def _compute_fixed_step(step: Step, operands: list[Rows], rows: Rows) -> tuple[Ints, Bools]:
    """The step's values in fixed point, and which of them are defined."""
    operands = operands or [_load_operand(step, rows)]
    if step.operation not in OPERATIONS:
        require(abs(step.shift) < 128, f"an expression's shift {step.shift} is out of range")
        limit = 2.0 ** (32 - step.shift)
        return scale_to_integers(operands[0].clip(-limit, limit), step.shift), np.array(True)
    operation = OPERATIONS[step.operation]
    if not operation.compute_fixed or step.shift not in operation.shifts:
        raise ValueError(f"a fixed-point expression cannot have {step.operation} with shift {step.shift}")
    values = operation.compute_fixed(step.shift, *operands)
    if not operation.is_defined:
        return values, np.array(True)
    return values.clip(-MAX_VALUE, MAX_VALUE), (abs(values) <= MAX_VALUE) & operation.is_defined(*operands)


def _list_critical_points(operand_bounds: list[Ints]) -> list[Ints]:
    """Every combination of operands within these bounds at which an operation can have an extremum."""
    points = [np.array([low, -1, 0, 1, high]).clip(low, high) for low, high in operand_bounds]
    return [axis.ravel() for axis in np.meshgrid(*points)]


def _compute_step_bounds(step: Step, operand_bounds: list[Ints], input_ranges: ValidRanges) -> Ints:
    """The step's minimum and maximum integer result, for readings within `input_ranges`."""
    extreme_rows = input_ranges.bounds
    values, _ = _compute_fixed_step(step, _list_critical_points(operand_bounds), extreme_rows)
    return np.array([values.min(), values.max()])


@dataclass(frozen=True)
class _ScaledValue:
    steps: Formula
    exponent: int
    bounds: Ints  # the minimum and maximum of its integer
    sample_values: Floats  # in floating point


@dataclass(frozen=True)
class _ScalePlanner:
    input_ranges: ValidRanges
    rows: Rows

    def plan_step(self, step: Step, operands: list[_ScaledValue]) -> _ScaledValue:
        sample_values, _ = _compute_float_step(step, [each.sample_values for each in operands], self.rows)
        if step.operation not in OPERATIONS:
            extreme_rows = self.input_ranges.bounds
            exponent = choose_exponent(abs(_load_operand(step, extreme_rows)).max())
            return self._append_step(step.replace(shift=-exponent), [], exponent, sample_values)
        operation, exponents = OPERATIONS[step.operation], [operand.exponent for operand in operands]
        if operation.choose_scale:
            points = _list_critical_points([operand.bounds for operand in operands])
            extrema, _ = _compute_float_step(
                step, list(map(np.ldexp, points, exponents, strict=True)), self.rows
            )
            max_result = abs(extrema).max()
            if operation.is_defined:
                max_result = np.fmin(max_result, QUOTIENT_HEADROOM * abs(sample_values).max())
            shift, exponent = operation.choose_scale(max_result, *exponents)
        else:
            shift, exponent = 0, max(exponents)
            operands = [self._raise_exponent(operand, exponent) for operand in operands]
        result = self._append_step(step.replace(shift=shift), operands, exponent, sample_values)
        carry_bits = int(abs(result.bounds).max() > MAX_VALUE)
        return self._raise_exponent(result, max(exponent + carry_bits, EXPONENTS.start))

    def _append_step(
        self, step: Step, operands: list[_ScaledValue], exponent: int, sample_values: Floats
    ) -> _ScaledValue:
        operand_steps = (each for operand in operands for each in operand.steps)
        bounds = _compute_step_bounds(step, [operand.bounds for operand in operands], self.input_ranges)
        return _ScaledValue((*operand_steps, step), exponent, bounds, sample_values)

    def _raise_exponent(self, value: _ScaledValue, exponent: int) -> _ScaledValue:
        if exponent == value.exponent:
            return value
        if value.steps[-1].operation not in OPERATIONS:
            return self._append_step(
                value.steps[-1].replace(shift=-exponent), [], exponent, value.sample_values
            )
        step = Step("coarsen", shift=max(value.exponent - exponent, -MAX_SHIFT))
        return self._append_step(step, [value], exponent, value.sample_values)
