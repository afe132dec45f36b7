"""The values of name_status_t, from which the header's enum is rendered."""

from enum import IntEnum
from typing import Self


class Status(IntEnum):
    """Firmware may log these numbers, so a new member goes at the end."""

    description: str

    def __new__(cls, value: int, description: str = "") -> Self:
        member = int.__new__(cls, value)
        member._value_, member.description = value, description
        return member

    OK = 0, "success"
    BAD_ARGUMENT = 1, "an argument is out of range"
    BAD_VERSION = 2, "the bytes are not of this format and version"
    BAD_PIPELINE = 3, "the bytes were made for another feature pipeline or kernel"
    BAD_LENGTH = 4, "the bytes are truncated, or exceed the capacity"
    BAD_CRC = 5, "the bytes are corrupt"
    BAD_CONTENT = 6, "a count, index or value is out of range"
    LEARNING = 7, "the profile needs more rows"
    INVALID_INPUT = 8, "a reading is invalid, so the row was refused"
    IDLE = 9, "the machine has stopped, so the row was refused"
    NO_VARIATION = 10, "a sensor is stuck, so there is nothing to learn"
    FULL = 11, "the profile holds its maximum number of states"
    ANOMALY = 12, "the row alarms, so it was not tracked"
    AT_LIMIT = 13, "tracking has reached its limit"
    STORAGE_ERROR = 14, "the storage does not hold what was written"
