"""CPU time of reading, `train`, `score` and `export` for each file format, on simulated rows.

Reading is compared with the format's library alone, which also has to deliver float64 columns.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import python_calamine
import scipy.io
import soundfile
import xlsxwriter

from tinyforest.data.options import ReadOptions
from tinyforest.data.table import open_table

NAMES = ("x", "y", "z")
BUFFER_LENGTH = 100
RUN_COUNT = 7
LABVIEW_HEADER = "LabVIEW Measurement\t\nX_Columns\tNo\n***End_of_Header***\t\nX_Value\tx\ty\tz\tComment\n"


@dataclass(frozen=True)
class Format:
    write: Callable[[Path, np.ndarray], Any]
    read: Callable[[Path], Any]  # with the library alone
    options: dict[str, int] = field(default_factory=dict)


def write_lines(path: Path, rows: np.ndarray, pattern: str, header: str = "") -> None:
    path.write_text(header + "".join(pattern % tuple(row) for row in rows.tolist()))


def write_hdf5(path: Path, rows: np.ndarray) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("rows", data=rows.T, compression="gzip").attrs["MATLAB_class"] = np.bytes_(
            "double"
        )


def read_hdf5(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["rows"][()]


def write_workbook(path: Path, rows: np.ndarray) -> None:
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([NAMES, *rows.tolist()]):
            sheet.write_row(index, 0, row)


def read_workbook(path: Path) -> np.ndarray:
    workbook = python_calamine.load_workbook(path)
    return np.array(workbook.get_sheet_by_index(0, load_merged_cells=False).to_python()[1:])


def write_edge_impulse(path: Path, rows: np.ndarray) -> None:
    payload = {"interval_ms": 1, "sensors": [{"name": name} for name in NAMES], "values": rows.tolist()}
    path.write_text(json.dumps({"payload": payload}))


def read_delimited(path: Path, skip_rows: int = 0, delimiter: str = ",") -> pa.Table:
    options = pyarrow.csv.ReadOptions(skip_rows=skip_rows, autogenerate_column_names=True)
    return pyarrow.csv.read_csv(path, options, pyarrow.csv.ParseOptions(delimiter=delimiter))


FORMATS = {
    "csv": Format(lambda path, rows: write_lines(path, rows, "%g,%g,%g\n", "x,y,z\n"), pyarrow.csv.read_csv),
    "parquet": Format(
        lambda path, rows: pyarrow.parquet.write_table(pa.table(list(rows.T), NAMES), path),
        pyarrow.parquet.read_table,
    ),
    "wav": Format(
        lambda path, rows: soundfile.write(path, (100 * rows).astype(np.int16), 8000), soundfile.read
    ),
    "npy": Format(np.save, np.load),
    "npz": Format(np.savez_compressed, lambda path: np.load(path)["arr_0"]),
    "mat": Format(
        lambda path, rows: scipy.io.savemat(path, {"rows": rows}, do_compression=True), scipy.io.loadmat
    ),
    "h5": Format(write_hdf5, read_hdf5),
    "xlsx": Format(write_workbook, read_workbook),
    "jsonl": Format(
        lambda path, rows: write_lines(path, rows, '{"x":%g,"y":%g,"z":%g}\n'), pyarrow.json.read_json
    ),
    "json": Format(
        write_edge_impulse, lambda path: np.array(json.loads(path.read_text())["payload"]["values"])
    ),
    "lvm": Format(
        lambda path, rows: write_lines(path, rows, "\t%g\t%g\t%g\n", LABVIEW_HEADER),
        lambda path: read_delimited(path, 4, "\t"),
    ),
    "buffers": Format(
        lambda path, rows: np.savetxt(path, rows.reshape(-1, BUFFER_LENGTH * len(NAMES)), "%g", ","),
        read_delimited,
        {"buffer_per_line": len(NAMES)},
    ),
}


def read_batches(path: Path, options: dict[str, int]) -> int:
    with open_table(path, ReadOptions(**options)) as table:
        return sum(map(len, table.iter_batches()))


def measure_call(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the CPU time of one call, in seconds."""
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def measure_command(*arguments: object) -> float:
    """Return the CPU time of one command and its child processes, in seconds."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "tinyforest", *map(str, arguments)]
    result = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False
    )
    if result.returncode not in (0, 2):
        sys.exit(result.stderr)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def measure_format(name: str, row_count: int, read_only: bool) -> list[str]:
    entry = FORMATS[name]
    with tempfile.TemporaryDirectory() as directory:
        path, model = Path(directory, f"log.{name}"), Path(directory, "model.json")
        entry.write(path, np.random.default_rng(0).normal(50, 5, (row_count, len(NAMES))).round(2))
        # Alternating, so that a change in the machine's load affects both.
        runs = [
            (measure_call(read_batches, path, entry.options), measure_call(entry.read, path))
            for _ in range(RUN_COUNT)
        ]
        own, library = np.min(runs, axis=0)
        cells = [
            name,
            f"{row_count:,}",
            f"{1000 * own:.0f} ms",
            f"{1000 * library:.0f} ms",
            f"{own / library:.1f}",
        ]
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in entry.options.items()]
        commands = [
            ("train", path, "-o", model, *flags),
            ("score", model, path, *flags),
            ("export", path, "--board", "uno", "-o", Path(directory, "detector"), *flags),
        ]
        return cells + ["" if read_only else f"{measure_command(*command):.1f} s" for command in commands]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 1_000_000], help="multiples of 100")
    parser.add_argument("--read-only", action="store_true", help="do not run the commands")
    arguments = parser.parse_args()
    print(
        "| format | rows | reading | library | ratio | `train` | `score` | `export` |\n" + "| --- " * 8 + "|"
    )
    for name in arguments.formats:
        for row_count in arguments.rows:
            # Workbooks are slow to write, and usually far shorter than other logs.
            cells = measure_format(
                name, min(row_count, 100_000) if name == "xlsx" else row_count, arguments.read_only
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
