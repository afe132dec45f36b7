"""Recognizes the columns that follow time rather than the machine: clocks, counters and running totals.

A detector trained on one would alarm on every later row. The more a name suggests a clock, the less
evidence the values must give, so that a sensor which merely rises stays a reading.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import numpy as np

from tinyforest.common.arrays import Bools, Floats, Ints
from tinyforest.data import arrow
from tinyforest.data.number_format import MISSING_VALUE
from tinyforest.data.source import Chunk, Source
from tinyforest.data.timestamps import MONTH_NAMES, PACKED_SCALES, decode_packed_times, find_unix_scale
from tinyforest.data.timing import TimeFormat


def _to_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


PACKED_WORDS = _to_set("hhmmss hhmm hms yyyymmddhhmmss yymmddhhmmss")
DATE_WORDS = _to_set("date datum fecha ymd yyyymmdd yymmdd ddmmyy ddmmyyyy mmddyy mmddyyyy")
TIMESTAMP_WORDS = _to_set("timestamp stamp datetime millis micros epoch unix unixtime utc uptime row unnamed")
TIMESTAMP_WORDS |= PACKED_WORDS | DATE_WORDS | _to_set("zeitstempel horodatage")
TIME_WORDS = _to_set("time ts elapsed tick ticks clock rtc zeit uhrzeit tiempo tempo tijd hora heure")
COUNT_WORDS = _to_set("index idx id no nr num number seq sequence count counter #")
COUNT_WORDS |= _to_set("sample line frame packet record entry step temps")
WORDS_BY_SECONDS = {
    1e-9: _to_set("ns nanos nanoseconds"),
    1e-6: _to_set("us µs μs usec micros microsecond microseconds"),
    1e-3: _to_set("ms msec msecs millis millisecond milliseconds"),
    1: _to_set("s sec secs second seconds"),
    60: _to_set("min mins minute minutes"),
    3600: _to_set("h hr hrs hour hours"),
}
UNIT_WORDS = _to_set("t n i day days in of since boot").union(*WORDS_BY_SECONDS.values()) - {"h"}
TOTAL_WORDS = _to_set("total totalizer totaliser tot cumulative cum cumul accumulated sum lifetime odometer")
TOTAL_WORDS |= _to_set(
    "odo mileage km miles trip energy wh kwh mwh ah mah consumption consumed count counter"
)
TOTAL_WORDS |= _to_set("runtime ontime")
TOTAL_WORDS |= _to_set("cycles pulses steps starts revolutions revs hours bytes packets meter litres liters")
SENSOR_WORDS = _to_set("temp temperature temperatur humidity rh pressure press level volt volts voltage amps")
SENSOR_WORDS |= _to_set("current speed rpm angle position altitude height depth weight force load strain adc")
SENSOR_WORDS |= _to_set("wear soc battery frequency vibration flow power ppm co lux sensor reading value")
WORD = re.compile(r"[A-Z]?[a-zµμ]+|[A-Z]+(?![a-z])|[^\W\d_]+|#")

# The names and the value range of each field, most significant first.
CALENDAR_FIELDS: dict[TimeFormat, tuple[frozenset[str], int, int]] = {
    "year": (_to_set("year yr yyyy yy y jahr año ano année annee anno jaar"), 0, 2200),
    "month": (_to_set("month mon mo mm m monat mes mois mese maand"), 0, 12),
    "day": (_to_set("day dd dy d doy tag día dia jour giorno dag"), 0, 366),
    "hour": (_to_set("hour hours hr hh h stunde hora heure ora uur"), 0, 24),
    "minute": (_to_set("minute minutes min mins mi mn mm m minuto minuut"), 0, 59),
    "second": (_to_set("second seconds sec secs ss s sekunde segundo seconde secondo"), 0, 60),
    "millisecond": (WORDS_BY_SECONDS[1e-3], 0, 999),
    "microsecond": (WORDS_BY_SECONDS[1e-6], 0, 999_999),
}
CALENDAR_QUALIFIERS = _to_set("of the rtc gps utc local time date")
PERIOD_WORDS = _to_set("year month day hour week weekday dow doy dayofweek dayofyear")
UNNAMED_YEAR_RANGE = (1990, 2100)

MONTH = rf"({'|'.join(MONTH_NAMES)})[a-z]*\.?"
DATE_OR_TIME = re.compile(
    rf"\[?(\w{{3,9}},? )?(\d{{4}}([-/.])\d\d?\3\d\d?|\d\d?([-/.])\d\d?\4\d{{2,4}}|\d\d?[ -]{MONTH}[ -]\d+"
    rf"|{MONTH} +\d\d?|\d+:\d\d?|\d{{8}}[T_ -]\d{{4,6}}Z?)([ ,T_:.\]].*|[AP]M|Z)?",
    re.IGNORECASE,
)
DATE_SAMPLE_SIZE = 200
MIN_STEP_COUNT = 10
MIN_CONSISTENT_FRACTION = 0.9  # a reboot or an overflow sets a clock back
MIN_UNNAMED_RISE_COUNT = 30
MIN_UNEVEN_FRACTION = 0.25
MIN_STEP_CORRELATION = -0.25  # noise on a reading gives -0.5; noise in what a total adds gives 0 or more


@dataclass(frozen=True)
class HeadColumn:
    """The first rows of one column. Steps are taken within each category, which has its own clock."""

    source: Source
    head: Chunk
    index: int
    category_codes: Ints

    @property
    def name(self) -> str:
        return self.source.names[self.index]

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(word.lower() for word in WORD.findall(self.name))

    @cached_property
    def text_cells(self) -> list[str]:
        """The cells that are neither numbers nor missing-value markers."""
        is_candidate = np.isnan(self.head.numbers[self.index]) | (self.index in self.source.text_columns)
        if not is_candidate.any():
            return []
        cells = self.head.cells[self.index].filter(arrow.from_numpy(is_candidate))
        return [cell for cell in cells.to_pylist() if not MISSING_VALUE.fullmatch(cell)]

    @property
    def is_text(self) -> bool:
        number_count = np.count_nonzero(~np.isnan(self.head.numbers[self.index]))
        return bool(len(self.text_cells) > (0 if self.index in self.source.text_columns else number_count))

    @property
    def has_datetimes(self) -> bool:
        cells = self.text_cells[:DATE_SAMPLE_SIZE] if self.is_text else []
        return sum(bool(DATE_OR_TIME.fullmatch(cell)) for cell in cells) > len(cells) / 2

    @cached_property
    def _finite_rows(self) -> Ints:
        rows = np.flatnonzero(abs(self.head.numbers[self.index]) < np.finfo(np.float32).max)
        return (
            rows[np.argsort(self.category_codes[rows], kind="stable")] if self.category_codes.any() else rows
        )

    @cached_property
    def values(self) -> Floats:
        """The finite numbers, grouped by category."""
        return self.head.numbers[self.index][self._finite_rows]

    @cached_property
    def steps(self) -> Floats:
        return self.compute_steps(self.values)

    @property
    def is_integer(self) -> bool:
        return bool((self.values == np.trunc(self.values)).all())

    def compute_steps(self, values: Floats) -> Floats:
        """Return the differences of `values`, which correspond to `self.values`, within each category."""
        if not self.category_codes.any():
            return np.diff(values)
        return np.diff(values)[np.diff(self.category_codes[self._finite_rows]) == 0]


def list_head_columns(source: Source, indices: Sequence[int], categories: Sequence[int]) -> list[HeadColumn]:
    """Return the columns of `source` at `indices`, with rows grouped by the columns at `categories`."""
    head = source.read_head()
    category_codes = np.zeros(len(head.row_numbers), np.int64)
    if categories:
        codes = [arrow.to_numpy(head.cells[index].dictionary_encode().indices) for index in categories]
        category_codes = np.unique(codes, axis=1, return_inverse=True)[1].reshape(-1)
    return [HeadColumn(source, head, index, category_codes) for index in indices]


def find_time_formats(columns: Sequence[HeadColumn]) -> dict[int, TimeFormat]:
    """Return the format of each of `columns` that is a clock, part of one, or a counter, by column index."""
    formats = {column.index: found for column in columns if (found := _find_time_format(column))}
    has_datetime = any(found != "ticks" for found in formats.values())
    return formats | _find_calendar_fields([each for each in columns if not each.is_text], has_datetime)


def is_running_total(column: HeadColumn) -> bool:
    """Whether `column` accumulates, as an odometer or an energy meter does."""
    values, steps = column.values, column.steps
    rise_count, is_fall = np.count_nonzero(steps > 0), steps < 0
    if rise_count < max(2, MIN_STEP_COUNT * int(np.count_nonzero(is_fall))) or values.min() < 0:
        return False
    rises, falls = np.flatnonzero(steps > 0), steps[is_fall]
    # A total falls only when it is cleared or overflows, and then by most of its range.
    if (-falls < np.ptp(values) / 4).any():
        return False
    if column.words & TOTAL_WORDS and len(rises) >= (3 if len(steps) < 10 * MIN_STEP_COUNT else 2):
        return len(steps) >= MIN_STEP_COUNT
    if column.words & SENSOR_WORDS or len(rises) < MIN_UNNAMED_RISE_COUNT:
        return False
    # A reading that rose this unevenly would also fall at times. Rounding explains one unit of unevenness.
    sizes, intervals = steps[rises], np.diff(rises, prepend=-1)
    is_uneven = (abs(np.diff(sizes)) > 1.5 * sizes.min()) | (abs(np.diff(intervals)) > 1 + intervals[1:] / 4)
    centered = steps.clip(min=0) - steps.clip(min=0).mean()
    is_noise = centered[1:] @ centered[:-1] < MIN_STEP_CORRELATION * (centered @ centered)
    return bool(is_uneven.mean() >= MIN_UNEVEN_FRACTION and not is_noise)


def is_never_falling(column: HeadColumn) -> bool:
    return bool(np.count_nonzero(column.steps) >= MIN_STEP_COUNT and (column.steps >= 0).all())


def find_tick_seconds(column: HeadColumn) -> float | None:
    """Return the unit of a column in the format "ticks", in seconds, if its name or its file gives one."""
    units = [seconds for seconds, words in WORDS_BY_SECONDS.items() if column.words & words]
    if len(units) == 1:
        return units[0]
    # Instruments number the samples instead where they have no time base.
    return 1 if column.index in column.source.time_columns and not column.is_integer else None


def has_time_name(column: HeadColumn) -> bool:
    """Whether the name or the file says that `column` measures time, rather than counts rows."""
    words = TIME_WORDS | (TIMESTAMP_WORDS - {"row", "unnamed"}) | {"t"}
    return bool(column.words & words or find_tick_seconds(column))


def _find_time_format(column: HeadColumn) -> TimeFormat | None:
    if column.has_datetimes:
        return "datetime"
    if column.index in column.source.time_columns:
        return "ticks"
    if column.is_text:
        return None
    packed_format: TimeFormat = "packed_minutes" if _lacks_seconds(column) else "packed"
    if _is_packed_time(column, PACKED_SCALES[packed_format]):
        return packed_format
    if _is_packed_date(column):
        return "packed_date"
    if not _is_numeric_clock(column):
        return None
    if find_unix_scale(column.values) or (len(column.values) and 1.99e16 < np.median(column.values) < 2.1e16):
        return "datetime"  # the second range is yyyymmddhhmmss with milliseconds
    is_date = column.words & DATE_WORDS and column.is_integer and not _is_mostly_true(column.steps > 0)
    return "packed_date" if is_date else "ticks"


def _lacks_seconds(column: HeadColumn) -> bool:
    """Whether packed digits would be hhmm or yyyymmddhhmm. A stopwatch's hhmmss starts below 100."""
    if "hhmm" in column.words or column.words & PACKED_WORDS or not len(column.values):
        return "hhmm" in column.words
    low, high = UNNAMED_YEAR_RANGE
    first = column.values[0]
    return bool((first >= 100 and column.values.max() < 2400) or low <= first // 1e8 <= high)


def _is_packed_date(column: HeadColumn) -> bool:
    """Whether the values are dates spelt yyyymmdd, in order."""
    (low, high), values = UNNAMED_YEAR_RANGE, column.values
    if column.words & SENSOR_WORDS or not _is_mostly_true(
        (low * 1e4 <= values) & (values < (high + 1) * 1e4)
    ):
        return False
    is_valid = ~np.isnan(decode_packed_times(values * 1e6))
    return column.is_integer and _is_mostly_true(is_valid) and _is_mostly_true(column.steps >= 0)


def _is_packed_time(column: HeadColumn, scale: int) -> bool:
    """Unless the name says so, decoding must remove the jumps where the digits carry."""
    if column.words & PACKED_WORDS:
        return True
    if column.words & SENSOR_WORDS or not _is_mostly_increasing(column.steps):
        return False
    times = decode_packed_times(column.values * scale)
    if np.isnan(times).mean() > 0.01:
        return False
    steps = column.compute_steps(times)
    is_rising = (steps > 0) & (column.steps > 0)
    decoded, written = steps[is_rising], column.steps[is_rising]
    if len(decoded) < MIN_STEP_COUNT:
        return False
    is_even, was_even = (abs(each / np.median(each) - 1) < 0.5 for each in (decoded, written))
    return bool(is_even.sum() > was_even.sum() and (_is_mostly_true(is_even) or has_time_name(column)))


def _is_numeric_clock(column: HeadColumn) -> bool:
    words, values, steps = column.words, column.values, column.steps
    # T and I are temperature and current, and t1 is one sensor of several.
    is_ambiguous = bool(re.fullmatch(r"[A-Z]|[a-zA-Z]_?\d+", column.name))
    has_only_clock_words = (
        not is_ambiguous and bool(words) and words <= TIMESTAMP_WORDS | TIME_WORDS | COUNT_WORDS | UNIT_WORDS
    )
    has_time_word = bool(words & (TIMESTAMP_WORDS | TIME_WORDS))
    if has_only_clock_words and words & TIMESTAMP_WORDS:
        return True
    if not len(values):
        return False
    if find_unix_scale(values) and (has_time_word or _is_mostly_increasing(steps)):
        return True
    if has_only_clock_words:
        return _is_mostly_monotonic(steps, min_step_count=1) or (has_time_word and not steps.any())
    if has_time_word:
        return _is_mostly_monotonic(steps, MIN_STEP_COUNT) or bool(words & DATE_WORDS and (steps >= 0).all())
    if is_ambiguous or words & (COUNT_WORDS | {"ms", "us"}):
        return _has_constant_step(column)
    if values[0] in (0, 1) and len(steps) >= MIN_STEP_COUNT and _is_mostly_true(steps == 1):
        return True
    return not words & SENSOR_WORDS and column.is_integer and _has_constant_step(column, max_jitter=0.1)


def _find_calendar_fields(columns: Sequence[HeadColumn], has_datetime: bool) -> dict[int, TimeFormat]:
    """A short name such as `min` or `h` counts only beside a neighbouring field, and if it advances."""
    found: dict[TimeFormat, HeadColumn] = {}
    for column in columns:
        words = column.words - CALENDAR_QUALIFIERS
        fields = [
            field
            for field, (names, _, _) in CALENDAR_FIELDS.items()
            if len(words) == 1 and words <= names and field not in found and _fits_field(column, field)
        ]
        if fields:  # mm is the minute after an hour, and otherwise the month
            found[fields[-1] if "hour" in found else fields[0]] = column
    order = list(CALENDAR_FIELDS)
    formats: dict[int, TimeFormat] = {}
    for field, column in found.items():
        rank = order.index(field)
        has_neighbor = any(other in found for other in order[max(rank - 1, 0) : rank + 2] if other != field)
        is_fraction = has_datetime and field in ("millisecond", "microsecond")
        # A field may go back only when a more significant one changes; otherwise it is a reading.
        carries = [found[other] for other in order[:rank] if other in found]
        is_ordered = _is_ordered_within(column, carries) if carries else _is_cyclic(column)
        is_abbreviated = len(column.name) == 1 and len(found) < 3
        if (is_ordered or len(found) >= 5) and (has_neighbor or is_fraction) and not is_abbreviated:
            formats[column.index] = field
    return dict(_find_unnamed_calendar(columns)) | formats


def is_calendar_period(column: HeadColumn) -> bool:
    """Whether `column` is a lone calendar field, such as `weekday` or `hour_of_day`."""
    words = column.words - CALENDAR_QUALIFIERS
    return bool(words) and words <= PERIOD_WORDS and column.is_integer and _is_cyclic(column)


def _find_unnamed_calendar(columns: Sequence[HeadColumn]) -> Iterator[tuple[int, TimeFormat]]:
    """A year is recognized by its value, and the fields after it by their ranges and order."""
    low, high = UNNAMED_YEAR_RANGE
    for start, year in enumerate(columns):
        if len(year.steps) >= MIN_STEP_COUNT and low <= year.values.min() and year.values.max() <= high:
            pairs = zip(columns[start:], list(CALENDAR_FIELDS)[:6], strict=False)
            fitting = list(takewhile(lambda pair: _fits_field(*pair), pairs))
            group = [column for column, _ in fitting]
            count = next(
                (rank for rank, each in enumerate(group) if not _is_ordered_within(each, group[:rank])),
                len(group),
            )
            if count >= 3 and any(column.steps.any() for column in group[:count]):
                yield from ((column.index, field) for column, field in fitting[:count])


def _fits_field(column: HeadColumn, field: TimeFormat) -> bool:
    _, low, high = CALENDAR_FIELDS[field]
    is_in_range = (low <= column.values) & (column.values <= high)
    return _is_mostly_true(is_in_range) and (column.is_integer or field == "second")


def _is_ordered_within(column: HeadColumn, carries: Sequence[HeadColumn]) -> bool:
    """Whether `column` rarely falls while all of `carries` stay constant."""
    is_unexplained_fall = column.steps < 0
    for carry in carries:
        if len(carry.steps) != len(column.steps):  # the columns have empty cells in different rows
            return _is_cyclic(column)
        is_unexplained_fall &= carry.steps == 0
    return bool(is_unexplained_fall.sum() <= (1 - MIN_CONSISTENT_FRACTION) * np.count_nonzero(column.steps))


def _is_cyclic(column: HeadColumn) -> bool:
    """Whether `column` only rises, apart from wrapping from the top of its range to the bottom."""
    changes = column.steps[column.steps != 0]
    return not len(changes) or _is_mostly_true((changes > 0) | (-changes >= np.ptp(column.values) / 2))


def _is_mostly_true(mask: Bools) -> bool:
    return bool(len(mask) and mask.mean() >= MIN_CONSISTENT_FRACTION)


def _is_mostly_monotonic(steps: Floats, min_step_count: int) -> bool:
    rising_count, falling_count = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(
        rising_count + falling_count >= min_step_count
        and max(rising_count, falling_count) >= MIN_CONSISTENT_FRACTION * (rising_count + falling_count)
    )


def _is_mostly_increasing(steps: Floats) -> bool:
    return _is_mostly_monotonic(steps, MIN_STEP_COUNT) and _is_mostly_true(steps >= 0)


def _has_constant_step(column: HeadColumn, max_jitter: float = 0.25) -> bool:
    """Exactly constant, or in integers with the jitter of millis(): `max_jitter` of a step, or 1."""
    steps = column.steps
    if len(steps) < MIN_STEP_COUNT or not _is_mostly_true(steps > 0):
        return False
    step = np.median(steps)
    jitter = max(1, max_jitter * step) if column.is_integer else step * 1e-6
    return _is_mostly_true((steps > 0) & (abs(steps - step) <= jitter))
