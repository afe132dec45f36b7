"""Test vectors for the trees, the range check, the score table and the threshold. None is a training row."""

from functools import singledispatch

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows, get_key_limits, space_indices
from tinyforest.features.ranges import ValidRanges
from tinyforest.forest.splits import normalize_rows
from tinyforest.forest.topology import TreeTopology
from tinyforest.quantization.attribution import FeatureAttribution
from tinyforest.quantization.axis import AxisIntegerModel
from tinyforest.quantization.hyperplane import HyperplaneIntegerModel
from tinyforest.quantization.integer_model import INVALID_SCORE, IntegerModel
from tinyforest.quantization.pairwise import PairwiseIntegerModel

# Zero, the smallest subnormal, the largest float, infinity and three NaNs; each is used with both signs.
SPECIAL_FLOAT_BITS = np.array([0, 1, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF], np.uint32)
NEIGHBOR_DISTANCES = np.array([0.1, 0.4])  # from a pool point, in half spacings

# Every vector passes through every tree and holds every feature, so full coverage is quadratic in each.
MAX_TREE_EVALUATIONS, MAX_VECTOR_VALUES, MIN_VECTOR_COUNT = 1 << 24, 1 << 21, 512

# The relaxation method that finds a point in each node's polytope.
MAX_RELAXATION_ITERATIONS = 300
RELAXATION_FACTOR = 1.3  # over-relaxation converges much faster in a thin polytope
MIN_STEP = 2**-14  # in spans
DEFLECTION_FACTOR = 0.99
BISECTION_COUNT = 24

# The evolutionary search that covers the score range.
GENERATION_COUNT, SCORE_BIN_COUNT, RANK_RADIUS = 12, 128, 4
MIN_OFFSPRING_COUNT, MAX_OFFSPRING_COUNT, OPERATIONS_PER_GENERATION = 32, 512, 50_000


@singledispatch
def generate_tree_vectors(integer_model: IntegerModel) -> Rows:
    """Return feature rows covering the reachable leaves, both sides of each split, and the valid ranges."""
    raise NotImplementedError(f"no test vector generator is registered for {type(integer_model).__name__}")


@generate_tree_vectors.register
def _generate_for_axis_model(integer_model: AxisIntegerModel) -> Rows:
    topology, ranges = integer_model.forest.topology, integer_model.schema.ranges
    return generate_axis_vectors(topology, integer_model.splits.feature, integer_model.threshold_keys, ranges)


@generate_tree_vectors.register
def _generate_for_hyperplane_model(integer_model: HyperplaneIntegerModel) -> Rows:
    topology = integer_model.forest.topology
    is_covered = np.repeat(_select_trees(topology, integer_model.forest.feature_count), topology.node_counts)
    interior = _denormalize_points(integer_model, _find_interior_points(integer_model, is_covered))
    indices = np.cumsum(is_covered) - 1  # of each covered node in `interior`
    splits = np.flatnonzero(topology.is_split & is_covered)
    left = indices[topology.left[splits]]
    boundary_pairs = _bisect_to_hyperplanes(integer_model, splits, interior[left], interior[left + 1])
    range_vectors = generate_range_vectors(integer_model.schema.ranges, np.random.default_rng(0))
    return np.vstack([interior[~topology.is_split[is_covered]], *boundary_pairs, range_vectors])


@generate_tree_vectors.register
def _generate_for_pairwise_model(integer_model: PairwiseIntegerModel) -> Rows:
    """Adds rows near each quantized point of the pool."""
    vectors = _generate_for_hyperplane_model(integer_model)
    if not (nearest := integer_model.nearest):
        return vectors
    ranges, quantizer = integer_model.schema.ranges, integer_model.quantizer
    points = np.repeat(nearest.pool, len(NEIGHBOR_DISTANCES), axis=0)
    distances = (
        np.resize(NEIGHBOR_DISTANCES, (len(points), 1)) * nearest.half_spacing / 2**nearest.distance_shift
    )
    offsets = distances * normalize_rows(np.random.default_rng(0).normal(size=points.shape))
    codes = np.zeros((len(points), integer_model.forest.feature_count))
    codes[:, nearest.features] = (points + offsets) * 2**nearest.shift
    values = (quantizer.zero_point + codes * quantizer.step).clip(ranges.low, ranges.high)
    return np.vstack([vectors, ranges.number_type.cast(values)])


