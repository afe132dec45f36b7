"""Selects and measures a log's clock, and finds its gaps and resets."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints
from tinyforest.data.clock_columns import (
    CALENDAR_FIELDS,
    TOTAL_WORDS,
    HeadColumn,
    find_tick_seconds,
    find_time_formats,
    has_time_name,
)
from tinyforest.data.timestamps import DAY_SECONDS, parse_times
from tinyforest.data.timing import Clock, TimeFormat, Timing

GAP_RATIO = 4.5  # to the usual step, so three lost samples are not yet a gap
BURST_QUANTILE, BURST_RATIO = 0.98, 3
MIN_REGULAR_FRACTION = 0.8  # of the steps, within half of their median
MIN_STEP_COUNT = 4
STEP_HISTORY_LENGTH = 3
MIN_RATE_ROUNDING, MAX_RATE_ROUNDING = 1e-5, 0.002  # relative
COUNTER_PERIODS = (2**8, 2**16, 2**24, 2**31, 2**32)
RATE_BLOCK_STEPS, MAX_RATE_BLOCK_ROWS = 200, 100_000  # the first in units of `Clock.max_step`


def detect_timing(columns: Sequence[HeadColumn]) -> Timing:
    """Return the best clock among `columns`, with its rate: a time before a count, then the finest."""
    formats = find_time_formats(columns)
    candidates = []
    for group in _list_clock_groups([column for column in columns if column.index in formats], formats):
        first, group_formats = group[0], {column.name: formats[column.index] for column in group}
        is_ticks = formats[first.index] == "ticks"
        cells = {column.name: column.head.cells[column.index] for column in group}
        if len(first.category_codes) <= MIN_STEP_COUNT:
            continue
        times = parse_times(group_formats, cells)
        rows = np.flatnonzero(~np.isnan(times[0]))
        rows = rows[np.argsort(first.category_codes[rows], kind="stable")]
        steps = _compute_steps(times[:, rows])[np.diff(first.category_codes[rows]) == 0]
        is_time = not is_ticks or has_time_name(first)
        timing = _measure_timing(group_formats, find_tick_seconds(first) if is_ticks else 1, steps)
        # A count of pulses follows the machine's speed, however evenly it rises.
        counts_events = bool(first.words & TOTAL_WORDS and timing.clock and timing.clock.interval != 1)
        if timing.clock and (is_time or (timing.clock.is_regular and not counts_events)):
            rank = (is_time, timing.clock.is_regular, timing.rate is not None, np.count_nonzero(steps))
            candidates.append((rank, timing))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else Timing()


def estimate_interval(steps: Floats) -> float:
    """Return the time per row from `steps`, which hold no gap. Lost samples do not lengthen it."""
    return float(_select_sampling_steps(steps).mean())


def round_rate(rate: float, tolerance: float) -> float:
    """Return the shortest decimal within the relative `tolerance` of `rate` or, below 1 Hz, of its period."""
    value = max(rate, 1 / rate)
    roundings = (float(f"{value:.{digit_count}g}") for digit_count in range(1, 18))
    rounded = next(each for each in roundings if abs(each - value) <= tolerance * value)
    return rounded if rate >= 1 else 1 / rounded


class ClockTracker:
    """Follows `clock` through one device's rows. The breaks do not depend on the batch boundaries."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._last_time: Floats | None = None
        self._rows_since_time = 0  # those whose time is invalid
        self._step_history = np.zeros(STEP_HISTORY_LENGTH)  # the last steps that were not zero
        self._unchecked_steps = np.zeros(0)
        self._block_length = int(min(RATE_BLOCK_STEPS * clock.max_step / clock.interval, MAX_RATE_BLOCK_ROWS))

    def find_breaks(self, times: Floats) -> tuple[Bools, Floats]:
        """Return which rows follow a gap or a reset, and the other rows' steps. `times`: as `parse_times`."""
        is_break, rows = np.zeros(times.shape[1], bool), np.flatnonzero(~np.isnan(times[0]))
        if not len(rows):
            self._rows_since_time += len(is_break)
            return is_break, np.zeros(0)
        valid_times, previous_row = times[:, rows], -1 - self._rows_since_time
        last_time = self._last_time
        self._last_time, self._rows_since_time = valid_times[:, -1:], len(is_break) - 1 - int(rows[-1])
        if last_time is None:
            previous_row, rows = int(rows[0]), rows[1:]
        else:  # the number of interpretations may differ between batches
            shape = (max(len(last_time), len(times)), 1)
            valid_times = np.hstack([part + np.zeros(shape) for part in (last_time, valid_times)])
        steps = self._unwrap_steps(_compute_steps(valid_times), valid_times[0])
        steps /= np.diff(rows, prepend=previous_row)
        is_break[rows] = (steps < -self.clock.max_step) | self._find_gaps(steps)
        return is_break, steps[~is_break[rows]]

    def find_other_interval(self, steps: Floats, expected: float, tolerance: float) -> float | None:
        """Return the interval that `steps` and their predecessors show, if it is not `expected`.

        `tolerance` is relative. Blocks are tested separately, so a change in a long log shows too.
        """
        steps = np.concatenate([self._unchecked_steps, steps])
        *blocks, self._unchecked_steps = np.split(
            steps, range(self._block_length, len(steps) + 1, self._block_length)
        )
        for block in (*blocks, self._unchecked_steps):
            if len(block) >= MIN_STEP_COUNT and (interval := estimate_interval(block)) > 0:
                margin = tolerance * expected + self.clock.max_step / len(block)
                if min(abs(interval - expected), abs(block.mean() - expected)) > margin:
                    return interval
        return None

    def _unwrap_steps(self, steps: Floats, times: Floats) -> Floats:
        """A counter that overflows, or a time of day at midnight, still advances by a usual step."""
        falls, formats = np.flatnonzero(steps < -self.clock.max_step), self.clock.formats.values()
        is_ticks = "ticks" in formats
        for period in COUNTER_PERIODS if is_ticks else (3600, DAY_SECONDS):
            unwrapped = steps[falls] + period
            is_wrap = (unwrapped > 0) & (unwrapped <= self.clock.max_step) & (times[falls] < period)
            if is_ticks and period == COUNTER_PERIODS[0]:  # too short to tell from a reset by less
                is_wrap &= unwrapped == self.clock.interval
            steps[falls[is_wrap]] = unwrapped[is_wrap]
        return steps

    def _find_gaps(self, steps: Floats) -> Bools:
        """A long step after several as long is a lower rate, not a gap."""
        rises = np.flatnonzero(steps > 0)
        history = np.concatenate([self._step_history, steps[rises]])
        self._step_history = history[-STEP_HISTORY_LENGTH:]
        is_long = steps[rises] > self.clock.max_step
        recent = np.lib.stride_tricks.sliding_window_view(history, STEP_HISTORY_LENGTH)[:-1][is_long]
        long_rows, shortest = rises[is_long], recent.min(axis=1)
        is_gap = np.zeros(len(steps), bool)
        is_gap[long_rows] = (shortest <= self.clock.max_step / 2) | (steps[long_rows] > GAP_RATIO * shortest)
        return is_gap


