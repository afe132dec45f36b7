"""Concurrent saves, killed exports, arguments at their limits, and the size of the verification."""

import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinyforest
from tests.support import generate_sensor_rows, read_tree
from tinyforest import TinyforestError
from tinyforest.export.directory import ExportDirectory
from tinyforest.verification.vectors import create_input_vectors

ROWS, LABELS = generate_sensor_rows(200, fault_rate=0.1)


def write_export(directory, name, version):
    paths = (f"lib/{name}/src/{name}.h", f"lib/{name}/src/{name}.c", "src/main.cpp", "model.json")
    files = {path: f"{path} {version}".encode() for path in paths}
    return ExportDirectory(directory).write_files(name, None, "model.json", files)


@pytest.mark.parametrize(("has_previous", "name"), [(True, "fan"), (True, "pump"), (False, "fan")])
def test_export_killed_at_any_step_is_replaced_by_the_next(tmp_path, monkeypatch, has_previous, name):
    """A kill runs no handler, so it leaves what a copy of the directory holds between two system calls."""
    directory, snapshots, counter = tmp_path / "export", [], itertools.count()
    directory.mkdir()
    if has_previous:
        write_export(directory, "fan", 1)

    def add_snapshot_to(function):
        def call_and_copy(*arguments, **keywords):
            function(*arguments, **keywords)
            snapshots.append(shutil.copytree(directory, tmp_path / f"killed{next(counter)}"))

        return call_and_copy

    with monkeypatch.context() as patch:
        for function in ("fsync", "replace", "unlink"):
            patch.setattr(os, function, add_snapshot_to(getattr(os, function)))
        write_export(directory, name, 2)
    write_export(tmp_path / "expected", "fan", 3)
    assert len(snapshots) > 10
    for snapshot in snapshots:
        assert not any("Kept" in note for note in write_export(snapshot, "fan", 3))
        assert read_tree(snapshot) == read_tree(tmp_path / "expected"), snapshot


def test_concurrent_saves_leave_one_whole_model(tmp_path):
    detectors = [tinyforest.train(ROWS, select="none", trees=count) for count in (2, 60)]
    path = tmp_path / "model.json"
    with ThreadPoolExecutor(2) as pool:
        for _ in range(20):
            list(pool.map(lambda detector: detector.save(path), detectors))
            assert tinyforest.load(path).hash in {detector.hash for detector in detectors}
    assert list(tmp_path.iterdir()) == [path]


def test_pairwise_forest_trains_on_few_labelled_rows():
    alarms = tinyforest.train(ROWS, LABELS, kind="pairwise").predict(ROWS)
    assert alarms[LABELS == 1].mean() > 0.5 > alarms[LABELS == 0].mean()


def test_largest_seed_survives_a_save(tmp_path):
    tinyforest.train(ROWS, seed=2**64 - 1).save(tmp_path / "model.json")
    assert tinyforest.load(tmp_path / "model.json").options.seed == 2**64 - 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tinyforest.train(ROWS, seed=2**70), "--seed"),
        (lambda: tinyforest.load(None), "path must be a str or a Path, got NoneType"),
        (lambda: tinyforest.train({"unit": [""] * 200, "x": ROWS[:, 0]}, category="unit"), "value in unit"),
        (
            lambda: tinyforest.train(
                {"a": ["p/q", "p"] * 100, "b": ["r", "q/r"] * 100, "x": ROWS[:, 0]}, category=["a", "b"]
            ),
            "both be named 'p/q/r'",
        ),
    ],
)
def test_bad_argument_names_its_cause(call, message):
    with pytest.raises(TinyforestError, match=message):
        call()


@pytest.mark.parametrize("dimension", ["columns", "trees", "window"])
def test_verification_work_is_at_most_linear(dimension):
    def measure_work(size):
        shape = (size + 300, 3) if dimension == "window" else (300, size if dimension == "columns" else 3)
        options = {"columns": {"trees": 10}, "trees": {"trees": size}, "window": {"window": size, "hop": 1}}
        detector = tinyforest.train(
            np.random.default_rng(0).normal(size=shape), select="none", **options[dimension]
        )
        return (len(create_input_vectors(detector.integer_model)) - size * (dimension == "window")) * size

    assert measure_work(1000) <= 2 * measure_work(500)
