"""Converts the cells of clock columns to times."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tinyforest.common.arrays import Floats
from tinyforest.data import arrow
from tinyforest.data.number_format import NumberFormat
from tinyforest.data.timing import TimeFormat

DAY_SECONDS = 86_400
FIELD_SECONDS: dict[TimeFormat, float] = {
    "hour": 3600,
    "minute": 60,
    "second": 1,
    "millisecond": 1e-3,
    "microsecond": 1e-6,
}
PACKED_SCALES: dict[TimeFormat, int] = {"packed": 1, "packed_minutes": 100}  # append the missing digits
UNIX_TIME_RANGE = (1e9, 4e9)  # seconds
MAX_NUMBER = 1e30
DEFAULT_YEAR = 2001  # of a date that has none
MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
DATE_ORDERS = ((0, 1, 2), (2, 1, 0), (2, 0, 1))  # the indices of the year, the month and the day
# The last form of the time is minutes and seconds, as a spreadsheet abbreviates it: 59:58.7.
DATE_AND_TIME = (
    r"(?i)^(?P<date>.*?)(?:(?:(?P<hour>\d+):(?P<minute>\d\d?):(?P<second>\d\d?)(?:[.,:](?P<fraction>\d+))?"
    r"|(?P<short_minute>\d+):(?P<short_second>\d\d[.,]\d+)|(?P<short_hour>\d+):(?P<last_minute>\d\d))"
    r" ?(?P<meridiem>[ap]m)?(?:.*\b(?P<year>(?:19|20)\d\d)$|.*))?$"
)
PACKED_DATE_AND_TIME = r"^(\d{4})-?(\d\d)-?(\d\d)[T_ -]?(\d\d)[.-]?(\d\d)[.-]?(\d\d)\.?(\d*)Z?$"


def parse_times(formats: Mapping[str, TimeFormat], cells: Mapping[str, pa.Array]) -> Floats:
    """Return the times of the `cells` of the columns in `formats`: (interpretations, rows), NaN if invalid.

    The unit is seconds, except for the format "ticks". A date such as 01/02/03 has an interpretation for
    each of DATE_ORDERS, because its order may not show until the next day or month.
    """
    times = np.zeros((1, len(cells[next(iter(formats))])))
    date_fields: dict[str, Floats] = {}
    for name, time_format in formats.items():
        if time_format == "datetime":
            times = times + _parse_datetimes(cells[name])
        elif time_format == "packed_date":
            times = times + _parse_dates(cells[name])
        elif time_format in PACKED_SCALES:
            times = times + decode_packed_times(parse_numbers(cells[name]) * PACKED_SCALES[time_format])
        elif time_format in ("year", "month", "day"):
            date_fields[time_format] = parse_numbers(cells[name])
        else:
            times = times + parse_numbers(cells[name]) * FIELD_SECONDS.get(time_format, 1)
    if date_fields:
        defaults = (("year", DEFAULT_YEAR), ("month", 1), ("day", 1))
        times = times + _to_seconds(
            *(date_fields.get(field, np.array([value], float)) for field, value in defaults)
        )
    return times


def parse_numbers(cells: pa.Array) -> Floats:
    """Return `cells` as numbers, with either decimal mark. NaN stands for any other or infinite value."""
    numbers = NumberFormat(".,").parse_cells(cells)
    return np.where(abs(numbers) < MAX_NUMBER, numbers, np.nan)


def decode_packed_times(numbers: Floats) -> Floats:
    """Return the seconds of `numbers` spelt hhmmss, optionally after yyyymmdd or yymmdd. NaN if invalid."""
    date, time = np.divmod(numbers, 1e6)
    hour, minute, second = time // 10_000, time // 100 % 100, time % 100
    year, month, day = date // 10_000, date // 100 % 100, date % 100
    has_valid_date = (date == 0) | ((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31))
    is_valid = has_valid_date & (numbers >= 0) & (hour < 24) & (minute < 60) & (second < 60)
    midnight = np.where(date == 0, 0, _to_seconds(year, month, day))
    return np.where(is_valid, midnight + 3600 * hour + 60 * minute + second, np.nan)


def find_unix_scale(numbers: Floats) -> float | None:
    """Return the ticks per second at which the median of `numbers`, which has no NaN, is a Unix time."""
    (low, high), median = UNIX_TIME_RANGE, np.median(numbers) if len(numbers) else 0
    return next((scale for scale in (1, 1e3, 1e6, 1e9) if low * scale <= median <= high * scale), None)


def _parse_datetimes(cells: pa.Array) -> Floats:
    for zone in (None, "UTC"):  # ISO 8601, which Arrow parses 20 times faster than the pattern below
        with suppress(pa.ArrowInvalid):
            return arrow.to_numpy(cells.cast(pa.timestamp("ns", zone)).cast(pa.int64())) / 1e9
    numbers = parse_numbers(cells)
    valid_numbers = numbers[~np.isnan(numbers)]
    if 2 * len(valid_numbers) > len(numbers) and (scale := find_unix_scale(valid_numbers)):
        return numbers / scale
    if (arrow.to_numpy(pc.count_substring(cells, ":")) == 2).all() and not arrow.contains_any(cells, "+"):
        # Without their seconds, most cells repeat and need no parsing.
        parts = pc.split_pattern(cells, ":", max_splits=1, reverse=True).flatten()
        minutes, seconds = (parts.take(arrow.from_numpy(np.arange(start, len(parts), 2))) for start in (0, 1))
        if not np.isnan(offsets := parse_numbers(seconds)).any():
            return _map_distinct(minutes, _parse_written_datetimes) + offsets
    return _map_distinct(cells, _parse_written_datetimes)


def _parse_written_datetimes(cells: pa.Array) -> Floats:
    if re.match(PACKED_DATE_AND_TIME, cells[len(cells) // 2].as_py()):
        cells = pc.replace_substring_regex(cells, PACKED_DATE_AND_TIME, r"\1-\2-\3 \4:\5:\6.\7")
    parts = pc.extract_regex(pc.replace_substring(cells, "\n", " "), DATE_AND_TIME)

    def parse_field(*names: str, prefix: str = "0") -> Floats:
        fields = (arrow.to_scalar(prefix), *map(parts.field, names))
        return parse_numbers(pc.binary_join_element_wise(*fields, arrow.to_scalar("")))

    hour, meridiem = parse_field("hour", "short_hour"), parts.field("meridiem")
    if arrow.contains_any(meridiem, "mM"):
        is_pm = arrow.to_numpy(pc.count_substring(meridiem, "p", ignore_case=True))
        hour = np.where(arrow.to_numpy(pc.binary_length(meridiem)) > 0, hour % 12 + 12 * is_pm, hour)
    time = 3600 * hour + 60 * parse_field("minute", "short_minute", "last_minute")
    time += parse_field("second", "short_second") + parse_field("fraction", prefix="0.")
    dates = _parse_dates(
        pc.binary_join_element_wise(parts.field("date"), parts.field("year"), arrow.to_scalar(" "))
    )
    has_time = arrow.to_numpy(pc.count_substring(cells, ":")) > 0
    return np.where(has_time, np.nan_to_num(dates) + time, dates)


def _parse_dates(cells: pa.Array) -> Floats:
    def parse_distinct(dates: pa.Array) -> Floats:
        fields = np.array([_split_date(date) for date in dates.to_pylist()], np.float64).reshape(-1, 3, 3)
        return _to_seconds(*fields.T)

    return _map_distinct(cells, parse_distinct)


def _split_date(text: str) -> list[list[float]]:
    """Return the year, month and day of `text` under each of DATE_ORDERS; NaN if it holds no date."""
    digits = re.findall(r"[0-9]{1,8}", text)
    months = [index + 1 for index, name in enumerate(MONTH_NAMES) if name in text.lower()]
    if months and digits:
        first, last = (*map(int, digits), DEFAULT_YEAR)[:2]
        return [[first, months[0], last], [last, months[0], first], [last, months[0], first]]
    if len(digits) == 1 and len(digits[0]) >= 5:
        packed = int(digits[0])
        year_first = (packed // 10_000, packed // 100 % 100, packed % 100)
        divisor = 10_000 if len(digits[0]) > 6 else 100
        year_last = (packed // divisor // 100, packed // divisor % 100, packed % divisor)
        return [[(year_last if order[0] else year_first)[index] for index in order] for order in DATE_ORDERS]
    if len(digits) < 3:
        return [[np.nan] * 3] * 3
    return [[int(digits[index]) for index in order] for order in DATE_ORDERS]


def _map_distinct(cells: pa.Array, parse: Callable[[pa.Array], Floats]) -> Floats:
    encoded = cells.dictionary_encode()
    return parse(encoded.dictionary)[:, arrow.to_numpy(encoded.indices)]


def _to_seconds(year: Floats, month: Floats, day: Floats) -> Floats:
    """Return the Unix time of each date's midnight."""
    month_index = 12 * (np.where(year < 100, year + 2000, year) - 1970) + month - 1
    first_days = np.nan_to_num(month_index).clip(-1e6, 1e6).astype(np.int64).astype("M8[M]").astype("M8[D]")
    return np.where(np.isnan(month_index), np.nan, (first_days.astype(np.int64) + day - 1) * DAY_SECONDS)