def _list_clock_groups(
    columns: Sequence[HeadColumn], formats: Mapping[int, TimeFormat]
) -> Iterator[list[HeadColumn]]:
    """Yield each set of `columns` that may add up to a time: a date, a time of day, and calendar fields."""
    fields = [column for column in columns if formats[column.index] in CALENDAR_FIELDS]
    fractions = [column for column in fields if formats[column.index] in ("millisecond", "microsecond")]
    dates = [column for column in columns if _is_date_only(column, formats[column.index])][:1]
    times = [column for column in columns if column not in (*fields, *dates)]
    for column in times:
        if formats[column.index] == "ticks":
            yield [column]
        else:
            yield [*dates, column, *fractions]
    if fields != fractions or dates:
        yield [*dates, *fields]


def _is_date_only(column: HeadColumn, time_format: TimeFormat) -> bool:
    if time_format != "datetime":
        return time_format == "packed_date"
    cell = column.text_cells[len(column.text_cells) // 2] if column.is_text else ":"
    return ":" not in cell and sum(map(str.isdigit, cell)) <= len("yyyymmdd")


def _compute_steps(times: Floats) -> Floats:
    """Of the interpretations in `times` (interpretations, rows), each step takes the shortest."""
    steps = np.diff(times, axis=1)
    closest: Ints = abs(steps).argmin(axis=0) if len(steps) > 1 else np.zeros(steps.shape[1], np.int64)
    return steps[closest, np.arange(len(closest))]


def _measure_timing(formats: dict[str, TimeFormat], tick_seconds: float | None, steps: Floats) -> Timing:
    rises = steps[steps > 0]
    if len(steps) < MIN_STEP_COUNT or len(rises) < max(2, 2 * int(np.count_nonzero(steps < 0))):
        return Timing()
    is_regular, max_step = _is_regular(steps), GAP_RATIO * float(np.quantile(rises, 0.5, method="lower"))
    if not is_regular:
        max_step = max(max_step, BURST_RATIO * float(np.quantile(rises, BURST_QUANTILE, method="lower")))
    sampling_steps = _select_sampling_steps(steps[abs(steps) <= max_step])
    if (interval := float(sampling_steps.mean())) <= 0:
        return Timing()
    error = 2 * sampling_steps.std() / np.sqrt(len(sampling_steps)) / interval
    rate = round_rate(
        1 / (interval * (tick_seconds or 1)), float(np.clip(error, MIN_RATE_ROUNDING, MAX_RATE_ROUNDING))
    )
    clock = Clock(formats, tick_seconds, 1 / (rate * (tick_seconds or 1)), max_step, is_regular)
    return Timing(rate if tick_seconds else None, clock)


def _is_regular(steps: Floats) -> bool:
    median = np.median(steps)
    return bool(median > 0 and (abs(steps - median) <= median / 2).mean() >= MIN_REGULAR_FRACTION)


def _select_sampling_steps(steps: Floats) -> Floats:
    """Return the `steps` whose mean is the interval."""
    if not _is_regular(steps):  # a coarse clock times only the rows from its first tick to its last
        rises = np.flatnonzero(steps > 0)
        return steps[rises[0] + 1 : rises[-1] + 1] if len(rises) > 1 else np.zeros(1)
    median = np.median(steps)
    # Steps of 1 and 2 in the clock's last digit come from rounding; longer ones, from lost samples.
    if any(np.isclose(median, digit, rtol=0.01, atol=0) for digit in (1, 2, 1e-3, 2e-3)):
        return steps
    return steps[abs(steps - median) <= 0.75 * median]
