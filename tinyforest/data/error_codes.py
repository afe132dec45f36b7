"""Tells a sensor's error codes from its readings, and from a second operating state.

A code is one exact value, more than a span away from the column's other readings. A state may look the same
(a speed of 0), but it lasts for several rows, or the other columns change with it. The more usual a value is
as a code, the less evidence it takes to leave it out.
"""

import numpy as np

from tinyforest.common.arrays import Bools, Floats, FloatType, Rows
from tinyforest.data.batch import FAULT, NORMAL
from tinyforest.data.sample import MIN_ROWS_FOR_OUTLIERS, MIN_STATE_ROW_COUNT, Extrema, Sample

# No sensor measures these exactly: integer limits and nines, also scaled, and a lost DS18B20 in C and F.
_WIDE_CODES = np.array([9999, 99999, 999999, 32767, 32768, 65535, 2**23 - 1, 2**24 - 1, 2**31 - 1, 2**32 - 1])
_SCALED_CODES = np.outer(_WIDE_CODES, [1, 0.1, 0.01]).ravel()
CERTAIN_CODES = np.array([*_SCALED_CODES, *-_SCALED_CODES, -99, -99.9, -999, -127, -128, -196.6], np.float32)
# These may be real, as a saturated converter or a setpoint. 85 C, or 185 F, is a DS18B20 after a reset.
USUAL_CODES = np.array([-1, 85, 185, 99, 999, 127, 255, 1023, 2047, 4095, 8191, 16383], np.float32)

MAX_USUAL_FRACTION, MAX_OTHER_FRACTION = 0.25, 0.05  # of the rows: a more frequent value is a state
MIN_USUAL_LEVELS, MIN_OTHER_LEVELS = 3, 8  # distinct readings: a column with fewer holds flags or modes
MIN_MEAN_RUN_LENGTH = 4  # rows of a state
MIN_STATE_SHIFT, SIGNIFICANCE = 1, 4  # of another column in a state: deviations, plus standard errors
MIN_GAP_FRACTION = 1 / 8  # of a column's whole range: without such a gap, no value is a span from the rest


def find_error_codes(sample: Sample) -> dict[int, Floats]:
    """Return the error codes among the readings in `sample`, by column index, in single precision."""
    is_inlier = sample.labels != FAULT
    rows, is_normal = round_to_single(sample.values[is_inlier]), sample.labels[is_inlier] == NORMAL
    if len(rows) < MIN_ROWS_FOR_OUTLIERS:
        return {}
    extremes = round_to_single(np.vstack([sample.extrema.lowest, sample.extrema.highest]))
    gaps = np.diff(np.sort(np.vstack([rows, extremes]).T).astype(np.float64))
    candidates = {
        int(column): _find_candidates(rows[:, column], extremes[:, column])
        for column in np.flatnonzero(gaps.max(axis=1) > MIN_GAP_FRACTION * gaps.sum(axis=1))
    }
    others = rows.astype(np.float64)  # a code in a second column is no evidence of a state
    for column, values in candidates.items():
        others[np.isin(rows[:, column], values), column] = np.nan

    codes = {}
    for column, values in candidates.items():
        is_code = [_is_error_code(value, rows[:, column] == value, is_normal, others) for value in values]
        if any(is_code):
            codes[column] = values[is_code]
    return codes


def round_to_single(values: Rows) -> Rows:
    """Return `values` as a model file saves them, so that a code compares equal in every later run."""
    return np.clip(values, FloatType.min_value, FloatType.max_value).astype(np.float32)


def _find_candidates(readings: Rows, extremes: Rows) -> Floats:
    """Return the isolated values of one column. The log's `extremes` add those that the sample missed."""
    values = np.union1d(readings, extremes).astype(np.float64)
    counts, extreme_counts = (
        np.bincount(np.searchsorted(values, each), minlength=len(values)) for each in (readings, extremes)
    )
    is_certain = np.isin(values, CERTAIN_CODES)
    is_usual = np.isin(values, USUAL_CODES) & (counts <= MAX_USUAL_FRACTION * len(readings))
    is_plain = ~(is_certain | is_usual)
    if counts[is_plain].sum() < MIN_ROWS_FOR_OUTLIERS // 2:
        return values[:0]

    spread = np.ptp(np.quantile(np.repeat(values[is_plain], counts[is_plain]), [0.1, 0.9]))
    gaps = np.diff(values[is_plain], prepend=-np.inf, append=np.inf)
    is_other = (np.maximum(counts, extreme_counts) > 1) & (counts <= MAX_OTHER_FRACTION * len(readings))
    is_other &= is_plain
    is_other[is_plain] &= np.minimum(gaps[:-1], gaps[1:]) > spread
    is_regular = is_plain & ~is_other & (counts > 0)
    if not is_regular.any():
        return values[:0]

    regular = np.repeat(values[is_regular], counts[is_regular])
    low, high = Extrema.from_rows(regular[:, None]).get_valid_range()
    is_far = (values < low) | (values > high)
    level_count = np.count_nonzero(is_regular & ~is_far)
    is_candidate = is_certain | (is_usual & (level_count >= MIN_USUAL_LEVELS))
    return values[is_far & (is_candidate | (is_other & (level_count >= MIN_OTHER_LEVELS)))]


def _is_error_code(value: float, matches: Bools, is_normal: Bools, others: Floats) -> bool:
    """Decide on the candidate `value`, which the rows `matches` hold. `others` is NaN at every candidate."""
    count, normal_count = np.count_nonzero(matches), np.count_nonzero(matches & is_normal)
    is_labelled = normal_count >= MIN_STATE_ROW_COUNT
    # Where most rows are labelled normal, that label only means "no fault"; elsewhere it is deliberate.
    if is_labelled and normal_count == count and is_normal.mean() < 0.5:
        return False
    if value in CERTAIN_CODES or not count:
        return True
    run_count = np.count_nonzero(np.diff(matches, prepend=False) & matches)
    state_signs = (
        count >= MIN_MEAN_RUN_LENGTH * run_count,
        _shifts_other_column(matches, others),
        is_labelled,
    )
    return sum(map(bool, state_signs)) < (2 if value in USUAL_CODES else 1)


def _shifts_other_column(matches: Bools, others: Floats) -> bool:
    inside, outside = (np.ma.masked_invalid(others[mask]) for mask in (matches, ~matches))
    min_shift = (MIN_STATE_SHIFT + SIGNIFICANCE / np.sqrt(len(inside))) * outside.std(axis=0)
    shift = abs(np.ma.median(inside, axis=0) - np.ma.median(outside, axis=0))
    return bool(np.ma.filled(shift > min_shift, False).any())
