"""The loadable layout on built models: exact scores, the loader's checks, and its cost."""

import subprocess
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from benchmarks.distance_models import build_distance_model
from benchmarks.loadable_models import narrow_offset
from benchmarks.random_models import create_axis_model
from tests.codegen.support import assert_matches_reference, create_test_rows, run_on_host
from tests.codegen.test_kernels import LANGUAGES, SANITIZERS, WARNINGS
from tests.support import require_compiler
from tinyforest import TinyforestError
from tinyforest.codegen.budget import Budget
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.layouts.loadable import LOADABLE_LAYOUT, LoadableLayout
from tinyforest.codegen.library import LibraryInterface
from tinyforest.codegen.templating import format_bytes
from tinyforest.common.checksum import CRC_BYTES, append_crc
from tinyforest.model.hashing import compute_pipeline_hash
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.blob import decode_blob

TERM_VARIANTS = {
    "prototypes": {},
    "codes_only": {"type_name": "int32", "dimensions": 0, "exponent": (-19, -2, 3)},
    "trees_only": {"dimensions": 0, "trees": 5, "bounded": 2},
    "both": {"type_name": "int16", "trees": 4, "bounded": 1, "exponent": (-1, 0, 5)},
    "few_used_columns": {"columns": 20, "dimensions": 4, "trees": 3, "used_columns": 5},
    "feature_trees": {"trees": 2, "is_on_grid": False, "center": 1 << 28, "exponent": 12},
    "wide": {"columns": 130, "dimensions": 6, "trees": 2, "depth": 6, "used_columns": 100},
}
VARIANTS = (*TERM_VARIANTS, "pure_float", "pure_int16")


@cache
def build_model(variant, seed=1):
    if variant in TERM_VARIANTS:
        integer_model = narrow_offset(build_distance_model(**TERM_VARIANTS[variant], seed=seed)[0])
    else:
        integer_model = create_axis_model(np.random.default_rng(seed), variant.removeprefix("pure_"), 5, 6, 4)
    raw = integer_model.compute_raw_scores(create_test_rows(integer_model, 200))
    return replace(integer_model, threshold=int(np.quantile(raw[raw < 65535], 0.3)))


def encode_blob(integer_model):
    parts = LoadableLayout.from_model(integer_model).encode_parts(compute_pipeline_hash(integer_model), "0")
    return b"".join(parts.values())


def write_loadable(integer_model, directory):
    pipeline_hash = compute_pipeline_hash(integer_model)
    sources = render_library(integer_model, "model", "0", LOADABLE_LAYOUT, pipeline_hash=pipeline_hash)
    for file_name, text in sources.items():
        (directory / file_name).write_text(text, encoding="utf-8")
    return LibraryInterface.from_model(integer_model, "model")


def retarget_model(integer_model, firmware):
    capacity = LoadableLayout.from_model(firmware).firmware_capacity
    return replace(integer_model, schema=integer_model.schema.replace(capacity=capacity))


@pytest.mark.parametrize("variant", VARIANTS)
def test_built_in_blob_is_exact_in_c_and_when_decoded(variant, tmp_path):
    integer_model = build_model(variant)
    interface, rows = write_loadable(integer_model, tmp_path), create_test_rows(integer_model, 600)
    assert_matches_reference(run_on_host(tmp_path, interface, rows), integer_model, rows)
    for language in LANGUAGES:
        subprocess.run(["gcc", *language, *WARNINGS, "-fsyntax-only", "model.c"], cwd=tmp_path, check=True)
    decoded = decode_blob(encode_blob(integer_model), integer_model).integer_model
    np.testing.assert_array_equal(decoded.compute_raw_scores(rows), integer_model.compute_raw_scores(rows))


