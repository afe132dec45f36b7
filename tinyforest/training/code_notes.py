"""The note on how a detector scores the error codes that training left out, and how to make them invalid."""

import math
import shlex
from collections.abc import Mapping

import numpy as np

from tinyforest.common.arrays import Floats
from tinyforest.distance.term import OUT_OF_RANGE_SCORE
from tinyforest.features.activity import IDLE_SCORE
from tinyforest.features.pipeline import FeaturePipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.quantization.integer_model import INVALID_SCORE
from tinyforest.training.screening import MAX_LISTED_ITEMS, ScreenedReadings

MAX_RELATIVE_STEP = 0.01  # from a code to the suggested bound, which leaves the most readings valid


def describe_code_scores(
    readings: ScreenedReadings, pipeline: FeaturePipeline, valid_ranges: ValidRanges
) -> tuple[str, ...]:
    """Return a note on the error codes of `readings`. `valid_ranges` are the detector's, for its inputs."""
    if not (readings.error_codes and readings.sample.extrema.row_count):
        return ()
    scored = _select_valid_codes(readings.error_codes, valid_ranges)
    activity = pipeline.activity
    idle = (
        _select_valid_codes(readings.error_codes, activity.input_ranges)
        if activity and activity.row_condition
        else {}
    )
    if not (scored or idle):
        return (f"The error codes score {INVALID_SCORE}, as invalid input.",)
    effects = []
    if scored and pipeline.windowing:
        effects.append("enters the window features, like a machine fault")
    elif scored:
        effects.append(f"scores {OUT_OF_RANGE_SCORE} or more, like a machine fault")
    if scored and pipeline.smoothing:
        effects.append("enters the moving averages")
    if idle:
        effects.append(f"scores {IDLE_SCORE} in an idle row")
    options = " ".join(
        f"--range {shlex.quote(f'{valid_ranges.names[column]}={_format_range(readings, column)}')}"
        for column in sorted(scored | idle)[:MAX_LISTED_ITEMS]
    )
    return (
        f"An error code is still a valid reading: it {'; it '.join(effects)}. "
        f"To score it {INVALID_SCORE}, as a sensor fault, train with {options}",
    )


def _select_valid_codes(codes: Mapping[int, Floats], ranges: ValidRanges) -> dict[int, Floats]:
    """The entries of `codes`, by column index, that hold a value within `ranges`."""
    return {
        column: values
        for column, values in codes.items()
        if ((values >= ranges.low[column]) & (values <= ranges.high[column])).any()
    }


def _format_range(readings: ScreenedReadings, column: int) -> str:
    """LOW:HIGH that excludes every code of `column`, and keeps any other bound that `--range` gave."""
    codes = readings.error_codes[column]
    minimum, maximum = (bounds[column] for bounds in readings.sample.extrema.get_robust_range())
    low, high = (-np.inf, np.inf) if readings.sensor_range is None else readings.sensor_range[:, column]
    if (codes < minimum).any():
        low = _round_above(codes[codes < minimum].max(), minimum)
    if (codes > maximum).any():
        high = -_round_above(-codes[codes > maximum].min(), -maximum)
    return ":".join(f"{bound + 0.0:.12g}" if np.isfinite(bound) else "" for bound in (low, high))


def _round_above(code: float, min_reading: float) -> float:
    """A round number that is just above `code`, also in single precision, and below `min_reading`."""
    max_step = min((min_reading - code) / 2, MAX_RELATIVE_STEP * abs(code) or math.inf)
    step = 10.0 ** math.floor(math.log10(max_step))
    return math.floor(code / step + 1.1) * step
