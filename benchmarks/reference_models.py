"""The fixed models on which each code fragment is measured. They are built, not trained, so they never vary.

To add a fragment, count it in tinyforest/codegen/fragments.py, add a line to GROUPS, and run
`python -m benchmarks.calibrate GROUP`. The line lists either of:

- a model that contains the fragment, and otherwise only fragments listed above it;
- a pair (model, baseline) that differ only in the fragment's count, and in fragments listed above it.

For cycles, every model listed must run the fragment many times.
A `spills` fragment holds the stack frames, and code that appears only in combination. It is measured on
all earlier models of its group, and on its own, which combine many fragments.
"""

from functools import partial

import numpy as np

from benchmarks.distance_models import DISTANCE_FRAGMENTS
from benchmarks.loadable_models import list_loadable_fragments
from benchmarks.profile_models import list_profile_fragments
from benchmarks.random_models import build_hyperplane_model, create_full_topology, create_names
from benchmarks.spectral_models import SPECTRUM_FRAGMENTS
from tinyforest.codegen.layouts.range_table import align_ranges
from tinyforest.features.pipeline import plan_pipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.window_statistics import STATISTICS
from tinyforest.forest.forest import Forest
from tinyforest.forest.splits import AxisSplits
from tinyforest.quantization.quantize import quantize_forest


def build_forest(columns, trees, depth, low, high, significant_bits=24, leaves=range(64, 127)):
    """Complete trees with no dead path. Leaf values cycle through `leaves`, but each tree's last is 0."""
    rng, topology = np.random.default_rng(0), create_full_topology(trees, depth)
    feature, threshold = np.zeros(topology.node_count, np.int64), np.zeros(topology.node_count)
    lows, highs = (np.full((topology.node_count, len(columns)), float(bound)) for bound in (low, high))
    for count, node in enumerate(np.flatnonzero(topology.is_split)):
        column, left = count % len(columns), topology.left[node]
        fraction, exponent = np.frexp(
            np.interp(rng.uniform(0.25, 0.75), [0, 1], [lows[node, column], highs[node, column]])
        )
        value = np.ldexp(np.rint(np.ldexp(fraction, significant_bits)), exponent - significant_bits)
        feature[node] = columns[column]
        threshold[node] = (
            value if value > 0 or significant_bits < 8 else np.nextafter(np.float32(value), 0)
        )  # as snapping rounds it
        lows[left : left + 2], highs[left : left + 2] = lows[node], highs[node]
        highs[left, column] = lows[left + 1, column] = value
    path_length = np.resize(leaves, topology.node_count) / 10
    path_length[topology.roots - 1], sample_count = 0, 1 << depth - topology.depth
    splits = AxisSplits(feature, threshold)
    return Forest("standard", max(columns) + 1, 10.0, 10, topology, splits, path_length, sample_count)


def build_axis(
    type_name="int16",
    *,
    columns=3,
    first=0,
    trees=2,
    depth=2,
    low=-9000,
    high=9000,
    bits=24,
    bound=None,
    exact=0,
    wide=0,
    aligned=None,
    leaves=range(64, 127),
    repeat=False,
    threshold=30_000,
    optimize="size",
):
    """Trees that test `columns` columns from index `first` on, with thresholds of `bits` significant bits.

    Valid ranges are +-`bound`, but the `exact` first have no coarse form and the `wide` first need 32 bits.
    With `aligned`, the others reach from that value to `bound`, and are aligned for the unrolled check.
    """
    forest = build_forest(range(first, first + columns), trees, depth, low, high, bits, leaves)
    if repeat:
        forest = forest.take_trees([0] * trees)
    ranges = ValidRanges.unbounded(create_names(first + columns), type_name)
    if bound:
        indices = np.arange(first + columns)
        bounds = bound + (indices < exact) + 1_000_003.0 * (indices + 1) * (indices < wide)
        ranges = ranges.replace(low=-bounds, high=bounds)
    if aligned is not None:
        lows = aligned * (1 + indices / 99)
        unrolled = align_ranges(ranges.replace(low=ranges.number_type.cast(lows).astype(float)))
        low, high = np.where(indices < exact, [ranges.low, ranges.high], [unrolled.low, unrolled.high])
        ranges = ranges.replace(low=low, high=high)
    return quantize_forest(forest, FeatureSchema.from_ranges(ranges), threshold), optimize


