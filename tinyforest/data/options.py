"""The options that describe a log. An option left at None is detected from the file."""

import io
from typing import Self

from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import Record
from tinyforest.data.timing import Timing

DEFAULT_ENCODING = "utf-8-sig"
SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
DECIMAL_NAMES = {"point": ".", "comma": ",", ".": ".", ",": ","}


class SavedDialect(Record, frozen=True, eq=True):
    """How a model's training log was read. It applies to a later file that cannot be read without it."""

    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    encoding: str | None = None
    variable: tuple[str, ...] = ()
    sheet: str | None = None
    buffer_per_line: int | None = None


class ReadOptions(Record, frozen=True):
    label: str | None = None
    ids: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # readings, even if they look like a clock or a counter
    separator: str | None = None  # one character, or a key of SEPARATOR_NAMES
    decimal: str | None = None  # a key of DECIMAL_NAMES
    header: int | None = None  # the line that holds the names, from 1; 0 when none does
    encoding: str = DEFAULT_ENCODING
    names: tuple[str, ...] = ()  # of every column, for input that has no header
    variable: tuple[str, ...] = ()  # names or glob patterns of the arrays to read
    sheet: str | None = None
    label_from_path: bool = False
    buffer_per_line: int | None = None  # the number of interleaved channels
    window: int | None = None
    has_window_history: bool = False  # a window's features also depend on rows of the previous window
    saved_dialect: SavedDialect = SavedDialect()
    recording: str | None = None  # the column that names each row's recording
    is_stateful: bool = False  # results depend on earlier rows, so recordings must be told apart
    rate: float | None = None  # Hz, as the user gives it
    rate_tolerance: float | None = None  # relative; None accepts a log at any rate
    timing: Timing = Timing()  # of the training log

    def __post_init__(self) -> None:
        separator = self.separator_character
        if separator is not None and (
            len(separator) != 1 or not separator.isascii() or separator.isalnum() or separator in '".\r\n\0'
        ):
            raise TinyforestError(f"--separator takes one mark such as ; or tab or space, not {separator!r}")
        if self.decimal is not None and self.decimal not in DECIMAL_NAMES:
            raise TinyforestError(f"--decimal takes point or comma, not {self.decimal!r}")
        if self.header is not None and self.header < 0:
            raise TinyforestError("--header takes the number of the line with the names, or 0 for none")
        if self.buffer_per_line is not None and self.buffer_per_line < 1:
            raise TinyforestError(
                f"--buffer-per-line takes the number of channels, 1 or more, got {self.buffer_per_line}"
            )
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise TinyforestError(f"unknown --encoding {self.encoding!r}: try cp1252 or utf-16") from None

    def to_saved_dialect(self) -> SavedDialect:
        """Return the dialect options that are not at their defaults."""
        defaults = ReadOptions()
        values = {name: getattr(self, name) for name in SavedDialect.__struct_fields__}
        return SavedDialect(
            **{name: value for name, value in values.items() if value != getattr(defaults, name)}
        )

    def apply_saved_dialect(self) -> Self:
        """Return a copy in which `saved_dialect` supplies each dialect option that is at its default."""
        given = self.to_saved_dialect()
        saved = {
            name: getattr(self.saved_dialect, name)
            for name in SavedDialect.__struct_fields__
            if getattr(given, name) in (None, ())
        }
        return self.replace(**{name: value for name, value in saved.items() if value is not None})

    @property
    def separator_character(self) -> str | None:
        return self.separator and SEPARATOR_NAMES.get(self.separator, self.separator)

    @property
    def decimal_mark(self) -> str | None:
        return self.decimal and DECIMAL_NAMES[self.decimal]

    @property
    def excluded_columns(self) -> tuple[str, ...]:
        """The columns that are not readings."""
        return (*([self.label] if self.label else []), *self.ids, *self.categories, *self.ignore)
