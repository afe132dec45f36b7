"""The hash covers what determines the scores, and a new field changes no existing hash."""

import msgspec
import numpy as np
import pytest

import tinyforest
from tests.support import generate_sensor_rows
from tinyforest.common.arrays import Floats
from tinyforest.features.settings import FeatureSettings
from tinyforest.model import hashing
from tinyforest.model.schema import CategoryModel

ROWS = generate_sensor_rows(300)[0]


class ExtendedCategoryModel(CategoryModel, frozen=True, kw_only=True):
    gain: float = 1.0
    offsets: Floats | None = None


class ExtendedFeatureSettings(FeatureSettings, frozen=True):
    cutoff: float | None = None


def train_category_model(**options):
    return tinyforest.train(ROWS, trees=3, samples=16, **options).category_model


def compute_extended_hash(entry, **fields):
    return ExtendedCategoryModel(**msgspec.structs.asdict(entry), **fields).model_hash


def test_hash_ignores_metadata():
    entry = train_category_model()
    stripped = entry.replace(category=("pump",), reservoir=None, metrics=None, last_seen=1)
    assert stripped.model_hash == entry.model_hash


def test_hash_covers_threshold_forest_and_ranges():
    entry = train_category_model()
    ranges = entry.schema.ranges
    variants = [
        entry,
        entry.replace(threshold=entry.threshold + 1),
        entry.replace(forest=entry.forest.take_trees(np.arange(2))),
        entry.replace(schema=entry.schema.replace(ranges=ranges.replace(low=ranges.low - 1024))),
    ]
    assert len({variant.model_hash for variant in variants}) == len(variants)


def test_added_field_enters_hash_only_when_not_at_default():
    entry = train_category_model()
    assert compute_extended_hash(entry) == entry.model_hash
    changes = [{}, {"gain": 0.0}, {"gain": 2.0}, {"offsets": np.zeros(1)}, {"offsets": np.ones(1)}]
    assert len({compute_extended_hash(entry, **fields) for fields in changes}) == len(changes)
    assert compute_extended_hash(entry, gain=2) == compute_extended_hash(entry, gain=2.0)


@pytest.mark.parametrize("options", [{}, {"window": 8}], ids=["identity", "windows"])
def test_added_nested_field_enters_hash_only_when_not_at_default(monkeypatch, options):
    monkeypatch.setitem(hashing._BASE_FIELDS, ExtendedFeatureSettings, hashing._BASE_FIELDS[FeatureSettings])
    entry = train_category_model(**options)
    pipeline = entry.schema.pipeline

    def compute_hash(cutoff):
        settings = ExtendedFeatureSettings(**msgspec.structs.asdict(pipeline.settings), cutoff=cutoff)
        schema = entry.schema.replace(pipeline=pipeline.replace(settings=settings))
        return entry.replace(schema=schema).model_hash

    assert compute_hash(None) == entry.model_hash
    assert len({compute_hash(None), compute_hash(0.0), compute_hash(5.0)}) == 3


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "extended"}, {"kind": "pairwise"}, {"window": 8, "feature": "p=2*x0*x2", "steady": "2/3"}],
)
def test_hash_survives_save_and_load(tmp_path, options):
    detector = tinyforest.train(ROWS, trees=3, samples=16, **options)
    detector.save(tmp_path / "model.json")
    assert tinyforest.load(tmp_path / "model.json").hash == detector.hash
