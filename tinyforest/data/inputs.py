"""Expands the caller's paths to the files to read: directories are listed, and pipes can be spooled."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.data.formats.registry import DATA_SUFFIXES, open_file
from tinyforest.data.names import format_names
from tinyforest.data.options import ReadOptions
from tinyforest.data.source import ArrowSource, NoteCollector, OpenRequest, Source
from tinyforest.data.text_stream import STANDARD_INPUT, is_file, open_bytes, translate_read_errors

COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst)$")
DOCUMENTATION_NAME = re.compile(r"readme|licen[cs]e")
HIDDEN_PREFIXES = (".", "~$", "__MACOSX")  # ~$ is Excel's lock file


@dataclass(frozen=True, eq=False)
class Input:
    """A file, a pipe or a table in memory."""

    name: str
    content: Path | Source
    path_parts: tuple[str, ...] = ()  # the directory names and the file name that may hold a label
    is_in_directory: bool = False

    @contextmanager
    def open_source(
        self, options: ReadOptions, columns: Sequence[str], notes: NoteCollector
    ) -> Iterator[Source]:
        """Open the input. `columns` are the expected readings when scoring, and otherwise empty."""
        if isinstance(self.content, Source):
            yield self.content
            return
        with ExitStack() as stack:
            request = OpenRequest(self.content, self.name, options, tuple(columns), notes)
            yield stack.enter_context(closing(open_file(request, stack)))


def create_inputs(sources: Any, spool: ExitStack | None) -> tuple[list[Input], list[str]]:
    """Return the inputs of `sources`, a list of paths or a table in memory, and notes about skipped files.

    Pipes are copied to files that `spool` deletes.
    """
    if not isinstance(sources, list):
        return [Input("the data", ArrowSource.from_memory(sources, "the data"))], []
    if not sources:
        raise TinyforestError("there is no data: give a file, or - for standard input")
    inputs, notes = [], NoteCollector()
    for path in sources:
        with translate_read_errors(_format_path(path)):
            if path != STANDARD_INPUT and path.is_dir():
                inputs += _list_directory(path, notes)
            else:
                inputs.append(_create_file_input(path, spool))
    return inputs, notes.format_notes()


def _format_path(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path).encode(errors="replace").decode()


def _create_file_input(path: Path, spool: ExitStack | None) -> Input:
    name = _format_path(path)
    if path != STANDARD_INPUT and not path.exists():
        raise TinyforestError(f"there is no file {name}: check the path")
    if is_file(path):
        return Input(name, path, (path.parent.resolve().name, path.name))
    if spool:
        copy = Path(spool.enter_context(tempfile.TemporaryDirectory())) / "input"
        with open_bytes(path) as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        path = copy
    return Input(name, path)


def _list_directory(root: Path, notes: NoteCollector) -> list[Input]:
    """Return the data files at any depth, in natural order: 2.csv precedes 10.csv."""
    paths: list[Path] = []
    skipped: list[Path] = []
    for directory, subdirectories, file_names in root.walk(on_error=_raise_error):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(HIDDEN_PREFIXES)]
        for path in (directory / name for name in file_names if not name.startswith(HIDDEN_PREFIXES)):
            (paths if _is_data_file(path) else skipped).append(path)
        limits.require_at_most(len(paths) + len(skipped), limits.MAX_FILES, "files", "give a subdirectory")
    if not paths:
        found = f" (only {format_names(sorted(path.name for path in skipped))})" if skipped else ""
        raise TinyforestError(f"the directory {_format_path(root)} has no data files{found}: name the files")
    for path in sorted(skipped):
        notes.add_skipped("file{} of another type", _format_path(path))
    root_name = root.resolve().name
    return [
        Input(_format_path(path), path, (root_name, *path.relative_to(root).parts), is_in_directory=True)
        for path in sorted(paths, key=_get_natural_key)
    ]


def _raise_error(error: OSError) -> None:
    raise error


def _is_data_file(path: Path) -> bool:
    """Rotated logs and files named after their time end in a number."""
    name = COMPRESSION_SUFFIX.sub("", path.name.lower())
    suffix = Path(name).suffix
    has_data_suffix = suffix in DATA_SUFFIXES or not suffix or suffix[1:].isdigit()
    return has_data_suffix and not DOCUMENTATION_NAME.match(name) and path.is_file()


def _get_natural_key(path: Path) -> tuple[list[str], Path]:
    return [re.sub(r"\d+", lambda match: match[0].zfill(20), part) for part in path.parts], path
