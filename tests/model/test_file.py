import contextlib
import hashlib
import json
import random

import msgspec
import numpy as np
import pytest

import tinyforest
from tests.support import generate_sensor_rows
from tinyforest import TinyforestError
from tinyforest.codegen.generator import render_library
from tinyforest.model.file import encode_model

ROWS = generate_sensor_rows(300)[0]


@pytest.fixture(scope="module")
def saved():
    return encode_model(tinyforest.train(ROWS, trees=3, samples=16).model)


def load_with_valid_checksum(path, document):
    """Load an edited `document` after recomputing its checksum."""
    document["checksum"] = hashlib.sha256(
        msgspec.msgpack.encode(document["model"], order="sorted")
    ).hexdigest()
    path.write_text(json.dumps(document))
    return tinyforest.load(path)


def render_c(detector):
    return render_library(detector.integer_model, "model", detector.hash)


@pytest.mark.parametrize("options", [{}, {"board": "uno", "window": 8}, {"kind": "pairwise", "trees": 5}])
def test_round_trip_preserves_scores_bytes_and_c(tmp_path, options):
    detector = tinyforest.train(ROWS, **options)
    detector.save(tmp_path / "model.json")
    reloaded = tinyforest.load(tmp_path / "model.json")
    assert np.array_equal(reloaded.raw(ROWS), detector.raw(ROWS))
    assert encode_model(reloaded.model) == encode_model(detector.model)
    assert render_c(reloaded) == render_c(detector)


def test_load_accepts_reformatted_json(tmp_path, saved):
    text = json.dumps(json.loads(saved), indent=4, sort_keys=True)
    (path := tmp_path / "model.json").write_text(text, newline="\r\n")
    assert encode_model(tinyforest.load(path).model) == saved


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: text.replace(b'"seed":0', b'"seed":1'), "edited"),
        (lambda text: text.replace(b'_format":2', b'_format":3'), "upgrade tinyforest"),
        (lambda text: text.replace(b'_format":2', b'_format":1'), "corrupt"),
        (lambda text: text[:60] + b'","model":' + b"[" * 100_000, "corrupt"),
        (lambda text: b"a,b\n1,2\n", "not a tinyforest model"),
        (lambda text: b"", "not a tinyforest model"),
    ],
)
def test_load_rejects_corrupt_file(tmp_path, saved, corrupt, message):
    (path := tmp_path / "model.json").write_bytes(corrupt(saved))
    with pytest.raises(TinyforestError, match=message):
        tinyforest.load(path)


def test_load_rejects_cyclic_tree_with_valid_checksum(tmp_path, saved):
    document = json.loads(saved)
    topology = document["model"]["categories"][0]["forest"]["topology"]
    topology["is_split"][: topology["node_counts"][0]] = sorted(
        topology["is_split"][: topology["node_counts"][0]]
    )
    with pytest.raises(TinyforestError, match="cycle"):
        load_with_valid_checksum(tmp_path / "model.json", document)


@pytest.mark.parametrize("feature", [4, -1])
def test_load_rejects_out_of_range_index_with_valid_checksum(tmp_path, saved, feature):
    document = json.loads(saved)
    document["model"]["categories"][0]["forest"]["splits"]["feature"][0] = feature
    with pytest.raises(TinyforestError, match="out of range"):
        load_with_valid_checksum(tmp_path / "model.json", document)


def iterate_slots(value):
    keys = (
        list(value) if isinstance(value, dict) else range(len(value))[:2] if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from iterate_slots(value[key])


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "extended"}, {"kind": "pairwise"}, {"window": 8, "feature": "p=x0*x2", "steady": "2/3"}],
)
def test_fuzzed_model_is_rejected_or_scores_in_range(tmp_path, options):
    text = encode_model(tinyforest.train(ROWS, trees=2, samples=8, **options).model.to_shareable())
    rng = random.Random(0)
    replacements = [
        None,
        -1,
        0,
        7,
        2**40,
        2**63,
        -1e308,
        0.5,
        "x",
        "pairwise",
        [],
        [[]],
        [1],
        [[1.5]],
        {},
        True,
    ]
    rejected_count = 0
    for _ in range(400):
        document = json.loads(text)
        container, key = rng.choice(list(iterate_slots(document["model"])))
        container[key], rejected_count = rng.choice(replacements), rejected_count + 1
        with contextlib.suppress(TinyforestError), np.errstate(all="ignore"):
            raw = load_with_valid_checksum(tmp_path / "model.json", document).raw(ROWS[:16])
            assert ((raw >= 0) & (raw <= 65535)).all()
            rejected_count -= 1
    assert 200 < rejected_count < 400


def test_save_does_not_overwrite_non_model_file(tmp_path):
    (path := tmp_path / "notes.json").write_text('{"checksum": "mine"}')
    with pytest.raises(TinyforestError, match="not a tinyforest model"):
        tinyforest.train(ROWS, trees=2).save(path)
    assert path.read_text() == '{"checksum": "mine"}'
