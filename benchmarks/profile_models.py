"""Built models that learn on the device: the references of the learner's cost fragments."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.distance_models import build_distance_model, build_term, create_code_ranges
from tinyforest.distance.coding import FeatureCoding
from tinyforest.distance.profile import LearningSettings
from tinyforest.forest.forest import Forest
from tinyforest.quantization.quantize import quantize_forest


def build_learning_model(build_base, varying=0, quiet=0):
    """The model of `build_base` with a learner that watches the first `varying` and `quiet` features."""
    integer_model, optimize = build_base()
    if not integer_model.distance:  # a pipeline: a term on every feature replaces its trees
        ranges = integer_model.schema.ranges
        low, high = np.clip([ranges.low, ranges.high], -1e9, 1e9)
        coding = FeatureCoding.fit(low / 2 + high / 2, low, high, (high - low) / 8)
        term = build_term(coding, len(low), 2, 2, np.random.default_rng(0))
        code_ranges = create_code_ranges(coding, ranges.type_name).replace(names=ranges.names)
        schema = integer_model.schema.replace(ranges=code_ranges)
        integer_model = quantize_forest(Forest.create_empty(len(low)), schema, 30_000, term)
    learning = LearningSettings(
        threshold_factor=51,
        healthy_leaf_sum=integer_model.max_sum // 3,
        varying_features=tuple(range(varying)),
        quiet_limits=tuple((feature, -3000 - feature) for feature in range(quiet)),
    )
    return replace(integer_model, distance=integer_model.distance.replace(learning=learning)), optimize


def list_profile_fragments(rows, windows, smoothed):
    """The group of benchmarks/reference_models.py, from its builders of pipelines."""

    def learning(*arguments, varying=0, quiet=0, **options):
        base = partial(build_distance_model, *arguments, prototypes=2, **options)
        return partial(build_learning_model, base, varying, quiet)

    def pipeline(base):
        return partial(build_learning_model, base)

    return {
        "profile.term": [(learning(columns=6, terms=5), learning(columns=6, terms=1))],
        "profile.dimension": [(learning(columns=32), learning(columns=8))],
        "profile": [learning(columns=4), learning("int16", columns=3)],
        "profile.large": [learning(columns=19), learning("int16", columns=32), learning(columns=54)],
        "profile.extra": [learning(columns=19, dimensions=12)],
        "profile.varying": [learning(columns=19, varying=19)],
        "profile.quiet": [learning("int16", columns=19, quiet=1)],
        "profile.bounds": [learning("int16", columns=19, bounded=1)],
        "profile.trees": [learning(columns=19, trees=6, depth=4)],
        "profile.pipeline": [
            pipeline(windows("min max mean", columns=4, window=16)),
            pipeline(smoothed()),
            pipeline(rows(formulas="x0+x1")),
        ],
        "profile.steady": [pipeline(smoothed(steady=(3, 5)))],
        "profile.active": [pipeline(smoothed(active="x0>300")), pipeline(rows(active="x0>300"))],
    }
