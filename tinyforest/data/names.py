"""Column names: normalization, look-up, and their display in messages."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.data.options import ReadOptions

MAX_LISTED_NAMES = 12


def generate_names(column_count: int) -> tuple[str, ...]:
    """Return x0, x1 and so on, for columns that have no names."""
    return tuple(f"x{index}" for index in range(column_count))


def resolve_default_names(
    widths: range, source_name: str, options: ReadOptions, columns: Sequence[str]
) -> tuple[str, ...]:
    """Name the columns of a source without a header: by `options.names`, the expected `columns`, or x0, x1.

    `widths` holds the possible column counts: trailing empty columns need no name.
    """
    check_column_count(widths.start)
    unlabelled = tuple(name for name in options.names if name != options.label)
    layouts = [tuple(names) for names in (options.names, unlabelled, columns) if names]
    for names in layouts or [generate_names(widths.start)]:
        if len(names) in widths:
            return names
    raise TinyforestError(
        f"{source_name} has no header and {widths.start} columns, not {len(layouts[0])}: "
        "name them all with --names"
        + (", or give --buffer-per-line" if options.window and widths.start >= options.window else "")
    )


def normalize_name(name: str) -> str:
    """Remove invisible differences from `name`: Unicode composition and extra whitespace."""
    return re.sub(r"\s+", " ", unicodedata.normalize("NFC", name)).strip()


def fold_name(name: str) -> str:
    """Return the key under which `name` compares in any letter case."""
    return normalize_name(name).casefold()


def format_names(names: Iterable[str]) -> str:
    """Join the first non-empty `names` for a message, and count the rest."""
    printable = [truncate_text(name) for name in names if name]
    omitted_count = len(printable) - MAX_LISTED_NAMES
    return ", ".join(printable[:MAX_LISTED_NAMES]) + f" and {omitted_count:,} more" * (omitted_count > 0)


def truncate_text(text: str, max_length: int = 40) -> str:
    """Return the first `max_length` characters of `text`, made printable for a one-line message."""
    printable = "".join(character if character.isprintable() else "?" for character in text[:max_length])
    return printable + "..." * (len(text) > max_length)


def check_column_count(column_count: int) -> None:
    limits.require_at_most(
        column_count, limits.MAX_COLUMNS, "columns", "give one row a line, or fewer columns"
    )


class ColumnIndex:
    """Looks up one source's columns by exact name, or else in any letter case."""

    def __init__(self, source_name: str, column_names: Sequence[str]) -> None:
        self._source_name, self._names = source_name, column_names
        self._indices_by_key = defaultdict(list)
        for index, name in enumerate(column_names):
            self._indices_by_key[fold_name(name)].append(index)

    def find_column(self, name: str | None) -> int | None:
        """Return the index of the column `name`, or None. An ambiguous name is an error."""
        if name is None:
            return None
        candidates = self._indices_by_key.get(fold_name(name), [])
        matches = [index for index in candidates if self._names[index] == normalize_name(name)] or candidates
        if len(matches) > 1:
            raise TinyforestError(
                f"{self._source_name} has {len(matches)} columns named {truncate_text(name)}: "
                "rename all but one"
            )
        return matches[0] if matches else None

    def require_columns(self, names: Sequence[str]) -> list[int]:
        """Return the index of each of `names`. A missing column is an error."""
        indices = [self.find_column(name) for name in names]
        has_collision = len(set(indices)) < len(set(names))  # one column cannot match both `t` and `T`
        missing = [
            name
            for name, index in zip(names, indices, strict=True)
            if index is None or (has_collision and indices.count(index) > 1 and name not in self._names)
        ]
        if missing:
            raise TinyforestError(
                f"{self._source_name} has no column {format_names(missing)}: "
                f"its columns are {format_names(self._names)}"
            )
        return [index for index in indices if index is not None]

    def find_other_columns(self, names: Sequence[str]) -> list[int]:
        """Return the indices of all named columns except `names`."""
        excluded = {index for name in names for index in self._indices_by_key.get(fold_name(name), [])}
        # Of `t` and `T`, only the exact match is excluded.
        exact_keys = {fold_name(name) for name in self._names if name in names}
        return [
            index
            for index, name in enumerate(self._names)
            if name and (index not in excluded or (fold_name(name) in exact_keys and name not in names))
        ]
