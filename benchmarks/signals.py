"""What windows cost on emulated boards and on the host, and two temperature logs with known failures."""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import tinyforest
from benchmarks.arguments import add_data_option
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.codegen.sampling_queue import render_queue_section
from tinyforest.common.boards import load_board
from tinyforest.quantization.reference import compute_expected_output
from tinyforest.toolchain.emulator import Emulator
from tinyforest.toolchain.linker import measure_linked_size

WINDOW, MEASURED_WINDOW_COUNT, COUNTS_PER_G = 128, 20, 4096
BOARD_SETTINGS = {
    "nucleo_f401re": {},
    "nucleo_g031k8": {"flash": "8KB", "ram": 1568},
    "uno": {"flash": "8KB", "ram": 1536},
}
SOUND_RATE, SOUND_SECONDS = 48_000, 60
NAB_SETTINGS = {
    "single samples": {},
    "--window 24 --hop 6": {"window": 24, "hop": 6},
    "--window 24 --hop 6 --steady 3/5": {"window": 24, "hop": 6, "steady": "3/5"},
}


class QueueInterface(LibraryInterface):
    entry_points = ("queue_write", "queue_process")


def print_table(rows: list[dict[str, object]]) -> None:
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print("|", " | ".join(map(str, cells)), "|")
    print()


def measure_on_emulator(detector: tinyforest.Detector, core: str, readings: np.ndarray) -> dict[str, object]:
    """Link the detector for `core`, run it on `readings`, and compare its scores with Python's."""
    integer_model = detector.integer_model
    interface = LibraryInterface.from_model(integer_model, "fan")
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        for name, text in render_library(
            integer_model, "fan", detector.hash, "size", [render_queue_section]
        ).items():
            (directory / name).write_text(text, encoding="utf-8")
        run, size = (
            Emulator(directory, interface, core).run(readings),
            measure_linked_size(directory, interface, core),
        )
        queue_interface = QueueInterface.from_model(integer_model, "fan")
        queued = Emulator(directory, queue_interface, core).measure("queue_process", readings)
    np.testing.assert_array_equal(run.outputs.raw, compute_expected_output(integer_model, readings).raw)
    cycles = run.cycles["push"]
    queued_cycles = queued.cycles["queue_write"] + queued.cycles["queue_process"]
    return {
        "features": len(integer_model.computed_features),
        "flash": size.flash,
        "RAM": size.static_ram + size.state + interface.row_bytes + run.stack["push"],
        "median push": round(np.median(cycles)),
        "slowest push": cycles.max(),
        "window": cycles.reshape(-1, WINDOW).sum(axis=1).max(),
        "queue_write": queued.cycles["queue_write"].max(),
        "window through the queue": queued_cycles.reshape(-1, WINDOW).sum(axis=1).max(),
    }


def benchmark_boards(data: Path) -> None:
    """Cycles and bytes of the default detector for a fan's three axes, on later healthy windows."""
    floats, rows = np.load(data / "vibration" / "fan.npz")["low_healthy"].reshape(-1, 3), []
    for board, settings in BOARD_SETTINGS.items():
        for readings in (np.rint(floats * COUNTS_PER_G).astype(np.int16), floats):
            training, later = np.array_split(readings, 2)
            type_name = "float" if readings is floats else "int16"
            detector = tinyforest.train(
                training, window=WINDOW, recording_rows=WINDOW, board=board, input=type_name, **settings
            )
            core, later = load_board(board).core, later[: MEASURED_WINDOW_COUNT * WINDOW]
            segment_length = detector.integer_model.schema.pipeline.windowing.spectrum.segment_length
            cells = {"core": core, "input": type_name, "segment": segment_length}
            rows.append(cells | measure_on_emulator(detector, core, later))
    print_table(rows)


def benchmark_sound() -> None:
    """CPU seconds for a minute of synthetic sound."""
    times, rows = np.arange(SOUND_RATE * SOUND_SECONDS) / SOUND_RATE, []
    sound = 3000 * np.sin(2 * np.pi * 440 * times) + np.random.default_rng(0).normal(0, 300, len(times))
    readings = sound.astype(np.int16)[:, None]
    for settings in ({"window": 256}, {"window": 2048}, {"window": 2048, "highpass": 100}):
        start = time.process_time()
        detector = tinyforest.train(readings, rate=SOUND_RATE, board="pico", **settings)
        trained = time.process_time()
        detector.raw(readings)
        seconds = {"train": f"{trained - start:.1f}", "score": f"{time.process_time() - trained:.1f}"}
        rows.append({"settings": " ".join(f"--{key} {value}" for key, value in settings.items())} | seconds)
    print_table(rows)


def benchmark_nab(data: Path) -> None:
    """Trained, without labels, on the rows before the first failure's window; evaluated on all later ones."""
    rows = []
    for name, events in json.loads((data / "nab" / "windows.json").read_text()).items():
        log = pd.read_csv(data / "nab" / name, parse_dates=["timestamp"])
        event_masks = np.array([log["timestamp"].between(*event) for event in events])
        first = event_masks.any(axis=0).argmax()
        for title, settings in NAB_SETTINGS.items():
            detector = tinyforest.train(log[["value"]][:first], board="uno", flash="4KB", **settings)
            output = compute_expected_output(
                detector.integer_model, log[["value"]][first:].to_numpy(np.float32)
            )
            in_event = event_masks[:, first + output.row_indices]
            is_normal = ~in_event.any(axis=0)
            onsets = np.diff(output.anomaly.astype(int), prepend=0) == 1
            rows.append(
                {
                    "log": name.split("_")[0],
                    "settings": title,
                    "events detected": f"{(in_event & output.anomaly).any(axis=1).sum()} of {len(events)}",
                    "false alarms": f"{output.anomaly[is_normal].mean():.1%}",
                    "false episodes": (onsets & is_normal).sum(),
                }
            )
    print_table(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("parts", nargs="*", choices=["boards", "sound", "nab"], help="default: all")
    arguments = parser.parse_args()
    benchmarks = {
        "boards": partial(benchmark_boards, arguments.data),
        "sound": benchmark_sound,
        "nab": partial(benchmark_nab, arguments.data),
    }
    for part in arguments.parts or benchmarks:
        benchmarks[part]()
