"""Checks that readings survive their conversion to an integer input type."""

from collections.abc import Callable, Sequence

import numpy as np

from tinyforest.common.arrays import NUMBER_TYPES, Bools, Floats, Rows, TypeName
from tinyforest.common.errors import TinyforestError
from tinyforest.data.batch import FAULT
from tinyforest.data.names import format_names
from tinyforest.data.sample import Sample
from tinyforest.features.ranges import ValidRanges, widen_bounds

# Integers that a column's range must span. Training learns the rounding, which a saved model never saw.
MIN_TRAINING_SPAN, MIN_CONVERSION_SPAN = 4, 32
MAX_ALARM_RATIO, MAX_EXTRA_ALARMS = 1.25, 4  # after rounding, so that the printed rate still holds
MAX_CHECKED_ROWS, MAX_CHECKED_COLUMNS = 4000, 32


def require_type_fits(
    type_name: TypeName, names: Sequence[str], bounds: Floats, is_integer: Bools, min_span: int
) -> None:
    """Raise TinyforestError, naming the columns that overflow `type_name` or lose their detail in it.

    `bounds` (2 x columns) is the training range. Unless a column `is_integer`, that must span `min_span`.
    """
    if type_name == "float":
        return
    number_type, (low, high) = NUMBER_TYPES[type_name], bounds
    overflows = (low < number_type.min_value) | (high > number_type.max_value)
    overflows |= (low == high) & ((low == number_type.min_value) | (high == number_type.max_value))
    is_coarse = ~is_integer & ~overflows & (high - low < min_span)
    _require_no_loss(type_name, names, overflows, is_coarse)


def require_conversion_fits(
    ranges: ValidRanges, type_name: TypeName, sample: Sample | None, predict: Callable[[Rows], Bools]
) -> None:
    """Call `require_type_fits` for the input `ranges` of a saved model.

    Given a `sample` of its readings, also require that rounding them adds few alarms under `predict`.
    """
    if ranges.statistics:
        bounds = ranges.statistics.histogram_range
        known_values = np.vstack([bounds, ranges.statistics.baseline_values])
    elif not ranges.is_unbounded:
        known_values = ranges.narrow().bounds
        bounds = widen_bounds(known_values, 0)
    else:  # an imported forest
        return
    is_integer = sample.extrema.is_integer if sample else (known_values == np.trunc(known_values)).all(axis=0)
    require_type_fits(type_name, ranges.names, bounds, is_integer, MIN_CONVERSION_SPAN)
    if sample and type_name != "float" and not is_integer.all():
        rows = sample.values[sample.labels != FAULT]
        rows = rows[:: 1 + len(rows) // MAX_CHECKED_ROWS]
        max_alarms = MAX_ALARM_RATIO * np.count_nonzero(predict(rows)) + MAX_EXTRA_ALARMS

        def adds_alarms(is_rounded: Bools) -> bool:
            rounded = np.where(is_rounded, NUMBER_TYPES[type_name].cast(rows), rows)
            return bool(np.count_nonzero(predict(rounded)) > max_alarms)

        if adds_alarms(~is_integer):
            indices = np.arange(len(is_integer))
            is_coarse = np.isin(
                indices, [i for i in indices[~is_integer][:MAX_CHECKED_COLUMNS] if adds_alarms(indices == i)]
            )
            _require_no_loss(
                type_name,
                ranges.names,
                np.zeros_like(is_coarse),
                is_coarse if is_coarse.any() else ~is_integer,
            )


def _require_no_loss(type_name: TypeName, names: Sequence[str], overflows: Bools, is_coarse: Bools) -> None:
    causes = [
        f"{cause} {format_names(names[column] for column in np.flatnonzero(mask).tolist())}"
        for cause, mask in (("it is too narrow for", overflows), ("rounding loses the detail of", is_coarse))
        if mask.any()
    ]
    if causes:
        raise TinyforestError(
            f"--input {type_name} cannot hold the readings: {'; '.join(causes)}. "
            "Use --input float, or train on a log in integer units, such as millivolts"
        )
