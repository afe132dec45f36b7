"""A bounded, uniform sample of a log of any length.

Every row draws a random key, and a pool keeps the rows with the smallest keys. That is uniform
however the rows were split into batches, and two pools merge without bias by the same rule. There
are three pools: all rows, labelled faults and labelled normals. A row in two pools is stored once.
Labelled normals that hold a column's extrema are kept as well, so that a rare state is never sampled away.
"""

from collections.abc import Callable
from functools import reduce
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Labels, Rows
from tinyforest.common.records import Record, require
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED, Batch
from tinyforest.data.sample import EXTREMA_COUNT, Extrema, Sample

MAX_POOL_BYTES = 64 << 20
MAX_HISTORY_RATIO = 4  # between runs, a pool represents at most this many times its capacity
MAX_EXTREME_FRACTION = 0.25  # of a pool's capacity, for the rows at the lower extrema, and again at the upper
BULK_QUANTILES = (0.001, 0.999)
EXTREME_ROW_WEIGHT = 1e-3  # nearly none: the pools already represent the whole log
FLUSH_CELL_COUNT = 1 << 16
MAX_FLUSHES_PER_POOL = 3  # a flush copies the pool, so wide rows wait until they are a share of it
LABELS = (NORMAL, FAULT, UNLABELLED)  # in this order, a label indexes its own entry


class ExtremaSegment(Record, frozen=True):
    """The extrema of one or more runs. They expire with the last sampled row of those runs."""

    start: int  # the position of its first row
    extrema: Extrema


