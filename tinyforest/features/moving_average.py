"""An exponential moving average in integers, with the results of the generated C, vectorized over time."""

import math

import numpy as np

from tinyforest.common.arrays import Bools, Ints, Rows

MAX_EXCURSION = 1024  # how far beyond both 0 and the average a sample counts; this limits an outlier's effect
BLOCK_TIME_CONSTANTS = 24  # after about these, two integer recursions on the same noisy samples coincide
NO_RESTART = np.iinfo(np.int16).min


def compute_moving_sums(samples: Rows, restarts: Rows, initial_sums: Ints, shift: int) -> Rows:
    """Return the average x 2^`shift` after each row of `samples` (rows x signals, int16), in that shape.

    The average is first set to the cell of `restarts` (same shape), unless that is NO_RESTART.
    `initial_sums` has one value per signal.

    Blocks of rows run in parallel from guessed sums. A block runs again until it starts from the end of the
    previous one, so the result is exact. The recursion forgets its start, so two passes nearly always do.
    """
    row_count, signal_count = samples.shape
    block_length = min(row_count, max(BLOCK_TIME_CONSTANTS << shift, math.isqrt(row_count) // 2))
    block_count = -(-row_count // block_length)

    def split_blocks(rows: Rows) -> Rows:
        """Steps x lanes. A lane is one signal in one block."""
        padded = np.pad(rows, ((0, block_count * block_length - row_count), (0, 0)), mode="edge")
        return padded.reshape(block_count, block_length, -1).swapaxes(0, 1).reshape(block_length, -1)

    samples, restarts = split_blocks(samples), split_blocks(restarts)
    starts = samples[0].astype(np.int32) << shift
    starts[:signal_count] = initial_sums
    sums = _run_lanes(samples, restarts, starts, shift)
    while (is_stale := _update_starts(starts, sums[-1], signal_count)).any():
        lanes = slice(None) if is_stale.mean() > 1 / 4 else np.flatnonzero(is_stale)
        sums[:, lanes] = _run_lanes(samples[:, lanes], restarts[:, lanes], starts[lanes], shift)
    return sums.reshape(block_length, block_count, -1).swapaxes(0, 1).reshape(-1, signal_count)[:row_count]


def _update_starts(starts: Rows, ends: Rows, signal_count: int) -> Bools:
    """Start each lane from the end of the same signal's previous block. Return which starts changed."""
    expected = np.append(starts[:signal_count], ends[:-signal_count])
    is_stale: Bools = expected != starts
    starts[:] = expected
    return is_stale


def _run_lanes(samples: Rows, restarts: Rows, total: Rows, shift: int) -> Rows:
    sums, is_restart = np.empty(samples.shape, np.int32), restarts != NO_RESTART
    for step, has_restart in enumerate(is_restart.any(axis=1).tolist()):
        if has_restart:
            total = np.where(is_restart[step], restarts[step].astype(np.int32) << shift, total)
        average = total >> shift
        target = np.maximum(samples[step], np.minimum(average, 0) - MAX_EXCURSION)
        np.minimum(target, np.maximum(average, 0) + MAX_EXCURSION, out=target)
        total = np.add(total, target - average, out=sums[step])
    return sums
