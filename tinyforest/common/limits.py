"""Documented input limits, set above real use. Input that exceeds one is rejected at once."""

from tinyforest.common.errors import TinyforestError

MAX_COLUMNS = 4096
MAX_TREES = 10_000
MAX_ROWS_PER_TREE = 65_536
MAX_ROWS_IN_ALL_TREES = 20_000_000
MAX_LINE_BYTES = 1 << 20
MAX_CATEGORIES = 10_000
MAX_EXPRESSION_DEPTH = 32
MAX_EXPRESSION_CHARACTERS = 2000
MAX_FILES = 100_000
MAX_ARRAY_BYTES = 1 << 30
MAX_WORKBOOK_BYTES = 256 << 20
MAX_SHEET_CELLS = 20_000_000
MAX_JSON_BYTES = 64 << 20
MAX_WINDOW = 4096


def require_at_most(count: int, limit: int, unit: str, hint: str) -> None:
    """Reject a `count` of `unit` (a plural noun) above `limit`, with `hint` as the remedy."""
    if count > limit:
        raise TinyforestError(f"{count:,} {unit} is past the limit of {limit:,}: {hint}")
