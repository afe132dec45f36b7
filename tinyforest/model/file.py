"""Reads and writes a Model as versioned JSON. docs/model-file.md describes the format."""

import base64
import hashlib
import math
import zlib
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from tinyforest.common.arrays import Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.common.files import require_replaceable, write_atomically
from tinyforest.model.migrations import FORMAT_VERSION, migrate_content
from tinyforest.model.schema import Model

MAX_LIST_LENGTH = 2048  # longer arrays are compressed: a fleet's model holds millions of nodes
_FORMAT_KEY = "tinyforest_model_format"
_SIGNATURE_SEARCH_BYTES = 256
_RESTORE_HINT = "restore it from a copy, or train again"


class _CompressedArray(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    stored_as: str
    shape: list[int]
    zlib: str


def encode_model(model: Model) -> bytes:
    """The bytes of the model file for `model`."""
    content = msgspec.to_builtins(model, enc_hook=_encode_array)
    document = {_FORMAT_KEY: FORMAT_VERSION, "checksum": _compute_checksum(content), "model": content}
    return msgspec.json.encode(document) + b"\n"


def save_model(model: Model, path: Path) -> None:
    """Write `model` to `path` atomically. An existing file is replaced only if it is a model."""
    check_model_destination(path)
    write_atomically(path, encode_model(model))


def load_model(path: Path, with_reservoirs: bool = True) -> Model:
    """Read a model of any released format. Scoring can skip the reservoirs, which are most of a file.

    `path` is a model file, or an export directory that holds only one.
    """
    try:
        if is_model_file(path / "model.json"):
            path = _find_export_model(path)
        require_model_file(path)
        content = _read_content(path)
        if not with_reservoirs:
            for entry in content["categories"]:
                entry["reservoir"] = None
        return msgspec.convert(content, Model, dec_hook=_decode_array)
    except OSError as error:
        raise TinyforestError(f"cannot read the model {path}: {error.strerror}; check the path") from error
    except TinyforestError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError, zlib.error) as error:
        raise TinyforestError(f"{path} is corrupt or truncated ({error}): {_RESTORE_HINT}") from error


def is_model_file(path: Path) -> bool:
    """Whether `path` has the format key near its start or, if a tool sorted the keys, near its end."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_SEARCH_BYTES)
        file.seek(max(0, path.stat().st_size - _SIGNATURE_SEARCH_BYTES))
        return f'"{_FORMAT_KEY}"'.encode() in head + file.read()


def require_model_file(path: Path) -> None:
    """Raise TinyforestError unless `path` is a model file."""
    if is_model_file(path / "model.json"):
        raise TinyforestError(f"{path} is a directory: give {path / 'model.json'}")
    if not is_model_file(path):
        cause = "is not a tinyforest model" if path.exists() else "does not exist"
        raise TinyforestError(f"{path} {cause}: give a model file that tinyforest train wrote")


def check_model_destination(path: Path) -> None:
    """Raise TinyforestError if `path` is a directory, or a non-empty file that is not a model."""
    require_replaceable(path, "a tinyforest model", is_model_file)


def _find_export_model(directory: Path) -> Path:
    """An export's model is NAME.model.json where model.json is the user's own, which may differ from it."""
    if other := next(directory.glob("*.model.json"), None):
        raise TinyforestError(f"{directory} holds two models: give {other} or {directory / 'model.json'}")
    return directory / "model.json"


def _read_content(path: Path) -> dict[str, Any]:
    document = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    version = document.get(_FORMAT_KEY)
    if not (isinstance(version, int) and 1 <= version <= FORMAT_VERSION):
        raise TinyforestError(
            f"{path} has model format {version!r} and this tinyforest reads 1 to {FORMAT_VERSION}: "
            "upgrade tinyforest"
        )
    if document.get("checksum") != _compute_checksum(document.get("model")):
        raise TinyforestError(f"{path} was edited or corrupt (its checksum is wrong): {_RESTORE_HINT}")
    return migrate_content(document["model"], version)


def _compute_checksum(content: object) -> str:
    """Over MessagePack, where a number has one representation, so that reformatting the JSON is allowed."""
    return hashlib.sha256(msgspec.msgpack.encode(content, order="sorted")).hexdigest()


def _encode_array(array: Rows) -> Any:
    fits_list = array.dtype in (np.float64, np.int64, np.bool_) and 0 < array.size <= MAX_LIST_LENGTH
    if array.ndim == 0 or (fits_list and np.isfinite(array).all()):
        return array.tolist()
    stored = _narrow_losslessly(array)
    compressed = base64.b64encode(zlib.compress(stored.tobytes(), 1)).decode()
    return _CompressedArray(array.dtype.str, stored.dtype.str, list(array.shape), compressed)


def _narrow_losslessly(array: Rows) -> Rows:
    with np.errstate(all="ignore"):
        for dtype in map(np.dtype, ("u1", "<i2", "<f4")):
            if dtype.itemsize < array.itemsize and ((narrowed := array.astype(dtype)) == array).all():
                return narrowed
    return array


def _decode_array(annotation: Any, saved: Any) -> Rows:
    array = np.array(saved) if isinstance(saved, list) else _decompress_array(saved)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"an array must be numeric, got dtype {array.dtype}")
    (dtype,) = get_args(get_args(annotation)[1])
    return array if dtype is Any else array.astype(dtype, casting="same_kind", copy=False)


def _decompress_array(saved: Any) -> Rows:
    compressed = msgspec.convert(saved, _CompressedArray)
    stored_as = np.dtype(compressed.stored_as)
    max_bytes = max(1, math.prod(compressed.shape) * stored_as.itemsize)
    content = zlib.decompressobj().decompress(base64.b64decode(compressed.zlib), max_bytes)
    return np.frombuffer(content, stored_as).reshape(compressed.shape).astype(compressed.type)
