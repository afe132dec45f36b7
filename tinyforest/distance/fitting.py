"""Fits a distance term to healthy rows, as large as a budget allows."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinyforest.common.arrays import EPSILON, Floats, Ints
from tinyforest.distance.clustering import cluster_points, compute_cluster_means, compute_squared_distances
from tinyforest.distance.coding import FeatureCoding
from tinyforest.distance.reduction import choose_dimensions
from tinyforest.distance.refinement import FAULT_RATE, FloatTerm, generate_faults, refine_term
from tinyforest.distance.term import MAX_GAIN, MAX_WEIGHT, MIN_GAIN, WHITENING_SHIFT, DistanceTerm
from tinyforest.distance.whitening import fit_whitening

MIN_ROWS_PER_PROTOTYPE = 5  # so that no prototype reveals a training row
ROWS_PER_PROTOTYPE, MAX_FITTED_PROTOTYPES = 8, 128
STATE_COUNT, ROWS_PER_STATE, WHITENING_PASS_COUNT = 16, 20, 2  # the clusters that whitening looks within
WEIGHTS_PER_DIMENSION, MAX_WEIGHT_FRACTION, BYTES_PER_WEIGHT = 2, 0.4, 2
MIN_RESIDUAL = 0.1  # of a feature's deviation: no relation is trusted to be more exact
STEPS_PER_DEVIATION, MIN_STEPS_PER_DEVIATION = 8, 3  # of a whitened value
RADIUS_EXPONENT = 0.5  # a prototype's gain is its mean distance to the power of minus this
VALIDATION_FOLD_COUNT, VALIDATION_FAULT_COUNT, MIN_PRECISION_GAIN = 3, 1000, 0.01
MAX_REFINED_DIMENSIONS = 128  # refinement's time grows with their square
AMPLE_ROWS = 10  # per feature
SPREAD_QUANTILE_COUNT = 10
COVERAGE_QUANTILE = 0.99
MIN_RARE_COVERAGE, RARE_REACH_QUANTILE = 0.95, 0.95  # that many rare rows are as near as that many others

type FitsBudget = Callable[[DistanceTerm], bool]


@dataclass(frozen=True)
class HealthyData:
    """What a distance term is fitted to, in the units of the features."""

    rows: Floats  # rows x features
    noise: Floats  # samples x features: changes that are normal, although `rows` does not show them
    low: Floats  # per feature: a value beyond these always alarms
    high: Floats
    correlation_time: float = 1  # this many consecutive rows are worth one independent row
    rare_row_count: int = 0  # the last rows: rare states that are labelled normal, and so must not alarm
    is_spectral: bool = False  # refinement's synthetic faults are those of separate sensors, not of bands

    @cached_property
    def _sorted_columns(self) -> Floats:
        columns = np.array(self.rows.T, order="C")
        columns.sort()
        return columns

    @cached_property
    def center(self) -> Floats:
        return _interpolate_quantile(self._sorted_columns, 0.5).clip(self.low, self.high)

    @cached_property
    def deviation(self) -> Floats:
        """Each feature's scale, without the gaps between operating states. Exactly 0 if it is constant."""
        ordered, lag = self._sorted_columns, len(self.rows) // SPREAD_QUANTILE_COUNT
        # No gap counts for more than the width of a state, judged from its dense parts.
        # A discrete feature has no such width, and keeps its gaps.
        widths = ordered[:, lag:] - ordered[:, : len(self.rows) - lag]
        widths.sort()
        spreads = _interpolate_quantile(widths, 0.25)
        max_steps = np.where(spreads > 0, SPREAD_QUANTILE_COUNT * spreads, np.inf)
        closed = np.zeros_like(ordered)
        np.subtract(ordered[:, 1:], ordered[:, :-1], out=closed[:, 1:])
        np.minimum(closed, max_steps[:, None], out=closed).cumsum(axis=1, out=closed)
        return np.sqrt(closed.var(axis=1) + np.einsum("ij,ij->j", self.noise, self.noise) / len(self.noise))

    @cached_property
    def coding(self) -> FeatureCoding:
        return FeatureCoding.fit(self.center, self.low, self.high, self.deviation)

    def limit_cluster_count(self, max_count: int, min_size: int, min_independent_size: float) -> int:
        """Return how many clusters, up to `max_count`, get that many rows, and independent rows, each."""
        size = max(min_size, min_independent_size * self.correlation_time)
        return max(1, min(max_count, int(len(self.rows) / size)))

    def create_placeholder(self, features: Ints, prototype_count: int = 1) -> DistanceTerm:
        """Return an unfitted term on `features` with no regression weights, to find out what one costs."""
        weights = np.ones((len(features), 1), np.int64)
        return _resize_prototypes(
            self.coding, features[:, None], weights, prototype_count * bool(len(features))
        )


