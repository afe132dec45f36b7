"""Fixed-point arithmetic that NumPy lacks, bit for bit as the generated C computes it.

A fixed-point value is an integer below 2^30 in magnitude, times a power of two that training chooses.
"""

import math

import numpy as np

from tinyforest.common.arrays import Floats, Ints, Rows

VALUE_BITS = 30  # so that the sum of two values fits 32 bits
MAX_VALUE = (1 << VALUE_BITS) - 1
MAX_SHIFT = 31  # C cannot shift a 32-bit integer further
EXPONENTS = range(-120, 91)  # with these, every nonzero value is a normal float32


def choose_exponent(magnitude: float) -> int:
    """The smallest exponent e for which `magnitude` / 2^e is at most MAX_VALUE."""
    return max(EXPONENTS.start, math.frexp(magnitude)[1] - VALUE_BITS) if magnitude else EXPONENTS.start


def scale_to_integers(values: Rows, shift: int | Ints) -> Ints:
    """`values` x 2^`shift`, rounded toward zero."""
    return np.ldexp(values.astype(np.float64), shift).astype(np.int64)


def count_bits(values: Rows) -> Ints:
    """The bit length of each of the non-negative `values`."""
    return np.frexp(values)[1].astype(np.int64)


def isqrt(values: Ints) -> Ints:
    """The square roots of the non-negative `values`, rounded down, as `math.isqrt` gives them."""
    estimate = np.sqrt(values).astype(np.int64)
    estimate -= estimate * estimate > values
    return estimate + ((estimate + 1) ** 2 <= values)


def truncate_to_float32(values: Floats) -> Rows:
    """The float64 `values` in single precision, rounded toward zero."""
    extra_bits = np.finfo(np.float64).nmant - np.finfo(np.float32).nmant
    with np.errstate(over="ignore"):  # an overflow gives infinity, which fails the range check
        return (values.view(np.int64) >> extra_bits << extra_bits).view(np.float64).astype(np.float32)
