"""Helpers that the tests of every package share."""

import csv
import io
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tinyforest.common.boards import CORES

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, "-m", "tinyforest"]
# Without cached bytecode, every subprocess would compile the package again.
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", "PYTHONDONTWRITEBYTECODE": ""}
WARNING_FLAGS = ("-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Werror")
SANITIZER_FLAGS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def require_program(program, package):
    if not shutil.which(program):
        pytest.skip(f"needs {program}: apt-get install {package}")


def require_compiler(core):
    require_program(CORES[core].compiler, CORES[core].package)


def assert_flash_is_bounded(computed, linked, margin):
    """The computed size is at least the linked size, and at most the fraction `margin` above it."""
    assert linked <= computed <= linked + margin * max(linked, 1000), (computed, linked)


def wait_until(predicate, timeout=30):
    """Poll `predicate` and return its first truthy result; fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.01)
    return result


def get_public_data_path(*parts):
    if not (directory := os.environ.get("TINYFOREST_DATA")):
        pytest.skip("needs public data: set TINYFOREST_DATA as benchmarks/README.md describes")
    return Path(directory).resolve().joinpath(*parts)


def load_odds(name):
    data = np.load(get_public_data_path("odds", f"{name}.npz"))
    return data["X"].astype(np.float32), data["y"].astype(np.int8)


def generate_sensor_rows(row_count=2000, seed=0, fault_rate=0.0):
    """Return rows and labels: four columns in mixed units, two of them correlated; faults shift the third."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(row_count, 4))
    rows[:, 1] = 0.9 * rows[:, 0] + 0.44 * rows[:, 1]
    labels = (rng.random(row_count) < fault_rate).astype(np.int8)
    rows[:, 2] += 5 * labels
    return (rows * [1, 0.0005, 3, 60] + [0, 0.002, 40, 101325]).astype(np.float32), labels


def write_csv(path, rows, names=None, labels=None):
    """Labels of -1 are written as empty cells of a column named fault."""
    lines = [",".join(names or (f"x{column}" for column in range(rows.shape[1])))]
    lines += [",".join(f"{value:.10g}" for value in row) for row in rows]
    if labels is not None:
        cells = ["fault", *("" if label < 0 else str(label) for label in labels)]
        lines = [f"{line},{cell}" for line, cell in zip(lines, cells, strict=True)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def read_tree(directory):
    """Return the bytes of each file below `directory`, or None for a subdirectory, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
    }


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def run_cli(*arguments, status=0, **options):
    """Run the command in a subprocess, and check that it exits with `status` (or any of a tuple)."""
    options = {"env": ENVIRONMENT, "capture_output": True, "encoding": "utf-8", "timeout": 300} | options
    result = subprocess.run([*COMMAND, *map(str, arguments)], check=False, **options)
    assert result.returncode in (status if isinstance(status, tuple) else (status,)), result.stderr
    return result


def get_cli_error(*arguments, **options):
    """Run a command that must exit with status 1, and return its only line of stderr."""
    lines = run_cli(*arguments, status=1, **options).stderr.splitlines()
    assert len(lines) == 1, lines
    return lines[0]
