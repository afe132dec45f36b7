"""The report: one HTML page that needs no script and no network."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tinyforest.codegen.templating import get_environment
from tinyforest.common.arrays import Floats, Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.common.files import read_prefix, require_replaceable, write_atomically
from tinyforest.common.units import format_event_rate, format_percent
from tinyforest.common.version import __version__
from tinyforest.data.reservoir import ReservoirSampler
from tinyforest.data.sample import Sample
from tinyforest.evaluation.metrics import Evaluation, Evaluator
from tinyforest.evaluation.plots import ClassScores, plot_flash_curve, plot_tree_ranking
from tinyforest.evaluation.score_map import FeatureProfile, plot_score_map
from tinyforest.evaluation.spectra import compare_spectra
from tinyforest.evaluation.timeline import ScoreTimeline
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.inference.predictor import CategoryPredictions
from tinyforest.model.schema import CategoryModel, Model
from tinyforest.model.summary import ModelSummary, summarize_model
from tinyforest.quantization.attribution import FeatureAttribution
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel

SIGNATURE = b'<meta name="generator" content="tinyforest'
SAMPLE_ROW_COUNT = 400
FORMATTERS = {
    "format_count": "{:,.0f}".format,
    "format_percent": format_percent,
    "format_event_rate": format_event_rate,
}


@dataclass(frozen=True)
class LogAnalysis:
    """What the report shows of the user's log."""

    evaluation: Evaluation
    scores: ClassScores
    timeline: ScoreTimeline
    sample: Sample | None
    alarms: Rows | None  # the features of a uniform sample of them
    attributions: list[tuple[str, float]]  # each feature's fraction of the alarms, in descending order


def write_report(
    model: Model,
    path: Path,
    name: str = "detector",
    predictions: Iterable[CategoryPredictions] | None = None,
    category: str | None = None,
    map_columns: tuple[str, ...] = (),
) -> None:
    """Write the report on `model`, titled `name`, to `path`, with its `predictions` on a log if given.

    A fleet gets a table of its detectors, or the full page for one `category`. `map_columns` are the two
    axes of the score map.
    """
    require_replaceable(path, "a tinyforest report", lambda file: SIGNATURE in read_prefix(file, 256))
    if category is not None:
        entry = model.find_category(category)
        model, name = model.replace(categories=(entry,)), f"{name} for {category}"
        predictions = predictions and (each for each in predictions if each.category == entry.category)
    analysis = None if predictions is None else _analyze_log(model, predictions)
    write_atomically(path, render_report(model, name, analysis, map_columns).encode())


def render_report(
    model: Model, name: str, analysis: LogAnalysis | None = None, map_columns: tuple[str, ...] = ()
) -> str:
    """The HTML that `write_report` writes. Without `analysis`, it contains no row of the user's data."""
    summary, evaluation = summarize_model(model), analysis and analysis.evaluation
    variables = {"name": name, "version": __version__, "summary": summary, "evaluation": evaluation}
    if _has_single_detector(model):
        page, variables = (
            "detector",
            variables | _create_detector_variables(model, summary, analysis, map_columns),
        )
    elif map_columns:
        raise TinyforestError("this model has a detector for each category: choose the map's with --for")
    else:
        page = "fleet"
    environment = get_environment().overlay(autoescape=True)
    return environment.get_template(f"report/{page}.html.j2", globals=FORMATTERS).render(variables)


def _has_single_detector(model: Model) -> bool:
    return len(model.categories) == len(model.trained_categories) == 1


