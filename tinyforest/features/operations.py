"""The operations of an expression, in floating point and in fixed point.

Their C is in templates/pipeline/expressions.c.j2, under the same names.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints
from tinyforest.features.fixed_point import (
    MAX_SHIFT,
    MAX_VALUE,
    VALUE_BITS,
    choose_exponent,
    count_bits,
    isqrt,
    scale_to_integers,
    truncate_to_float32,
)

LOG_FRACTION_BITS, LOG_ITERATIONS = 22, 14
SQRT_SHIFT = 26
MAX_QUOTIENT_SHIFT = 32
MIN_NORMAL_FLOAT = float(np.finfo(np.float32).smallest_normal)
LOG_DOMAIN_ERROR = "the logarithm of a number that is not above zero"


@dataclass(frozen=True)
class Operation:
    """An operation without `compute_fixed` runs on the host only."""

    arity: int  # with 0, the operand is the reading in the step's column, not yet in fixed point
    compute_float: Callable[..., Floats]
    domain_error: str = "a result that is not a finite number"
    compute_fixed: Callable[..., Ints] | None = None  # (shift, *operands); monotonic on each side of zero
    # (largest result, *operand exponents) -> shift, exponent. Without it, all values share one exponent.
    choose_scale: Callable[..., tuple[int, int]] | None = None
    shifts: range = range(1)
    is_defined: Callable[..., Bools] | None = None  # set if it can fail; then it also fails above MAX_VALUE
    helpers: tuple[str, ...] = ()  # in templates/pipeline/helpers, each after those that it calls


def _choose_product_scale(max_result: float, left: int, right: int | None = None) -> tuple[int, int]:
    exact_exponent = left + (left if right is None else right)
    shift = min(max(choose_exponent(max_result) - exact_exponent, 0), VALUE_BITS)
    return shift, exact_exponent + shift


def _choose_quotient_scale(max_result: float, dividend: int, divisor: int) -> tuple[int, int]:
    shift = min(max(dividend - divisor - choose_exponent(max_result), 0), MAX_QUOTIENT_SHIFT)
    return shift, dividend - divisor - shift


def _compute_quotient(shift: int, dividend: Ints, divisor: Ints) -> Ints:
    return np.sign(dividend) * np.sign(divisor) * ((abs(dividend) << shift) // np.maximum(abs(divisor), 1))


def _compute_log2(exponent: int | Ints, values: Ints) -> Ints:
    """Squaring a mantissa in [1, 2) doubles its logarithm, which yields one more fraction bit."""
    values = values.clip(1, MAX_VALUE)
    bit_lengths = count_bits(values)
    result, mantissa = bit_lengths - 1 + exponent, values << VALUE_BITS - bit_lengths
    for _ in range(LOG_ITERATIONS):
        mantissa = mantissa * mantissa >> VALUE_BITS - 1
        bit = mantissa >> VALUE_BITS
        result, mantissa = 2 * result + bit, mantissa >> bit
    linear_bits = LOG_FRACTION_BITS - LOG_ITERATIONS  # for these, x - 1 approximates log2(x)
    return (result - 1 << linear_bits) + (mantissa >> VALUE_BITS - 1 - linear_bits)


def _compute_reading_log2(_: int, readings: Floats) -> Ints:
    mantissa, exponent = np.frexp(truncate_to_float32(readings).clip(min=MIN_NORMAL_FLOAT))
    return _compute_log2(exponent.astype(np.int64) - VALUE_BITS, scale_to_integers(mantissa, VALUE_BITS))


def _create_exact_operation(function: np.ufunc) -> Operation:
    """An operation that is the same on integers as on floats."""
    return Operation(function.nin, function, compute_fixed=lambda _, *operands: function(*operands))


# Model files store these names.
OPERATIONS = {
    "add": _create_exact_operation(np.add),
    "subtract": _create_exact_operation(np.subtract),
    "negate": _create_exact_operation(np.negative),
    "abs": _create_exact_operation(np.abs),
    "min": _create_exact_operation(np.minimum),
    "max": _create_exact_operation(np.maximum),
    # A right shift to a larger exponent.
    "coarsen": Operation(
        1,
        np.positive,
        compute_fixed=lambda shift, a: scale_to_integers(a, shift),
        shifts=range(-MAX_SHIFT, 0),
        helpers=("shift",),
    ),
    "multiply": Operation(
        2,
        np.multiply,
        compute_fixed=lambda shift, a, b: a * b >> shift,
        choose_scale=_choose_product_scale,
        shifts=range(VALUE_BITS + 1),
        helpers=("multiply",),
    ),
    "square": Operation(
        1,
        np.square,
        compute_fixed=lambda shift, a: a * a >> shift,
        choose_scale=_choose_product_scale,
        shifts=range(VALUE_BITS + 1),
        helpers=("multiply",),
    ),
    "divide": Operation(
        2,
        np.divide,
        "a division by zero, or by nearly zero",
        compute_fixed=_compute_quotient,
        choose_scale=_choose_quotient_scale,
        shifts=range(MAX_QUOTIENT_SHIFT + 1),
        is_defined=lambda _, b: b != 0,
        helpers=("divide",),
    ),
    "sqrt": Operation(
        1,
        np.sqrt,
        "the square root of a negative number",
        compute_fixed=lambda shift, a: isqrt(a.clip(0, MAX_VALUE) << shift),
        choose_scale=lambda _, exponent: (SQRT_SHIFT + exponent % 2, (exponent - SQRT_SHIFT) // 2),
        shifts=range(SQRT_SHIFT, SQRT_SHIFT + 2),
        is_defined=lambda a: a >= 0,
        helpers=("isqrt",),
    ),
    "log2": Operation(
        1,
        np.log2,
        LOG_DOMAIN_ERROR,
        compute_fixed=_compute_log2,
        choose_scale=lambda _, exponent: (exponent, -LOG_FRACTION_BITS),
        shifts=range(-128, 128),
        is_defined=lambda a: a > 0,
        helpers=("multiply", "log2"),
    ),
    # A logarithm is usually taken of a column that spans many decades, which fixed point cannot represent.
    "log2_column": Operation(
        0,
        np.log2,
        LOG_DOMAIN_ERROR,
        compute_fixed=_compute_reading_log2,
        choose_scale=lambda _: (0, -LOG_FRACTION_BITS),
        is_defined=lambda readings: readings >= MIN_NORMAL_FLOAT,
        helpers=("multiply", "log2", "log2_reading"),
    ),
}

HOST_FUNCTIONS: dict[str, np.ufunc] = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "cbrt")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "sign", "fmod")},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    "round": np.rint,
    "pow": np.power,
}
OPERATIONS |= {
    name: Operation(function.nin, function, f"{name} has no finite value there")
    for name, function in HOST_FUNCTIONS.items()
}
