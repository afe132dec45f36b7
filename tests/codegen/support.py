"""Builders of small integer models, and comparison of their C with the NumPy reference."""

import numpy as np

from tinyforest.codegen.generator import render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.forest import Forest
from tinyforest.forest.splits import AxisSplits
from tinyforest.forest.topology import TreeTopology
from tinyforest.quantization.quantize import quantize_forest
from tinyforest.toolchain.driver import build_for_host
from tinyforest.verification.distance_vectors import generate_feature_vectors


def build_axis_model(trees, ranges, threshold=40_000):
    """Each of `trees` is an integer leaf value, or a tuple (feature, threshold, left, right)."""
    nodes, node_counts = [], []
    for tree in trees:
        queue = [tree]
        for node in queue:
            queue += node[2:] if isinstance(node, tuple) else ()
        nodes += queue
        node_counts.append(len(queue))
    topology = TreeTopology(np.array(node_counts), np.array([isinstance(node, tuple) for node in nodes]))
    features, bounds = np.array([node[:2] if isinstance(node, tuple) else (0, 0) for node in nodes], float).T
    path_lengths = np.array([0 if isinstance(node, tuple) else node / 10 for node in nodes], float)
    splits, sample_counts = AxisSplits(features.astype(np.int64), bounds), np.ones(len(nodes), np.int64)
    forest = Forest("standard", len(ranges.names), 10.0, 10, topology, splits, path_lengths, sample_counts)
    return quantize_forest(forest, FeatureSchema.from_ranges(ranges), threshold)


def create_unbounded_ranges(type_name, column_count=1):
    return ValidRanges.unbounded(tuple(f"x{column}" for column in range(column_count)), type_name)


def quantize_unbounded(forest, type_name="float"):
    ranges = create_unbounded_ranges(type_name, forest.feature_count)
    return quantize_forest(forest, FeatureSchema.from_ranges(ranges))


def write_library(integer_model, directory, optimize="size", name="model"):
    for file_name, text in render_library(integer_model, name, "0", optimize).items():
        (directory / file_name).write_text(text, encoding="utf-8")
    return LibraryInterface.from_model(integer_model, name)


def create_test_rows(integer_model, max_count=2000):
    """Return up to `max_count` test vectors, and a quarter as many with random bits in one reading."""
    rng = np.random.default_rng(0)
    vectors = rng.permutation(generate_feature_vectors(integer_model))[:max_count]
    noisy = vectors[: 1 + max_count // 4].copy()
    noise = np.frombuffer(rng.bytes(noisy[:, 0].nbytes), noisy.dtype)
    noisy[np.arange(len(noisy)), rng.integers(noisy.shape[1], size=len(noisy))] = noise
    return np.vstack([vectors, noisy])


def assert_matches_reference(output, integer_model, rows):
    expected = integer_model.compute_raw_scores(rows)
    np.testing.assert_array_equal(output.raw, expected)
    np.testing.assert_array_equal(output.anomaly, expected > integer_model.threshold)


def run_on_host(directory, interface, rows, flags=()):
    """Compile NAME.c from `directory` with `flags`, and call its entry points on `rows` (rows x inputs)."""
    with build_for_host(directory, interface, flags) as build:
        return build.run(rows)