def generate_axis_vectors(topology: TreeTopology, feature: Ints, keys: Ints, ranges: ValidRanges) -> Rows:
    """Return the range vectors, and for each reachable split a row at its threshold and one a sort key below.

    `feature` and `keys` have one entry per node. A child's row is its parent's with one value changed.
    """
    rng = np.random.default_rng(0)
    nodes = topology.roots[_select_trees(topology, len(ranges.names))]
    rows = _draw_valid_keys(ranges, len(nodes), rng)
    path_features = path_lows = path_highs = np.zeros((len(nodes), 0), np.int64)
    vectors = [ranges.number_type.from_keys(rows)]
    while len(parents := np.flatnonzero(topology.is_split[nodes])):
        parents, is_right = np.repeat(parents, 2), np.tile([False, True], len(parents))
        column, key = feature[nodes[parents]], keys[nodes[parents]]
        is_same_feature = path_features[parents] == column[:, None]
        low, high = ranges.low_keys[column, None], ranges.high_keys[column, None]
        low = np.hstack([low, np.where(is_same_feature, path_lows[parents], low)]).max(axis=1)
        high = np.hstack([high, np.where(is_same_feature, path_highs[parents], high)]).min(axis=1)
        low = np.where(is_right, np.maximum(low, key), low)
        high = np.where(is_right, high, np.minimum(high, key - 1))
        is_reachable = low <= high
        parents, is_right, column, low, high = (
            array[is_reachable] for array in (parents, is_right, column, low, high)
        )
        nodes, rows = topology.left[nodes[parents]] + is_right, rows[parents]
        rows[np.arange(len(rows)), column] = np.where(is_right, low, high)
        path_features = np.column_stack([path_features[parents], column])
        path_lows = np.column_stack([path_lows[parents], low])
        path_highs = np.column_stack([path_highs[parents], high])
        vectors.append(ranges.number_type.from_keys(rows))
    return np.vstack([*vectors, generate_range_vectors(ranges, rng)])


def generate_range_vectors(ranges: ValidRanges, rng: np.random.Generator) -> Rows:
    """Return rows with each column in turn at its bounds, just outside them, and at special values."""
    number_type, column_count = ranges.number_type, len(ranges.names)
    key_limits = get_key_limits(number_type)
    low, high = ranges.low_keys, ranges.high_keys
    boundaries = number_type.from_keys(np.array([low - 1, low, high, high + 1]).clip(*key_limits))
    if number_type.name == "float":
        special = np.concatenate([SPECIAL_FLOAT_BITS, SPECIAL_FLOAT_BITS | 1 << 31]).view(np.float32)
    else:
        special = number_type.from_keys([*key_limits, -1, 0])
    values = np.vstack([boundaries, np.repeat(special[:, None], column_count, axis=1)])
    return substitute_values(ranges, values, rng)


