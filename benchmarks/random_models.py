"""Seeded random models that together need every encoding, range check, width and pipeline stage."""

from dataclasses import replace

import numpy as np

from tinyforest.codegen.layouts import create_layout
from tinyforest.codegen.layouts.base import MAX_ARRAY_BYTES
from tinyforest.codegen.layouts.range_table import align_ranges
from tinyforest.data.sample import Extrema
from tinyforest.features.pipeline import plan_pipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.stream import stream_readings
from tinyforest.features.window_statistics import STATISTICS
from tinyforest.forest.forest import Forest, LeafSamples
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.forest.splits import BoundingBox, HyperplaneSplits, round_to_int8_weights
from tinyforest.forest.topology import TreeTopology
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.quantization.quantize import quantize_forest

# (mean, standard deviation) of the columns, by input type
COLUMN_DISTRIBUTIONS = {
    "int16": ([(0, 2000)], [(128, 30)], [(0, 25)], [(5000, 25), (-300, 10)], [(300, 100), (0, 900), (3, 1)]),
    "int32": (
        *([(0, 3e7)], [(0, 2000)], [(0, 6000)], [(0, 900)] * 3 + [(0, 6000)]),
        *([(128, 30)], [(101325, 20), (-70000, 9)], [(1e6, 3000), (0, 1e5)]),
    ),
    "float": ([(0, 1)], [(0, 1), (50, 20)], [(0.002, 1e-4), (40, 1), (101325, 50)], [(-7, 0.01), (0, 1e6)]),
}
HYPERPLANE_SPANS = {"int16": (2, 40, 900, 9000), "int32": (2, 900, 1e5, 3e8), "float": (1e-3, 1, 50, 1e5)}
MAX_HYPERPLANE_VALUES = 50_000  # weights and stored coordinates

# (column_count, tree_count, depth), where None is random. Most fit the smallest chip.
SIZE_SHAPES = [
    *[(None, None, None), (None, 1, 2), (30, 1, 2), (70, 2, 2), (3, 60, 4), (9, 30, 5), (2, 80, 2)] * 3,
    *[(70, 40, 4), (None, 4, 8), (6, 10, 8), (None, 900, 3), (None, 150, 8)],
]
# (tree_count, depth). The last two need several functions, and a 32-bit sum.
SPEED_SHAPES = [
    *[(1, 2), (1, 8), (3, 8), (4, 2), (10, 3), (6, 4), (16, 4), (8, 5), (30, 2), (30, 1)] * 4,
    *[(3, 3), (20, 3), (40, 3), (70, 3)] * 4,
    *[(6, 8), (6, 8), (14, 8), (600, 1)],
]
# (window, hop): no window, then single, overlapping and ring storage
WINDOW_SHAPES = (
    *((None, None),) * 6,
    *((2, 2), (8, 8), (20, 50), (50, 50), (128, 128), (200, 200), (300, 300), (24, 40_000)),
    *((64, 32), (100, 25), (60, 25), (256, 100)),
    *((4, 1), (12, 1), (32, 2), (17, 3)),
)
FORMULA_TEMPLATES = (
    *("({}+{})", "({}-{})", "({}*{})", "({}/{})", "min({},{})", "max({},{})", "hypot({},{})"),
    *("-{}", "abs({})", "({})^2", "sqrt(abs({}))", "log(abs({}))", "log2({})", "({}*0.3)"),
)


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def create_names(column_count):
    return tuple(f"x{column}" for column in range(column_count))


def create_full_topology(tree_count, depth):
    """Complete trees, in which every path is a longest one."""
    node_count = 2 ** (depth + 1) - 1
    is_split = np.arange(node_count) < node_count // 2
    return TreeTopology(np.full(tree_count, node_count), np.tile(is_split, tree_count))


def create_rows(rng, type_name, row_count, column_count):
    mean, deviation = np.resize(choose_option(rng, COLUMN_DISTRIBUTIONS[type_name]), (column_count, 2)).T
    return mean + deviation * rng.standard_normal((row_count, column_count)).clip(-4, 4)


def quantize_at_quantile(forest, schema, rows, quantile):
    scores = quantize_forest(forest, schema).compute_raw_scores(rows)
    return quantize_forest(forest, schema, min(int(np.quantile(scores, quantile)), INVALID_SCORE - 1))


