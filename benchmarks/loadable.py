"""What --loadable adds to a detector's flash and cycles, on emulators. Prints a Markdown table."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import tinyforest
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.layouts.loadable import LOADABLE_LAYOUT
from tinyforest.codegen.library import LibraryInterface
from tinyforest.codegen.templating import format_bytes
from tinyforest.export.blob import encode_blob
from tinyforest.model.hashing import compute_pipeline_hash
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size

LOG_PATH = Path(__file__).parent.parent / "examples" / "motor.csv"
ROW_STEP = 50


def measure_layout(detector, layout, core, rows, memory=None):
    """Return the flash, that without name_model_load(), and the mean cycles of a score and a verdict."""
    model = detector.integer_model
    sources = render_library(model, "model", "0", layout, pipeline_hash=compute_pipeline_hash(model))
    sources["driver-blob.inc"] = format_bytes(encode_blob(detector.category_model))
    interface = LibraryInterface.from_model(model, "model")
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for name, text in sources.items():
            (directory / name).write_text(text, encoding="utf-8")
        run = run_on_emulator(directory, replace(interface, blob_memory=memory), core, rows)
        sizes = [
            measure_linked_size(directory, interface, core, flags=each).flash
            for each in ((), ["-DWITHOUT_LOADER"])
        ]
    np.testing.assert_array_equal(run.outputs.raw, model.compute_raw_scores(rows))
    return *sizes, np.array([each.mean() for each in run.cycles.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", nargs="+", default=["avr", "cortex-m4"])
    cores = parser.parse_args().cores
    table = np.loadtxt(LOG_PATH, np.float32, delimiter=",", skiprows=1)
    rows, labels = table[:, 1:-1], table[:, -1]
    healthy = rows[labels == 0]
    detectors = {
        "prototypes": tinyforest.train(healthy, board="uno"),
        "prototypes and trees": tinyforest.train(rows, labels, board="uno"),
        "pure forest": tinyforest.train(healthy, board="uno", select="none", trees=10, samples=32),
    }
    print("| Detector | Core, blob in | Loader | All added flash | Score | Verdict |\n" + "| --- " * 6 + "|")
    for name, detector in detectors.items():
        for core in cores:
            base_flash, _, base_cycles = measure_layout(detector, "size", core, healthy[::ROW_STEP])
            for memory in ("ram", "flash") if core == "avr" else ("flash",):
                flash, kernel_flash, cycles = measure_layout(
                    detector, LOADABLE_LAYOUT, core, healthy[::ROW_STEP], memory
                )
                cells = [f"{flash - other:,} B" for other in (kernel_flash, base_flash)]
                cells += [f"{ratio - 1:+.0%}" for ratio in cycles / base_cycles]
                print(f"| {name} | {core}, {memory} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
