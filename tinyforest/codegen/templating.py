"""The Jinja environment, and the conversion of values and user text to C literals, names and comments."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from tinyforest.common.cache import get_cache_directory
from tinyforest.common.errors import TinyforestError
from tinyforest.common.files import TEMPLATE_DIRECTORY
from tinyforest.common.version import __version__

if TYPE_CHECKING:
    import jinja2

LINE_WIDTH = 100
BYTES_PER_LINE = 16
MAX_NAME_LENGTH = 40
MAX_COMMENT_LENGTH = 60
FALLBACK_NAME = "detector"
# NAME.h must not shadow a header that the build includes, even on a case-insensitive file system.
_SYSTEM_HEADERS = """
    alloca arduino assert binary board client common complex config ctype eeprom endian errno esp
    features fenv float freertos hardwareserial harness inttypes iso646 limits lock locale main malloc
    math memory new newlib pgmspace pico pins_arduino print printable queue sched serial server servo
    setjmp signal spi stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib stm32 stream string
    strings task tgmath time timer udp unistd variant wchar wctype wire wiring wstring zephyr
    analog clock dac interrupt pwm sync uart utils
"""
RESERVED_NAMES = frozenset(_SYSTEM_HEADERS.split())


@cache
def get_environment() -> jinja2.Environment:
    """Return the environment that loads every template, with the C formatting filters."""
    import jinja2  # scoring imports this module but renders nothing

    cache_pattern = f"template-{__version__}-{jinja2.__version__}-%s"
    environment = jinja2.Environment(
        bytecode_cache=jinja2.FileSystemBytecodeCache(str(get_cache_directory()), cache_pattern),
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "comment": escape_comment,
        "c_int": format_int,
        "c_table": format_table,
        "c_bytes": format_bytes,
    }
    return environment


def format_int(value: int) -> str:
    """Format `value` as a C constant. INT16_MIN and INT32_MIN have no literal of their own width."""
    return f"({value + 1} - 1)" if value in (-(1 << 15), -(1 << 31)) else str(value)


def format_table(values: Iterable[int], indent: int = 4) -> str:
    """Format `values` as the lines of an array initializer, indented by `indent` spaces."""
    elements = " ".join(format_int(int(value)).replace(" ", "\0") + "," for value in values)
    lines = textwrap.wrap(elements, LINE_WIDTH - indent, break_on_hyphens=False)
    return "\n".join(" " * indent + line for line in lines).replace("\0", " ")


def format_bytes(data: bytes) -> str:
    """Format `data` as the lines of a hexadecimal array initializer."""
    lines = (data[start : start + BYTES_PER_LINE].hex(" ") for start in range(0, len(data), BYTES_PER_LINE))
    return "\n".join(f"    0x{line.replace(' ', ', 0x')}," for line in lines)


def escape_comment(text: str) -> str:
    """Truncate `text` and break up comment delimiters, trigraphs and control characters."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    if len(printable) > MAX_COMMENT_LENGTH:
        printable = printable[: MAX_COMMENT_LENGTH - 3].rstrip("0123456789.") + "..."  # no partial number
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", printable)


def to_identifier(text: str) -> str:
    """Return the ASCII letters and digits of `text`, without accents, joined by single underscores."""
    decomposed = unicodedata.normalize("NFKD", text.replace("\N{MICRO SIGN}", "u"))
    return "_".join(re.findall("[A-Za-z0-9]+", decomposed.encode("ascii", "ignore").decode()))


def derive_library_name(text: str) -> str:
    """Return a valid library name that resembles `text`, such as the name of the output directory."""
    name = to_identifier(text).lower()[: MAX_NAME_LENGTH - len(FALLBACK_NAME) - 1].rstrip("_")
    if name in RESERVED_NAMES:
        return f"{name}_{FALLBACK_NAME}"
    return name if name[:1].isalpha() else f"{FALLBACK_NAME}_{name}".rstrip("_")


def validate_library_name(name: str) -> str:
    """Return `name` if it can prefix C symbols and name a header; raise TinyforestError otherwise."""
    suggestion = derive_library_name(name)
    if name != to_identifier(name) or not name[:1].isalpha() or len(name) > MAX_NAME_LENGTH:
        raise TinyforestError(
            f"--name {name!r} is not a valid C prefix: use a letter, then letters, digits and single "
            f"underscores, at most {MAX_NAME_LENGTH} characters, such as {suggestion}"
        )
    if name.lower() in RESERVED_NAMES:
        raise TinyforestError(f"{name}.h would shadow a standard header: use --name {suggestion}")
    return name


def create_macro_suffixes(column_names: Iterable[str]) -> list[str]:
    """Return a unique upper-case identifier per column name. A later duplicate gets its index appended."""
    preferred = [to_identifier(name).upper()[:MAX_NAME_LENGTH].rstrip("_") for name in column_names]
    reserved, assigned = set(preferred), dict[str, None]()
    for index, suffix in enumerate(preferred):
        if not suffix or suffix in assigned:
            while not suffix or suffix in reserved:
                suffix = f"{suffix or 'COLUMN'}_{index}"
            reserved.add(suffix)
        assigned[suffix] = None
    return list(assigned)
