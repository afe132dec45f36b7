"""Feature importances, and the score over two features with the others fixed at baseline values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tinyforest.common.arrays import Floats, Ints
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import FAULT
from tinyforest.data.names import format_names
from tinyforest.data.sample import Sample
from tinyforest.distance.term import OUT_OF_RANGE_SCORE
from tinyforest.evaluation.charts import Axis, Chart
from tinyforest.evaluation.prototypes import compute_sensitivities, decode_prototypes
from tinyforest.forest.forest import Forest
from tinyforest.forest.splits import AxisSplits
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel

GRID_WIDTH, GRID_HEIGHT = 120, 72  # in cells
SHADE_COUNT = 4  # on each side of the threshold
SHADE_LABELS = {
    1: "normal, darker when more so",
    2 * SHADE_COUNT - 2: "alarm, darker when more so",
    2 * SHADE_COUNT: "out of range",
}
MARGIN_FRACTION = 0.15
LINE_SEARCH_POINTS = 17


@dataclass(frozen=True)
class ScoreMap:
    chart: Chart
    fixed_values: list[tuple[str, float]]  # of the other features that the detector reads


@dataclass(frozen=True)
class FeatureProfile:
    """What the importance table and the score map share."""

    importances: Floats  # per feature
    prototypes: Floats  # prototypes x features

    @classmethod
    def from_integer_model(cls, integer_model: IntegerModel) -> Self:
        prototypes = decode_prototypes(integer_model)
        if len(prototypes):
            return cls(compute_sensitivities(integer_model, prototypes), prototypes)
        return cls(compute_feature_importances(integer_model.forest), prototypes)


def compute_feature_importances(forest: Forest) -> Floats:
    """Each feature's fraction of the score variance of `forest`, if every split sends half the rows left."""
    topology, means = forest.topology, forest.path_length.copy()
    for split_nodes in reversed(topology.list_split_levels()):
        left = topology.left[split_nodes]
        means[split_nodes] = (means[left] + means[left + 1]) / 2
    variances = (means - means[topology.left]) ** 2 * 0.5**topology.depth
    contributions = variances[:, None] * _compute_term_fractions(forest)
    totals = np.bincount(forest.splits.features.ravel(), contributions.ravel(), forest.feature_count)
    return totals / (totals.sum() or 1)


def _compute_term_fractions(forest: Forest) -> Floats:
    """How each split's variance divides among its features."""
    if isinstance(splits := forest.splits, AxisSplits):
        return np.ones((1, 1))
    assert forest.box
    squares = (splits.weights * forest.box.span[splits.features]) ** 2
    return squares / np.maximum(squares.sum(axis=1, keepdims=True), np.finfo(float).tiny)


def plot_score_map(
    integer_model: IntegerModel, axis_names: tuple[str, ...], sample: Sample | None, profile: FeatureProfile
) -> ScoreMap | None:
    """The map over the two features `axis_names` (by default the most important), with `sample` on it."""
    schema, prototypes = integer_model.schema, profile.prototypes
    names, ranking = schema.ranges.names, np.argsort(-profile.importances, kind="stable")
    axes = _find_axes(axis_names, names) if axis_names else ranking[:2].tolist()
    if len(axes) < 2:
        return None
    to_physical = schema.pipeline.to_physical
    low, high = _compute_extent(integer_model, sample)
    baseline = _find_baseline_row(integer_model, sample, low, high)
    if len(prototypes) and compute_raw_scores(integer_model, baseline[None])[0] > integer_model.threshold:
        baseline = prototypes[0]  # the median of a machine with several states can lie in none of them
    margin = MARGIN_FRACTION * np.where(high > low, high - low, np.maximum(np.abs(low), 10))
    low, high = low - margin, high + margin
    edges = [
        np.linspace(low[axis], high[axis], size + 1)
        for axis, size in zip(axes, (GRID_WIDTH, GRID_HEIGHT), strict=True)
    ]
    rows = np.tile(baseline, (GRID_WIDTH * GRID_HEIGHT, 1))
    rows[:, axes] = np.stack(np.meshgrid(*((each[:-1] + each[1:]) / 2 for each in edges)), -1).reshape(-1, 2)
    raw = compute_raw_scores(integer_model, rows)
    if integer_model.distance:  # graded scores would leave the other alarms a single shade
        raw[raw >= max(OUT_OF_RANGE_SCORE, integer_model.threshold + 1)] = INVALID_SCORE
    shades = _assign_shades(raw, integer_model.threshold)

    xs, ys = map(to_physical, axes, edges, strict=True)
    x_axis, y_axis = Axis(names[axes[0]], xs[0], xs[-1]), Axis(names[axes[1]], ys[0], ys[-1])
    chart = Chart("The score over two columns", x_axis, y_axis, 960, 560)
    for shade in range(2 * SHADE_COUNT + 1):
        # One rectangle for each horizontal run of cells.
        y, x = np.nonzero(
            np.diff(shades.reshape(GRID_HEIGHT, GRID_WIDTH) == shade, prepend=False, append=False)
        )
        rectangles = np.column_stack([xs[x[::2]], xs[x[1::2]], ys[y[::2]], ys[y[::2] + 1]])
        chart.add_rectangles(rectangles, f"shade{shade}", SHADE_LABELS.get(shade, ""))
    if sample:
        xs, ys = (to_physical(axis, sample.values[:, axis]) for axis in axes)
        is_fault = sample.labels == FAULT
        is_other = sample.uniform_mask & ~is_fault
        chart.add_points(xs[is_other], ys[is_other], "row", "a sample of your log")
        chart.add_points(xs[is_fault], ys[is_fault], "faulty-row", "labelled faults")
    chart.add_points(
        to_physical(axes[0], prototypes[:, axes[0]]),
        to_physical(axes[1], prototypes[:, axes[1]]),
        "prototype",
        "prototypes",
    )
    others = ranking[np.isin(ranking, integer_model.used_features) & ~np.isin(ranking, axes)]
    return ScoreMap(chart, [(names[feature], to_physical(feature, baseline[feature])) for feature in others])