@pytest.mark.parametrize("variant", VARIANTS)
def test_loader_survives_mutated_blobs_under_sanitizers(variant, tmp_path):
    integer_model = build_model(variant)
    write_loadable(integer_model, tmp_path)
    rows = create_test_rows(integer_model, 200)
    rows = rows[np.argsort(integer_model.compute_raw_scores(rows))]
    (tmp_path / "blob").write_bytes(encode_blob(integer_model))
    (tmp_path / "rows").write_bytes(
        np.resize(rows[[*range(16), *range(-8, 0)]], (24, rows.shape[1])).tobytes()
    )
    sources = [Path(__file__).with_name("fuzz_loader.c"), "model.c"]
    subprocess.run(["gcc", "-std=c99", "-O1", "-I.", *SANITIZERS, *sources], cwd=tmp_path, check=True)
    result = subprocess.run(
        ["./a.out", "blob", "rows"], cwd=tmp_path, capture_output=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr.decode()
    assert min(map(int, result.stdout.split())) > 20  # both accepted and refused blobs occurred


@pytest.mark.parametrize("variant", ["both", "few_used_columns", "pure_float"])
def test_decoder_refuses_mutated_blobs_in_one_line(variant):
    integer_model, rng = build_model(variant), np.random.default_rng(0)
    content, messages = encode_blob(integer_model)[:-CRC_BYTES], []
    for _ in range(150):
        mutated = np.frombuffer(content, np.uint8).copy()
        mutated[rng.integers(10, rng.choice([34, len(content)]), 2)] = rng.integers(256, size=2)
        try:
            decode_blob(append_crc(mutated.tobytes()), integer_model)
        except TinyforestError as error:
            messages.append(str(error))
    assert messages
    assert all("invalid content" in message and "\n" not in message for message in messages)


@pytest.mark.parametrize(
    ("variant", "core", "memory"),
    [
        ("prototypes", "avr", "flash"),
        ("both", "avr", "ram"),
        ("few_used_columns", "avr", "ram"),
        ("feature_trees", "avr", "flash"),
        ("both", "cortex-m0plus", "ram"),
        ("trees_only", "rv32", "flash"),
    ],
)
def test_another_models_blob_is_exact_and_within_its_cost(variant, core, memory, tmp_path):
    require_compiler(core)
    firmware = build_model(variant)
    loaded = retarget_model(build_model(variant, seed=2), firmware)
    interface, rows = write_loadable(firmware, tmp_path), create_test_rows(loaded, 120)
    (tmp_path / "driver-blob.inc").write_text(format_bytes(encode_blob(loaded)), encoding="utf-8")
    run = run_on_emulator(tmp_path, replace(interface, blob_memory=memory), core, rows)
    assert_matches_reference(run.outputs, loaded, rows)
    budget = Budget(core, LOADABLE_LAYOUT)
    assert measure_linked_size(tmp_path, interface, core).flash <= budget.estimate_cost(firmware).flash
    assert max(each.max() for each in run.cycles.values()) <= budget.estimate_cost(loaded).cycles
    assert max(run.stack.values()) <= budget.estimate_cost(loaded).stack


@pytest.mark.parametrize("options", [{"trees": 0}, {"dimensions": 0}, {"dimensions": 3, "prototypes": 1}])
def test_firmware_loads_a_model_with_fewer_parts(options, tmp_path):
    firmware = build_model("both")
    smaller = build_distance_model(**TERM_VARIANTS["both"] | {"bounded": 0} | options, seed=3)[0]
    loaded = retarget_model(smaller, firmware)
    interface, rows = write_loadable(firmware, tmp_path), create_test_rows(loaded, 400)
    (tmp_path / "driver-blob.inc").write_text(format_bytes(encode_blob(loaded)), encoding="utf-8")
    assert_matches_reference(run_on_host(tmp_path, replace(interface, blob_memory="ram"), rows), loaded, rows)


@pytest.mark.parametrize("threshold", [0, 7000, 52_000, 57_343, 60_000, 65_534])
def test_stored_limit_gives_the_verdict_at_extreme_thresholds(threshold, tmp_path):
    integer_model = replace(build_model("prototypes"), threshold=threshold)
    interface, rows = write_loadable(integer_model, tmp_path), create_test_rows(integer_model, 400)
    assert_matches_reference(run_on_host(tmp_path, interface, rows), integer_model, rows)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"trees": 1}, "has trees"), ({"bounded": 1}, "valid ranges"), ({"prototypes": 200}, "blob takes")],
)
def test_model_beyond_the_capacity_is_refused(options, expected):
    larger = build_distance_model(**options, seed=1)[0]
    with pytest.raises(TinyforestError, match=expected):
        encode_blob(retarget_model(larger, build_model("prototypes")))
