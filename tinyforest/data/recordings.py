"""Splits a source into recordings at gaps, resets and blank lines, and refuses another sample rate."""

from collections.abc import Sequence

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import Batch, group_by_category
from tinyforest.data.clock_columns import list_head_columns
from tinyforest.data.clocks import MAX_RATE_ROUNDING, ClockTracker, detect_timing, round_rate
from tinyforest.data.names import ColumnIndex, format_names
from tinyforest.data.options import ReadOptions
from tinyforest.data.source import MAX_NOTE_EXAMPLES, Chunk, NoteCollector, Source
from tinyforest.data.timestamps import parse_times
from tinyforest.data.timing import RECORDING_NOTES, Clock, Timing

MIN_CAPTURE_LENGTH = 16  # blank lines closer than this are formatting
CAPTURE_LENGTH_TOLERANCE = 0.02  # a capture may have lost a few lines
IRREGULAR_RATE_TOLERANCE = 0.25


def find_timing(source: Source, options: ReadOptions, reading_indices: Sequence[int]) -> Timing:
    """Return the timing of `source`: with the saved clock if it has those columns, or else with its own."""
    column_index, saved = ColumnIndex(source.name, source.names), options.timing
    excluded = (options.label, options.recording, *options.categories, *options.ignore)
    indices = sorted({*column_index.find_other_columns([*filter(None, excluded)])} - {*reading_indices})
    if saved.clock and all(column_index.find_column(name) in indices for name in saved.clock.formats):
        return Timing(source.sample_rate, saved.clock)
    timing = Timing()
    if indices:
        categories = (column_index.find_column(name) for name in options.categories)
        timing = detect_timing(
            list_head_columns(source, indices, [*(i for i in categories if i is not None)])
        )
    return timing.replace(rate=source.sample_rate or timing.rate)


class CaptureDetector:
    """Tells the blank or comment lines between captures of equal length from stray ones."""

    def __init__(self, saved_length: int | None) -> None:
        self.length: int | None = None
        self._candidate_length = saved_length
        self._last_line: int | None = None
        self._row_count, self._last_separator, self._last_start = 0, 0, 0

    def find_starts(self, line_numbers: Ints) -> Bools:
        """Return which rows start a capture, given the `line_numbers` of each chunk in turn."""
        is_first_chunk = self._last_line is None
        previous = line_numbers[0] if self._last_line is None else self._last_line
        separators = np.flatnonzero(np.diff(line_numbers, prepend=previous) > 1) + self._row_count
        if is_first_chunk:
            self._detect_length(separators, len(line_numbers))
        is_start = np.zeros(len(line_numbers), bool)
        for row in separators.tolist():
            run_length, self._last_separator = row - self._last_separator, row
            if not self.length and self._candidate_length and _is_close(run_length, self._candidate_length):
                self.length = self._candidate_length
            if (not is_first_chunk or len(separators) == 1) and run_length >= MIN_CAPTURE_LENGTH:
                self._candidate_length = run_length
            if self.length and row - self._last_start >= (1 - CAPTURE_LENGTH_TOLERANCE) * self.length:
                is_start[row - self._row_count], self._last_start = True, row
        self._last_line, self._row_count = int(line_numbers[-1]), self._row_count + len(line_numbers)
        return is_start

    def _detect_length(self, separators: Ints, row_count: int) -> None:
        """Two separators or more must delimit equal runs, which hold most of the `row_count` rows."""
        runs = np.diff(separators, prepend=0, append=row_count)
        length = int(np.quantile(runs, 0.5, weights=runs, method="inverted_cdf"))
        is_capture = _is_close(runs, length)
        has_captures = (
            len(separators) >= 2 and is_capture.sum() >= 2 and 2 * runs[is_capture].sum() > row_count
        )
        if has_captures and length >= MIN_CAPTURE_LENGTH:
            self.length = length
            if is_capture[1]:  # the log may begin inside a capture
                self._last_start = int(separators[0]) - length