def create_axis_model(rng, type_name=None, column_count=None, tree_count=None, depth=None, samples=256):
    """A standard forest grown on random rows. Each argument left as None is drawn from `rng`."""
    type_name = type_name or choose_option(rng, list(COLUMN_DISTRIBUTIONS))
    column_count = column_count or choose_option(rng, (1, 2, 4, 6, 9, 14, 22, 40, 70, 166, 300))
    rows, names = create_rows(rng, type_name, max(samples, 300), column_count), create_names(column_count)
    if is_imported := rng.random() < 0.25:
        ranges = ValidRanges.unbounded(names, type_name)
    else:
        ranges = ValidRanges.fit(names, Extrema.from_rows(rows), type_name)
        if rng.random() < 0.2:  # one bound that needs all its bits
            ranges = ranges.replace(
                high=np.append(ranges.number_type.cast(ranges.high[:1] + 1.1), ranges.high[1:])
            )
    rows, schema = ranges.number_type.cast(rows), FeatureSchema.from_ranges(ranges)
    tree_count = tree_count or int(np.exp(rng.uniform(0, np.log(120))))
    settings = ForestSettings(trees=tree_count, samples=samples, seed=int(rng.integers(1 << 30)))
    forest = grow_forest(rows, settings, depth or choose_option(rng, (1, 2, 3, 4, 5, 8, 8)))
    if forest.topology.depth.max() <= 4 and rng.random() < 0.6:  # pruned and refitted, as by greedy selection
        forest = forest.prune((forest.topology.depth > 0) & (rng.random(forest.topology.node_count) < 0.2))
        forest = forest.replace(
            path_length=rng.integers(127, size=forest.topology.node_count) / forest.leaf_scale
        )
    if not is_imported and rng.random() < 0.8:
        forest = quantize_forest(forest, schema).snap_thresholds(rows)
    return quantize_at_quantile(forest, schema, rows, 0.9)


def repeat_first_tree(integer_model):
    """Copies of one tree, so that one test vector takes the longest path in all of them."""
    return replace(
        integer_model, forest=integer_model.forest.take_trees([0] * integer_model.forest.tree_count)
    )


def generate_size_models(rng):
    while True:
        integer_model = create_axis_model(rng, None, *choose_option(rng, SIZE_SHAPES))
        yield repeat_first_tree(integer_model) if rng.random() < 0.7 else integer_model, "size"


def generate_speed_models(rng):
    while True:
        tree_count, depth = choose_option(rng, SPEED_SHAPES)
        integer_model = create_axis_model(rng, tree_count=tree_count, depth=depth)
        if integer_model.forest.split_count % 2 and not (schema := integer_model.schema).ranges.is_unbounded:
            integer_model = replace(integer_model, schema=schema.replace(ranges=align_ranges(schema.ranges)))
            if schema.ranges.type_name == "int16":
                rows = np.linspace(schema.ranges.low, schema.ranges.high, 50)
                integer_model = replace(integer_model, forest=integer_model.snap_to_upper_bytes(rows))
        is_repeated = rng.random() < 0.2 and integer_model.forest.split_count < 300 and depth > 1
        yield repeat_first_tree(integer_model) if is_repeated else integer_model, "speed"


def build_hyperplane_model(
    type_name="int16",
    *,
    kind="extended",
    columns=6,
    terms=None,
    trees=1,
    depth=1,
    span=900,
    offset_columns=0,
    deviation=1,
    wide=False,
    bounded=True,
    leaf_points=0,
    pool=None,
    seed=0,
):
    """Complete trees over columns that are `span` wide; the first `offset_columns` lie far from zero."""
    rng, topology = np.random.default_rng(seed), create_full_topology(trees, depth)
    low = span * np.where(np.arange(columns) < offset_columns, 1e6, 0.7)
    box = BoundingBox(low, low + span, wide, 0.1 * (kind == "pairwise"))
    features = np.sort(rng.permuted(np.tile(np.arange(columns), (topology.node_count, 1)), axis=1)[:, :terms])
    weights = (
        round_to_int8_weights(-rng.uniform(0.5, 1, features.shape)) / span
    )  # slowest without a multiplier
    points = low[features] + span * rng.normal(0.5, deviation, features.shape)
    sample_count, leaf_samples = (leaf_points or 3) << depth - topology.depth, None
    if leaf_points:  # they differ only in the last columns, so that no distance computation exits early
        samples = np.ones((pool or sample_count[0], columns))
        samples[:, -2 if pool else -1 :] = rng.random((len(samples), min(columns, 2 if pool else 1)))
        leaf_samples = LeafSamples(samples, rng.integers(len(samples), size=(trees, sample_count[0])))
    splits, path_length = (
        HyperplaneSplits.from_points(points, features, weights),
        rng.uniform(0, 60, topology.node_count),
    )
    forest = Forest(kind, columns, 60.0, 4, topology, splits, path_length, sample_count, box, leaf_samples)
    names = create_names(columns)
    ranges = ValidRanges.from_bounds(names, low - span, low + 2 * span, type_name)
    schema = FeatureSchema.from_ranges(ranges if bounded else ValidRanges.unbounded(names, type_name))
    return quantize_forest(forest, schema, 30_000)


