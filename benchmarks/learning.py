"""Measures learning on the device: a second unit, whether labelled trees transfer, flash and cycles.

python -m benchmarks.learning units|trees DATA_DIRECTORY
python -m benchmarks.learning costs
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tinyforest
from benchmarks.distance_models import build_distance_model
from benchmarks.measurement import measure_profile, prepare_measurement
from benchmarks.profile_models import build_learning_model
from tinyforest.distance.profile import REQUIRED_COUNT
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.profile_vectors import create_vector_script

TABLES = ("annthyroid", "cardio", "mammography", "satellite")
MAX_TRAINING_ROWS = 2000
SHIFTS = (0, 1, 3)  # of every column of the second unit, in deviations
CORES = ("avr", "cortex-m0plus", "cortex-m3")


def train_on_windows(windows, **options):
    """Train on the first half of `windows` (windows, samples, axes)."""
    rows, length = flatten_windows(np.array_split(windows, 2)[0]), windows.shape[1]
    return tinyforest.train(
        rows, window=length, recording_rows=length, board="bluepill_f103c8", ram=4096, **options
    )


def flatten_windows(windows):
    return windows.reshape(-1, windows.shape[2])


def measure_units(directory):
    print("machine: false alarms and recall as trained, after learning, and trained on that unit")
    table = []
    for path in sorted((directory / "vibration").glob("*.npz")):
        arrays, rates = np.load(path), []
        units = [key.removesuffix("_healthy") for key in arrays.files if key.endswith("_healthy")]
        for index, unit in enumerate(units):
            healthy = arrays[f"{unit}_healthy"]
            factory = train_on_windows(
                arrays[f"{units[index - 1]}_healthy"], flash=5120, learn_on_device=True
            )
            learnt = factory.learn(flatten_windows(healthy[:REQUIRED_COUNT]))
            detectors = factory, learnt, train_on_windows(healthy, flash=4096)
            groups = np.array_split(healthy, 2)[1], arrays[f"{unit}_faulty"]
            rates.append(
                [each.predict(flatten_windows(group)).mean() for each in detectors for group in groups]
            )
        table.append(np.mean(rates, axis=0))
        print(path.stem, table[-1].round(3), flush=True)
    print("mean", np.mean(table, axis=0).round(3))


def measure_trees(directory):
    """Train on labelled rows, and learn a simulated second unit: held-out rows with an offset."""
    print("table, shift: trees kept; false alarms and recall as learnt, without trees, and with trees forced")
    for name in TABLES:
        arrays, rng = np.load(directory / "odds" / f"{name}.npz"), np.random.default_rng(0)
        rows, labels = arrays["X"].astype(np.float32), arrays["y"].astype(np.int8)
        training, test = np.array_split(rng.permutation(len(rows)), 2)
        training = training[:MAX_TRAINING_ROWS]
        factory = tinyforest.train(rows[training], labels[training], learn_on_device=True, board="uno")
        healthy, faulty = (rows[test][labels[test] == label] for label in (0, 1))
        for shift in SHIFTS:
            offsets = shift * healthy.std(axis=0) * rng.choice([-1, 1], rows.shape[1])
            groups = [(group + offsets).astype(np.float32) for group in (healthy[REQUIRED_COUNT:], faulty)]
            entry = factory.learn(healthy[:REQUIRED_COUNT] + offsets).category_model
            number_type, rates = entry.schema.ranges.number_type, []
            for uses_trees in (entry.profile.uses_trees, 0, 1):
                profile = entry.profile.replace(uses_trees=uses_trees)
                for group in groups:
                    raw = entry.integer_model.compute_profile_scores(number_type.cast(group), profile)
                    rates.append(f"{np.mean(raw > entry.threshold):.3f}")
            print(f"{name}, {shift}: {entry.profile.uses_trees * entry.tree_count};", *rates, flush=True)


def measure_costs():
    integer_model, optimize = build_learning_model(partial(build_distance_model, "int16", columns=32), 32)
    sources, interface, rows = prepare_measurement(integer_model, optimize)
    commands, _ = create_vector_script(integer_model, rows).to_arrays()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for file, text in sources.items():
            (directory / file).write_text(text, encoding="utf-8")
        for core in CORES:
            learning, trained = (
                measure_linked_size(directory, interface, core, calls).flash
                for calls in (None, interface.entry_points)
            )
            cycles = measure_profile(directory, interface, core, commands).cycles
            print(core, f"+{learning - trained} B", {name: int(each.max()) for name, each in cycles.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=("units", "trees", "costs"))
    parser.add_argument("directory", nargs="?", type=Path, default=Path("data"))
    arguments = parser.parse_args()
    if arguments.suite == "costs":
        measure_costs()
    else:
        {"units": measure_units, "trees": measure_trees}[arguments.suite](arguments.directory)


if __name__ == "__main__":
    main()
