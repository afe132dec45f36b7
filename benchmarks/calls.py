"""CPU seconds of every command and Python call on simulated logs: one thread, child processes included.

`build`, `flash` and `record` are left out, because PlatformIO or the serial line sets their time.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before any library reads them
os.environ["PYTHONDONTWRITEBYTECODE"] = ""  # an installed package has its bytecode

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import soundfile
from scipy.signal import lfilter
from sklearn.ensemble import IsolationForest

import tinyforest

SAMPLE_RATE, STATE_COUNT, FAULT_FRACTION = 16_000, 3, 0.02
MIN_UNREPEATED_SECONDS = 0.3  # a shorter call runs again, so that its imports are not counted
MAX_TRACKED_ROW_COUNT = 10_000  # tracking goes row by row, and a device calls it minutes apart
SMALL_BOARD, LARGE_BOARD = {"board": "uno", "flash": "2KB"}, {"board": "pico"}

type Call = tuple[str, Callable[[], Any]]


@dataclass(frozen=True)
class Log:
    row_count: int
    column_count: int
    options: dict[str, Any] = field(default_factory=dict)
    category_count: int = 0


LOGS = {
    "small": Log(2000, 5, SMALL_BOARD),
    "labelled": Log(2000, 5, SMALL_BOARD | {"label": "fault"}),
    "long": Log(1_000_000, 8, LARGE_BOARD),
    "wide": Log(25_000, 400),
    "wide-labelled": Log(10_000, 400, {"label": "fault"}),
    "short-wav": Log(10 * SAMPLE_RATE, 1, LARGE_BOARD | {"window": 1024}),
    "long-wav": Log(600 * SAMPLE_RATE, 1, LARGE_BOARD | {"window": 1024}),
    "fleet": Log(40_000, 6, {"category": "unit"}, 40),
}


def simulate_table(log: Log, rng: np.random.Generator) -> pd.DataFrame:
    """Columns that mix three slow signals, in three operating states. A fault shifts a fifth of them."""
    signals = lfilter([0.6], [1, -0.8], rng.normal(size=(log.row_count, 3)), axis=0)
    states = rng.integers(STATE_COUNT, size=log.row_count // 50).repeat(50)
    rows = signals @ rng.normal(size=(3, log.column_count))
    rows += rng.normal(20, 3, (STATE_COUNT, log.column_count))[states] + rng.normal(0, 0.3, rows.shape)
    is_fault = rng.random(log.row_count) < FAULT_FRACTION * ("label" in log.options)
    rows[is_fault, ::5] += 2
    frame = pd.DataFrame(rows.round(3)).add_prefix("x")
    if "label" in log.options:
        frame["fault"] = is_fault.astype(int)
    if log.category_count:
        frame["unit"] = [f"u{index * log.category_count // len(frame)}" for index in range(len(frame))]
    return frame


def write_log(log: Log, stem: Path, seed: int = 0) -> tuple[Path, Any]:
    """Return the file for the commands, and the same data for the Python calls."""
    rng = np.random.default_rng(seed)
    if "window" in log.options:
        samples = 2000 * np.sin(0.3 * np.arange(log.row_count)) + rng.normal(0, 300, log.row_count)
        soundfile.write(path := stem.with_suffix(".wav"), samples.astype(np.int16), SAMPLE_RATE)
        return path, path
    frame = simulate_table(log, rng)
    pyarrow.csv.write_csv(pa.table(frame), path := stem.with_suffix(".csv"))
    return path, frame


def run_command(*arguments: object) -> None:
    command = [sys.executable, "-m", "tinyforest", *map(str, arguments)]
    result = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False
    )
    if result.returncode not in (0, 2):
        raise tinyforest.TinyforestError(result.stderr.strip())


def list_calls(log: Log, directory: Path) -> Iterator[Call]:
    """Yield each call that applies to `log`. The code between two of them prepares the next, untimed."""
    path, data = write_log(log, directory / "log")
    flags = [f"--{name}={value}" for name, value in log.options.items()]
    model, other, project = (directory / name for name in ("model.json", "other.json", "project"))
    one_category = ["--for=u0"] * bool(log.category_count)

    def create_command(*arguments: object) -> Call:
        return f"tinyforest {arguments[0]}", partial(run_command, *arguments)

    yield create_command("train", path, "-o", model, *flags)
    yield create_command("select", model, path, "-o", other)
    yield create_command("update", other, path)
    yield create_command("score", model, path)
    yield "tinyforest score --explain", partial(run_command, "score", model, path, "--explain")
    yield create_command("evaluate", model, path)
    yield create_command("drift", model, path)
    yield create_command("report", model, path, "-o", directory / "report.html", *one_category)
    yield create_command("info", model)
    yield create_command("export", model, "-o", project, *one_category)
    yield create_command("verify", project)
    if log.category_count:
        yield create_command("categories", model)

    yield "train", partial(tinyforest.train, data, **log.options)
    yield "load", partial(tinyforest.load, model)
    detector = tinyforest.load(model)
    for name in ("select", "update", "score", "predict", "explain", "evaluate", "drift"):
        yield f".{name}", partial(getattr(detector, name), data)
    yield ".save", partial(detector.save, other)
    yield ".with_threshold", partial(detector.with_threshold, "95%")
    if log.category_count:
        yield ".for_category", partial(detector.for_category, "u0")
        detector = detector.for_category("u0")
    yield ".export", partial(detector.export, directory / "second")
    if "window" not in log.options:
        yield ".export_onnx", partial(detector.export_onnx, directory / "model.onnx")
        rows = data[list(detector.columns)].to_numpy(np.float32)
        yield ".forest.score", lambda: detector.forest.score(rows)
        fit_peer = cache(lambda: IsolationForest(random_state=0).fit(rows))
        yield "from_sklearn", lambda: tinyforest.from_sklearn(fit_peer())
    if log.column_count <= 8 and not log.category_count:
        yield from list_device_calls(log, directory, path, data)


def list_device_calls(log: Log, directory: Path, path: Path, data: Any) -> Iterator[Call]:
    options, model = log.options | LARGE_BOARD | {"flash": "16KB"}, directory / "learner.json"
    learner = tinyforest.train(data, learn_on_device=True, **options)
    learner.save(model)
    yield "tinyforest learn", partial(run_command, "learn", model, path, "-o", directory / "unit.json")
    yield ".learn", partial(learner.learn, data)
    unit = tinyforest.load(directory / "unit.json")
    if log.row_count // options.get("window", 1) <= MAX_TRACKED_ROW_COUNT:
        yield ".track", partial(unit.track, data)
    yield ".with_profile", lambda: learner.with_profile(unit.profile)
    yield ".score after .learn", partial(unit.score, data)
    yield (
        ".export_blob",
        partial(tinyforest.train(data, loadable=True, **options).export_blob, directory / "blob"),
    )


def list_fixed_calls(directory: Path) -> Iterator[Call]:
    for name in ("--version", "--help", "boards", "doctor"):
        yield f"tinyforest {name}", partial(run_command, name)
    if data := os.environ.get("TINYFOREST_DATA"):
        spark_model = Path(data, "spark-models", "standard")
        yield "tinyforest import", partial(run_command, "import", spark_model, "-o", directory / "spark.json")
        yield "from_spark", partial(tinyforest.from_spark, spark_model)


def get_cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure_seconds(call: Callable[[], Any]) -> float:
    start = get_cpu_seconds()
    call()
    return get_cpu_seconds() - start


def measure_calls(title: str, calls: Iterator[Call]) -> dict[str, str]:
    cells = {}
    for name, call in calls:
        try:
            if (seconds := measure_seconds(call)) < MIN_UNREPEATED_SECONDS or name == "from_sklearn":
                seconds = min(seconds, measure_seconds(call))
            cells[name] = detail = f"{seconds:.{1 + (seconds < 1) + (seconds < 0.1)}f}"
        except tinyforest.TinyforestError as error:
            cells[name], detail = "refused", str(error)
        print(f"{title}: {name}: {detail}", file=sys.stderr)
    return cells


def print_table(columns: dict[str, dict[str, str]]) -> None:
    names = dict.fromkeys(name for cells in columns.values() for name in cells)
    print("\n| |", " | ".join(columns), "|\n|" + " --- |" * (1 + len(columns)))
    for name in sorted(names, key=lambda name: not name.startswith("tinyforest")):
        print(f"| `{name}` |", " | ".join(cells.get(name, "") for cells in columns.values()), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", default=list(LOGS), help=f"of {', '.join(LOGS)}; default: all")
    columns = {}
    for name in parser.parse_args().logs:
        with tempfile.TemporaryDirectory() as directory:
            columns[name] = measure_calls(name, list_calls(LOGS[name], Path(directory)))
    print_table(columns)
    with tempfile.TemporaryDirectory() as directory:
        print_table({"no log": measure_calls("no log", list_fixed_calls(Path(directory)))})


if __name__ == "__main__":
    main()