def _create_detector_variables(
    model: Model, summary: ModelSummary, analysis: LogAnalysis | None, map_columns: tuple[str, ...]
) -> dict[str, Any]:
    (category_model,), (detector,) = model.trained_categories, summary.detectors
    integer_model, metrics = category_model.integer_model, category_model.metrics
    curve, ranking = (metrics.flash_curve, metrics.tree_ranking) if metrics else (None, None)
    profile, schema, rate = (
        FeatureProfile.from_integer_model(integer_model),
        integer_model.schema,
        model.options.rate,
    )
    has_graded_inputs = integer_model.distance and schema.pipeline.is_identity
    return {
        "board": model.board,
        "detector": detector,
        "inputs": schema.input_ranges,
        "alarm_limits": integer_model.alarm_limits if has_graded_inputs else None,
        "timeline": analysis and analysis.timeline.plot_scores(integer_model.threshold, rate),
        "spectra": compare_spectra(schema, _select_valid_alarms(integer_model, analysis), rate),
        "held_out_scores": metrics and ClassScores.from_metrics(metrics),
        "log_scores": analysis and analysis.scores,
        "attributions": analysis and analysis.attributions,
        "curve": curve,
        "flash_chart": curve
        and plot_flash_curve(curve, detector.trees or detector.prototypes, summary.flash_budget),
        "importances": _rank_features(integer_model, profile.importances),
        "score_map": plot_score_map(
            integer_model, map_columns, analysis.sample if analysis else None, profile
        ),
        "tree_charts": ranking and plot_tree_ranking(ranking),
    }


def _select_valid_alarms(integer_model: IntegerModel, analysis: LogAnalysis | None) -> Rows | None:
    """The spectrum of a stuck sensor would dominate the axis."""
    if analysis is None or analysis.alarms is None:
        return None
    alarms = analysis.alarms[compute_raw_scores(integer_model, analysis.alarms) < INVALID_SCORE]
    return alarms if len(alarms) else None


def _analyze_log(model: Model, predictions: Iterable[CategoryPredictions]) -> LogAnalysis:
    evaluator, feature_count = Evaluator(model), len(model.categories[0].schema.ranges.names)
    row_sampler, alarm_sampler = (ReservoirSampler(feature_count, SAMPLE_ROW_COUNT, seed=0) for _ in range(2))
    is_single, timeline = _has_single_detector(model), ScoreTimeline()
    for each in predictions:
        evaluator.add_predictions(each)
        if is_single and isinstance(each.category_model, CategoryModel):
            timeline.add_predictions(each)
            row_sampler.add_batch(each.features)
            alarm_sampler.add_batch(each.features.take(np.flatnonzero(each.anomaly)))
    evaluation, scores = evaluator.compute_evaluation(), ClassScores.from_counts(evaluator.pool_counts())
    alarms, attributions = None, []
    if sample := _get_sample(alarm_sampler):
        alarms = sample.values[sample.uniform_mask]
        attributions = _attribute_alarms(model.trained_categories[0].integer_model, alarms)
    return LogAnalysis(evaluation, scores, timeline, _get_sample(row_sampler), alarms, attributions)


def _get_sample(sampler: ReservoirSampler) -> Sample | None:
    reservoir = sampler.get_reservoir()
    return reservoir.to_sample() if reservoir.rows_seen else None


def _attribute_alarms(integer_model: IntegerModel, alarms: Rows) -> list[tuple[str, float]]:
    """For each feature, the fraction of `alarms` to which it contributes most."""
    if not (attribution := FeatureAttribution.from_integer_model(integer_model)):
        return []
    rows = integer_model.schema.ranges.number_type.cast(alarms)
    contributions = attribution.compute_contributions(rows, partial(compute_raw_scores, integer_model))
    # Out-of-range features tie.
    is_top = (contributions == contributions.max(axis=1, keepdims=True)) & (contributions > 0)
    return _rank_features(integer_model, (is_top / is_top.sum(axis=1, keepdims=True).clip(1)).mean(axis=0))


def _rank_features(integer_model: IntegerModel, fractions: Floats) -> list[tuple[str, float]]:
    order = np.argsort(-fractions, kind="stable")[: np.count_nonzero(fractions)]
    return [(integer_model.schema.ranges.names[feature], fractions[feature]) for feature in order]
