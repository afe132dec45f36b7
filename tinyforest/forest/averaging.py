"""Replaces training rows with means of nearby rows, so that a stored point reveals none of them."""

from functools import lru_cache

import numpy as np

from tinyforest.common.arrays import Floats, Rows
from tinyforest.forest.splits import BoundingBox

GROUP_SIZE = 5
NEIGHBOR_COUNT = 2 * GROUP_SIZE  # a group is drawn from this many, so that its mean stays near the data
MAX_CANDIDATE_COUNT = 4096
POINTS_PER_CHUNK = 256


def average_pool(pool: Floats, rows: Rows, box: BoundingBox, pool_size: int) -> Floats:
    """Return the nearest group mean to each point of `pool` (points, features), normalized to `box`.

    The groups are disjoint, because overlapping means could be solved for their rows. Each holds GROUP_SIZE
    of `rows` (n, features), around one of the `pool_size` rows that `draw_subsamples` draws from.
    With too few rows for one group, every point becomes the center of the box.
    """
    if len(rows) < GROUP_SIZE:
        return np.full_like(pool, 0.5) * box.is_varying
    order = np.random.default_rng(0).permutation(len(rows))[
        : min(GROUP_SIZE * pool_size, MAX_CANDIDATE_COUNT)
    ]
    candidates = box.normalize(rows[order]).clip(0, 1).astype(np.float64)
    means = _compute_group_means(candidates.tobytes(), rows.shape[1], pool_size)
    return means[
        np.concatenate([_rank_distances(chunk, means).argmin(axis=1) for chunk in _split_chunks(pool)])
    ]


@lru_cache(maxsize=1)  # every round of boosting grows trees on the same rows
def _compute_group_means(candidate_bytes: bytes, feature_count: int, seed_count: int) -> Floats:
    candidates = np.frombuffer(candidate_bytes).reshape(-1, feature_count)
    is_free, count, means = np.ones(len(candidates), bool), min(NEIGHBOR_COUNT, len(candidates)), []
    for seeds in _split_chunks(candidates[:seed_count]):
        for distances in _rank_distances(seeds, candidates):
            # argpartition would break ties differently on each CPU.
            nearby = np.flatnonzero(distances <= np.partition(distances, count - 1)[count - 1])
            neighbors = nearby[np.argsort(distances[nearby], kind="stable")[:count]]
            if len(group := neighbors[is_free[neighbors]][:GROUP_SIZE]) == GROUP_SIZE:
                is_free[group] = False
                means.append(candidates[group].mean(axis=0))
    return np.array(means)


def _rank_distances(points: Floats, others: Floats) -> Floats:
    """The squared distances (points, others), less each point's own squared norm."""
    return np.vecdot(others, others) - 2 * points @ others.T


def _split_chunks(points: Floats) -> list[Floats]:
    return np.split(points, range(POINTS_PER_CHUNK, len(points), POINTS_PER_CHUNK))
