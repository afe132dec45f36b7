"""Carries the tolerances of the readings to the features, and into the rows that a forest grows on."""

import numpy as np

from tinyforest.common.arrays import Floats, Rows
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.stream import transform_readings

MIN_ROW_COUNT, MAX_ROW_COUNT, WINDOW_COUNT = 2048, 1 << 16, 32
CHANGE_QUANTILE = 0.99
# A forest isolates the edges of its rows, so a tolerated change must lie well inside them.
JITTER_TOLERANCES = 2


def measure_feature_tolerance(pipeline: FeaturePipeline, readings: Rows, tolerance: Floats) -> Floats:
    """Return how far each feature moves when `readings` (rows x inputs) move by `tolerance` (inputs,).

    The pipeline runs on changed readings, which works for every stage, whether or not it is linear.
    """
    settings, ranges, rng = pipeline.settings, pipeline.input_ranges, np.random.default_rng(0)
    memory_length = max(settings.window_length, settings.overlap_count + 1)
    row_count = int(np.clip(WINDOW_COUNT * memory_length, MIN_ROW_COUNT, MAX_ROW_COUNT))
    readings = np.resize(readings[:row_count], (row_count, len(tolerance)))
    noise = rng.choice([-1, 1], readings.shape)
    steps = noise[np.arange(row_count) // (2 * memory_length + 1)]
    pulses = noise * (rng.random(readings.shape) < 1 / memory_length)

    def compute_features(signs: Rows) -> Floats:
        changed = np.clip(readings + signs * tolerance, ranges.low, ranges.high)
        return transform_readings(pipeline, changed).astype(np.float64)

    baseline = compute_features(np.zeros_like(noise))
    changes = (np.nan_to_num(abs(compute_features(signs) - baseline)) for signs in (noise, steps, pulses))
    return np.max([np.quantile(change, CHANGE_QUANTILE, axis=0) for change in changes], axis=0)


def add_jitter(rows: Rows, tolerance: Floats, seed: int) -> Floats:
    """Return `rows` (rows x features) with uniform noise that hides changes within `tolerance`."""
    noise = np.random.default_rng(seed).uniform(-JITTER_TOLERANCES, JITTER_TOLERANCES, rows.shape)
    return rows + noise * tolerance
