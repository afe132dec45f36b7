"""Runs a feature pipeline over a log, batch by batch. The output does not depend on the batch boundaries."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Labels, Rows
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED, Batch
from tinyforest.features.activity import IDLE_SCORE, evaluate_condition
from tinyforest.features.conditioning import HighpassFilter
from tinyforest.features.expression import NO_FAILURE
from tinyforest.features.fixed_point import truncate_to_float32
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.smoothing import MovingAverages

VALUES_PER_BATCH = 1 << 22
SAMPLES_PER_CHUNK = 1 << 17


class FeatureStream:
    """The pipeline's state for one device. Push rows in time order, invalid ones included."""

    def __init__(self, pipeline: FeaturePipeline) -> None:
        self.pipeline = pipeline
        self._settings = pipeline.settings
        self._source_index: int | None = None
        self._recording_id: object = None
        self._recording_number = 0
        self._recording_row_count = 0
        self._tail: Batch | None = None  # the past rows that future windows can contain
        self._window_indices = np.zeros(0, np.int64)  # of the last push's windows, within their recordings
        self._verdict_history = np.zeros(0, bool)
        conditioning = pipeline.windowing and pipeline.windowing.conditioning
        self._highpass = HighpassFilter(conditioning) if conditioning and conditioning.highpass else None
        self._filtered = np.zeros(
            (0, len(pipeline.signal_names)), np.int64
        )  # the tail's rows, then the batch's
        self.idle_mask = np.zeros(0, bool)  # of the last push's output rows, if the pipeline has --active
        self._averages = MovingAverages(pipeline.smoothing) if pipeline.smoothing else None

    def push(self, batch: Batch) -> Batch:
        """One row of features for each window that ends in `batch`, with its last row's position and text.

        An invalid or idle window has NaN for every feature, and an invalid one has an error too.
        The identity returns `batch` itself.
        """
        if self.pipeline.is_identity:
            return batch
        length, hop = self._settings.window_length, self._settings.hop_length
        starts = self._index_rows(batch) - (length - 1)
        batch_ends = np.flatnonzero((starts >= 0) & (starts % hop == 0))
        self._window_indices = starts[batch_ends] // hop
        rows = self._prepend_tail(batch)
        ends = batch_ends + len(rows) - len(batch)
        if self._highpass:
            filtered = _SignalChunk(self.pipeline, batch).filter_values(self._highpass, starts == 1 - length)
            self._filtered = np.vstack(
                [self._filtered[len(self._filtered) + len(batch) - len(rows) :], filtered]
            )
        values, errors, self.idle_mask = self._compute_features(rows, ends)
        if self._averages:
            values = np.hstack([values, self._averages.update(values, starts == 0, self.idle_mask)])
        labels = _label_windows(rows.labels, ends, length)
        return replace(batch.take(batch_ends), values=values, labels=labels, errors=errors)

    def mark_idle(self, raw: Ints) -> Ints:
        """The scores `raw` of the last push's output rows, with IDLE_SCORE for the idle ones and no other."""
        if not self.pipeline.activity:
            return raw
        return np.where(self.idle_mask, IDLE_SCORE, np.maximum(raw, IDLE_SCORE + 1))

    def debounce(self, verdicts: Bools) -> Bools:
        """Apply the K-of-N rule, if there is one, to `verdicts`: one per output row of the last push."""
        if not self._settings.steady:
            return verdicts
        min_votes, history_length = self._settings.steady
        history = np.concatenate([self._verdict_history, verdicts])
        self._verdict_history = history[-history_length:]
        ends = np.arange(len(history) - len(verdicts), len(history))
        vote_counts = _count_flags(history, ends, np.minimum(self._window_indices + 1, history_length))
        return (vote_counts >= min_votes) & ~self.idle_mask

    def _index_rows(self, batch: Batch) -> Ints:
        """Each row's index within its recording."""
        indices = np.arange(len(batch))
        if not len(batch):
            return indices
        is_start = self._find_recording_starts(batch)
        is_start[0] |= batch.source_index != self._source_index
        indices = indices - np.maximum.accumulate(np.where(is_start, indices, -self._recording_row_count))
        self._source_index, self._recording_row_count = batch.source_index, int(indices[-1]) + 1
        return indices % length if (length := self._settings.recording_rows) else indices

    def _find_recording_starts(self, batch: Batch) -> Bools:
        is_start = np.zeros(len(batch), bool)
        if (numbers := batch.recording_numbers) is not None:
            is_start, self._recording_number = (
                np.diff(numbers, prepend=self._recording_number) != 0,
                numbers[-1],
            )
        cells = batch.text.get(self._settings.recording or "")
        if cells is None:  # a log of a single recording needs no such column
            return is_start
        ids = np.array(cells.to_pylist(), object)
        is_start |= np.append(ids[0] != self._recording_id, ids[1:] != ids[:-1])
        self._recording_id = ids[-1]
        return is_start

    def _prepend_tail(self, batch: Batch) -> Batch:
        rows, tail = replace(batch, text={}), self._tail
        if tail:
            rows = Batch(
                np.concatenate([tail.values, batch.values]),
                np.concatenate([tail.labels, batch.labels]),
                np.concatenate([tail.positions, batch.positions]),
                errors=tail.errors | batch.errors,
            )
        self._tail = rows.take(np.arange(max(len(rows) - self._settings.window_length + 1, 0), len(rows)))
        return rows

    def _compute_features(self, rows: Batch, ends: Ints) -> tuple[Rows, dict[int, str], Bools]:
        """The features, errors and idle mask of the windows that end at `ends`, in cache-sized chunks."""
        pipeline, length = self.pipeline, self._settings.window_length
        exact_dtype = np.float64 if pipeline.feature_type_name == "int32" else np.float32
        names = pipeline.feature_names if pipeline.windowing else pipeline.signal_names
        values = np.empty((len(ends), len(names)), exact_dtype)
        errors: dict[int, str] = {}
        is_idle = np.zeros(len(ends), bool)
        chunk_indices = ends // max(SAMPLES_PER_CHUNK // len(pipeline.signal_names), 4 * length)
        for start, stop in pairwise([*np.unique(chunk_indices, return_index=True)[1], len(ends)]):
            first_row = ends[start] - length + 1
            chunk = _SignalChunk(pipeline, rows.take(np.arange(first_row, ends[stop - 1] + 1)))
            filtered = self._filtered[first_row : ends[stop - 1] + 1] if self._highpass else None
            values[start:stop], chunk_errors, is_idle[start:stop] = chunk.compute_features(
                ends[start:stop] - first_row, filtered
            )
            errors |= chunk_errors
        return values, errors, is_idle