class Reservoir(Record, frozen=True):
    """The three pools of one category. A run is one call of train or update."""

    capacity: int  # rows in each pool
    values: Floats  # rows x columns
    labels: Labels
    positions: Ints  # among the usable rows of all runs, ascending
    keys: Floats  # in the pool of all rows
    label_keys: Floats  # in the pool of the row's label
    population_counts: Floats  # by label: how many rows the pool of all rows represents
    label_population_counts: Floats  # by label: how many rows that label's own pool represents
    segments: tuple[ExtremaSegment, ...]
    rows_seen: int  # usable rows, in all runs
    rows_left_out: int
    rows_idle: int = 0  # under --active; not among the other two

    def __post_init__(self) -> None:
        columns = (self.labels, self.positions, self.keys, self.label_keys)
        counts = (self.population_counts, self.label_population_counts)
        require(
            self.values.ndim == 2
            and all(column.shape == (len(self.values),) for column in columns)
            and all(count.shape == (len(LABELS),) for count in counts)
            and {len(segment.extrema.is_integer) for segment in self.segments} == {self.values.shape[1]},
            "the shapes of the reservoir's arrays do not match",
        )
        require(
            self.capacity > 0
            and self.rows_seen >= len(self.values)
            and min(self.rows_left_out, self.rows_idle) >= 0
            and np.isfinite(self.values).all()
            and np.isin(self.labels, LABELS).all()
            and (np.diff(self.positions, prepend=-1) > 0).all()
            and all(
                (np.isfinite(array) & (array >= 0)).all() for array in (self.keys, self.label_keys, *counts)
            ),
            "the reservoir holds a value that is out of range",
        )

    @property
    def acceptance_probability(self) -> float:
        """The probability that the first row of the next run enters the pool of all rows."""
        return self.capacity / float(
            np.clip(self.population_counts.sum() + 1, self.capacity, MAX_HISTORY_RATIO * self.capacity)
        )

    @property
    def received_count(self) -> int:
        """The rows of all runs: usable, left out or idle."""
        return self.rows_seen + self.rows_left_out + self.rows_idle

    def to_sample(self) -> Sample:
        """Return the rows of all pools, weighted to represent the log."""
        is_pooled = _select_pool_rows(self.keys, self.label_keys, self.labels, self.capacity)
        weights = self.population_counts[self.labels] / _count_by_label(self.labels[is_pooled])[self.labels]
        weights[~is_pooled] = EXTREME_ROW_WEIGHT
        uniform_mask, extrema = _select_smallest(self.keys, self.capacity), _merge_extrema(self.segments)
        sample = Sample(self.values, self.labels, self.positions, weights, uniform_mask, extrema)
        if is_pooled.all():
            return sample
        # The other extreme rows are the tails of states that the pools show.
        low, high = np.quantile(self.values[is_pooled & (self.labels == NORMAL)], BULK_QUANTILES, axis=0)
        is_far = ((self.values < 2 * low - high) | (self.values > 2 * high - low)).any(axis=1)
        return sample.take(np.flatnonzero(is_pooled | is_far))

    def merge(self, other: Self) -> Self:
        """Merge as if the rows of `other` had followed. The two must have used different random streams."""
        *earlier, last = self.segments
        first, *later = (segment.replace(start=segment.start + self.rows_seen) for segment in other.segments)
        return self.replace(
            capacity=min(self.capacity, other.capacity),
            values=np.concatenate([self.values, other.values]),
            labels=np.concatenate([self.labels, other.labels]),
            positions=np.concatenate([self.positions, other.positions + self.rows_seen]),
            keys=np.concatenate([self.keys, other.keys]),
            label_keys=np.concatenate([self.label_keys, other.label_keys]),
            population_counts=self.population_counts + other.population_counts,
            label_population_counts=self.label_population_counts + other.label_population_counts,
            segments=(*earlier, last.replace(extrema=last.extrema.merge(first.extrema)), *later),
            rows_seen=self.rows_seen + other.rows_seen,
            rows_left_out=self.rows_left_out + other.rows_left_out,
            rows_idle=self.rows_idle + other.rows_idle,
        )._trim_pools()

    def decay(self) -> Self:
        """Prepare for another run: scaling up the keys makes the past count as fewer rows."""
        max_population = MAX_HISTORY_RATIO * self.capacity
        scale = max(1.0, self.population_counts.sum() / max_population)
        label_scales = np.maximum(1.0, self.label_population_counts / max_population)
        segments = self.segments
        if segments[-1].extrema.row_count >= self.capacity:
            segments = (*segments, ExtremaSegment(self.rows_seen, Extrema.from_rows(self.values[:0])))
        return self.replace(
            keys=_round_keys(self.keys * scale),
            label_keys=_round_keys(self.label_keys * label_scales[self.labels]),
            population_counts=self.population_counts / scale,
            label_population_counts=self.label_population_counts / label_scales,
            segments=segments,
        )

    def transform_values(self, transform: Callable[[Floats], Floats]) -> Self:
        """Apply `transform`, which maps rows x columns and must preserve the order within each column."""

        def transform_extrema(extrema: Extrema) -> Extrema:
            return extrema.replace(lowest=transform(extrema.lowest), highest=transform(extrema.highest))

        segments = tuple(
            segment.replace(extrema=transform_extrema(segment.extrema)) for segment in self.segments
        )
        return self.replace(values=transform(self.values), segments=segments)

    def _trim_pools(self) -> Self:
        keep = _select_pool_rows(self.keys, self.label_keys, self.labels, self.capacity)
        starts = [segment.start for segment in self.segments]
        sampled_counts = np.diff(np.searchsorted(self.positions[keep & (self.labels != FAULT)], starts))
        segments = (
            *(segment for segment, rows in zip(self.segments, sampled_counts, strict=False) if rows),
            self.segments[-1],
        )
        is_current = self.positions >= segments[0].start
        _add_extreme_rows(keep, self.values, is_current & (self.labels == NORMAL), segments, self.capacity)
        if keep.all():
            return self.replace(segments=segments)
        return self.replace(
            values=self.values.compress(keep, axis=0),
            labels=self.labels[keep],
            positions=self.positions[keep],
            keys=self.keys[keep],
            label_keys=self.label_keys[keep],
            segments=segments,
        )


