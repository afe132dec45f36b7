"""Built models with a distance term: the references of its cost fragments, and random ones for checks."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.random_models import choose_option, create_full_topology, create_names
from tinyforest.common.arrays import NUMBER_TYPES
from tinyforest.distance.coding import GRID_THRESHOLDS, LIMIT_STEP, FeatureCoding
from tinyforest.distance.term import MAX_GAIN, MIN_GAIN, DistanceTerm
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import Forest
from tinyforest.forest.splits import AxisSplits
from tinyforest.quantization.quantize import quantize_forest


def build_term(coding, dimensions, terms, prototypes, rng, is_slowest=False):
    """A random term on the last `dimensions` features.

    If `is_slowest`, the prototypes differ only in the last dimension, and each is nearer than the one before.
    """
    columns = len(coding.centers)
    features = (np.arange(columns - dimensions, columns)[:, None] - np.arange(terms)) % columns
    weights = rng.integers(1, 128, features.shape) * np.where(
        np.arange(terms), rng.choice([-1, 1], features.shape), 1
    )
    prototypes *= dimensions > 0
    points = rng.integers(-100, 100, (prototypes, dimensions))
    gains = rng.integers(MIN_GAIN, MAX_GAIN + 1, prototypes)
    if is_slowest:
        points[:], gains = 0, np.linspace(MAX_GAIN, MIN_GAIN, prototypes).astype(np.int64)
    return DistanceTerm(coding, features, weights, points, gains, 3000 if dimensions else 40_000)


def build_code_forest(coding, number_type, used_columns, trees, depth, rng):
    """Complete trees on the last `used_columns` features, with thresholds on the one-byte grid."""
    columns = len(coding.centers)
    if not trees:
        return Forest.create_empty(columns)
    topology = create_full_topology(trees, depth)
    features = columns - 1 - (topology.is_split.cumsum() - 1) % used_columns
    codes = rng.choice(GRID_THRESHOLDS[60:-60], topology.node_count)
    thresholds = number_type.from_keys(coding.find_first_keys(number_type, features, codes)).astype(
        np.float64
    )
    thresholds = thresholds.clip(number_type.min_value, number_type.max_value)
    path_length = (1 + np.arange(topology.node_count) % 15) / 10
    path_length[topology.roots - 1] = 0
    splits = AxisSplits(features * topology.is_split, thresholds * topology.is_split)
    return Forest("standard", columns, 10.0, 10, topology, splits, path_length, 1 << depth - topology.depth)


def create_code_ranges(coding, type_name, bounded=0):
    """The valid ranges that training gives a model with `coding`; the `bounded` first are narrower."""
    number_type, names = NUMBER_TYPES[type_name], create_names(len(coding.centers))
    keys = np.array(coding.get_scale_keys(number_type))
    if type_name != "float":
        keys = keys.clip(int(number_type.min_value) + 1, int(number_type.max_value) - 1)
    keys[1, :bounded] -= 1
    return ValidRanges(names, type_name, *number_type.from_keys(keys).astype(np.float64))


def build_distance_model(
    type_name="float",
    *,
    columns=8,
    dimensions=None,
    terms=2,
    prototypes=6,
    exponent=4,
    center=900,
    bounded=0,
    trees=0,
    depth=3,
    used_columns=None,
    is_on_grid=True,
    has_gains=True,
    tree_gain=27,
    min_limit=32,
    optimize="size",
    seed=None,
):
    """Return (integer_model, optimize). Without a `seed`, the model is the slowest of its size."""
    rng, number_type = np.random.default_rng(seed or 0), NUMBER_TYPES[type_name]
    limits = LIMIT_STEP * rng.integers(32, 255, (2, columns))
    limits[0, 0] = LIMIT_STEP * min_limit
    centers = rng.integers(-center, center + 1, columns) if seed else np.resize([center, 0], columns)
    coding = FeatureCoding(np.resize(exponent, columns), centers, -limits[0], limits[1])
    term = build_term(coding, columns if dimensions is None else dimensions, terms, prototypes, rng, not seed)
    if not has_gains:
        term = term.replace(gains=np.full_like(term.gains, MIN_GAIN))
    forest = build_code_forest(coding, number_type, used_columns or columns, trees, depth, rng)
    if not is_on_grid:
        forest = forest.replace(splits=forest.splits.replace(threshold=forest.splits.threshold + 1.1))
    schema = FeatureSchema.from_ranges(create_code_ranges(coding, type_name, bounded))
    integer_model = quantize_forest(forest, schema, 30_000, term)
    offset = term.offset + min(tree_gain * integer_model.max_sum // 2, 1 << 29)
    return replace(integer_model, distance=term.replace(tree_gain=tree_gain, offset=offset)), optimize


def attach_term(integer_model, rng):
    """Return the pure forest `integer_model` of any kind and pipeline with a random term on its ranges."""
    ranges = integer_model.schema.ranges
    low, high = np.clip([ranges.low, ranges.high], -1e9, 1e9)
    coding = FeatureCoding.fit(low / 2 + high / 2, low, high, (high - low) / 8)
    term = build_term(coding, int(rng.integers(min(len(low), 12) + 1)), 2, 5, rng)
    term = term.replace(tree_gain=9, offset=term.offset + 4 * integer_model.max_sum)
    code_ranges = create_code_ranges(coding, ranges.type_name).replace(names=ranges.names)
    return replace(integer_model, schema=integer_model.schema.replace(ranges=code_ranges), distance=term)


# (exponents, largest center) by input type
SCALES = {
    "float": [((4, -9, 20), 900), ((4,), 32_767), ((8, 0), 40_000), ((12,), 1 << 30), ((-120, 100, 0), 900)],
    "int16": [
        ((4, 9), 900),
        ((-2, 0, 3), 900),
        ((-7, -1), 900),
        ((-8, 1), 900),
        ((0,), 20_000),
        ((5, 9), 500_000),
        ((15,), 1 << 28),
    ],
    "int32": [((4, 9), 900), ((-19, -2, 3), 900), ((-8, 0), 500_000), ((0, 3), 1 << 30)],
}


def generate_distance_models(rng):
    while True:
        type_name, columns = (
            choose_option(rng, list(SCALES)),
            choose_option(rng, (1, 2, 3, 6, 9, 16, 36, 70, 166)),
        )
        exponent, center = choose_option(rng, SCALES[type_name])
        trees = choose_option(rng, (0, 0, 0, 1, 4, 20))
        yield build_distance_model(
            type_name,
            columns=columns,
            dimensions=choose_option(rng, (min(columns, 36), min(columns, 36), 1 + columns // 8, 0)),
            terms=int(rng.integers(1, 6)),
            prototypes=choose_option(rng, (1, 2, 7, 30)),
            exponent=exponent,
            center=center,
            bounded=choose_option(rng, (0, 0, 0, 1, 3)),
            trees=trees,
            depth=int(rng.integers(1, 5)),
            used_columns=choose_option(rng, (columns, 1 + columns // 3)),
            is_on_grid=rng.random() < 0.8,
            tree_gain=int(rng.integers(1, 100)),
            optimize=choose_option(rng, ("size", "size", "speed")),
            seed=int(rng.integers(1, 1 << 30)),
            min_limit=choose_option(rng, (0, 15, 16, 32)),
            has_gains=rng.random() < 0.8,
        )


term = partial(partial, build_distance_model)
codes = partial(term, dimensions=0, columns=40)
forest = partial(term, dimensions=0, trees=6, depth=4, tree_gain=93)
CENTERS = {2: 900, 3: 40_000, 4: 1 << 24}  # by stored bytes

DISTANCE_FRAGMENTS = {
    "encode.shift.16": [(codes("int16", exponent=9), codes("int16", exponent=1))],
    "encode.shift.32": [
        (codes("int32", exponent=-9), codes("int32", exponent=-1)),
        (codes("int32", exponent=9, center=40_000), codes("int32", exponent=1, center=40_000)),
    ],
    "encode.shift.portable": [
        (codes("int32", exponent=9, center=1 << 24), codes("int32", exponent=1, center=1 << 24))
    ],
    **{
        f"encode.{type_name}.{size}": [codes(type_name, center=center, exponent=12 if size > 2 else 4)]
        for type_name in NUMBER_TYPES
        for size, center in CENTERS.items()
    },
    "distance": [codes(columns=2)],
    "encode.right_shift": [codes("int32", exponent=(4, -4))],
    "encode.extremes.int16": [codes("int16", exponent=(4, 0))],
    "encode.multiplier": [codes("int16", exponent=-4)],
    "encode.multiplier.left_shift": [codes("int16", exponent=(-4, 1))],
    "encode.extremes.int32": [codes("int32", exponent=(4, -17))],
    "encode.wide_exponent": [codes(exponent=(4, -120))],
    **{f"bounds.{type_name}": [codes(type_name, bounded=40)] for type_name in NUMBER_TYPES},
    "distance.codes": [(term(columns=24, dimensions=2), term(columns=4, dimensions=2))],
    "whiten.term": [(term(terms=5), term(terms=1))],
    "search.coordinate": [(term(columns=12, prototypes=40), term(columns=12, dimensions=4, prototypes=40))],
    "search.prototype": [
        (term(prototypes=40), term(prototypes=2)),
        (term(columns=2, prototypes=40), term(columns=2)),
    ],
    "whiten.dimension": [(term(columns=12, prototypes=2), term(columns=12, dimensions=4, prototypes=2))],
    "encode.small_codes": [(term(columns=16, prototypes=32), term(columns=16, prototypes=32, min_limit=0))],
    "search": [term(has_gains=False)],
    "search.gain": [term()],
    "distance.large_frame": [term(columns=36)],
    "whiten.wide_offset": [term(columns=130, dimensions=12, terms=5)],
    "search.portable": [term("int16", columns=256, prototypes=2)],
    "compare.code": [(forest(depth=5), forest(depth=1))],
    "distance.trees": [forest()],
    "distance.trees.wide_product": [(forest(trees=20, tree_gain=255), forest(trees=20))],
    "distance.trees.search": [
        forest(dimensions=8, prototypes=1, has_gains=False),
        forest(dimensions=8, prototypes=4),
    ],
    "distance.trees.exit": [
        forest(dimensions=8),
        forest(
            "int16", columns=10, dimensions=8, exponent=-4, prototypes=40, trees=10, depth=2, tree_gain=246
        ),
    ],
    "distance.trees.large_frame": [
        forest("int16", columns=36, dimensions=8, exponent=-4),
        forest(columns=24, dimensions=8),
    ],
    "compare.code.portable": [forest(columns=70), forest(columns=70, dimensions=8)],
    "encode.portable_codes": [
        term(columns=16, center=1 << 24, exponent=12),
        forest("int16", columns=36, used_columns=12, center=1 << 24, exponent=12),
    ],
    "distance.far": [forest(columns=12, dimensions=12, prototypes=40, trees=90, depth=5)],
    "distance.spills": [
        term(columns=16, center=40_000, bounded=2),
        term("int16", exponent=(4, -1), bounded=2),
        forest("int32", columns=16, dimensions=16, tree_gain=27),
    ],
}
