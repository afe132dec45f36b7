"""Atomic writes, and the locations of the bundled resource directories."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from tinyforest.common.errors import TinyforestError

# A wheel has the resources inside the package; a checkout has them at its top level.
_PACKAGE = Path(__file__).resolve().parent.parent
_RESOURCE_ROOT = _PACKAGE / "resources" if (_PACKAGE / "resources").is_dir() else _PACKAGE.parent

TEMPLATE_DIRECTORY = _RESOURCE_ROOT / "templates"
FIRMWARE_DIRECTORY = _RESOURCE_ROOT / "firmware"
BOARD_DIRECTORY = _RESOURCE_ROOT / "boards"

_TEMPORARY_NAME = re.compile(r"\..{1,32}\.[0-9a-f]{16}\.tmp")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path`, or the target of a symbolic link there, with `content` in one rename."""
    write_files_atomically({path.resolve() if path.is_symlink() else path: content})


def write_files_atomically(changes: Mapping[Path, bytes | None]) -> None:
    """Write each path's content, or delete it for None: all of them or, after an error or Ctrl-C, none.

    Everything that needs disk space is written before any target changes, and a reader never sees a
    partial or missing file. Each rollback is registered before its step, since Ctrl-C can come between.
    """
    staged: dict[Path, Path] = {}
    backups: dict[Path, Path] = {}
    needs_rollback = len(changes) > 1  # one rename is atomic already
    try:
        with ExitStack() as rollback:
            for path, content in changes.items():
                _create_directory(path.parent, rollback)
                if content is not None:
                    staged[path] = _reserve_temporary_path(path, rollback)
                    _write_staged_file(staged[path], content, path)
                if needs_rollback and path.exists(follow_symlinks=False):
                    backups[path] = _reserve_temporary_path(path, rollback)
                    shutil.copy2(path, backups[path], follow_symlinks=False)
            for path in changes:
                if path in backups:
                    rollback.callback(_try_undo, Path.replace, backups[path], path)
                elif needs_rollback:
                    rollback.callback(_try_undo, Path.unlink, path)
                if path in staged:
                    staged[path].replace(path)
                else:
                    path.unlink(missing_ok=True)
            rollback.pop_all()
    except OSError as error:
        raise TinyforestError(
            f"cannot write {path}: {error.strerror or error}; nothing was changed: "
            "free some space or choose another path"
        ) from error
    for backup in backups.values():
        backup.unlink(missing_ok=True)


def remove_temporary_files(paths: Iterable[Path]) -> list[Path]:
    """Delete and return those of `paths` that a killed `write_files_atomically` left behind."""
    temporaries = [path for path in paths if _TEMPORARY_NAME.fullmatch(path.name)]
    for path in temporaries:
        _try_undo(Path.unlink, path)
    return temporaries


def read_prefix(path: Path, byte_count: int) -> bytes:
    """Return up to the first `byte_count` bytes of the user's file at `path`."""
    try:
        with path.open("rb") as file:
            return file.read(byte_count)
    except OSError as error:
        raise TinyforestError(f"cannot read {path}: {error.strerror}; check the path") from error


def require_replaceable(path: Path, description: str, is_own_file: Callable[[Path], bool]) -> None:
    """Raise TinyforestError unless `path` is new, empty or passes `is_own_file`: then it is `description`."""
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_own_file(path))):
        raise TinyforestError(f"{path} exists and is not {description}: choose another file name")


def to_path(value: object, parameter: str) -> Path:
    """Return `value`, the argument `parameter` of an API function, as a path."""
    if not isinstance(value, str | os.PathLike):
        raise TinyforestError(f"{parameter} must be a str or a Path, got {type(value).__name__}")
    return Path(value)


def _reserve_temporary_path(path: Path, rollback: ExitStack) -> Path:
    """The name is random, so that threads and processes that write the same `path` do not collide."""
    temporary = path.parent / f".{path.name[:32]}.{os.urandom(8).hex()}.tmp"
    rollback.callback(_try_undo, Path.unlink, temporary)
    return temporary


def _create_directory(directory: Path, rollback: ExitStack) -> None:
    for ancestor in (*reversed(directory.parents), directory):
        if not ancestor.is_dir():
            rollback.callback(_try_undo, Path.rmdir, ancestor)
            ancestor.mkdir(exist_ok=True)


def _write_staged_file(staged: Path, content: bytes, target: Path) -> None:
    with staged.open("xb") as file:
        if target.exists():
            shutil.copymode(target, staged)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _try_undo(action: Callable[..., object], *paths: Path) -> None:
    with suppress(OSError):  # the step to undo may never have happened
        action(*paths)