def stream_readings(pipeline: FeaturePipeline, readings: Rows) -> Iterator[tuple[FeatureStream, Batch]]:
    """The features that the C computes from `readings` (rows x inputs) after one `init`, in batches."""
    stream = FeatureStream(pipeline.replace(settings=pipeline.settings.replace(recording_rows=None)))
    batch_count = 1 + len(readings) * len(pipeline.feature_names) // VALUES_PER_BATCH
    for indices in np.array_split(np.arange(len(readings)), batch_count):
        yield (
            stream,
            stream.push(Batch(readings[indices], np.full(len(indices), UNLABELLED, np.int8), indices)),
        )


def transform_readings(pipeline: FeaturePipeline, readings: Rows) -> Rows:
    """The output of `stream_readings` as one array (results x features), with NaN for no features."""
    return np.concatenate([batch.values for _, batch in stream_readings(pipeline, readings)])


class _SignalChunk:
    """The signals of consecutive rows, and the errors of the invalid rows."""

    def __init__(self, pipeline: FeaturePipeline, rows: Batch) -> None:
        self._pipeline, self._rows = pipeline, rows
        ranges = pipeline.input_ranges
        readings = ranges.number_type.cast(rows.values)
        self._violations = ranges.find_violations(readings)
        self._values, self._failed_steps = pipeline.compute_signals(
            np.where(self._violations, ranges.low, readings)
        )
        self._samples: Rows
        self._is_clipped = np.zeros(self._values.shape, bool)
        if pipeline.quantizer:
            self._samples, self._is_clipped = pipeline.quantizer.quantize_signals(self._values)
        self._is_invalid = ((self._failed_steps != NO_FAILURE) | self._is_clipped).any(axis=1)
        self._is_invalid |= self._violations.any(axis=1) | ~rows.get_usable_mask()
        self._is_idle = np.zeros(len(rows), bool)
        if pipeline.activity:
            self._is_idle = pipeline.activity.find_idle_rows(readings) & rows.get_usable_mask()
            self._is_invalid &= ~self._is_idle

    def filter_values(self, highpass: HighpassFilter, is_start: Bools) -> Ints:
        """The rows through `highpass`. As in the C, an invalid signal also holds those after it."""
        is_invalid = np.logical_or.accumulate((self._failed_steps != NO_FAILURE) | self._is_clipped, axis=1)
        is_invalid |= (self._violations.any(axis=1) | ~self._rows.get_usable_mask())[:, None]
        return highpass.filter_values(self._samples, ~is_invalid, is_start)

    def compute_features(self, ends: Ints, filtered: Ints | None) -> tuple[Rows, dict[int, str], Bools]:
        """The features of the windows that end at the rows `ends`, the errors by position, and the idle mask.

        `filtered` (rows x signals) is the output of the high-pass filter, if there is one.
        """
        pipeline, starts = self._pipeline, ends - self._pipeline.settings.window_length + 1
        if pipeline.windowing:
            features = pipeline.windowing.compute_features(
                self._samples if filtered is None else filtered, starts
            )
        elif pipeline.smoothing:
            features = self._samples[ends].astype(np.float32)
        else:
            features = truncate_to_float32(self._values[ends]) if pipeline.expressions else self._values[ends]
        last_invalid = np.maximum.accumulate(np.where(self._is_invalid, np.arange(len(self._rows)), -1))[ends]
        is_invalid = last_invalid >= starts
        is_idle = _count_flags(self._is_idle, ends, pipeline.settings.window_length) > 0
        is_idle |= ~evaluate_condition(pipeline.window_condition, features, "int16")
        features[is_invalid | is_idle] = np.nan
        messages = map(cache(self._describe_error), last_invalid[is_invalid].tolist())
        errors = dict(zip(self._rows.positions[ends[is_invalid]].tolist(), messages, strict=True))
        return features, errors, is_idle & ~is_invalid

    def _describe_error(self, row: int) -> str:
        if error := self._rows.errors.get(int(self._rows.positions[row])):
            return error
        if self._violations[row].any():
            column = int(self._violations[row].argmax())
            return self._pipeline.input_ranges.describe_violation(column, self._rows.values[row, column])
        for signal, expression in self._pipeline.expressions_by_signal.items():
            if self._failed_steps[row, signal] != NO_FAILURE:
                return expression.describe_failure(self._failed_steps[row, signal])
        signal = int(self._is_clipped[row].argmax())
        name, value = self._pipeline.signal_names[signal], self._values[row, signal]
        return f"{name} is {value:.7g}: far outside its training range"


def _count_flags(flags: Bools, ends: Ints, lengths: int | Ints) -> Ints:
    """The number of true `flags` in each interval of `lengths` that ends at `ends`, inclusive."""
    prefix_sums = np.append(0, np.cumsum(flags))
    return prefix_sums[ends + 1] - prefix_sums[ends + 1 - lengths]


def _label_windows(labels: Labels, ends: Ints, length: int) -> Labels:
    """A window is a fault if any row is one, normal if every row is, and otherwise unlabelled."""
    is_fault = _count_flags(labels == FAULT, ends, length) > 0
    is_normal = _count_flags(labels == NORMAL, ends, length) == length
    return np.select([is_fault, is_normal], [FAULT, NORMAL], UNLABELLED).astype(np.int8)
