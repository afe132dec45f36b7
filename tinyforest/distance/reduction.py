"""Chooses the whitened dimensions that detect most. Each watches all the features in its weights."""

import numpy as np

from tinyforest.common.arrays import Floats, Ints
from tinyforest.distance.clustering import cluster_points, compute_cluster_means, find_nearest
from tinyforest.distance.refinement import FAULT_RATE, SQUARED_DISTANCE_FLOOR, generate_faults

ROW_COUNT = 1000  # healthy, and as many faulty


def choose_dimensions(
    rows: Floats, whitening: Floats, state_count: int, count: int, rng: np.random.Generator
) -> Ints:
    """Return the sorted indices of `count` rows of `whitening`, by forward selection on synthetic faults.

    `rows` (rows, features) are healthy and standardized, and form up to `state_count` clusters.
    """
    if count >= len(whitening):
        return np.arange(len(whitening))
    healthy = rows[:ROW_COUNT] @ whitening.T
    centers = compute_cluster_means(healthy, cluster_points(healthy, state_count, 1, rng))
    points = np.vstack([healthy, generate_faults(rows, ROW_COUNT, rng) @ whitening.T])
    errors = ((points - centers[find_nearest(points, centers)]) ** 2).T
    distances, chosen = np.full(len(points), SQUARED_DISTANCE_FLOOR), list[int]()
    for _ in range(count):
        healthy_distances, fault_distances = np.hsplit(distances + errors, [len(healthy)])
        thresholds = np.quantile(healthy_distances, 1 - FAULT_RATE, axis=1, keepdims=True)
        soft_recall = (1 / (1 + (thresholds / fault_distances) ** 2)).mean(axis=1)
        soft_recall[chosen] = -1
        chosen.append(int(soft_recall.argmax()))
        distances += errors[chosen[-1]]
    return np.sort(chosen)