def _interpolate_quantile(sorted_columns: Floats, fraction: float) -> Floats:
    """`np.quantile` along the last axis, without partitioning what is already sorted."""
    position = fraction * (sorted_columns.shape[1] - 1)
    below, above = sorted_columns[:, math.floor(position)], sorted_columns[:, math.ceil(position)]
    return below + (above - below) * (position % 1)


def fit_distance_term(
    data: HealthyData,
    features: Ints,
    fits_budget: FitsBudget,
    rng: np.random.Generator,
    prototype_count: int | None = None,
    max_dimension_count: int | None = None,
) -> DistanceTerm:
    """Fit a term on the varying `features` of `data`. Its placeholder must satisfy `fits_budget`.

    It has at most `prototype_count` prototypes; by default, as many as detect best on held-out rows.
    With `max_dimension_count`, it keeps only that many of the whitened features.
    """
    placeholder = data.create_placeholder(features)
    if not len(features):
        return placeholder
    deviation = data.deviation[features]
    rows = (data.rows.take(features, axis=1) - data.center[features]) / deviation
    noise = data.noise.take(features, axis=1) / deviation
    dimensions = first_dimensions = np.arange(len(features))[:max_dimension_count]
    placeholder = placeholder.take_dimensions(dimensions)
    room = _count_affordable_prototypes(placeholder, fits_budget, MAX_FITTED_PROTOTYPES) * (len(features) + 1)
    weight_count = min(
        WEIGHTS_PER_DIMENSION * len(features), int(MAX_WEIGHT_FRACTION * room / BYTES_PER_WEIGHT)
    )
    state_count = data.limit_cluster_count(STATE_COUNT, ROWS_PER_STATE, len(features))
    while True:
        whitening = _whiten_within_states(rows, noise, state_count, weight_count, rng)
        coding = _refine_coding(data, features, whitening)
        dimensions = choose_dimensions(rows, whitening, state_count, len(dimensions), rng)
        sized = _resize_prototypes(coding, *_pack_weights(np.sign(whitening), features), 1)
        sized = sized.take_dimensions(dimensions)
        if fits_budget(sized):
            break
        if not weight_count:
            coding, sized, dimensions = placeholder.coding, placeholder, first_dimensions
            break
        weight_count //= 2

    max_count = data.limit_cluster_count(MAX_FITTED_PROTOTYPES, ROWS_PER_PROTOTYPE, len(dimensions) / 2)
    affordable_count = _count_affordable_prototypes(sized, fits_budget, max_count)
    count = min(affordable_count, prototype_count or affordable_count)
    codes = coding.encode(data.rows)
    usual_rows, rare_rows = np.split(rows, [len(rows) - data.rare_row_count])
    rare_count = min(len(rare_rows) // MIN_ROWS_PER_PROTOTYPE, (count + 2) // 4)

    def fit_prototypes(usual_count: int) -> DistanceTerm:
        term = _place_prototypes(usual_rows, whitening, usual_count, rng)
        # Whitening alone describes a single cloud, if there are enough rows to estimate it.
        is_described = usual_count == 1 < affordable_count and len(rows) >= AMPLE_ROWS * len(features)
        is_refinable = len(rows) >= ROWS_PER_STATE and len(features) <= MAX_REFINED_DIMENSIONS
        if is_refinable and not (is_described or data.is_spectral):
            term = refine_term(term, usual_rows, noise, rng)
        if rare_count:
            term = _add_rare_prototypes(term, rare_rows, rare_count, rng)
        quantized = _quantize_term(term, data, rows, features, coding)
        return _order_by_coverage(quantized.take_dimensions(dimensions), codes)

    # Many prototypes make the threshold too tight for a state that has few, so try with fewer.
    count -= rare_count
    if not (prototype_count or data.is_spectral):
        count = _validate_prototype_count(usual_rows, whitening[dimensions], count, rng)
    candidate = term = fit_prototypes(count)
    while rare_count and not _covers_rare_rows(candidate, codes, len(usual_rows)):
        if count == 1:
            return term
        candidate = fit_prototypes(count := max(1, count // 3))
    return candidate


def _validate_prototype_count(
    rows: Floats, whitening: Floats, max_count: int, rng: np.random.Generator
) -> int:
    """Return 1 if a single prototype detects synthetic faults clearly better than `max_count` do.

    Where the rows form one round cloud, further prototypes only add noise to the distance.
    """
    if max_count == 1:
        return 1
    held_out, training = np.split(rows, [len(rows) // VALIDATION_FOLD_COUNT])
    points = np.vstack([held_out, generate_faults(held_out, VALIDATION_FAULT_COUNT, rng)]) @ whitening.T

    def measure_precision(count: int) -> float:
        term = _place_prototypes(training, whitening, count, rng)
        distances = (compute_squared_distances(points, term.prototypes) * term.gains).min(axis=1)
        healthy, faulty = np.sort(distances[: len(held_out)]), np.sort(distances[len(held_out) :])[::-1]
        recall = FAULT_RATE * np.arange(1, len(faulty) + 1) / len(faulty)
        return float(np.mean(recall / (recall + 1 - np.searchsorted(healthy, faulty) / len(healthy))))

    return 1 if measure_precision(1) > measure_precision(max_count) + MIN_PRECISION_GAIN else max_count


def _add_rare_prototypes(term: FloatTerm, rows: Floats, count: int, rng: np.random.Generator) -> FloatTerm:
    """Add up to `count` prototypes for `rows`, as wide as a gain allows: few rows show little scatter."""
    prototypes = _place_prototypes(rows, term.whitening, count, rng).prototypes
    gains = np.full(len(prototypes), np.median(term.gains) * MIN_GAIN / MAX_GAIN)
    return FloatTerm(term.whitening, np.vstack([term.prototypes, prototypes]), np.append(term.gains, gains))


def _covers_rare_rows(term: DistanceTerm, codes: Ints, usual_row_count: int) -> bool:
    usual, rare = np.split(term.compute_log_distances(codes), [usual_row_count])
    return bool(np.mean(rare <= np.quantile(usual, RARE_REACH_QUANTILE)) >= MIN_RARE_COVERAGE)


def _whiten_within_states(
    rows: Floats, noise: Floats, state_count: int, weight_count: int, rng: np.random.Generator
) -> Floats:
    """Whitening the overall covariance would flatten the machine's states, so whiten the scatter in them."""
    whitening = np.eye(rows.shape[1])
    added_covariance = noise.T @ noise / len(noise) + MIN_RESIDUAL**2 * whitening
    for index in range(WHITENING_PASS_COUNT):
        states = cluster_points(rows @ whitening.T if index else rows, state_count, 1, rng)
        residuals = rows - compute_cluster_means(rows, states)[states]
        covariance = residuals.T @ residuals / max(len(rows) - int(states.max()) - 1, 1) + added_covariance
        whitening = fit_whitening(covariance, len(rows), weight_count)
    return whitening


def _place_prototypes(rows: Floats, whitening: Floats, count: int, rng: np.random.Generator) -> FloatTerm:
    whitened = rows @ whitening.T
    clusters = cluster_points(whitened, count, MIN_ROWS_PER_PROTOTYPE, rng)
    prototypes = compute_cluster_means(whitened, clusters)
    errors = whitened - prototypes[clusters]
    distances = np.sqrt(np.vecdot(errors, errors)) + EPSILON
    # Each radius is shrunk toward the overall mean, by the weight of the smallest cluster.
    radii = np.bincount(clusters, distances / distances.mean()) + MIN_ROWS_PER_PROTOTYPE
    radii /= np.bincount(clusters) + MIN_ROWS_PER_PROTOTYPE
    gains = radii**-RADIUS_EXPONENT
    return FloatTerm(whitening, prototypes, gains.clip(min=gains.max() * MIN_GAIN / MAX_GAIN))


def _refine_coding(data: HealthyData, features: Ints, whitening: Floats) -> FeatureCoding:
    """A feature that has a large weight needs finer codes than its deviation alone suggests."""
    deviation = data.deviation.copy()
    deviation[features] /= abs(whitening).max(axis=0).clip(min=2) / 2
    return FeatureCoding.fit(data.center, data.low, data.high, deviation)


def _quantize_term(
    term: FloatTerm, data: HealthyData, standardized: Floats, features: Ints, coding: FeatureCoding
) -> DistanceTerm:
    """Round the weights, then map each prototype through the rounded weights, so that the errors cancel."""
    centers = np.linalg.solve(term.whitening, term.prototypes.T).T * data.deviation[features]
    exponents = coding.exponents[features]
    fixed = np.ldexp(centers + data.center[features], exponents)
    # Truncation moves a value half a code toward zero on average, unless the rows already lie on the codes.
    exact = data.rows.take(features, axis=1) * np.ldexp(1.0, exponents)
    codes = fixed - coding.centers[features] - (exact - np.trunc(exact)).mean(axis=0)
    weights = term.whitening / np.ldexp(data.deviation[features], exponents) * STEPS_PER_DEVIATION
    # Where drift dominates every dimension, the rows themselves would all round to the same point.
    spread = (standardized @ term.whitening.T).std(axis=0)
    weights /= np.clip(2 * spread.max(), 1 / STEPS_PER_DEVIATION, 1)
    # If a weight or a prototype would exceed a byte, scale every dimension down; past a limit, only its own.
    excess = np.maximum(abs(weights).max(axis=1) * (1 << WHITENING_SHIFT), abs(codes @ weights.T).max(axis=0))
    excess /= MAX_WEIGHT
    excess = excess.clip(min=np.clip(excess.max(), 1, STEPS_PER_DEVIATION / MIN_STEPS_PER_DEVIATION))
    weights *= (1 << WHITENING_SHIFT) / excess[:, None]
    weights = np.rint(weights)
    np.fill_diagonal(weights, weights.diagonal().clip(min=1))
    prototypes = np.floor(codes @ weights.T / (1 << WHITENING_SHIFT)).clip(-128, 127).astype(np.int64)
    gains = np.rint(MIN_GAIN * term.gains / term.gains.min()).clip(max=MAX_GAIN).astype(np.int64)
    return DistanceTerm(coding, *_pack_weights(weights, features), prototypes, gains, 0)


def _pack_weights(matrix: Floats, features: Ints) -> tuple[Ints, Ints]:
    """Return the features and weights of the nonzero entries in each row of `matrix`, the diagonal first."""
    priority = (matrix != 0) + np.eye(len(matrix))
    columns = np.argsort(-priority, axis=1, kind="stable")[:, : np.count_nonzero(matrix, axis=1).max()]
    weights = np.take_along_axis(matrix, columns, axis=1).astype(np.int64)
    return np.where(weights != 0, features[columns], features[:, None]), weights


def _order_by_coverage(term: DistanceTerm, codes: Ints) -> DistanceTerm:
    """A verdict stops at the first prototype within reach, so order them by greedy set cover."""
    distances = term.compute_prototype_distances(term.whiten(codes.clip(term.coding.low, term.coding.high)))
    covers = distances <= np.quantile(distances.min(axis=1), COVERAGE_QUANTILE)
    counts, order = covers.sum(axis=0), []
    is_uncovered = np.ones(len(covers), bool)
    for _ in range(len(term.gains)):
        order.append(best := int(counts.argmax()))
        is_new = covers[:, best] & is_uncovered
        counts -= covers[is_new].sum(axis=0)
        is_uncovered ^= is_new
        counts[best] = -1
    return term.take_prototypes(np.array(order))


def _resize_prototypes(coding: FeatureCoding, features: Ints, weights: Ints, count: int) -> DistanceTerm:
    gains = MIN_GAIN + np.arange(count) % 2  # unequal, as fitted gains are
    return DistanceTerm(coding, features, weights, np.zeros((count, len(weights)), np.int64), gains, 0)


def _count_affordable_prototypes(term: DistanceTerm, fits_budget: FitsBudget, max_count: int) -> int:
    def exceeds_budget(count: int) -> bool:
        return not fits_budget(_resize_prototypes(term.coding, term.term_features, term.term_weights, count))

    if max_count <= 1 or not exceeds_budget(max_count):
        return max(max_count, 1)
    return 1 + bisect_left(range(2, max_count), True, key=exceeds_budget)
