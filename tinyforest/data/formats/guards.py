"""Size limits and error translation for the libraries that parse binary files."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.data.names import truncate_text


@contextmanager
def translate_library_errors(source_name: str, format_name: str) -> Iterator[None]:
    """Convert any exception to a TinyforestError: on a corrupt file, parsers raise nearly every type."""
    try:
        yield
    except TinyforestError:
        raise
    except Exception as error:
        cause = truncate_text(str(error).partition("\n")[0] or type(error).__name__, 120)
        raise TinyforestError(
            f"cannot read {source_name} as {format_name} ({cause}): check that the file is complete"
        ) from error


def check_loaded_size(byte_count: int, limit: int, source_name: str) -> None:
    """Reject a source that has `byte_count` uncompressed bytes to load, if that is above `limit`."""
    hint = "split it into several files, or convert it to CSV or Parquet"
    limits.require_at_most(-(-byte_count >> 20), limit >> 20, f"MiB of data in {source_name}", hint)


def get_uncompressed_size(path: Path) -> int:
    """Return the size in bytes of a file or, for a zip archive, of its members."""
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())
