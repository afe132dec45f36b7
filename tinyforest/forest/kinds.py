"""The split rule of each forest kind, and the registry of kinds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints, Rows, concatenate_ranges
from tinyforest.common.errors import TinyforestError
from tinyforest.forest.averaging import average_pool
from tinyforest.forest.forest import MIN_LEAF_SAMPLES, Forest, LeafSamples
from tinyforest.forest.growth import (
    NodeBatch,
    Subsamples,
    chunk_splitter,
    compute_max_depth,
    draw_subsamples,
    grow_levels,
)
from tinyforest.forest.settings import ForestSettings
from tinyforest.forest.splits import (
    AxisSplits,
    BoundingBox,
    HyperplaneSplits,
    normalize_rows,
    round_to_int8_weights,
)

# Standard kind: rejection sampling of a non-constant feature, then a scan of all features.
MAX_REJECTION_ATTEMPTS = 5
MAX_REJECTION_RATE = 0.7  # above this fraction of constant features, the scan is cheaper

# Extended kind.
MAX_SCALE_RATIO = 16  # between two features; above it, int8 weights would round one of them to zero
DEVIATION_SAMPLE_COUNT = 2000

# Pairwise kind.
MAX_MARGIN = 2.5  # in multiples of the pair's distance
DECAY_PER_SPAN = 0.1
DUPLICATE_CLEARANCE = 2**-11  # in spans; exceeds the quantization error of a reading
NEAREST_LEAF_SCALE = 4  # low, because the generated table of c(n) has one entry per integer step


def grow_standard(rows: Rows, settings: ForestSettings, subsamples: Subsamples) -> Forest:
    """The isolation forest of Liu, Ting and Zhou (2008)."""
    rows = np.ascontiguousarray(rows)

    def split_nodes(nodes: NodeBatch) -> tuple[AxisSplits, Bools, Bools]:
        feature = _draw_feature(nodes, subsamples)
        values, low, high = _gather_values_and_bounds(rows, nodes, feature)
        for attempt in range(1, MAX_REJECTION_ATTEMPTS + 1):
            if not (is_constant := low == high).any():
                break
            rejected = nodes.select_nodes(is_constant)
            scan_all = attempt == MAX_REJECTION_ATTEMPTS or is_constant.mean() > MAX_REJECTION_RATE**attempt
            feature[is_constant] = (
                _draw_varying_feature(rows, rejected, subsamples)
                if scan_all
                else _draw_feature(rejected, subsamples)
            )
            redrawn = _gather_values_and_bounds(rows, rejected, feature[is_constant])
            values[nodes.repeat_per_sample(is_constant)], low[is_constant], high[is_constant] = redrawn
            if scan_all:
                break
        threshold = high - subsamples.rng.random(len(low)) * (high - low)
        threshold = np.where(threshold > low, threshold, high)  # rounding must not empty the left child
        return AxisSplits(feature, threshold), low < high, values >= nodes.repeat_per_sample(threshold)

    return grow_levels(settings.kind, rows.shape[1], subsamples, split_nodes)[0]


def _gather_values_and_bounds(rows: Rows, nodes: NodeBatch, feature: Ints) -> tuple[Floats, Floats, Floats]:
    flat_indices = nodes.row_indices * rows.shape[1] + nodes.repeat_per_sample(feature)
    values = rows.ravel().take(flat_indices).astype(np.float64)
    return values, np.minimum.reduceat(values, nodes.starts), np.maximum.reduceat(values, nodes.starts)


def _draw_feature(nodes: NodeBatch, subsamples: Subsamples) -> Ints:
    choice = subsamples.rng.integers(subsamples.features.shape[1], size=len(nodes))
    return subsamples.features[nodes.tree_index, choice]


def _draw_varying_feature(rows: Rows, nodes: NodeBatch, subsamples: Subsamples) -> Ints:
    values = rows[nodes.row_indices]
    changes = np.packbits(values[1:] != values[:-1], axis=1)
    changes[nodes.starts[1:] - 1] = 0
    bits = np.bitwise_or.reduceat(changes, nodes.starts)
    is_varying = np.unpackbits(bits, axis=1, count=rows.shape[1]).view(bool)
    if subsamples.features.shape[1] < rows.shape[1]:
        is_varying = np.take_along_axis(is_varying, subsamples.features[nodes.tree_index], axis=1)
    is_varying[:, 0] |= ~is_varying.any(axis=1)  # identical rows: any feature marks the split invalid
    counts = np.count_nonzero(is_varying, axis=1)
    choice = np.flatnonzero(is_varying)[np.cumsum(counts) - 1 - subsamples.rng.integers(counts)]
    return subsamples.features[nodes.tree_index, choice % is_varying.shape[1]]


def grow_extended(rows: Rows, settings: ForestSettings, subsamples: Subsamples) -> Forest:
    """The extended isolation forest of Hariri, Carrasco Kind and Brunner (2018), with sparse hyperplanes."""
    box, rng = BoundingBox.from_rows(rows), subsamples.rng
    features_per_split = settings.get_features_per_split(rows.shape[1])
    scales = _compute_spans_in_deviations(rows, box) if settings.scale else box.span
    wide_weights = bool(scales.max() > MAX_SCALE_RATIO * scales.min(where=box.is_varying, initial=np.inf))

    def split_nodes(nodes: NodeBatch) -> tuple[HyperplaneSplits, Bools, Bools]:
        features = subsamples.features[nodes.tree_index]
        if features_per_split < features.shape[1]:
            features = np.sort(rng.permuted(features, axis=1)[:, :features_per_split], axis=1)
        normals = rng.normal(size=features.shape)
        if wide_weights:
            weights = normalize_rows(normals)
        else:
            weights = round_to_int8_weights(normals * scales[features]) * box.inverse_span[features]
        values = nodes.gather_values(rows, features)
        low, high = (bound.reduceat(values, nodes.starts).astype(float) for bound in (np.minimum, np.maximum))
        splits = HyperplaneSplits.from_points(low + rng.random(low.shape) * (high - low), features, weights)
        return splits, np.ones(len(nodes), bool), nodes.route_samples(splits, values)

    splitter = chunk_splitter(split_nodes, subsamples.features.shape[1])
    return grow_levels(
        settings.kind, rows.shape[1], subsamples, splitter, box.replace(wide_weights=wide_weights)
    )[0]


def _compute_spans_in_deviations(rows: Rows, box: BoundingBox) -> Floats:
    """Each feature's span after standardization. A span is at least two standard deviations."""
    subset = rows[:: 1 + len(rows) // DEVIATION_SAMPLE_COUNT]
    deviation = box.normalize(subset).clip(0, 1).std(axis=0)
    return box.is_varying / deviation.clip(0.5 / MAX_SCALE_RATIO, 0.5)


def grow_pairwise(rows: Rows, settings: ForestSettings, subsamples: Subsamples) -> Forest:
    """Hyperplanes that pass between pairs of samples, after Timo Savinen's description of ceif."""
    box = BoundingBox.from_rows(rows).replace(decay=DECAY_PER_SPAN)
    pool_indices, inverse = np.unique(subsamples.row_indices, return_inverse=True)
    pool = np.clip(rows[pool_indices], box.low, box.high)
    normalized_pool = box.normalize(pool)
    subsamples = replace(subsamples, row_indices=inverse.reshape(subsamples.row_indices.shape))

    def split_nodes(nodes: NodeBatch) -> tuple[HyperplaneSplits, Bools, Bools]:
        features = subsamples.features[nodes.tree_index]
        weights = round_to_int8_weights(subsamples.rng.normal(size=features.shape) * box.is_varying[features])
        points, is_duplicate = _draw_split_points(normalized_pool[nodes.row_indices], nodes, subsamples)
        points = np.take_along_axis(points, features, axis=1)
        points -= (
            DUPLICATE_CLEARANCE * np.sign(weights) * is_duplicate[:, None]
        )  # or rounding decides the side
        points = box.low[features] + points * box.span[features]
        splits = HyperplaneSplits.from_points(points, features, weights * box.inverse_span[features])
        goes_right = nodes.route_samples(splits, nodes.gather_values(pool, features))
        right_count = nodes.count_per_node(goes_right)
        return (
            splits,
            np.maximum(right_count, nodes.sample_count - right_count) >= MIN_LEAF_SAMPLES,
            goes_right,
        )

    splitter = chunk_splitter(split_nodes, rows.shape[1])
    forest, levels = grow_levels(settings.kind, rows.shape[1], subsamples, splitter, box)
    if settings.nearest and box.is_varying.any():
        pool_size = settings.get_pool_size(len(rows))
        means = None if settings.store_rows else average_pool(normalized_pool, rows, box, pool_size)
        return _attach_leaf_samples(forest, normalized_pool, means, levels)
    return forest.replace(
        path_length=np.where(forest.is_missing, forest.topology.depth - 1, forest.path_length)
    )


def _draw_split_points(values: Floats, nodes: NodeBatch, subsamples: Subsamples) -> tuple[Floats, Bools]:
    """Per node, a point on the line through two of its samples, and whether those two are identical."""
    rng, count = subsamples.rng, nodes.sample_count
    first = rng.integers(count)
    second = (first + rng.integers(1, count)) % count
    a, b = values[nodes.starts + first], values[nodes.starts + second]
    distance = np.linalg.norm(b - a, axis=1)

    consecutive_distances = np.linalg.norm(np.diff(values, axis=0, prepend=0), axis=1)
    consecutive_distances[nodes.starts] = 0
    mean_distance = np.add.reduceat(consecutive_distances, nodes.starts) / (count - 1)
    proximity = 1 - np.divide(distance, 2 * mean_distance, out=np.ones(len(nodes)), where=mean_distance > 0)
    level_count = compute_max_depth(subsamples.row_indices.shape[1]) + 1
    margin = MAX_MARGIN * (1 - nodes.depth / level_count) ** 2 * np.maximum(proximity, 0)
    return a + rng.uniform(-margin, 1 + margin)[:, None] * (b - a), distance == 0


def _attach_leaf_samples(
    forest: Forest, pool: Floats, means: Floats | None, levels: list[NodeBatch]
) -> Forest:
    indices = np.empty(len(levels[0].row_indices), np.int64)
    for nodes, level in zip(forest.topology.iterate_levels(), levels, strict=True):
        indices[concatenate_ranges(forest.leaf_sample_start[nodes], level.sample_count)] = level.row_indices
    return forest.replace(
        leaf_scale=NEAREST_LEAF_SCALE,
        path_length=forest.topology.depth - forest.is_missing.astype(np.float64),
        leaf_samples=LeafSamples(pool, indices.reshape(forest.tree_count, -1), means),
    )


FOREST_KINDS: dict[str, Callable[[Rows, ForestSettings, Subsamples], Forest]] = {
    "standard": grow_standard,
    "extended": grow_extended,
    "pairwise": grow_pairwise,
}


def grow_forest(
    rows: Rows, settings: ForestSettings, max_depth: int | None = None, probabilities: Floats | None = None
) -> Forest:
    """Grow a forest on finite `rows` (n, features), to at most `max_depth` and ceil(log2(samples per tree)).

    With `probabilities` (n,), each tree samples its rows from that distribution, with replacement.
    """
    if settings.kind not in FOREST_KINDS:
        raise TinyforestError(f"unknown forest kind {settings.kind!r}: choose {', '.join(FOREST_KINDS)}")
    return FOREST_KINDS[settings.kind](
        rows, settings, draw_subsamples(rows, settings, max_depth, probabilities)
    )
