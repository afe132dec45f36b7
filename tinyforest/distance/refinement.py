"""Moves the weights and prototypes, by gradient descent, to separate healthy rows from synthetic faults.

k-means places prototypes where they describe the rows best. This places them where they detect best,
which matters most when the budget holds only a few.
"""

from dataclasses import dataclass

import numpy as np

from tinyforest.common.arrays import EPSILON, Floats, Ints
from tinyforest.distance.clustering import compute_squared_distances

STEP_COUNT, BATCH_SIZE, FAULT_COUNT = 100, 256, 4096
LEARNING_RATES = (0.04, 0.006, 0.02, 0.02)  # log scales, regression weights, prototypes, intercept
FIRST_MOMENT_DECAY, SECOND_MOMENT_DECAY = 0.9, 0.99
FAULT_RATE = 0.05
LOGITS_PER_LOG_DISTANCE = 4
SQUARED_DISTANCE_FLOOR = 0.1
OFFSET_DEVIATIONS = 3


@dataclass(frozen=True)
class FloatTerm:
    """A distance term on standardized features, before it is rounded to integers."""

    whitening: Floats  # dimensions x dimensions
    prototypes: Floats  # prototypes x dimensions, whitened
    gains: Floats  # per prototype; multiplies the squared distance


def generate_faults(rows: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return `count` faulty variants of the standardized `rows` (rows, features).

    A variant has one sensor offset, some sensors from another row, some sensors noisy, or the whole process
    moved along a direction in which it normally varies.
    """
    size = rows.shape[1]
    base, first, second = rows[rng.integers(len(rows), size=(3, count))]
    is_single = np.arange(size) == rng.integers(size, size=(count, 1))
    is_affected = is_single | (rng.random((count, size)) < rng.uniform(0, 0.5, (count, 1)))
    variants = [
        base + is_single * OFFSET_DEVIATIONS * rng.choice([-1, 1], (count, 1)),
        np.where(is_affected, first, base),
        base + is_affected * rng.normal(size=base.shape),
    ]
    kinds = rng.integers(len(variants) + 2, size=(count, 1))
    moved = base + (first - second) * rng.uniform(0.5, 1.5, (count, 1))
    return np.select([kinds == kind for kind in range(len(variants))], variants, moved)


def refine_term(term: FloatTerm, rows: Floats, noise: Floats, rng: np.random.Generator) -> FloatTerm:
    """Run Adam on a logistic loss. `rows` are healthy, and so is the sum of one and any row of `noise`."""
    faults, (count, size) = generate_faults(rows, FAULT_COUNT, rng), term.prototypes.shape
    centers = np.linalg.solve(term.whitening, term.prototypes.T).T  # prototypes follow the weights
    weight_scales = (term.whitening != 0) * ~np.eye(size, dtype=bool) * term.whitening.diagonal()[:, None]
    distances = (compute_squared_distances(rows @ term.whitening.T, term.prototypes) * term.gains).min(axis=1)

    # The arrays are so small that the number of NumPy calls sets the time, so Adam updates one vector.
    sizes = [size, size * size, count * size, 1]
    parameters, first_moments, second_moments = np.zeros((3, sum(sizes)))
    log_scales, weight_changes, shifts, intercept = np.split(parameters, np.cumsum(sizes[:-1]))
    intercept[0] = -np.log(np.quantile(distances, 1 - FAULT_RATE) + SQUARED_DISTANCE_FLOOR)
    learning_rates, shift_slice = np.repeat(LEARNING_RATES, sizes), slice(-1 - count * size, -1)

    def get_term() -> tuple[Floats, Floats]:
        whitening = term.whitening + weight_scales * weight_changes.reshape(size, size)
        whitening *= np.exp(log_scales)[:, None]
        return whitening, centers @ whitening.T + shifts.reshape(count, size)

    # Prototypes that spread over a large allowance for drift would make all of it perfectly normal.
    is_movable = noise.var(axis=0) < rows.var(axis=0)
    shift_signs, shift_indices = (
        -np.tile(is_movable * 1.0, count),
        np.arange(count * size).reshape(count, size),
    )
    is_fault = np.repeat([0.0, 1.0], BATCH_SIZE)
    weights, examples = np.where(is_fault, FAULT_RATE, 1), np.vstack([rows, faults])
    bounds = np.repeat([len(rows), len(faults), len(noise), len(noise)], BATCH_SIZE).reshape(2, -1)
    draws = rng.integers(bounds, size=(STEP_COUNT, *bounds.shape))
    draws[:, 0, BATCH_SIZE:] += len(rows)
    search = _NearestSearch(2 * BATCH_SIZE, size, term.gains)
    for step, (example_indices, noise_indices) in enumerate(draws, 1):
        batch = examples.take(example_indices, axis=0) + noise.take(noise_indices, axis=0)
        whitening, prototypes = get_term()
        whitened = batch @ whitening.T
        nearest = search.find_nearest(whitened, prototypes)
        errors = whitened - prototypes.take(nearest, axis=0)
        squared = np.einsum("ij,ij->i", errors, errors) + SQUARED_DISTANCE_FLOOR
        logits = LOGITS_PER_LOG_DISTANCE * (np.log(squared * term.gains[nearest]) + intercept)
        residuals = weights * (0.5 + 0.5 * np.tanh(logits / 2) - is_fault)
        error_gradients = errors * (residuals / squared)[:, None]
        shift_sums = np.bincount(
            shift_indices.take(nearest, axis=0).ravel(), error_gradients.ravel(), sizes[2]
        )
        gradients = np.concatenate(
            [
                (residuals / squared) @ errors**2,
                (error_gradients.T @ (batch - centers.take(nearest, axis=0)) * weight_scales).ravel(),
                shift_sums * shift_signs,
                [residuals.sum()],
            ]
        )
        squares = gradients**2
        # The prototypes share one second moment, so that a rarely used one moves little.
        squares[shift_slice] = squares[shift_slice].sum() / sizes[2]
        first_moments += (1 - FIRST_MOMENT_DECAY) * (gradients - first_moments)
        second_moments += (1 - SECOND_MOMENT_DECAY) * (squares - second_moments)
        rates = learning_rates * ((1 - step / STEP_COUNT) / (1 - FIRST_MOMENT_DECAY**step))
        parameters -= (
            rates * first_moments / np.sqrt(second_moments / (1 - SECOND_MOMENT_DECAY**step) + EPSILON)
        )
    return FloatTerm(*get_term(), term.gains)


class _NearestSearch:
    """One matrix product gives every gain * (|point|^2 - 2 point . prototype + |prototype|^2).

    The buffers are reused, because mapping new pages would take longer than the product.
    """

    def __init__(self, point_count: int, dimension_count: int, gains: Floats) -> None:
        self._gains = gains
        self._left = np.ones((point_count, dimension_count + 2))
        self._right = np.tile(gains, (dimension_count + 2, 1))
        self._distances = np.empty((point_count, len(gains)))

    def find_nearest(self, points: Floats, prototypes: Floats) -> Ints:
        """Return the index of the row of `prototypes` with the least scaled distance to each of `points`."""
        self._left[:, :-2], self._left[:, -2] = points, np.einsum("ij,ij->i", points, points)
        self._right[:-2] = prototypes.T * (-2 * self._gains)
        self._right[-1] = np.vecdot(prototypes, prototypes) * self._gains
        return np.matmul(self._left, self._right, out=self._distances).argmin(axis=1)
