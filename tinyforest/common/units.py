"""Parsing and formatting of sizes, durations, rates, counts and paths."""

import re
from pathlib import Path

from tinyforest.common.errors import TinyforestError

PERIOD_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: size for prefix, size in (("k", 1024), ("m", 1024**2)) for suffix in ("", "b", "ib")
}
_AGE_UNITS = dict(zip(("s", "min", "h", "d", "w"), PERIOD_SECONDS.values(), strict=True))
_QUANTITY = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]{1,12})?)\s*([a-z]*)\s*")


def parse_size(size: int | str, option: str) -> int:
    """Return `size`, such as 2048 or "2KB", in bytes. An error message names `option`."""
    message = f"{option} {size!r} is not a size: give bytes, such as 2048, 2KB or 1.5KB"
    return _parse_quantity(size, _SIZE_UNITS, message)


def parse_age(age: str, option: str) -> int:
    """Return `age`, such as "12h", in seconds. An error message names `option`."""
    message = f"{option} {age!r} is not an age: give one such as 90min, 12h, 30d or 8w"
    return _parse_quantity(age, _AGE_UNITS, message)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular `noun`, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_percent(fraction: float | None) -> str:
    """Format a `fraction` of 1 with three significant digits, or None as a dash."""
    return "-" if fraction is None else f"{100 * fraction:.3g}%"


def format_event_rate(events_per_second: float) -> str:
    """Format a rate such as "3/hour", over the shortest period that has at least 0.5 events."""
    periods = (name for name, seconds in PERIOD_SECONDS.items() if events_per_second * seconds >= 0.5)
    period = next(periods, "week")
    return f"{events_per_second * PERIOD_SECONDS[period]:.3g}/{period}"


def quote_path(path: Path) -> str:
    """Format `path` for a command that the user will copy. Double quotes work in every shell."""
    return str(path) if re.fullmatch(r"[\w./\\:+-]+", str(path)) else f'"{path}"'


def _parse_quantity(quantity: int | str, units: dict[str, int], error_message: str) -> int:
    match = _QUANTITY.fullmatch(str(quantity).lower())
    if not match or match[2] not in units:
        raise TinyforestError(error_message)
    return int(float(match[1]) * units[match[2]])
