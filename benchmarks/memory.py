"""Peak memory of `train` and `score` as a log grows from 2 to 20 million rows (Linux and macOS).

The rows are simulated, and written to a temporary file first: about 1.4 GB for the longest log.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

COLUMN_COUNT = 10
BATCH_SIZE = 250_000
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def write_log(path: Path, row_count: int) -> None:
    """One row in a thousand is a fault, and one in five has its label."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, row_count, BATCH_SIZE):
            batch_row_count = min(BATCH_SIZE, row_count - start)
            faults = rng.random(batch_row_count) < 0.001
            values = (rng.normal(50, 5, (COLUMN_COUNT, batch_row_count)) + 12 * faults).round(2)
            columns = {
                "millis": 10 * np.arange(start, start + batch_row_count),
                **{f"sensor{index}": column for index, column in enumerate(values)},
                "fault": pa.array(faults.astype(np.int8), mask=rng.random(batch_row_count) > 0.2),
            }
            pyarrow.csv.write_csv(pa.table(columns), file, pyarrow.csv.WriteOptions(include_header=not start))


def measure_command(*arguments: object, stdin_path: Path | None = None) -> str:
    """Return the peak resident memory and CPU time of one command."""
    with open(stdin_path or os.devnull, "rb") as source, tempfile.TemporaryFile("w+") as errors:  # noqa: PTH123
        command = [sys.executable, "-m", "tinyforest", *map(str, arguments)]
        child = subprocess.Popen(command, stdin=source, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 2):
            errors.seek(0)
            sys.exit(errors.read())
    return f"{usage.ru_maxrss * MAXRSS_BYTES / 1e6:.0f} MB, {usage.ru_utime + usage.ru_stime:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 6_000_000, 20_000_000])
    row_counts = parser.parse_args().rows
    print("| rows | file | `train` | `train -` | `score` |\n| --- | --- | --- | --- | --- |")
    # A child starts with its parent's peak, so the log is written by another process.
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1) as writer:
        log, model = Path(directory, "log.csv"), Path(directory, "model.json")
        for row_count in row_counts:
            writer.submit(write_log, log, row_count).result()
            cells = [
                f"{row_count:,}",
                f"{log.stat().st_size / 1e6:,.0f} MB",
                measure_command("train", log, "--label", "fault", "-o", model),
                measure_command("train", "-", "--label", "fault", "-o", model, stdin_path=log),
                measure_command("score", model, log),
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