def generate_hyperplane_models(rng):
    while True:
        columns = choose_option(rng, (1, 2, 2, 3, 6, 10, 18, 36, 100, 300))
        trees, depth = choose_option(rng, (1, 1, 2, 5, 12, 40, 400)), choose_option(rng, (1, 1, 2, 3, 5))
        leaf_points, is_pairwise = choose_option(rng, (3, 3, 8, 30, 300)), rng.random() < 0.5
        if (trees << depth) * columns * leaf_points / 3 > MAX_HYPERPLANE_VALUES:
            continue
        type_name = choose_option(rng, list(HYPERPLANE_SPANS))
        span, wide = choose_option(rng, HYPERPLANE_SPANS[type_name]), not is_pairwise and rng.random() < 0.4
        integer_model = build_hyperplane_model(
            type_name,
            kind="pairwise" if is_pairwise else "extended",
            columns=columns,
            terms=choose_option(rng, (columns, columns, 1 + columns // 8)),
            trees=trees,
            depth=depth,
            span=span,
            offset_columns=choose_option(rng, (0, 0, 1, columns)) * (type_name != "int16" and span < 1e3),
            deviation=choose_option(rng, (0.1, 1)),
            wide=wide,
            bounded=rng.random() > (0.5 if wide else 0.1),
            leaf_points=leaf_points * (is_pairwise and rng.random() < 0.7),
            pool=choose_option(rng, (None, None, 600)),
            seed=rng.integers(1 << 30),
        )
        if create_layout(integer_model, "size").max_array_bytes <= MAX_ARRAY_BYTES:
            yield integer_model, "size"


def create_formula(rng, names, depth):
    if not depth:
        return choose_option(rng, names)
    template = choose_option(rng, FORMULA_TEMPLATES)
    return template.format(*(create_formula(rng, names, rng.integers(depth)) for _ in range(2)))


def create_feature_settings(rng, names):
    window, hop = choose_option(rng, WINDOW_SHAPES)
    count = choose_option(rng, (0, 0, 0, 1, 3) if window else (0, 1, 1, 1, 2, 5))
    formulas = [create_formula(rng, names, rng.integers(1, 5)) for _ in range(count)]
    expressions = tuple(
        f"{choose_option(rng, (names[0], f'e{i}', f'e{i}'))}={text}" for i, text in enumerate(formulas)
    )
    is_debounced = rng.random() < 0.3 or not (window or count)
    steady = choose_option(rng, ((1, 2), (3, 5), (9, 32))) if is_debounced else None
    candidates = [name for name, statistic in STATISTICS.items() if statistic.min_length <= (window or 0)]
    return FeatureSettings(
        window, hop, tuple(name for name in candidates if rng.random() < 0.8), expressions, steady
    )


def create_pipeline_model(
    rng, settings=None, type_name=None, column_count=None, feature_share=None, kind="standard"
):
    """A model whose trees read about `feature_share` of its features, or None if it cannot be exported."""
    type_name = type_name or choose_option(rng, list(COLUMN_DISTRIBUTIONS))
    names = create_names(column_count or choose_option(rng, (1, 2, 3, 3, 3, 4, 6, 12, 60)))
    settings = settings or create_feature_settings(rng, names)
    if len(names) > 6 and (settings.window or 0) > 20:  # slow to emulate, and covers no further code
        return None
    rows = create_rows(rng, type_name, 60 + 20 * (settings.window or 0), len(names))
    try:
        pipeline = plan_pipeline(settings, ValidRanges.fit(names, Extrema.from_rows(rows), type_name), rows)
        pipeline.require_exportable()
    except ValueError:
        return None
    dense = pipeline.replace(settings=settings.replace(hop=settings.window and -(-settings.window // 2)))
    features = np.concatenate(
        [batch.values[batch.get_usable_mask()] for _, batch in stream_readings(dense, rows)]
    )
    if len(features) < 20:
        return None
    schema = FeatureSchema(pipeline.fit_feature_ranges(Extrema.from_rows(features)), pipeline)
    is_used = rng.random(features.shape[1]) < (feature_share or choose_option(rng, (0.02, 0.05, 0.1, 0.3, 1)))
    is_used[rng.integers(len(is_used))] = True
    features = schema.ranges.number_type.cast(np.where(is_used, features, features[0]))
    forest_settings = ForestSettings(kind, choose_option(rng, (1, 4, 12)), seed=int(rng.integers(1000)))
    forest = quantize_forest(grow_forest(features, forest_settings, 3), schema).snap_thresholds(features)
    return quantize_at_quantile(forest, schema, features, 0.5)


def generate_pipeline_models(rng, layouts=("size",)):
    while True:
        if integer_model := create_pipeline_model(rng):
            yield integer_model, choose_option(rng, layouts)


# Endless iterators of (integer_model, optimize), given a random generator.
GENERATORS = {
    "size": generate_size_models,
    "hyperplane": generate_hyperplane_models,
    "speed": generate_speed_models,
    "pipeline": generate_pipeline_models,
}
