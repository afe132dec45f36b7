"""The pipeline stage of --smooth: each signal as a 16-bit sample, and the moving average of that sample."""

import math
from functools import cached_property
from typing import Self

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record, require
from tinyforest.data.sample import Extrema
from tinyforest.features.fixed_point import EXPONENTS, MAX_VALUE, choose_exponent
from tinyforest.features.moving_average import MAX_EXCURSION, NO_RESTART, compute_moving_sums

AUTO_LENGTH = 8
MAX_LENGTH = 256  # the generated C holds an average's fraction in one byte
AVERAGE_SUFFIX = ".avg"
MAX_SAMPLE = 30_000  # in magnitude, so that every step of the average fits 16 bits
MAX_SPAN_STEPS = MAX_EXCURSION  # the training span covers this many sample steps, or down to half as many
HEADROOM_SPANS = 27  # that many spans beyond the training range are within MAX_SAMPLE
SLOW_CORRELATION = 0.5  # above this, a signal's average is closer to its reading than to its mean
MIN_PAIR_COUNT = 20


class Smoothing(Record, frozen=True):
    """A sample is a signal's value in units of 2^exponent, minus its offset. Arrays have an entry per signal.

    The features are every signal's sample, then every signal's average.
    """

    length: int  # the time constant in rows, a power of two
    exponents: Ints
    offsets: Ints  # the mean in training, at which an average starts
    is_slow: Bools  # such a signal's average starts at its first reading instead

    def __post_init__(self) -> None:
        shapes = {array.shape for array in (self.exponents, self.offsets, self.is_slow)}
        require(shapes == {(self.offsets.size,)}, "each smoothed signal needs one exponent and offset")
        require(self.length in 2 ** np.arange(1, MAX_LENGTH.bit_length()), "the smoothing length is invalid")
        in_range = (self.exponents >= EXPONENTS.start) & (self.exponents < 128)
        in_range &= (self.offsets >= -MAX_VALUE) & (self.offsets <= MAX_VALUE)
        require(in_range.all(), "a smoothed signal's exponent or offset is out of range")

    @classmethod
    def fit(cls, length: int, spans: Floats, min_exponents: Ints, signals: Floats, positions: Ints) -> Self:
        """Choose scales, down to `min_exponents`, that resolve each signal's training span in `spans`.

        `signals` (rows x signals) are training values, and `positions` their ascending indices in the log.
        """
        means = signals.mean(axis=0)
        # A constant signal has no scale of its own.
        spans = np.where(spans > 0, spans, np.where(means != 0, abs(means), 1))
        magnitude_exponents = [choose_exponent(each) for each in abs(means) + spans]
        exponents = np.max([np.frexp(spans / MAX_SPAN_STEPS)[1], magnitude_exponents, min_exponents], axis=0)
        offsets = np.rint(np.ldexp(means, -exponents)).astype(np.int64)
        correlations = compute_neighbor_correlations(signals, positions, length)
        return cls(length, exponents, offsets, correlations > SLOW_CORRELATION)

    @property
    def shift(self) -> int:
        """Each row has the weight 2^-shift."""
        return self.length.bit_length() - 1

    def quantize_signals(self, signals: Floats) -> tuple[Rows, Bools]:
        """The int16 samples of `signals` (rows x signals), and which of them were clipped to MAX_SAMPLE."""
        with np.errstate(over="ignore"):
            samples = np.trunc(signals * np.ldexp(1.0, -self.exponents)) - self.offsets
        clipped = samples.clip(-MAX_SAMPLE, MAX_SAMPLE)
        return clipped.astype(np.int16), clipped != samples

    @cached_property
    def feature_scales(self) -> tuple[Floats, Floats]:
        """Each feature's scale and offset: its integer x scale + offset is in the units of its signal."""
        scales = np.ldexp(1.0, self.exponents)
        return np.tile(scales, 2), np.tile(scales * self.offsets, 2)

    def compute_feature_bounds(self, extrema: Extrema) -> tuple[Floats, Floats]:
        """Each feature's valid range, from its training `extrema`. An average has the range of its signal."""
        low, high = (np.tile(bounds[: len(self.offsets)], 2) for bounds in extrema.get_valid_range())
        return low, high


class MovingAverages:
    """The averages of one device, carried from batch to batch."""

    def __init__(self, smoothing: Smoothing) -> None:
        self._smoothing = smoothing
        self._sums = np.zeros(len(smoothing.offsets), np.int64)
        self._needs_reset = self._needs_resume = False

    def update(self, samples: Rows, is_start: Bools, is_idle: Bools) -> Rows:
        """Return the average after each row of `samples` (rows x signals). NaN rows are skipped.

        `is_start` marks the rows that begin a recording. After `is_idle` rows, slow signals restart.
        """
        averages, rows = np.full_like(samples, np.nan), np.flatnonzero(~np.isnan(samples[:, 0]))
        is_reset, self._needs_reset = _defer_events(is_start, rows, self._needs_reset)
        is_resumed, self._needs_resume = _defer_events(is_start | is_idle, rows, self._needs_resume)
        if len(rows):
            valid, smoothing = samples[rows].astype(np.int16), self._smoothing
            restarts = np.full_like(valid, NO_RESTART)
            restarts[is_reset] = 0
            restarts[is_resumed] = np.where(smoothing.is_slow, valid[is_resumed], restarts[is_resumed])
            sums = compute_moving_sums(valid, restarts, self._sums, smoothing.shift)
            averages[rows], self._sums = sums >> smoothing.shift, sums[-1].astype(np.int64)
        return averages


def _defer_events(is_event: Bools, rows: Ints, is_pending: bool) -> tuple[Bools, bool]:
    """Move each event to the next of the indices `rows`. Also return whether one is left pending."""
    counts = np.append(0, np.cumsum(is_event)) + is_pending
    has_event = np.diff(counts[np.append(rows + 1, -1)], prepend=0) > 0
    return has_event[:-1], bool(has_event[-1])


def parse_smoothing_length(value: str | int) -> int:
    """The time constant for `--smooth value`: the power of two that is nearest in ratio."""
    text = str(value).strip().lower()
    if text == "auto":
        return AUTO_LENGTH
    if not (text.isdecimal() and len(text) < 10 and 2 <= int(text) <= MAX_LENGTH):
        raise TinyforestError(
            f"--smooth must be auto or a number of rows from 2 to {MAX_LENGTH}, got {value}"
        )
    return 1 << round(math.log2(int(text)))


def compute_neighbor_correlations(rows: Rows, positions: Ints, max_lag: int) -> Floats:
    """Each column's correlation between `rows` that are `max_lag` / 2 to `max_lag` `positions` apart.

    `rows` (rows x columns) may be a sparse sample of a log. The result is 0 where it is not measurable.
    """
    later = np.searchsorted(positions, positions + max_lag // 2).clip(max=len(positions) - 1)
    lags = positions[later] - positions
    earlier = np.flatnonzero((lags >= max_lag // 2) & (lags <= max_lag))
    if len(earlier) < MIN_PAIR_COUNT:
        return np.zeros(rows.shape[1])
    first, second = rows[earlier].astype(np.float64), rows[later[earlier]]
    variances = np.var(np.vstack([first, second]) - first[0], axis=0)
    errors = np.mean((first - second) ** 2, axis=0) / 2
    return 1 - np.divide(errors, variances, out=np.ones_like(errors), where=variances > 0)
