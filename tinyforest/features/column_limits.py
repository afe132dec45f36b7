"""What the user states about single columns: `--range` and `--tolerance`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tinyforest.common.arrays import Floats, FloatType
from tinyforest.common.errors import TinyforestError
from tinyforest.data.names import ColumnIndex, format_names, truncate_text


@dataclass(frozen=True)
class ColumnLimits:
    """Both options by column name, in the units of the readings."""

    ranges: Mapping[str, tuple[float, float]]
    tolerances: Mapping[str, float]

    @classmethod
    def parse(cls, ranges: Sequence[str], tolerances: Sequence[str]) -> Self:
        """Parse `ranges`, each COL=LOW:HIGH, and `tolerances`, each COL=VALUE. The last for a column wins."""
        return cls(dict(map(_parse_range, ranges)), dict(map(_parse_tolerance, tolerances)))

    def get_sensor_range(self, columns: Sequence[str]) -> Floats | None:
        """Return the valid readings as 2 x `columns`, infinite where not given, or None without `--range`."""
        if not self.ranges:
            return None
        bounds = np.outer([-np.inf, np.inf], np.ones(len(columns)))
        for name, column_bounds in self.ranges.items():
            bounds[:, _find_column("--range", name, columns)] = column_bounds
        return bounds

    def get_tolerance(self, columns: Sequence[str]) -> Floats | None:
        """Return the tolerance of each of `columns`, 0 where not given, or None without `--tolerance`."""
        if not self.tolerances:
            return None
        tolerance = np.zeros(len(columns))
        for name, value in self.tolerances.items():
            tolerance[_find_column("--tolerance", name, columns)] = value
        return tolerance


def format_assignments(values: Mapping[object, object]) -> tuple[str, ...]:
    """Return each item of `values` as NAME=VALUE. A pair becomes LOW:HIGH, where None is an open end."""

    def format_value(value: object) -> str:
        if isinstance(value, list | tuple | np.ndarray):
            return ":".join("" if item is None else str(item) for item in np.atleast_1d(value))
        return str(value)

    return tuple(f"{name}={format_value(value)}" for name, value in values.items())


def _parse_range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, bounds = text.rpartition("=")
    low_text, colon, high_text = (part.strip() for part in bounds.partition(":"))
    low, high = _parse_number(low_text or "-inf"), _parse_number(high_text or "inf")
    if not (name.strip() and colon and (low_text or high_text) and low < high):
        raise TinyforestError(
            f"--range {truncate_text(text)!r} is not COL=LOW:HIGH with LOW below HIGH: "
            "write it as temp=-55:125, or as rpm=0: for an open end"
        )
    return name.strip(), (low, high)


def _parse_tolerance(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    if not (name.strip() and 0 <= (tolerance := _parse_number(value)) <= FloatType.max_value):
        raise TinyforestError(
            f"--tolerance {truncate_text(text)!r} is not COL=VALUE with a finite VALUE of 0 or more: "
            "write it in the column's unit, as temp=0.1"
        )
    return name.strip(), tolerance


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _find_column(flag: str, name: str, columns: Sequence[str]) -> int:
    index = ColumnIndex("the log", columns).find_column(name)
    if index is None:
        raise TinyforestError(
            f"{flag}: {truncate_text(name)!r} is not a reading: choose from {format_names(columns)}"
        )
    return index
