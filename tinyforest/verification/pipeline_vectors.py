"""Synthetic readings that exercise a feature pipeline and, through it, the trees."""

import numpy as np

from tinyforest.common.arrays import Floats, Rows, get_key_limits
from tinyforest.features.activity import Activity, list_comparisons
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.ranges import ValidRanges, compute_spans
from tinyforest.features.smoothing import HEADROOM_SPANS, MAX_SPAN_STEPS
from tinyforest.features.stream import transform_readings
from tinyforest.quantization.integer_model import IntegerModel
from tinyforest.verification.spectrum_vectors import generate_extreme_spectra, shape_noise

TARGET_SAMPLE_COUNT = 8000  # of typical readings; few enough to emulate quickly
MIN_WINDOW_COUNT, MAX_WINDOW_COUNT = 4, 1000
MAX_CELL_COUNT = 1 << 22
SEARCH_ITERATIONS, SPECTRUM_SEARCH_ITERATIONS = 120, 20  # shaped noise starts much closer
ITERATIONS_PER_CHECK, AMPLE_IN_RANGE_FRACTION = 20, 0.9  # the search ends once that many windows pass
IDLE_CASE_COUNT = 48
MAX_WINDOW_READINGS = 1 << 24  # in all results' windows: with a short hop, each reading is in many


