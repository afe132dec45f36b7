"""What a model saves about the timing of its training log, to split and check later logs alike."""

import math
from typing import Literal

from tinyforest.common.records import Record, require

type CalendarField = Literal["year", "month", "day", "hour", "minute", "second", "millisecond", "microsecond"]
# "ticks" is a plain number, "datetime" is text or Unix time, and "packed" is digits: [yyyymmdd]hhmmss.
# "packed_minutes" lacks the seconds, and "packed_date" the whole time of day.
type TimeFormat = Literal["ticks", "datetime", "packed", "packed_minutes", "packed_date"] | CalendarField

RECORDING_NOTES = (
    "Started {} new recording at a gap, a reset or the end of a capture",
    "Started {} new recordings at gaps, resets or the ends of captures",
)


class Clock(Record, frozen=True, eq=True):
    """The columns whose sum is a row's time. Durations are in ticks."""

    formats: dict[str, TimeFormat]  # by column name
    tick_seconds: float | None  # None if the unit is unknown
    interval: float  # from one row to the next
    max_step: float  # a longer step, in either direction, is a gap or a reset
    is_regular: bool  # false for a clock that is coarser than the rows, and for rows that arrive in bursts

    def __post_init__(self) -> None:
        durations = (self.interval, self.max_step, 1 if self.tick_seconds is None else self.tick_seconds)
        require(
            self.formats and all(0 < duration < math.inf for duration in durations),
            "a clock needs columns and positive durations",
        )


class Timing(Record, frozen=True, eq=True):
    rate: float | None = None  # Hz, as the file states it or its clock shows it; --rate does not change it
    clock: Clock | None = None
    capture_length: int | None = None  # rows from one blank line to the next


def is_recording_note(note: str) -> bool:
    """Whether the reader's `note` is one of RECORDING_NOTES, which explain a lack of whole windows."""
    return note.startswith(RECORDING_NOTES[0].partition("{")[0])