class RecordingSplitter:
    """Numbers the recordings of one source. `timing` is its own, and `options.timing` the expected one."""

    def __init__(self, source: Source, timing: Timing, options: ReadOptions, notes: NoteCollector) -> None:
        self._source, self._options, self._notes = source, options, notes
        self.clock, self.captures = timing.clock, CaptureDetector(options.timing.capture_length)
        self._trackers: dict[tuple[str, ...], ClockTracker] = {}
        self._break_counts: dict[tuple[str, ...], int] = {}
        self._capture_count = 0
        self._expected_rate = options.timing.rate or options.rate
        self._has_stated_rate = source.sample_rate is not None
        actual, expected, tolerance = source.sample_rate, self._expected_rate, options.rate_tolerance
        if actual and expected and tolerance and abs(actual / expected - 1) > tolerance:
            raise self._create_rate_error(f"{actual:g} Hz", f"{expected:g} Hz")

    def number_recordings(self, batch: Batch, chunk: Chunk, header_lines: Sequence[int]) -> Ints:
        """Return a number for each row of `batch` that changes, within a category, at each new recording.

        `header_lines` are the line numbers of the repeated headers since the previous batch's last row.
        """
        is_start = np.zeros(len(batch), bool)
        if self._source.row_unit == "line" and not self._source.buffer_length:
            is_start = self.captures.find_starts(chunk.row_numbers)
        if not self.clock:  # some programs repeat their header periodically, which only a clock reveals
            rows = np.searchsorted(chunk.row_numbers, header_lines)
            is_start[rows[rows < len(batch)]] = True
        numbers = self._capture_count + np.cumsum(is_start)
        self._capture_count = int(numbers[-1])
        if self.clock:
            times = parse_times(self.clock.formats, batch.text)
            for category, rows in group_by_category(batch, self._options.categories):
                if category not in self._trackers:
                    self._trackers[category], self._break_counts[category] = ClockTracker(self.clock), 0
                is_break, steps = self._trackers[category].find_breaks(times[:, rows])
                self._check_rate(self._trackers[category], steps, category)
                numbers[rows] += self._break_counts[category] + np.cumsum(is_break)
                self._break_counts[category] += int(is_break.sum())
                is_start[rows] |= is_break
        lines = chunk.row_numbers[is_start]
        examples = [
            f"{self._source.name} {self._source.row_unit} {line}" for line in lines[:MAX_NOTE_EXAMPLES]
        ]
        for example in examples + [""] * (len(lines) - len(examples)):
            self._notes.add_occurrence(*RECORDING_NOTES, example)
        return numbers

    def _check_rate(self, tracker: ClockTracker, steps: Floats, category: tuple[str, ...]) -> None:
        clock, tolerance = tracker.clock, self._options.rate_tolerance
        if not tolerance or self._has_stated_rate:
            return
        expected = clock.interval
        if clock != self._options.timing.clock and clock.tick_seconds and self._expected_rate:
            expected = 1 / (self._expected_rate * clock.tick_seconds)
        tolerance = tolerance if clock.is_regular else max(tolerance, IRREGULAR_RATE_TOLERANCE)
        if interval := tracker.find_other_interval(steps, expected, tolerance):
            rates = (_format_rate(clock, each) for each in (interval, expected))
            hint = f", or give {format_names(clock.formats)} to --ignore if that is not the sampling clock"
            raise self._create_rate_error(*rates, category=category, hint=hint)

    def _create_rate_error(
        self, actual: str, expected: str, *, category: tuple[str, ...] = (), hint: str = ""
    ) -> TinyforestError:
        subject = f"{format_names(category)} in " * any(category) + self._source.name
        return TinyforestError(
            f"{subject} is sampled at {actual}, but the model's rate is {expected}, and its windows or "
            f"averages depend on that: resample the log, or train a model for each rate{hint}"
        )


def _format_rate(clock: Clock, interval: float) -> str:
    if clock.tick_seconds:
        return f"{round_rate(1 / (interval * clock.tick_seconds), MAX_RATE_ROUNDING):g} Hz"
    return f"one row per {1 / round_rate(1 / interval, MAX_RATE_ROUNDING):g} of {format_names(clock.formats)}"


def _is_close(length: int | Ints, expected: int) -> Bools:
    return abs(np.asarray(length) - expected) <= CAPTURE_LENGTH_TOLERANCE * expected
