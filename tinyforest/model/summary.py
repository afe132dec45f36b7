"""The summary of a model that commands and the report show. Its field names are public JSON keys."""

import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tinyforest.common.boards import CORES
from tinyforest.data.batch import FAULT
from tinyforest.data.reservoir import Reservoir
from tinyforest.distance.profile import MEAN_RESIDUAL, get_slot_dtype
from tinyforest.distance.profile_scoring import DRIFT_STEP, compute_residuals
from tinyforest.features.activity import list_comparisons
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.smoothing import SLOW_CORRELATION, compute_neighbor_correlations
from tinyforest.features.window_statistics import STATISTICS
from tinyforest.model.budgets import get_implied_limits
from tinyforest.model.options import Options
from tinyforest.model.schema import CategoryEntry, CategoryModel, Model, format_category
from tinyforest.quantization.integer_model import INVALID_SCORE

MIN_CORRELATION_ROWS, MAX_CORRELATION_ROWS = 100, 10_000
MIN_SIGNAL_RATE = 500  # Hz; a faster log is taken to be vibration or sound
SUGGESTED_WINDOW_SECONDS, MAX_SUGGESTED_WINDOW = 0.125, 2048


class ProfileSummary(msgspec.Struct, frozen=True):
    """What a detector with --learn-on-device has learnt of one unit."""

    size: int  # bytes of one storage slot
    states: int
    prototype_rows: tuple[int, ...]  # the rows that each prototype stands for
    uses_trees: bool
    drift: float  # the largest shift from tracking, in mean deviations


class CategorySummary(msgspec.Struct, frozen=True):
    """Rates are fractions, measured on held-out rows; sizes are bytes; None means unknown."""

    category: str
    untrained_reason: str = msgspec.field(default="", name="unfit")
    rows_seen: int | None = None
    rows_left_out: int | None = None
    rows_idle: int | None = None
    rows_kept: int | None = None
    acceptance: float | None = None
    last_seen: int | None = None
    hash: str | None = None
    select: str | None = None
    trees: int = 0
    splits: int = 0
    prototypes: int = 0
    weights: int = 0  # the nonzero whitening weights
    features_used: tuple[str, ...] = ()
    threshold: float | None = None
    threshold_raw: int | None = None
    flash: int | None = None
    ram: int | None = None
    worst_cycles: int | None = None
    false_alarms: float | None = None
    worst_block: float | None = None
    detection: float | None = None
    average_precision: float | None = None
    faults: int = 0
    profile: ProfileSummary | None = None
    notes: tuple[str, ...] = ()


class ModelSummary(msgspec.Struct, frozen=True):
    columns: tuple[str, ...]
    ids: tuple[str, ...]
    category_columns: tuple[str, ...]
    input: str
    kind: str
    window: int | None
    hop: int | None
    expressions: tuple[str, ...]
    smooth: int | None
    active: str | None
    steady: str | None
    verdicts_per_second: float | None
    board: str | None
    optimize: str
    cycles_are: str  # "counted" or "modelled"
    flash_budget: int | None
    ram_budget: int | None
    implied: tuple[str, ...]  # which of "flash" and "ram" are a default fraction of the board
    detectors: tuple[CategorySummary, ...]
    notes: tuple[str, ...]


def summarize_model(model: Model) -> ModelSummary:
    """The settings of `model`, with the size, cost and validation metrics of each category."""
    options, board = model.options, model.board
    budget = model.budget or model.explicit_budget
    return ModelSummary(
        columns=model.columns,
        ids=options.id,
        category_columns=options.category,
        input=model.input_type,
        kind=options.forest_settings.kind,
        window=options.window,
        hop=options.window and options.feature_settings.hop_length,
        expressions=options.feature,
        smooth=options.feature_settings.smooth,
        active=options.active,
        steady=options.steady,
        verdicts_per_second=options.verdicts_per_second,
        board=board.id if board else None,
        optimize=options.optimize,
        cycles_are="counted" if board and CORES[board.core].family == "avr" else "modelled",
        flash_budget=budget.flash,
        ram_budget=budget.ram,
        implied=tuple(get_implied_limits(options, board)) if model.budget else (),
        detectors=tuple(_summarize_category(model, entry) for entry in model.categories),
        notes=model.notes,
    )


def _summarize_category(model: Model, entry: CategoryEntry) -> CategorySummary:
    fields: dict[str, Any] = {"last_seen": entry.last_seen, "notes": _collect_notes(model.options, entry)}
    if reservoir := entry.reservoir:
        fields |= {
            "rows_seen": reservoir.rows_seen - entry.excluded_count,
            "rows_left_out": reservoir.rows_left_out + entry.excluded_count,
            "rows_idle": reservoir.rows_idle,
            "rows_kept": len(reservoir.values),
            "acceptance": reservoir.acceptance_probability,
        }
    if isinstance(entry, CategoryModel):
        fields |= _summarize_detector(model, entry)
    else:
        fields["untrained_reason"] = entry.untrained_reason
    return CategorySummary(format_category(entry.category), **fields)


