"""k-means with a minimum cluster size."""

import numpy as np

from tinyforest.common.arrays import Floats, Ints

ITERATION_COUNT, PRUNING_ITERATION_COUNT = 8, 3


def compute_squared_distances(points: Floats, centers: Floats) -> Floats:
    """Return the squared distances (points, centers) between the rows of `points` and of `centers`."""
    return np.maximum(_compute_partial_distances(points, centers) + np.vecdot(points, points)[:, None], 0)


def find_nearest(points: Floats, centers: Floats) -> Ints:
    """Return the index of the row of `centers` that is nearest to each row of `points`."""
    return _compute_partial_distances(points, centers).argmin(axis=1)


def compute_cluster_means(points: Floats, clusters: Ints) -> Floats:
    """Return the mean of `points` (rows, dimensions) in each cluster; `clusters` has no unused index."""
    sizes = np.bincount(clusters)
    if len(sizes) < points.shape[1]:  # one product reads wide rows faster than a pass per column does
        sums = (clusters == np.arange(len(sizes))[:, None]) @ points
    else:
        sums = np.array([np.bincount(clusters, column) for column in points.T]).T
    return sums / sizes[:, None]


def cluster_points(points: Floats, max_count: int, min_size: int, rng: np.random.Generator) -> Ints:
    """Return the cluster of each row of `points`: at most `max_count` clusters of `min_size` or more."""
    if max_count <= 1:
        return np.zeros(len(points), np.int64)
    centers, previous = _choose_seeds(points, max_count, rng), np.full(len(points), -1)
    for remaining in reversed(range(ITERATION_COUNT)):
        clusters = find_nearest(points, centers)
        sizes = np.bincount(clusters, minlength=len(centers))
        if sizes.min() >= min_size and (clusters == previous).all():
            break
        is_kept = sizes >= min(min_size if remaining < PRUNING_ITERATION_COUNT else 1, int(sizes.max()))
        if not is_kept.all():
            is_orphan = ~is_kept[clusters]
            clusters = (np.cumsum(is_kept) - 1)[clusters]
            clusters[is_orphan] = find_nearest(points[is_orphan], centers[is_kept])
        if remaining:
            centers, previous = compute_cluster_means(points, clusters), clusters
    return clusters


def _choose_seeds(points: Floats, max_count: int, rng: np.random.Generator) -> Floats:
    """k-means++, weighted by the distance instead of its square, so that outliers take fewer seeds."""
    indices, nearest = [int(rng.integers(len(points)))], np.full(len(points), np.inf)
    norms = np.vecdot(points, points)
    for fraction in rng.random(max_count - 1):
        np.minimum(nearest, points @ (-2 * points[indices[-1]]) + norms + norms[indices[-1]], out=nearest)
        cumulative = np.sqrt(np.maximum(nearest, 0)).cumsum()
        indices.append(int(cumulative.searchsorted(fraction * cumulative[-1])))
    return points[indices]


def _compute_partial_distances(points: Floats, centers: Floats) -> Floats:
    distances = points @ (-2 * centers.T)
    distances += np.vecdot(centers, centers)
    return distances