class ReservoirSampler:
    """Feeds one run into a new reservoir, or into `resume`, with pools of at most `capacity` rows.

    Samplers whose reservoirs will be merged each need a random `stream` number of their own.
    """

    def __init__(
        self, column_count: int, capacity: int, seed: int, resume: Reservoir | None = None, stream: int = 0
    ) -> None:
        self._capacity = min(capacity, MAX_POOL_BYTES // (8 * column_count))
        self._rng = np.random.default_rng([seed, stream, resume.rows_seen if resume else 0])
        self._pending: list[Batch] = []
        self._pending_cell_count = self._pending_idle_count = 0
        if resume is None:
            empty = Batch(np.empty((0, column_count)), np.empty(0, np.int8), np.empty(0, np.int64))
            self._reservoir = self._sample_batches([empty])
        else:
            # A reservoir that has already dropped rows cannot fill a larger pool.
            if resume.population_counts.sum() > resume.capacity:
                self._capacity = min(self._capacity, resume.capacity)
            self._reservoir = resume.replace(capacity=self._capacity).decay()

    def add_batch(self, batch: Batch, idle_count: int = 0) -> None:
        """Sample the usable rows of `batch`, and count `idle_count` more as idle.

        Small batches are buffered, so many categories stay cheap.
        """
        self._pending_idle_count += idle_count
        self._pending.append(batch)
        self._pending_cell_count += batch.values.size + 256  # the overhead of a batch, in cells
        if self._pending_cell_count >= max(
            FLUSH_CELL_COUNT, self._reservoir.values.size // MAX_FLUSHES_PER_POOL
        ):
            self.get_reservoir()

    def get_reservoir(self) -> Reservoir:
        """Flush the buffered batches and return the reservoir so far."""
        if self._pending:
            self._reservoir = self._reservoir.merge(self._sample_batches(self._pending))
            self._pending, self._pending_cell_count, self._pending_idle_count = [], 0, 0
        return self._reservoir

    def _sample_batches(self, batches: list[Batch]) -> Reservoir:
        usable = np.concatenate([batch.get_usable_mask() for batch in batches])
        values = np.concatenate([batch.values for batch in batches]) if batches[1:] else batches[0].values
        values = _filter_rows(values, usable)
        labels = np.concatenate([batch.labels for batch in batches])[usable]
        keys = _round_keys(self._rng.random(len(labels)))
        segments = (ExtremaSegment(0, Extrema.from_rows(_filter_rows(values, labels != FAULT))),)
        keep = _select_pool_rows(keys, keys, labels, self._capacity)
        _add_extreme_rows(keep, values, labels == NORMAL, segments, self._capacity)
        kept, counts = np.flatnonzero(keep), _count_by_label(labels)
        return Reservoir(
            capacity=self._capacity,
            values=_filter_rows(values, keep).astype(np.float64, order="C"),
            labels=labels[kept],
            positions=kept,
            keys=keys[kept],
            label_keys=keys[kept],
            population_counts=counts,
            label_population_counts=counts,
            segments=segments,
            rows_seen=len(labels),
            rows_left_out=len(usable) - len(labels),
            rows_idle=self._pending_idle_count,
        )


def _filter_rows(values: Rows, mask: Bools) -> Rows:
    return values if mask.all() else values[mask]


def _select_pool_rows(keys: Floats, label_keys: Floats, labels: Labels, capacity: int) -> Bools:
    selected = _select_smallest(keys, capacity)
    for label in (NORMAL, FAULT):
        rows = labels == label
        selected[rows] |= _select_smallest(label_keys[rows], capacity)
    return selected


def _add_extreme_rows(
    keep: Bools, values: Rows, is_eligible: Bools, segments: tuple[ExtremaSegment, ...], capacity: int
) -> None:
    """Set `keep` for the eligible rows of `values` that are among the extrema of `segments`."""
    candidates = np.flatnonzero(is_eligible & ~keep)
    if len(candidates) and (extrema := _merge_extrema(segments)).row_count >= EXTREMA_COUNT:
        rank = min(EXTREMA_COUNT - 1, int(MAX_EXTREME_FRACTION * capacity / values.shape[1]))
        rows = values[candidates]
        keep[candidates] = ((rows < extrema.lowest[rank]) | (rows > extrema.highest[rank])).any(axis=1)


def _merge_extrema(segments: tuple[ExtremaSegment, ...]) -> Extrema:
    return reduce(Extrema.merge, (segment.extrema for segment in segments))


def _round_keys(keys: Floats) -> Floats:
    """Single precision halves their size in the model file. A rare tie only keeps one row more."""
    return keys.astype(np.float32).astype(np.float64)


def _select_smallest(keys: Floats, count: int) -> Bools:
    if len(keys) <= count:
        return np.ones(len(keys), bool)
    return keys <= np.partition(keys, count - 1)[count - 1]


def _count_by_label(labels: Labels) -> Floats:
    return np.array([np.count_nonzero(labels == label) for label in LABELS], np.float64)
