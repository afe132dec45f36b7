"""What training reads instead of the whole log: a bounded sample of rows, and each column's extrema."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Labels, Rows
from tinyforest.common.records import Record, require
from tinyforest.data.batch import FAULT, UNLABELLED

EXTREMA_COUNT = 32
ROWS_PER_OUTLIER = 2000
MIN_ROWS_FOR_OUTLIERS = 20
MIN_STATE_ROW_COUNT = 5  # a detector stores no mean of fewer rows, so it cannot learn a rarer state


class Extrema(Record, frozen=True):
    """The lowest and highest readings of each column over `row_count` finite rows."""

    lowest: Floats  # up to EXTREMA_COUNT x columns, most extreme first
    highest: Floats
    is_integer: Bools  # for each column, whether every reading was an integer
    row_count: int

    def __post_init__(self) -> None:
        shape = (min(self.row_count, EXTREMA_COUNT), len(self.is_integer))
        require(self.lowest.shape == self.highest.shape == shape, f"the extrema must have the shape {shape}")

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        """Find the extrema of finite `rows` (rows x columns)."""
        columns = np.array(rows.T, order="C")
        is_integer = np.all(columns == np.trunc(columns), axis=1)
        return cls(*_select_extrema(columns), is_integer, len(rows))

    def merge(self, other: Self) -> Self:
        """Return the extrema over the rows of both."""
        lowest, _ = _select_extrema(np.hstack([self.lowest.T, other.lowest.T]))
        _, highest = _select_extrema(np.hstack([self.highest.T, other.highest.T]))
        is_integer = self.is_integer & other.is_integer
        return type(self)(lowest, highest, is_integer, self.row_count + other.row_count)

    def include(self, low: Floats, high: Floats) -> Self:
        """Return extrema whose robust range holds each column's `low` and `high`, however rare they are."""
        return self.replace(lowest=np.minimum(self.lowest, low), highest=np.maximum(self.highest, high))

    def get_robust_range(self, rows_per_outlier: int = ROWS_PER_OUTLIER) -> tuple[Floats, Floats]:
        """Return each column's low and high, without the few outliers more than a span beyond the rest."""
        max_outliers = min(EXTREMA_COUNT - 1, 1 + self.row_count // rows_per_outlier)
        if self.row_count < MIN_ROWS_FOR_OUTLIERS:
            max_outliers = 0
        low, high = self.lowest[max_outliers], self.highest[max_outliers]
        for rank in reversed(range(max_outliers)):
            span = high - low
            low = np.where(self.lowest[rank] >= low - span, self.lowest[rank], low)
            high = np.where(self.highest[rank] <= high + span, self.highest[rank], high)
        return low, high

    def get_valid_range(self) -> tuple[Floats, Floats]:
        """Return the robust range widened by one span on each side: a single value for a constant column."""
        low, high = self.get_robust_range()
        return low - (high - low), high + (high - low)


@dataclass(frozen=True)
class Sample:
    """Finite rows in the log's order. Labelled rows may be over-represented; `weights` corrects that."""

    values: Rows
    labels: Labels
    positions: Ints
    weights: Floats  # how many of the log's rows each one represents
    uniform_mask: Bools  # these rows alone are a uniform sample of the log: forests are grown on them
    extrema: Extrema  # over the whole log, except rows labelled as faults

    @classmethod
    def from_rows(cls, values: Rows, labels: Labels | None = None) -> Self:
        """Use all of `values` (rows x columns) as the sample, with one of `labels` for each row."""
        row_count = len(values)
        labels = np.full(row_count, UNLABELLED, np.int8) if labels is None else labels.astype(np.int8)
        extrema = Extrema.from_rows(values[labels != FAULT])
        weights, uniform_mask = np.ones(row_count), np.ones(row_count, bool)
        return cls(values, labels, np.arange(row_count), weights, uniform_mask, extrema)

    @property
    def has_labels(self) -> bool:
        return bool((self.labels != UNLABELLED).any())

    def take(self, indices: Ints) -> Self:
        """Return the rows at `indices`, with the same extrema."""
        per_row_fields = ("values", "labels", "positions", "weights", "uniform_mask")
        return replace(self, **{name: getattr(self, name)[indices] for name in per_row_fields})


def _select_extrema(columns: Rows) -> tuple[Floats, Floats]:
    """Return the lowest and highest readings. Reorders `columns` (columns x rows), to save a copy."""
    needs_partition = columns.shape[1] > EXTREMA_COUNT
    if needs_partition:
        columns.partition(EXTREMA_COUNT - 1, axis=1)
    lowest = np.sort(columns[:, :EXTREMA_COUNT], axis=1)
    if needs_partition:
        columns.partition(-EXTREMA_COUNT, axis=1)
    highest = np.sort(columns[:, -EXTREMA_COUNT:], axis=1)[:, ::-1]
    return lowest.T.astype(np.float64), highest.T.astype(np.float64)
