"""Plots the integer scores of the three forest kinds on synthetic 2-D distributions."""

import argparse
from pathlib import Path

import numpy as np

from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.kinds import FOREST_KINDS, grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.quantization.quantize import quantize_forest

AXIS_LIMIT, RESOLUTION = 2.0, 160


def sample_circles(rng, radius):
    angle = rng.uniform(0, 2 * np.pi, len(radius))
    return radius[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])


def sample_ring(rng, row_count):
    return sample_circles(rng, rng.normal(1, 0.07, row_count))


def sample_ring_hole(rng, row_count):
    """Uniform over the middle of the ring, to 0.6 of its radius."""
    return sample_circles(rng, 0.6 * np.sqrt(rng.random(row_count)))


def sample_blobs(rng, row_count):
    return rng.normal(0, 0.15, (row_count, 2)) + rng.choice([-0.9, 0.9], (row_count, 1))


def sample_line(rng, row_count):
    return rng.normal(0, 0.05, (row_count, 2)) + rng.uniform(-1.2, 1.2, (row_count, 1))


def main():
    from matplotlib import pyplot

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/kinds.png"))
    args = parser.parse_args()

    axis = np.linspace(-AXIS_LIMIT, AXIS_LIMIT, RESOLUTION, dtype=np.float32)
    grid_points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    samplers = {"line": sample_line, "blobs": sample_blobs, "ring": sample_ring}
    figure, panels = pyplot.subplots(
        len(samplers), len(FOREST_KINDS), figsize=(8.4, 7.6), layout="constrained"
    )
    for (name, sample_rows), row in zip(samplers.items(), panels, strict=True):
        rows = sample_rows(np.random.default_rng(0), 2000).astype(np.float32)
        held_out = sample_rows(np.random.default_rng(1), 2000).astype(np.float32)
        for kind, panel in zip(FOREST_KINDS, row, strict=True):
            integer_model = quantize_forest(
                grow_forest(rows, ForestSettings(kind)),
                FeatureSchema.from_ranges(ValidRanges.unbounded(("x", "y"))),
            )
            scores = (
                integer_model.compute_raw_scores(grid_points).reshape(RESOLUTION, RESOLUTION) / INVALID_SCORE
            )
            contours = panel.contourf(
                axis, axis, scores, np.linspace(0.25, 0.85, 13), cmap="Blues", extend="both"
            )
            panel.plot(*rows[:300].T, ".", color="black", markersize=1)
            threshold = np.quantile(integer_model.compute_raw_scores(held_out), 0.99) / INVALID_SCORE
            panel.contour(axis, axis, scores, [threshold], colors="darkorange", linewidths=1.5)
            panel.set(xticks=[], yticks=[], aspect=1, title=f"{kind}: {name}")
    figure.colorbar(contours, ax=panels, shrink=0.5, label="score (orange: 1% false alarms)")
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()
