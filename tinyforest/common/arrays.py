"""Array types, and the three number types in which a board takes readings.

A *sort key* is a 32-bit integer that orders as the readings do: an integer's value, or a float's
magnitude bits with its sign (so -0.0 and 0.0 share a key, and NaN lies beyond infinity).
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Bools = NDArray[np.bool_]
type Labels = NDArray[np.int8]
type Rows = NDArray[Any]  # rows x columns, in any numeric type
type TypeName = Literal["int16", "int32", "float"]

EPSILON = 1e-12  # keeps a divisor from being zero
ROUNDING_OFFSET = np.nextafter(0.5, 0)  # an offset of exactly 0.5 would round this value up to 1


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return the indices [start, start + length) of each range, in one flat array."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(lengths.sum())


def to_dense_matrix(columns: Ints, weights: Ints, column_count: int) -> Ints:
    """Return rows x `column_count`: the sums of `weights` at their `columns`, both rows x terms."""
    matrix = np.zeros((len(weights), column_count), np.int64)
    np.add.at(matrix, (np.arange(len(matrix))[:, None], columns), weights)
    return matrix


def space_indices(length: int, max_count: int) -> Ints:
    """Return at most `max_count` evenly spaced indices below `length`, including both ends."""
    return np.rint(np.linspace(0, length - 1, min(length, max_count))).astype(np.int64)


def to_little_endian(values: Ints, byte_count: int) -> Rows:
    """Return the low `byte_count` bytes of each of `values`, along a new last axis."""
    return (values[..., None] >> 8 * np.arange(byte_count)).astype(np.uint8)


@dataclass(frozen=True)
class IntegerType:
    name: TypeName
    c_type: str
    dtype: np.dtype[Any]

    @property
    def min_value(self) -> float:
        return float(np.iinfo(self.dtype).min)

    @property
    def max_value(self) -> float:
        return float(np.iinfo(self.dtype).max)

    def cast(self, values: Rows) -> Rows:
        """Convert `values` as the C setter does: saturate, round halves away from zero, NaN to min_value."""
        if values.dtype == self.dtype:
            return values
        with np.errstate(invalid="ignore"):
            clipped = np.clip(values, self.min_value, self.max_value, dtype=np.float64)
        clipped[np.isnan(clipped)] = self.min_value
        clipped += np.copysign(ROUNDING_OFFSET, clipped)
        return clipped.astype(self.dtype)

    def to_keys(self, values: Rows) -> NDArray[np.int32]:
        """Return the sort keys of `values`, which must have this type, in the same shape."""
        return values.astype(np.int32)

    def from_keys(self, keys: ArrayLike) -> Rows:
        """Return the values whose sort keys are `keys`."""
        return np.asarray(keys).astype(self.dtype)

    def ceil_to_keys(self, bounds: Floats) -> Ints:
        """Return the lowest key whose value is at least each bound, or max_value + 1 if there is none."""
        return np.clip(np.ceil(bounds), self.min_value, self.max_value + 1).astype(np.int64)


@dataclass(frozen=True)
class FloatType:
    """Single precision, with the interface of IntegerType."""

    name: TypeName = "float"
    c_type: str = "float"
    dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009 (immutable)
    max_value: float = float(np.finfo(np.float32).max)
    min_value: float = -max_value

    def cast(self, values: Rows) -> Rows:
        with np.errstate(over="ignore", invalid="ignore"):  # overflow gives infinity, an invalid reading
            return values.astype(np.float32, copy=False)

    def to_keys(self, values: Rows) -> NDArray[np.int32]:
        bits = values.view(np.int32)
        sign = bits >> 31
        return ((bits & 0x7FFFFFFF) ^ sign) - sign

    def from_keys(self, keys: ArrayLike) -> Rows:
        signed = np.asarray(keys, np.int64)
        return np.where(signed < 0, -signed | 1 << 31, signed).astype(np.uint32).view(np.float32)

    def ceil_to_keys(self, bounds: Floats) -> Ints:
        nearest = self.cast(bounds)
        return self.to_keys(nearest).astype(np.int64) + (nearest < bounds)


type NumberType = IntegerType | FloatType
NUMBER_TYPES: dict[str, NumberType] = {
    "int16": IntegerType("int16", "int16_t", np.dtype(np.int16)),
    "int32": IntegerType("int32", "int32_t", np.dtype(np.int32)),
    "float": FloatType(),
}


def get_key_limits(number_type: NumberType) -> Ints:
    """Return the sort keys of the lowest and the highest finite value of `number_type`."""
    return number_type.ceil_to_keys(np.array([number_type.min_value, number_type.max_value]))
