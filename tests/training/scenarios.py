"""Simulated logs, and helpers that run tree selection on them without the reader."""

from dataclasses import replace

import numpy as np

from tinyforest.codegen.budget import Budget
from tinyforest.data.sample import Sample
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.settings import ForestSettings
from tinyforest.model.options import SelectionSettings
from tinyforest.training.context import SelectionContext
from tinyforest.training.metrics import ScoreHistogram
from tinyforest.training.selection import SELECTORS, select_detector

NO_BUDGET, UNO_BUDGET = Budget("avr"), Budget("avr", flash=2048)


def simulate_log(seed, row_count=3000, fault_rate=0.05):
    """Return rows and labels: two correlated columns that a fault separates, and four of noise."""
    rng = np.random.default_rng(seed)
    rows, truth = rng.normal(size=(row_count, 6)), rng.random(row_count) < fault_rate
    rows[:, 1] = rows[:, 0] + 0.2 * rows[:, 1]
    rows[truth, :2] = rng.normal([0.8, -0.8], 0.25, (truth.sum(), 2))
    return rows.astype(np.float32), truth.astype(np.int8)


def simulate_normal_rows(seed, row_count):
    return simulate_log(seed, row_count, fault_rate=0)[0]


def mask_labels(truth, labelled_fraction=0.2):
    return np.where(np.random.default_rng(0).random(len(truth)) < labelled_fraction, truth, -1)


def create_context(rows, labels=None, budget=NO_BUDGET, given_forest=None, **forest_settings):
    sample = Sample.from_rows(rows, labels)
    ranges = ValidRanges.fit(tuple(f"x{column}" for column in range(rows.shape[1])), sample.extrema)
    sample = replace(sample, values=ranges.number_type.cast(rows))
    schema = FeatureSchema.from_ranges(ranges)
    return SelectionContext(sample, schema, ForestSettings(**forest_settings), budget, given_forest)


def run_selector(method, context):
    """Return the integer model, skipping cross-validation and the threshold."""
    return SELECTORS[method](context).integer_model


def fit_detector(context, compute_curves=False, **settings):
    """Return the integer model and its validation metrics."""
    detector = select_detector(context, SelectionSettings(compute_curves=compute_curves, **settings))
    return detector.integer_model, detector.metrics


def score_rows(model, rows):
    return model.compute_raw_scores(model.schema.ranges.number_type.cast(rows))


def predict_alarms(model, rows):
    return score_rows(model, rows) > model.threshold


def measure_precision(model, rows, truth):
    return ScoreHistogram.from_scores(score_rows(model, rows), truth == 1).average_precision