def generate_pipeline_vectors(integer_model: IntegerModel) -> Rows:
    """Readings (rows x inputs) in consecutive windows: typical ones, then extreme and invalid ones shuffled.

    `integer_model` must have a pipeline other than the identity.
    """
    rng, pipeline = np.random.default_rng(0), integer_model.schema.pipeline
    ranges, settings = pipeline.input_ranges, pipeline.settings
    length, hop, input_count = settings.window_length, settings.hop_length, len(ranges.names)
    padded_length = length + (-length % hop if hop <= TARGET_SAMPLE_COUNT else 0)  # each starts on a hop
    window_count = TARGET_SAMPLE_COUNT // padded_length // (settings.overlap_count + 1)
    shape = (min(max(window_count, MIN_WINDOW_COUNT), MAX_WINDOW_COUNT), length, input_count)
    if pipeline.windowing:
        typical = _to_readings(ranges.narrow(), _search_typical_windows(rng, integer_model, shape))
    elif pipeline.smoothing:
        typical = _generate_smoothed_rows(rng, pipeline, shape)
    else:
        typical = _to_readings(ranges, 0.5 + rng.uniform(-0.5, 0.5, shape) * rng.random((shape[0], 1, 1)))
    max_count = max(MIN_WINDOW_COUNT, MAX_CELL_COUNT // (padded_length * input_count))
    extreme = _to_readings(ranges, _generate_extreme_windows(length, input_count)[:max_count])
    has_spectrum = pipeline.windowing and pipeline.windowing.spectrum
    if has_spectrum:
        spectra = generate_extreme_spectra(rng, length, input_count)[:max_count]
        extreme = np.concatenate([extreme, _to_readings(ranges, spectra)])
    edge_cases = np.concatenate([extreme, _insert_boundary_readings(rng, typical, ranges, max_count)])
    if pipeline.activity and pipeline.activity.row_condition:
        idle_cases = _generate_idle_cases(rng, typical, pipeline.activity, max_count)
        edge_cases = np.concatenate([edge_cases, idle_cases])
    slowest_to_convert = ranges.number_type.cast(
        np.ones((1, length, input_count)).clip(ranges.low, ranges.high)
    )
    if has_spectrum:  # the slowest push also rescales a full segment
        if ranges.type_name != "float":
            slowest_to_convert[0] = ranges.low
        slowest_to_convert[0, -1] = ranges.number_type.cast(ranges.high)
    windows = np.concatenate([typical, rng.permutation(edge_cases), slowest_to_convert, typical[:2]])
    padding = np.arange(padded_length) % length
    max_rows = hop * max(MIN_WINDOW_COUNT, MAX_WINDOW_READINGS // (length * input_count))
    if not settings.overlap_count or len(windows) * padded_length <= max_rows:
        return windows[:, padding].reshape(-1, input_count)
    # An invalid reading hides the rest of a window's length, so the cases that may hold one come last.
    count = max(1, max_rows // padded_length // 3)
    groups = (typical[1:], rng.permutation(extreme), rng.permutation(edge_cases[len(extreme) :]))
    selected = np.concatenate([typical[:1], *(group[:count] for group in groups)])[:, padding]
    rest = selected[1:, : min(padded_length, max_rows // 3 // hop * hop)]
    return np.concatenate([selected[0], *rest])


def _to_readings(ranges: ValidRanges, fractions: Floats) -> Rows:
    """Map `fractions` of each column's valid range to readings."""
    return ranges.number_type.cast(
        (ranges.low + (ranges.high - ranges.low) * fractions).clip(ranges.low, ranges.high)
    )


def _generate_smoothed_rows(
    rng: np.random.Generator, pipeline: FeaturePipeline, shape: tuple[int, int, int]
) -> Rows:
    """Growing noise about the training means, then both range limits, held to move the averages."""
    smoothing, ranges, raw_signals = pipeline.smoothing, pipeline.input_ranges, pipeline.raw_signals
    assert smoothing
    means, spans = (ranges.low + ranges.high) / 2, compute_spans(ranges.bounds)
    means[raw_signals] = np.ldexp(smoothing.offsets, smoothing.exponents)[raw_signals]
    spans[raw_signals] = np.ldexp(float(MAX_SPAN_STEPS), smoothing.exponents)[raw_signals]
    amplitudes = np.geomspace(0.01, 2, shape[0])[:, None, None]
    rows = (means + spans * amplitudes * rng.uniform(-1, 1, shape)).clip(ranges.low, ranges.high)
    limits = np.clip(
        [means + HEADROOM_SPANS * spans, means - HEADROOM_SPANS * spans], ranges.low, ranges.high
    )
    held = np.repeat(limits, min(HEADROOM_SPANS * smoothing.length, shape[0] // 4), axis=0)[:, None]
    return ranges.number_type.cast(np.concatenate([rows, held]))


def _generate_extreme_windows(length: int, input_count: int) -> Floats:
    """Steps, impulses, ramps and square waves, which minimize and maximize each accumulator."""
    time = np.arange(length)
    square_waves = [time >> octave & 1 for octave in range(length.bit_length() + 1)]
    waveforms = np.array([time >= length // 2, time == 0, time / length, *square_waves])
    windows = np.stack([waveforms, 1 - waveforms], axis=1).reshape(-1, length, 1)
    return np.broadcast_to(windows, (len(windows), length, input_count))


def _insert_boundary_readings(
    rng: np.random.Generator, windows: Rows, ranges: ValidRanges, max_count: int
) -> Rows:
    """Copies of `windows` with one reading on or just outside its range, at the type's limits, or zero."""
    number_type, low, high = ranges.number_type, ranges.low_keys, ranges.high_keys
    type_limits = get_key_limits(number_type)
    if ranges.type_name == "float":
        type_limits += [-1, 2]  # infinity and NaN
    keys = np.ravel(np.broadcast_arrays(low - 1, high + 1, low, high, *type_limits, 0))[:max_count]
    indices, (window_count, length, input_count) = np.arange(len(keys)), windows.shape
    copies = windows[indices % window_count]
    copies[indices, rng.integers(length, size=len(keys)), indices % input_count] = number_type.from_keys(keys)
    return copies


def _generate_idle_cases(rng: np.random.Generator, windows: Rows, activity: Activity, max_count: int) -> Rows:
    """Copies of `windows` with a row of zeros or of readings next to the thresholds, some unusable."""
    ranges, copies = activity.input_ranges, windows[np.arange(min(IDLE_CASE_COUNT, max_count)) % len(windows)]
    number_type, rows = ranges.number_type, copies[:, rng.integers(windows.shape[1])]
    rows[rng.random(rows.shape) < 0.3] = 0
    for comparison in list_comparisons(activity.row_condition):
        if not comparison.expression:
            key = number_type.ceil_to_keys(np.array([comparison.round_threshold(ranges.type_name)]))
            keys = (key + rng.integers(-1, 2, len(rows))).clip(ranges.low_keys.min(), ranges.high_keys.max())
            is_replaced = rng.random(len(rows)) < 0.5
            rows[is_replaced, comparison.index] = number_type.from_keys(keys[is_replaced])
    return np.concatenate([copies, _insert_boundary_readings(rng, copies, ranges, max_count)])


def _search_typical_windows(
    rng: np.random.Generator, integer_model: IntegerModel, shape: tuple[int, int, int]
) -> Floats:
    """Hill-climb to windows whose features pass the range check, so that the trees are evaluated."""
    pipeline, ranges, features = (
        integer_model.schema.pipeline,
        integer_model.alarm_limits.select_columns(integer_model.computed_features),
        integer_model.computed_features,
    )
    window_count, _, input_count = shape
    input_ranges = pipeline.input_ranges.narrow()
    targets = rng.uniform(0.3, 0.7, (window_count, len(features)))
    dependencies = np.zeros((len(features), input_count))
    for index, feature in enumerate(features):
        dependencies[index, pipeline.get_input_columns(feature)] = 1
    without_overlap = pipeline.replace(settings=pipeline.settings.replace(hop=None))

    def compute_fractions(windows: Floats) -> Floats:
        readings = _to_readings(input_ranges, windows).reshape(-1, input_count)
        values = transform_readings(without_overlap, readings)[:, features]
        return (values - ranges.low) / (ranges.high - ranges.low + 1)

    def compute_losses(windows: Floats) -> Floats:
        fractions = compute_fractions(windows)
        excess = np.maximum(abs(fractions - 0.5) - 0.45, 0)
        return np.nan_to_num((fractions - targets) ** 2 + 30 * excess, nan=1e9) @ dependencies

    best = shape_noise(integer_model.schema, 0.5 + rng.normal(0, 0.01, shape))
    has_spectrum = pipeline.windowing and pipeline.windowing.spectrum
    iteration_count = SPECTRUM_SEARCH_ITERATIONS if has_spectrum else SEARCH_ITERATIONS
    best_losses = compute_losses(best)
    for iteration in range(min(iteration_count, 4 * MAX_CELL_COUNT // best.size)):
        if iteration and not iteration % ITERATIONS_PER_CHECK:
            is_in_range = (abs(compute_fractions(best) - 0.5) <= 0.5).all(axis=1)
            if is_in_range.mean() >= AMPLE_IN_RANGE_FRACTION:
                break
        candidates = _mutate_windows(rng, best)
        losses = compute_losses(candidates)
        best = np.where((losses < best_losses)[:, None], candidates, best)
        best_losses = np.minimum(losses, best_losses)
    return best


def _mutate_windows(rng: np.random.Generator, windows: Floats) -> Floats:
    """For each window and column: shift its offset, add a tone, scale its amplitude, or soft-clip it."""
    window_count, length, input_count = windows.shape
    choice, parameter, phase, attenuation = rng.random((4, window_count, 1, input_count))
    gain = 0.2 * 0.01**attenuation * rng.normal(size=choice.shape)
    centered = windows - windows.mean(axis=1, keepdims=True)
    tone = np.cos(np.pi * (np.arange(length)[:, None] * length ** -(parameter**2) + 2 * phase))
    clip_level = abs(centered).max(axis=1, keepdims=True) * (0.3 + parameter) + 1e-9
    clipping = clip_level * np.tanh(centered / clip_level) - centered
    changes = [gain, gain * tone, centered * gain * 5]
    return windows + np.select([choice < 0.25, choice < 0.65, choice < 0.9], changes, clipping)
