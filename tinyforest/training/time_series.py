"""What the order of a log's rows reveals: serial correlation, and columns that drift."""

import numpy as np

from tinyforest.common.arrays import Floats, Ints, Rows

MIN_ROW_COUNT = 20
VALUES_PER_CHUNK = 1 << 17  # fits the CPU cache
SIGNIFICANCE = 4  # standard errors of a lag-1 autocorrelation
# A feature drifts by one deviation if the log holds this many independent values of it, and more if fewer.
UNIT_DRIFT_SAMPLE_COUNT, DRIFT_EXPONENT, MAX_DRIFT = 12, 4, 8
MIN_DRIFT = 1e-3  # deviations; less is ignored
BLOCK_COUNT, STEP_RATIO = 32, 3  # a change of over three upper quartiles is a step between states


def find_correlated_columns(rows: Rows, significance: float = SIGNIFICANCE) -> Ints:
    """Return the columns of `rows` whose lag-1 autocorrelation is over `significance` standard errors."""
    return np.flatnonzero(compute_first_autocorrelations(rows) > significance / np.sqrt(max(len(rows), 1)))


def compute_first_autocorrelations(rows: Rows) -> Floats:
    """Return the lag-1 autocorrelation of each column of `rows`: 0 if there are too few."""
    if len(rows) < MIN_ROW_COUNT:
        return np.zeros(rows.shape[1])
    mean, chunk_size = rows.mean(axis=0, dtype=np.float64), 1 + VALUES_PER_CHUNK // rows.shape[1]
    variances, covariances = (rows[0] - mean) ** 2, np.zeros(rows.shape[1])
    for start in range(0, len(rows) - 1, chunk_size):
        centered = rows[start : start + chunk_size + 1] - mean
        variances += np.einsum("ij,ij->j", centered[1:], centered[1:])
        covariances += np.einsum("ij,ij->j", centered[1:], centered[:-1])
    return covariances / np.maximum(variances, np.finfo(float).tiny)


def compute_correlation_times(rows: Rows, significance: float = SIGNIFICANCE) -> Floats:
    """Return the integrated autocorrelation time, in rows, of each column of `rows`: 1 if independent."""
    row_count, times = len(rows), np.ones(rows.shape[1])
    length = min(factor << (2 * row_count // factor).bit_length() for factor in (1, 3, 5))  # a fast FFT
    correlated, chunk_size = find_correlated_columns(rows, significance), 1 + VALUES_PER_CHUNK // length
    for start in range(0, len(correlated), chunk_size):
        indices = correlated[start : start + chunk_size]
        columns = np.array(rows[:, indices].T, np.float64, order="C")
        spectra = np.fft.rfft(columns - columns.mean(axis=1, keepdims=True), length)
        covariances = np.fft.irfft(spectra * spectra.conj(), length)[:, :row_count]
        ends = np.append(covariances <= 0, np.ones((len(indices), 1), bool), axis=1).argmax(axis=1)
        times[indices] += [
            2 * each[1:end].sum() / each[0] for each, end in zip(covariances, ends, strict=True)
        ]
    return times


def estimate_drift(rows: Rows, correlation_times: Floats | None = None) -> Floats:
    """Return how far each column of `rows` may later wander, as a multiple of its standard deviation.

    A short log shows only a part of a slow column's range. Steps between operating states make a column
    look slow too, so the estimate is repeated without them and the lower one counts.
    A caller that already has the `correlation_times` of `rows` passes them.
    """
    times = compute_correlation_times(rows) if correlation_times is None else correlation_times
    drift = _convert_to_drift(times, len(rows))
    drift[drift < MIN_DRIFT] = 0
    if len(slow := np.flatnonzero(drift)):
        slow_rows = rows[:, slow].astype(np.float64, order="F")
        continuous = _remove_steps(slow_rows)
        ratios = continuous.std(axis=0) / slow_rows.std(axis=0)
        without_steps = _convert_to_drift(compute_correlation_times(continuous), len(rows))
        drift[slow] = np.minimum(drift[slow], without_steps * ratios)
    return drift


def _remove_steps(rows: Floats) -> Floats:
    """Limit the change from one block's median to the next, which a drift spreads over all blocks."""
    blocks = np.array_split(rows, min(BLOCK_COUNT, len(rows) // 2))
    levels = np.array([np.median(block, axis=0) for block in blocks])
    changes = np.diff(levels, axis=0, prepend=levels[:1])
    limit = STEP_RATIO * np.quantile(abs(changes), 0.75, axis=0)
    removed = (changes - changes.clip(-limit, limit)).cumsum(axis=0)
    continuous = rows - np.repeat(removed, [len(block) for block in blocks], axis=0)
    # In the block that holds a step, some rows belong to the neighbouring level.
    center = np.median(continuous, axis=0)
    reach = STEP_RATIO * np.quantile(abs(continuous - center), 0.75, axis=0)
    return continuous.clip(center - reach, center + reach)


def _convert_to_drift(times: Floats, row_count: int) -> Floats:
    return np.minimum((UNIT_DRIFT_SAMPLE_COUNT * times / row_count) ** DRIFT_EXPONENT, MAX_DRIFT) * (
        times > 1
    )