def build_pipeline(
    statistics="",
    type_name="int16",
    *,
    columns=2,
    used=None,
    window=None,
    hop=None,
    formulas="",
    steady=None,
    **stages,
):
    """A pipeline over readings from 1 to 10,000, and a stump for each of its first `used` features."""
    expressions = tuple(f"e{index}={text}" for index, text in enumerate(formulas.split()))
    settings = FeatureSettings(window, hop, tuple(statistics.split()), expressions, steady, **stages)
    names, rows = create_names(columns), np.linspace(np.full(columns, 3000), 7000, 1000)
    pipeline = plan_pipeline(
        settings, ValidRanges.from_bounds(names, rows[0] - 2999, rows[-1] + 3000, type_name), rows
    )
    limits = np.full(len(pipeline.feature_names), 32_766 if pipeline.quantizer else 2.0**30)
    ranges = ValidRanges.from_bounds(pipeline.feature_names, -limits, limits, pipeline.feature_type_name)
    features = range(len(limits))[:used] if window else range(len(limits))[-(used or len(limits)) :]
    forest = build_forest(features, max(len(features), 2), 1, 300, 9000, 8).replace(feature_count=len(limits))
    return quantize_forest(forest, FeatureSchema(ranges, pipeline), 30_000), "size"


def build_hyperplanes(*arguments, **options):
    return build_hyperplane_model(*arguments, **options), "size"


def get_builders(entry):
    """The one or two model builders of an entry in GROUPS."""
    return entry if isinstance(entry, tuple) else (entry,)


# Each returns a function that builds (integer_model, optimize).
axis = partial(partial, build_axis)
speed = partial(axis, optimize="speed", bound=2**14, columns=1, trees=12, depth=3, low=40, high=250)
unrolled = partial(speed, aligned=-9000, trees=2, depth=1)
extended = partial(partial, build_hyperplanes)
pairwise = partial(extended, kind="pairwise")
rows = partial(partial, build_pipeline)
windows = partial(rows, window=64)
smoothed = partial(rows, smooth=128, columns=8)
ring = partial(rows, window=64, hop=1, columns=2)

DEEP = {"trees": 6, "depth": 5}
MANY = {"columns": 32, "bits": 8}
SCALED = {"columns": 30, "trees": 5, "depth": 6}
HUGE = {"low": 1e9, "high": 2e9, "bound": 2.1e9}
BYTES = {"low": -16_000, "high": -8200, "bits": 6}
LARGE_SCALED = axis("float", columns=9, trees=540, depth=5, low=100, high=101, bits=22)
WIDE = {"span": 1, "wide": True, "bounded": False}
FOREST = {"trees": 12, "depth": 3}
SHORT = {"columns": 8, "window": 16}
SUM, PRODUCT = rows(formulas="x0+x1"), rows(formulas="x0*x1*x0*x1+x0")
ALL_STATISTICS = " ".join(STATISTICS)
DEFAULT_STATISTICS = "mean rms crest min max p2p slope crossings band1 band2 band3 band4 flat"
ALL_OPERATIONS = "hypot(x0,x1)/x0 log2(x0)-abs(x1) min(x0,-x1) max(log(x0+x1),x1*0.3)"
ONE_TEST = "x0>300"
MANY_TESTS = " and ".join(f"x{i}>{-5001 - i} and x{i + 8}<{10_001 + i}" for i in range(8))  # all are run