def substitute_values(ranges: ValidRanges, values: Rows, rng: np.random.Generator) -> Rows:
    """Return one row per element of `values` (n, columns): that element among random values in `ranges`.

    Past MAX_VECTOR_VALUES, evenly spaced elements stand for the rest.
    """
    number_type, column_count = ranges.number_type, len(ranges.names)
    elements = space_indices(values.size, max(MIN_VECTOR_COUNT, MAX_VECTOR_VALUES // column_count))
    rows = number_type.from_keys(_draw_valid_keys(ranges, len(values), rng))[elements // column_count]
    rows[np.arange(len(rows)), elements % column_count] = values.ravel()[elements]
    return rows


def _select_trees(topology: TreeTopology, feature_count: int) -> Bools:
    """Mark the trees whose nodes get vectors of their own: all, or as many as the limits allow."""
    max_count = min(MAX_TREE_EVALUATIONS // topology.tree_count, 2 * MAX_VECTOR_VALUES // feature_count)
    tree_count = max(1, topology.tree_count * max(max_count, MIN_VECTOR_COUNT) // topology.node_count)
    return np.isin(np.arange(topology.tree_count), space_indices(topology.tree_count, tree_count))


def _draw_valid_keys(ranges: ValidRanges, row_count: int, rng: np.random.Generator) -> Ints:
    fraction = rng.random((row_count, len(ranges.names)))
    keys = ranges.number_type.ceil_to_keys(ranges.low * (1 - fraction) + ranges.high * fraction)
    return keys.clip(ranges.low_keys, ranges.high_keys).astype(np.int32)


def _denormalize_points(integer_model: HyperplaneIntegerModel, points: Floats) -> Rows:
    """The search runs in box-normalized coordinates, where polytopes are roughly isotropic."""
    box, ranges = integer_model.box, integer_model.schema.ranges
    return ranges.number_type.cast((box.low + points * box.span).clip(ranges.low, ranges.high))


def _find_interior_points(integer_model: HyperplaneIntegerModel, is_covered: Bools) -> Floats:
    """A point in each covered node's polytope, the intersection of its ancestors' half-spaces."""
    topology = integer_model.forest.topology
    points = np.full((is_covered.sum(), integer_model.forest.feature_count), 0.5)
    nodes, indices = topology.roots[is_covered[topology.roots]], np.cumsum(is_covered) - 1
    ancestors, signs = np.empty((2, len(nodes), 0), np.int64)
    while (is_split := topology.is_split[nodes]).any():
        parents = np.repeat(nodes[is_split], 2)
        goes_right = np.arange(len(parents)) % 2
        ancestors = np.column_stack([np.repeat(ancestors[is_split], 2, axis=0), parents])
        signs = np.column_stack([np.repeat(signs[is_split], 2, axis=0), 2 * goes_right - 1])
        nodes = topology.left[parents] + goes_right
        points[indices[nodes]] = _relax_constraints(integer_model, points[indices[parents]], ancestors, signs)
    return points


def _relax_constraints(
    integer_model: HyperplaneIntegerModel, points: Floats, ancestors: Ints, signs: Ints
) -> Floats:
    """Repeatedly move each point across its most violated hyperplane. `signs` is -1 for left, 1 for right."""
    hyperplanes, box, quantizer = integer_model.hyperplanes, integer_model.box, integer_model.quantizer
    ranges = integer_model.schema.ranges
    features, weights = hyperplanes.features[ancestors], hyperplanes.weights[ancestors] * signs[..., None]
    bounds = np.where(signs > 0, hyperplanes.offset[ancestors], 1 - hyperplanes.offset[ancestors])
    normals = weights * (box.span / np.where(box.is_varying, quantizer.step, 1))[features]
    norms = np.maximum(np.linalg.norm(normals, axis=2), 1)
    low, high = box.normalize(ranges.bounds).clip(-1.5, 2.5)
    active, previous_normal = np.arange(len(points)), np.zeros_like(points)
    for _ in range(MAX_RELAXATION_ITERATIONS):
        # Test the quantized point: rounding to an integer input type can move it out of the polytope.
        codes = quantizer.encode(_denormalize_points(integer_model, points[active]))
        terms = np.take_along_axis(codes[:, None], features[active], axis=2)
        violations = (bounds[active] - np.einsum("nwk,nwk->nw", weights[active], terms)) / norms[active]
        worst, distance = violations.argmax(axis=1), violations.max(axis=1)
        active, worst, distance = active[distance > 0], worst[distance > 0], distance[distance > 0]
        if not len(active):
            break
        normal = np.zeros((len(active), len(low)))
        np.put_along_axis(normal, features[active, worst], normals[active, worst], axis=1)
        normal, previous = normalize_rows(normal), previous_normal[active]
        # At an acute angle, move parallel to the previous hyperplane to avoid violating it again.
        direction = (
            normal - DEFLECTION_FACTOR * np.minimum((normal * previous).sum(axis=1), 0)[:, None] * previous
        )
        slope = np.maximum((direction * normal).sum(axis=1), 1 - DEFLECTION_FACTOR)
        step = (RELAXATION_FACTOR * distance + MIN_STEP) / slope
        points[active] = (points[active] + step[:, None] * direction).clip(low, high)
        previous_normal[active] = normal
    return points


def _bisect_to_hyperplanes(
    integer_model: HyperplaneIntegerModel, splits: Ints, left: Rows, right: Rows
) -> tuple[Rows, Rows]:
    """Converge each pair on its split. The parent's polytope is convex, so every midpoint stays inside it."""
    hyperplanes = integer_model.hyperplanes
    features, weights = hyperplanes.features[splits], hyperplanes.weights[splits]
    for _ in range(BISECTION_COUNT):
        midpoint = integer_model.schema.ranges.number_type.cast((left.astype(np.float64) + right) / 2)
        codes = np.take_along_axis(integer_model.quantizer.encode(midpoint), features, axis=1)
        goes_right = ((codes * weights).sum(axis=1) >= hyperplanes.offset[splits])[:, None]
        left, right = np.where(goes_right, left, midpoint), np.where(goes_right, midpoint, right)
    return left, right


def generate_score_sweep(integer_model: IntegerModel, rows: Rows, raw_scores: Ints) -> Rows:
    """Return rows whose scores cover the model's range and bracket its threshold.

    They come from crossover among `rows` (n, features), whose scores are `raw_scores` (n,).
    """
    donors, scores = rows[raw_scores < INVALID_SCORE], raw_scores[raw_scores < INVALID_SCORE]
    if not len(donors):
        return donors
    rng, feature_count, threshold = np.random.default_rng(0), rows.shape[1], integer_model.threshold
    count = OPERATIONS_PER_GENERATION // (integer_model.forest.tree_count + feature_count)
    count = min(max(count, MIN_OFFSPRING_COUNT), MAX_OFFSPRING_COUNT)
    population, scores = _select_survivors(donors, scores, threshold)
    for _ in range(GENERATION_COUNT):
        # A quarter of the parents each: lowest scores, highest scores, near the threshold, uniform (-1).
        centers = rng.choice([0, len(scores) - 1, int(np.searchsorted(scores, threshold)), -1], count)
        nearby = (centers + rng.integers(-RANK_RADIUS, RANK_RADIUS, count)).clip(0, len(scores) - 1)
        parents = population[np.where(centers < 0, rng.integers(len(scores), size=count), nearby)]
        donor_values = donors[rng.integers(len(donors), size=parents.shape), np.arange(feature_count)]
        crossover_mask = rng.random(parents.shape) < (1 / feature_count) ** rng.random((count, 1)) / 2
        offspring = np.where(crossover_mask, donor_values, parents)
        scores = np.concatenate([scores, integer_model.compute_raw_scores(offspring)])
        population, scores = _select_survivors(np.vstack([population, offspring]), scores, threshold)
    # With many features, the search may not have reached a normal row.
    if scores[0] > threshold and (attribution := FeatureAttribution.from_integer_model(integer_model)):
        return np.vstack([attribution.baseline_values, population])
    return population


def _select_survivors(rows: Rows, raw_scores: Ints, threshold: int) -> tuple[Rows, Ints]:
    """In ascending score order: one row per score bin, the highest, and those adjacent to `threshold`."""
    scores, first_index = np.unique(raw_scores, return_index=True)
    is_selected = np.diff(scores * SCORE_BIN_COUNT // INVALID_SCORE, prepend=-1) > 0
    threshold_rank = np.searchsorted(scores, threshold, "right")
    is_selected[max(threshold_rank - RANK_RADIUS, 0) : threshold_rank + RANK_RADIUS] = is_selected[-1] = True
    return rows[first_index[is_selected]], scores[is_selected]