def _find_axes(axis_names: tuple[str, ...], names: tuple[str, ...]) -> list[int]:
    if not len(axis_names) == len(set(axis_names) & set(names)) == 2:
        raise TinyforestError(
            f"--map takes two different columns of {format_names(names)}, not {format_names(axis_names)}"
        )
    return [names.index(name) for name in axis_names]


def _compute_extent(integer_model: IntegerModel, sample: Sample | None) -> tuple[Floats, Floats]:
    """Each feature's range that covers the splits, the baseline values and most of `sample`."""
    forest, ranges = integer_model.forest, integer_model.alarm_limits
    points = [*ranges.statistics.baseline_values] if ranges.statistics else []
    if sample:
        points += [*np.quantile(sample.values, [0.005, 0.995], axis=0).clip(ranges.low, ranges.high)]
    if integer_model.distance and ranges.statistics:
        points += [*ranges.statistics.histogram_range]
    if forest.box:
        points += [forest.box.low, forest.box.high]
    low = np.full(forest.feature_count, np.min(points, axis=0, initial=np.inf))
    high = np.full(forest.feature_count, np.max(points, axis=0, initial=-np.inf))
    if isinstance(forest.splits, AxisSplits):
        splits = forest.splits.take(np.flatnonzero(forest.topology.is_split))
        thresholds = splits.threshold.clip(ranges.low[splits.feature], ranges.high[splits.feature])
        np.minimum.at(low, splits.feature, thresholds)
        np.maximum.at(high, splits.feature, thresholds)
    return np.where(low <= high, low, 0), np.where(low <= high, high, 0)


def _find_baseline_row(
    integer_model: IntegerModel, sample: Sample | None, low: Floats, high: Floats
) -> Floats:
    """The median row. An imported forest without a sample has none, so minimize its score by coordinates."""
    if statistics := integer_model.schema.ranges.statistics:
        return statistics.baseline_values[0]
    if sample:
        return np.median(sample.values, axis=0)
    row = (low + high) / 2
    for feature in np.tile(integer_model.forest.used_features, 2):
        candidates = np.tile(row, (LINE_SEARCH_POINTS, 1))
        candidates[:, feature] = np.linspace(low[feature], high[feature], LINE_SEARCH_POINTS)
        row = candidates[compute_raw_scores(integer_model, candidates).argmin()]
    return row


def _assign_shades(raw: Ints, threshold: int) -> Ints:
    """SHADE_COUNT shades for normal scores, as many for alarms, and a last one for the invalid score."""
    valid_scores = np.append(raw[raw < INVALID_SCORE], threshold)
    normal_edges = np.linspace(valid_scores.min(), threshold, SHADE_COUNT + 1)[1:]
    alarm_edges = np.linspace(threshold, valid_scores.max(), SHADE_COUNT + 1)[1:-1]
    return np.searchsorted(np.concatenate([normal_edges, alarm_edges, [INVALID_SCORE - 1]]), raw)
