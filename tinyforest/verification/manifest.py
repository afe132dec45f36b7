"""Reads what an export records about itself: its manifest, and the constants in its header."""

import re
from pathlib import Path, PurePosixPath, PureWindowsPath

import msgspec

from tinyforest.codegen.library import LibraryContext
from tinyforest.common.arrays import NUMBER_TYPES
from tinyforest.common.boards import Board
from tinyforest.common.errors import TinyforestError
from tinyforest.common.records import require
from tinyforest.model.schema import Model

MANIFEST_FILE = "tinyforest-export.json"

_HASH_PATTERN = re.compile(r'^#define \w+_MODEL_HASH "(\w+)"', re.MULTILINE)
_INPUT_TYPE_PATTERN = re.compile(r"^typedef (\w+) \w+_input_t;", re.MULTILINE)
_CONSTANT_PATTERN = re.compile(r"^#define (\w+)[ \t]+(\d+)", re.MULTILINE)


class MismatchError(TinyforestError):
    """The C does not compute what its model does."""


class Manifest(msgspec.Struct, frozen=True):
    name: str
    board: Board | None
    model_file: str
    files: dict[str, str]  # the digest of each file as last generated, by relative path

    def __post_init__(self) -> None:
        require(self.name.isascii() and self.name.isidentifier(), "the name is not a C identifier")
        for path in map(PureWindowsPath, (*self.files, self.model_file)):  # splits at both kinds of slash
            require(
                path.parts and not path.anchor and ".." not in path.parts, f"{path} is outside the export"
            )


def get_source_directory(name: str) -> PurePosixPath:
    """Return the directory of `name`.h and `name`.c, relative to the export."""
    return PurePosixPath("lib", name, "src")


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest of the export in `directory`, or None if it has none."""
    path = directory / MANIFEST_FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=Manifest)
    except FileNotFoundError, NotADirectoryError:
        return None
    except OSError as error:
        raise TinyforestError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, msgspec.MsgspecError) as error:
        raise TinyforestError(
            f"{path} is corrupt ({error}): restore it, or export to a new directory"
        ) from error


def require_manifest(directory: Path) -> Manifest:
    """Return the manifest of the export in `directory`, or raise if it is not an export."""
    if not (manifest := read_manifest(directory)):
        raise TinyforestError(
            f"{directory} is not an export (it has no {MANIFEST_FILE}): make one with tinyforest export"
        )
    return manifest


def read_header(path: Path) -> str:
    """Return the text of the C header at `path`."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise TinyforestError(f"cannot read {path}: {error.strerror}; export the model again") from error


def find_header(directory: Path, model: Model) -> Path:
    """Return a generated header in or below `directory`, preferring one that was exported from `model`."""
    matches = {
        path: match[1] == _apply_input_type(text, model).get_single_category().model_hash
        for path in sorted(directory.rglob("*.h"))
        if (match := _HASH_PATTERN.search(text := read_header(path)))
    }
    if not matches:
        raise TinyforestError(
            f"{directory} has no header that tinyforest wrote: give the directory of NAME.h"
        )
    return max(matches, key=matches.__getitem__)


def match_model_to_header(header_path: Path, model: Model) -> Model:
    """Return `model` with the header's input type. Raises MismatchError if its hash or constants differ."""
    text = read_header(header_path)
    model = _apply_input_type(text, model)
    category = model.get_single_category()
    if (hashes := _HASH_PATTERN.findall(text)) != [category.model_hash]:
        raise MismatchError(
            f"{header_path} is from another model ({hashes[0] if hashes else 'no hash'}, "
            f"not {category.model_hash}): export the model again"
        )
    library = LibraryContext(category.integer_model, header_path.stem, category.model_hash)
    expected = {column.macro: index for index, column in enumerate(library.inputs)}
    expected[f"{library.macro_prefix}_THRESHOLD"] = category.threshold
    actual = dict(_CONSTANT_PATTERN.findall(text))
    for macro, value in expected.items():
        if actual.get(macro) != str(value):
            raise MismatchError(f"mismatch in {header_path}: {macro} must be {value}; export the model again")
    return model


def _apply_input_type(header_text: str, model: Model) -> Model:
    """`export --input` may have changed the type since the model was saved."""
    saved_type = model.get_single_category().schema.input_ranges.type_name
    for number_type in NUMBER_TYPES.values():
        if (
            _INPUT_TYPE_PATTERN.findall(header_text) == [number_type.c_type]
            and number_type.name != saved_type
        ):
            return model.with_input(number_type.name)
    return model