GROUPS = {
    "size": {
        "compare.int16.16": [(axis(**DEEP), axis(trees=6, depth=1))],
        "stream.tree": [(axis(trees=100, depth=1), axis(trees=6, depth=1))],
        "stream": [axis()],
        "compare.int16.8": [axis(**DEEP, low=-120, high=120)],
        "range_check.loop": [(axis(bound=2**14), axis(columns=1, bound=2**14))],
        "range_check.float.finite": [axis("float", columns=60, bits=8)],
        "compare.int32.16": [axis("int32", **DEEP)],
        "compare.int32.32": [axis("int32", **DEEP, low=-1e9, high=1e9)],
        "compare.float.16": [axis("float", trees=3, depth=5, bits=8)],
        "compare.float.32": [axis("float", **DEEP)],
        "compare.wide_header": [axis(columns=70, **DEEP), axis("float", columns=70, **DEEP)],
        "stream.length_byte": [axis(trees=3, depth=6)],
        "stream.jump_byte": [axis(trees=2, depth=7)],
        "stream.far": [axis(trees=20, depth=7)],
        "stream.far_byte": [axis("float", columns=70, trees=12, depth=7)],
        "wide_sum": [axis(trees=1800, depth=1)],
        "stream.array": [axis(trees=66, depth=7)],
        "shift_bit": [
            (
                axis("int32", **SCALED, low=1e9, high=2e9, bits=16),
                axis("int32", **SCALED, low=1e6, high=1.05e6),
            )
        ],
        "compare.codes": [LARGE_SCALED],
        "scale.int16.8": [axis(**SCALED, low=5000, high=5200)],
        "scale.int32.8": [axis("int32", **SCALED, low=1e6, high=1e6 + 200)],
        "scale.int32.16": [axis("int32", **SCALED, low=1e6, high=1.05e6)],
        "scale.float.8": [axis("float", **SCALED, low=100, high=101, bits=14)],
        "scale.float.16": [axis("float", **SCALED, low=100, high=101, bits=22)],
        "scale.far": [LARGE_SCALED],
    },
    "range_checks": {
        "range_check.int16.narrow": [axis(columns=60, bound=2**14)],
        "range_check.int32.narrow": [axis("int32", columns=60, bound=2**14)],
        "range_check.int32.wide": [
            axis("int32", columns=60, bound=2**20),
            axis("int32", columns=30, low=-1e6, high=1e6, bound=2**20),
        ],
        "range_check.int32.codes.fill": [axis("int32", **MANY, bound=2**14)],
        "range_check.int32.wide.fill": [axis("int32", **MANY, bound=2**20)],
        "range_check.wide_column": [axis("int32", **MANY, bound=2**14, wide=8)],
        "range_check.float.coarse": [axis("float", columns=60, bits=8, bound=2**14)],
        "range_check.float.wide": [
            axis("float", columns=60, bits=8, bound=2**14, exact=60),
            axis("float", columns=12, trees=12, depth=4, low=100, high=101, bits=22, bound=2**14, exact=12),
        ],
        "range_check.float.mixed": [axis("float", columns=60, bits=8, bound=2**14, exact=1)],
        "range_check.float.coarse.fill": [axis("float", **MANY, bound=2**14)],
        "range_check.float.wide.fill": [axis("float", **MANY, bound=2**14, exact=32)],
        "range_check.unrolled": [axis(columns=2, trees=4, depth=6, bound=2**14)],
        "stream.spills": [
            axis("float", columns=70, trees=24, depth=7, bound=2**14, exact=1),
            axis("float", columns=40, trees=8, depth=7, low=100, high=101, bits=22, bound=2**14, exact=40),
            axis("float", columns=9, trees=30, depth=7, bits=8, bound=2**14),
        ],
    },
    "speed": {
        "leaf": [(speed(), speed(leaves=(64, 65)))],
        "split.int16.16": [(speed(), speed(depth=1))],
        "branches.tree": [(speed(trees=60, depth=1), speed(depth=1))],
        "branches.register": [(speed(columns=3), speed())],
        "branches": [speed(depth=1)],
        "load.16": [speed(columns=15)],
        "load.16.far": [speed(columns=15, first=32)],
        "load.16.spilled": [speed(columns=9, trees=18)],
        "load.32": [(speed("int32", columns=15), speed("int32"))],
        "split.int32.32": [speed("int32")],
        "load.32.far": [speed("int32", columns=15, first=16)],
        "load.very_far": [speed("int32", columns=84, first=70)],
        "jump": [speed(columns=31, trees=2, depth=6)],
        "constant.pooled": [(speed("int32", **HUGE), speed("int32", **HUGE, repeat=True))],
        "constant.16.16": [speed(low=-9000, high=-300), speed(columns=15, low=-16_000, high=-5000)],
        "constant.32.16": [
            speed("int32", low=-9000, high=-300),
            speed("int32", columns=15, low=-16_000, high=-5000),
            speed("int32", columns=22, low=-60_000, high=9000, bound=2**20),
        ],
        "constant.32.32": [speed("int32", **HUGE)],
        "load.8": [(speed(columns=15, **BYTES), speed(**BYTES))],
        "split.int16.8": [speed(**BYTES), speed(columns=3, **BYTES), speed(columns=15, **BYTES)],
        "split.float.16": [speed("float", columns=15, low=-99, bits=8)],
        "split.float.32": [speed("float", columns=15, low=-99), speed("float")],
        "load.16.float": [speed("float", columns=3, bits=8)],
        "load.16.float.spilled": [speed("float", columns=9, trees=18, bits=8)],
        "load.single_tree": [speed("float", columns=14, trees=1, depth=5, exact=14)],
        "range_test.int16.upper": [(unrolled(first=31), unrolled(first=7))],
        "range_test.far": [(unrolled(first=90), unrolled(first=31))],
        "range_test.call": [unrolled(first=3)],
        "range_test.int16.full": [unrolled(first=31, exact=15)],
        "range_test.int32.upper": [unrolled("int32", first=15, bound=2**24, aligned=-(2**23))],
        "range_test.int32.full": [unrolled("int32", first=15, bound=2**24, aligned=-(2**23), exact=7)],
        "range_test.float.upper": [
            unrolled("float", first=15, aligned=9),
            unrolled("float", first=60, aligned=9),
        ],
        "range_test.float.signed": [unrolled("float", first=15), unrolled("float", first=60)],
        "range_test.float.full": [
            unrolled("float", first=15, exact=7),
            unrolled("float", first=60, exact=29),
        ],
        "branches.long_function": [speed("int32", columns=60, trees=45, low=300, high=9000)],
        "branches.exit": [
            speed(
                "int32",
                columns=22,
                low=3000,
                high=30_000,
                bound=2**20,
                leaves=range(130, 250),
                threshold=64_000,
            )
        ],
        "leaf.wide": [speed("int32", columns=40, trees=300, depth=1, leaves=range(200, 250))],
        "branches.threaded": [
            speed(trees=3, low=130, high=600, leaves=(58, 66, 54, 0, 7, 23, 75, 2, 44), threshold=56_522)
        ],
        "branches.spills": [speed(columns=14, trees=1, depth=2)],
    },
    "hyperplane": {
        "hyperplane.narrow.term": [(extended(columns=20, trees=200), extended(trees=200))],
        "quantize.left_shift": [(extended(columns=20), extended())],
        "hyperplane.narrow.split": [(extended(**FOREST), extended())],
        "hyperplane.loop": [(extended(terms=2, **FOREST), extended(terms=1, **FOREST))],
        "quantize.loop": [(extended(), extended(columns=1))],
        "hyperplane.narrow": [extended()],
        "hyperplane.long_offset": [extended(trees=200)],
        "hyperplane.wide.term": [
            (extended("float", columns=10, **FOREST, **WIDE), extended("float", **FOREST, **WIDE))
        ],
        "hyperplane.wide.split": [(extended(**FOREST, wide=True), extended(wide=True))],
        "hyperplane.wide": [extended(wide=True)],
        "hyperplane.index_byte": [extended(columns=20, terms=6, **FOREST)],
        "hyperplane.wide.far": [extended(trees=12, depth=5, wide=True)],
        "quantize.integer": [extended("int32", columns=12, span=3e8)],
        "quantize.float": [extended("float", columns=12, span=1)],
        "quantize.saturate": [
            extended("float", columns=12, span=1, bounded=False),
            extended("int32", columns=13, bounded=False),
        ],
        "quantize.variable_shift": [extended("float", columns=12, span=1, offset_columns=1)],
        "quantize.column_table": [extended(columns=30, terms=20), extended(terms=2)],
        "hyperplane.large_frame": [extended(columns=40), extended("float", columns=36, span=1, wide=True)],
        "hyperplane.narrow.far": [
            extended("float", columns=40, trees=14, depth=6, span=1, deviation=0.1),
            extended("float", columns=400, terms=100, trees=6, depth=3, span=1),
        ],
        "quantize.unrolled": [
            extended("float", columns=2, depth=5, **WIDE),
            extended(columns=2, depth=5, wide=True),
        ],
        "hyperplane.spills": [
            extended("int32", columns=1, trees=40, span=3e8, bounded=False),
            extended("int32", columns=1, trees=40, bounded=False),
        ],
    },
    "pairwise": {
        "decay.code": [(pairwise(columns=20), pairwise())],
        "decay": [pairwise("float", span=1)],
        "decay.unrolled": [
            pairwise("float", columns=2, trees=12, depth=5, span=1),
            pairwise("int32", columns=3, span=3e8),
        ],
        "decay.term": [pairwise(columns=60, trees=3, depth=4)],
        "decay.spills": [],
        "nearest.coordinate": [(pairwise(columns=20, leaf_points=100), pairwise(leaf_points=100))],
        "nearest.point": [(pairwise(leaf_points=100), pairwise(leaf_points=3))],
        "nearest.loop": [(pairwise(leaf_points=3), pairwise(columns=1, leaf_points=3))],
        "nearest": [pairwise(**FOREST, leaf_points=3)],
        "nearest.far": [
            pairwise(columns=10, trees=12, depth=5, leaf_points=8, pool=600),
            pairwise("int32", columns=2, trees=5, depth=5, span=3e8, leaf_points=30, pool=600),
        ],
        "nearest.spills": [
            pairwise("float", columns=18, terms=3, leaf_points=300, pool=600, span=1),
            pairwise(columns=3, trees=12, depth=2, leaf_points=8),
        ],
    },
    "distance": DISTANCE_FRAGMENTS,
    "windows": {
        "statistic": [(windows("min max p2p", **SHORT), windows("min max", **SHORT))],
        "accumulator.min": [(windows("min max", **SHORT), windows("max", **SHORT))],
        "windows.int16": [(windows("min", columns=20, used=1), windows("min", **SHORT, used=1))],
        "windows.single": [(windows("min", **SHORT, used=7), windows("min", **SHORT, used=1))],
        "windows.loop": [(windows("min", **SHORT), windows("min", columns=1, window=16))],
        "windows": [windows("min", **SHORT)],
        "windows.unused_signal": [windows("min", **SHORT, used=7)],
        "windows.int32": [windows("min", "int32", **SHORT)],
        "windows.float": [windows("min", "float", **SHORT)],
        "windows.large_state": [windows("min", columns=40, window=4)],
        "windows.ring": [ring("min", window=16)],
        "windows.overlapping": [windows("min", columns=3, hop=16)],
        "windows.long_hop": [windows("min", **SHORT, hop=40_000)],
        "debounce": [windows("min", **SHORT, steady=(9, 32))],
    },
    "expressions": {
        "rows.feature": [(rows(columns=20, steady=(3, 5)), rows(columns=4, steady=(3, 5)))],
        "rows": [rows(columns=4, steady=(3, 5))],
        "expressions.conversion": [(rows(columns=12, formulas="x0+x1"), SUM)],
        "expressions.operation": [(rows(formulas="min(-x0,x1)+max(abs(x0-x1),x1)"), SUM)],
        "expressions.step": [(rows(formulas=ALL_OPERATIONS + "+x0+x1" * 8), rows(formulas=ALL_OPERATIONS))],
        "expressions.rows": [SUM],
        "expressions.windows": [windows("min", formulas="x0+x1")],
        "expressions.float": [rows("", "float", formulas="min(max(x0,x1),max(x1,x0))")],
        "helper.shift": [windows("min", "float", formulas="x0+x1")],
        "helper.multiply": [(PRODUCT, SUM)],
        "helper.divide": [(rows(formulas="x0/x1+x1/x0"), SUM)],
        "helper.isqrt": [(rows(formulas="sqrt(x0+x1)"), SUM)],
        "helper.log2": [(rows(formulas="log2(x0*x1*x0*x1+x0)"), PRODUCT)],
        "helper.log2_reading": [(rows(formulas="log2(x0)+x1"), SUM)],
        "helper.fixed_to_float": [windows("min", formulas="log2(x0)+x1")],
        "expressions.spills": [
            rows("", "float", formulas=ALL_OPERATIONS, steady=(3, 5)),
            rows("", "int32", formulas=ALL_OPERATIONS),
        ],
    },
    "statistics": {
        "accumulator.max": [windows("min max", **SHORT)],
        "accumulator.sum": [windows("min mean", **SHORT)],
        "accumulator.weighted_sum": [windows("min slope", **SHORT)],
        "accumulator.crossings": [windows("min crossings", **SHORT)],
        "accumulator.repeats": [windows("min flat", **SHORT)],
        "accumulator.octave": [(windows("band4", **SHORT), windows("band1", **SHORT))],
        "statistic.band": [(windows("band1 band2 band3 band4", **SHORT), windows("band4", **SHORT))],
        "helper.haar_step": [windows("band1", **SHORT)],
        "accumulator.sum_squares": [(ring("rms"), ring("rms", window=16))],
        "helper.rms": [windows("rms", **SHORT)],
        "division": [windows("rms", window=50)],
        "helper.crest": [windows("crest", columns=8, window=20)],
        "windows.far_byte": [windows(ALL_STATISTICS, window=256)],
        "windows.stride": [windows("mean crossings flat", "int32", columns=3, hop=32, steady=(3, 5))],
        "windows.spills": [
            windows(DEFAULT_STATISTICS, "float", columns=3, window=50, hop=25, steady=(3, 5)),
            ring(DEFAULT_STATISTICS, "int32", window=20, formulas=ALL_OPERATIONS),
            windows(
                "rms crest slope band2 flat", "int32", columns=3, window=100, hop=25, formulas="log(x0*x1)-x2"
            ),
        ],
    },
    "smoothing": {
        "smoothing.average": [(smoothed(columns=30), smoothed(columns=30, used=1))],
        "smoothing.int16": [(smoothed(used=1), smoothed(columns=3, used=1))],
        "smoothing": [smoothed()],
        "smoothing.int32": [smoothed("", "int32")],
        "smoothing.float": [smoothed("", "float")],
        "smoothing.large_state": [smoothed(columns=30, steady=(3, 5))],
        "smoothing.spills": [smoothed("", "float", formulas=ALL_OPERATIONS, steady=(3, 5))],
    },
    "activity": {
        **{
            f"activity.comparison.{name}": [
                (rows("", name, columns=16, active=MANY_TESTS), rows("", name, columns=16, active=ONE_TEST))
            ]
            for name in ("int16", "int32", "float")
        },
        "activity": [
            (rows("", name, steady=(3, 5), active=ONE_TEST), rows("", name, steady=(3, 5)))
            for name in ("int16", "int32", "float")
        ],
        "activity.expression": [(rows(active="x0>x1 and x0+x1>9 and x0-x1<9"), rows(active="x0>x1"))],
        "activity.windows": [(windows("min", **SHORT, active=ONE_TEST), windows("min", **SHORT))],
    },
    "spectrum": SPECTRUM_FRAGMENTS,
    "loadable": list_loadable_fragments(build_axis),
    "profile": list_profile_fragments(rows, windows, smoothed),
}
