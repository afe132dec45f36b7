"""Writes an export over a previous one. The manifest's digests tell generated files from the user's."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from tinyforest.common.boards import Board
from tinyforest.common.errors import TinyforestError
from tinyforest.common.files import remove_temporary_files, write_files_atomically
from tinyforest.export.project import SKETCH_PATH, Files
from tinyforest.verification.manifest import MANIFEST_FILE, Manifest, get_source_directory, read_manifest

type Changes = dict[str, bytes | None]  # by relative path; None deletes the file

SOURCE_SUFFIXES = {".c", ".cc", ".cpp", ".h", ".hpp", ".ino"}
JOURNAL_FILE = ".tinyforest-journal.json"  # the manifests of exports that began to replace files
GENERATED_DIRECTORIES = ("lib", "src", "harness", "baremetal", "zephyr")


class ExportDirectory:
    """The destination of an export. The methods take paths relative to it."""

    def __init__(self, path: Path) -> None:
        self.path, self.previous_manifest = path, read_manifest(path)
        self._previous_digests = self.previous_manifest.files if self.previous_manifest else {}
        if path.exists() and not path.is_dir():
            raise TinyforestError(f"{path} is a file: give a directory to export into")
        self._interrupted = self._read_journal()

    def is_user_file(self, path: str) -> bool:
        """Return whether `path` exists and was either not generated or edited since."""
        interrupted_digests = (manifest.files.get(path) for manifest in self._interrupted)
        return self._read_digest(path) not in (None, self._previous_digests.get(path), *interrupted_digests)

    def can_write(self, path: str, content: bytes) -> bool:
        """Return whether writing `content` to `path` would lose nothing of the user's."""
        return not self.is_user_file(path) or self._read_digest(path) == _compute_digest(content)

    def require_unedited_sources(self, name: str, files: Mapping[str, bytes]) -> None:
        """Raise if `name`.h or .c was edited: it can be neither kept (stale) nor replaced."""
        for path in (f"{get_source_directory(name)}/{name}.{suffix}" for suffix in "hc"):
            if not self.can_write(path, files.get(path, b"")):
                raise TinyforestError(
                    f"{self.path / path} was edited, or not written by tinyforest, so nothing was exported: "
                    "move or delete it, or export to another directory"
                )

    def write_files(self, name: str, board: Board | None, model_file: str, files: Files) -> list[str]:
        """Atomically write `files` and their manifest. Return notes on the user's files that were kept."""
        self.require_unedited_sources(name, files)
        if not (self.path / SKETCH_PATH).exists() and self._list_sources("src"):  # the user has a program
            files = {path: content for path, content in files.items() if path != SKETCH_PATH}
        changes: Changes = {}
        digests, notes = {path: _compute_digest(content) for path, content in files.items()}, []
        for path, content in files.items():
            if self._read_digest(path) == digests[path]:
                continue
            if not self.is_user_file(path):
                changes[path] = content
            elif self._has_unmerged_update(path, digests[path]):
                notes.append(f"Kept your {path}.")
                if not self.is_user_file(new_path := f"{path}.new"):
                    changes[new_path], digests[new_path] = content, digests[path]
                    notes[-1] += f" The generated version is in {new_path}."
        notes += self._delete_stale_files(name, changes, digests)
        manifest = Manifest(name, board, model_file, digests)
        changes[MANIFEST_FILE] = msgspec.json.format(msgspec.json.encode(manifest, order="sorted")) + b"\n"
        # The journal changes first, so that after a kill the new files are not taken for the user's.
        changes = {JOURNAL_FILE: msgspec.json.encode([*self._interrupted, manifest])} | changes
        write_files_atomically({self.path / path: content for path, content in changes.items()})
        nested = (path for directory in GENERATED_DIRECTORIES for path in (self.path / directory).rglob(".*"))
        removed = remove_temporary_files([*self.path.glob(".*"), *nested])
        interrupted = (path for each in self._interrupted for path in each.files)
        for changed_path in (
            *map(Path, [*changes, *interrupted]),
            *(p.relative_to(self.path) for p in removed),
        ):
            self._remove_empty_parents(changed_path)
        (self.path / JOURNAL_FILE).unlink(missing_ok=True)
        return notes

    def _read_journal(self) -> list[Manifest]:
        """Without a readable journal, a killed export's files count as the user's, which is safe."""
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            return msgspec.json.decode((self.path / JOURNAL_FILE).read_bytes(), type=list[Manifest])
        return []

    def _has_unmerged_update(self, path: str, digest: str) -> bool:
        """Whether the generated file changed since the user's edit: now, or in a .new file that remains."""
        has_changed = digest != self._previous_digests.get(path)
        return (has_changed or bool(self._read_digest(f"{path}.new"))) and path != ".gitignore"

    def _delete_stale_files(self, name: str, changes: Changes, digests: dict[str, str]) -> list[str]:
        """Add deletions of files no longer generated to `changes`, except for a library still in use."""
        generated = set(self._previous_digests).union(*(manifest.files for manifest in self._interrupted))
        stale = [path for path in sorted(generated) if path not in digests and self._read_digest(path)]
        notes = []
        if self.previous_manifest and (old_name := self.previous_manifest.name) != name:
            library = [path for path in stale if path.startswith(f"lib/{old_name}/")]
            if any(map(self.is_user_file, library)) or self._is_included(f"{old_name}.h", changes):
                stale = [path for path in stale if path not in library]
                notes.append(
                    f"Left lib/{old_name}, which you edited or include. verify now checks only {name}."
                )
            elif library:
                notes.append(f"Removed lib/{old_name}: the detector is now named {name}.")
        changes |= {path: None for path in stale if not self.is_user_file(path)}
        return notes

    def _is_included(self, header: str, changes: Changes) -> bool:
        return any(
            header.encode() in file.read_bytes()
            for file in self._list_sources("src", "include")
            if file.relative_to(self.path).as_posix() not in changes
        )

    def _list_sources(self, *directories: str) -> list[Path]:
        files = (file for directory in directories for file in (self.path / directory).rglob("*"))
        return [file for file in files if file.suffix in SOURCE_SUFFIXES and file.is_file()]

    def _read_digest(self, path: str) -> str | None:
        """None if `path` is missing. A link or an unreadable file gives a string that matches no digest."""
        file = self.path / path
        try:
            return "symlink" if file.is_symlink() else _compute_digest(file.read_bytes())
        except FileNotFoundError, NotADirectoryError:
            return None
        except OSError:
            return "unreadable"

    def _remove_empty_parents(self, path: Path) -> None:
        with suppress(OSError):
            for parent in path.parents[:-1]:
                (self.path / parent).rmdir()


def _compute_digest(content: bytes) -> str:
    """Ignores line endings, which Git changes on Windows."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]