def _summarize_detector(model: Model, entry: CategoryModel) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "hash": entry.model_hash,
        "trees": entry.tree_count,
        "splits": entry.forest.split_count,
        "prototypes": entry.prototype_count,
        "weights": int((entry.distance.term_weights != 0).sum()) if entry.distance else 0,
        "features_used": tuple(
            entry.schema.ranges.names[index] for index in entry.integer_model.used_features
        ),
        "threshold": entry.threshold / INVALID_SCORE,
        "threshold_raw": entry.threshold,
    }
    if entry.integer_model.learning:
        fields["profile"] = _summarize_profile(entry)
    if model.board or model.options.flash or model.options.ram:
        cost = model.explicit_budget.estimate_cost(entry.integer_model)
        fields |= {"flash": cost.flash, "ram": cost.ram, "worst_cycles": cost.cycles}
        if (budget := (model.budget or model.explicit_budget).flash) is not None and cost.flash > budget:
            note = (
                f"The flash estimate of {cost.flash:,} B is an upper bound and exceeds the budget of "
                f"{budget:,} B: export checks the linked size, which may still fit."
            )
            fields["notes"] = (*_collect_notes(model.options, entry), note)
    if metrics := entry.metrics:
        fields |= {
            "select": metrics.method,
            "false_alarms": metrics.false_alarm_rate,
            "worst_block": metrics.worst_block_rate,
        }
        if detection := metrics.detection:
            fields |= {
                "detection": detection.recall,
                "average_precision": detection.average_precision,
                "faults": detection.scores.row_count,
            }
    return fields


def _summarize_profile(entry: CategoryModel) -> ProfileSummary:
    profile = entry.profile or entry.integer_model.profile_space.create_empty_profile()
    return ProfileSummary(
        size=get_slot_dtype(len(profile.gains)).itemsize,
        states=profile.state_count,
        prototype_rows=tuple(profile.row_counts.tolist()),
        uses_trees=bool(profile.uses_trees and entry.tree_count),
        drift=float(
            compute_residuals(DRIFT_STEP * profile.drifts, 0 * profile.drifts, profile.gains).max()
            / MEAN_RESIDUAL
        ),
    )


def _collect_notes(options: Options, entry: CategoryEntry) -> tuple[str, ...]:
    pipeline = entry.schema.pipeline
    notes = [
        f"{expression.name} cannot go to a board: {expression.unsupported_reason}."
        for expression in (
            *pipeline.expressions,
            *(pipeline.activity.expressions if pipeline.activity else ()),
        )
        if expression.unsupported_reason
    ]
    notes += _describe_unresolved_thresholds(pipeline)
    if isinstance(entry, CategoryModel):
        if (samples := entry.forest.leaf_samples) and samples.means is None:
            notes.insert(0, "The leaves hold training rows, so exports do too: retrain without --store-rows.")
        notes += entry.metrics.notes if entry.metrics else ()
        if entry.reservoir and not pipeline.quantizer:
            notes += _suggest_features(options.rate, entry.reservoir)
    return (*entry.notes, *notes)


def _suggest_features(rate: float | None, reservoir: Reservoir) -> Iterator[str]:
    """Suggest --window or --smooth for a detector of single rows that were sampled at `rate` Hz."""
    if rate and rate >= MIN_SIGNAL_RATE:
        window = 2 ** round(math.log2(min(rate * SUGGESTED_WINDOW_SECONDS, MAX_SUGGESTED_WINDOW)))
        yield (
            f"Each sample at {rate:g} Hz is scored alone, which misses most faults in vibration or sound: "
            f"give --window {window}."
        )
    elif _has_serial_correlation(reservoir):
        yield "Neighbouring rows are correlated, so --smooth auto may find smaller lasting shifts."


def _describe_unresolved_thresholds(pipeline: FeaturePipeline) -> Iterator[str]:
    """Rounding noise alone gives a signal an amplitude of up to one step of its samples."""
    if not (pipeline.activity and pipeline.windowing):
        return
    for comparison in list_comparisons(pipeline.activity.window_condition):
        statistic = STATISTICS.get(comparison.feature.rpartition(".")[2])
        if statistic and not (statistic.is_dimensionless or statistic.has_offset):
            signal = pipeline.feature_signals[pipeline.feature_names.index(comparison.feature)]
            if 0 < abs(comparison.threshold) < (step := 2.0 ** pipeline.windowing.exponents[signal]):
                yield (
                    f"--active compares {comparison.feature} with {comparison.threshold:g}, but its samples "
                    f"resolve only {step:.2g}: raise that number, or compare the signal's power in dB."
                )


def _has_serial_correlation(reservoir: Reservoir) -> bool:
    """Faults are left out, since a run of them correlates rows that are otherwise independent."""
    rows = np.flatnonzero(reservoir.labels != FAULT)[:MAX_CORRELATION_ROWS]
    correlations = compute_neighbor_correlations(reservoir.values[rows], reservoir.positions[rows], 2)
    return len(rows) >= MIN_CORRELATION_ROWS and bool((correlations > SLOW_CORRELATION).any())
