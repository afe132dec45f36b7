"""Writes a model's parameters as the blob that a loadable export takes at run time."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tinyforest.codegen.layouts.loadable import BLOB_MAGIC, BLOB_VERSION, LoadableLayout
from tinyforest.common.files import read_prefix, require_replaceable, write_atomically
from tinyforest.export.exporter import to_file_name
from tinyforest.model.hashing import compute_pipeline_hash
from tinyforest.model.schema import CategoryModel, Model
from tinyforest.verification.blob import decode_blob
from tinyforest.verification.distance_vectors import generate_feature_vectors
from tinyforest.verification.manifest import MismatchError


@dataclass(frozen=True)
class BlobExport:
    """A written blob. The fields are JSON keys."""

    file: Path
    blob_bytes: int
    max_blob_bytes: int
    model_hash: str
    pipeline_hash: str


def encode_blob(category: CategoryModel) -> bytes:
    """Return the blob of `category`, after checking that it decodes to the same scores."""
    integer_model = category.integer_model
    integer_model.schema.pipeline.require_exportable()
    parts = LoadableLayout.from_model(integer_model).encode_parts(
        compute_pipeline_hash(integer_model), category.model_hash
    )
    blob, rows = decode_blob(b"".join(parts.values()), integer_model), generate_feature_vectors(integer_model)
    if not np.array_equal(
        blob.integer_model.compute_raw_scores(rows), integer_model.compute_raw_scores(rows)
    ):
        raise MismatchError(f"the blob of model {category.model_hash} scores differently: export it as C")
    return blob.content


def check_blob_destination(path: Path) -> None:
    """Raise TinyforestError if `path` exists and is not an earlier blob."""
    signature = BLOB_MAGIC + bytes([BLOB_VERSION])
    require_replaceable(path, "a blob of tinyforest", lambda file: read_prefix(file, 2) == signature)


def export_blob(model: Model, path: Path) -> BlobExport:
    """Write the blob of `model`, which must have one category, to `path`."""
    check_blob_destination(path)
    category = model.get_single_category()
    content, integer_model = encode_blob(category), category.integer_model
    write_atomically(path, content)
    max_bytes = LoadableLayout.from_model(integer_model).firmware_capacity.max_blob_bytes
    pipeline_hash = f"{compute_pipeline_hash(integer_model):08x}"
    return BlobExport(path, len(content), max_bytes, category.model_hash, pipeline_hash)


def export_category_blobs(model: Model, directory: Path) -> list[BlobExport]:
    """Write the blob of each trained category of `model` to its own file in `directory`."""
    model.require_categories()
    paths = {name: directory / f"{to_file_name(name)}.bin" for name in model.category_names}
    for path in paths.values():
        check_blob_destination(path)
    return [export_blob(model.for_category(name), path) for name, path in paths.items()]
