"""The kinds at equal flash on an Uno: detection on held-out rows, and cycles on simavr."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from kinds_shapes import sample_ring, sample_ring_hole
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import train_test_split

import tinyforest
from benchmarks.arguments import add_data_option
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.toolchain.emulator import run_on_emulator

DATA_SETS = (
    "annthyroid breastw cardio cover ionosphere letter mammography pendigits pima satellite shuttle vowels"
)
VARIANTS = {
    "standard": {},
    "extended --extension 1": {"kind": "extended", "extension": 1},
    "extended": {"kind": "extended"},
    "pairwise": {"kind": "pairwise"},
    "pairwise --no-nearest": {"kind": "pairwise", "nearest": False},
}
COLUMNS = ("20% labels", "no labels", "swapped readings", "trees", "verdict cycles", "score cycles", "ring")
MAX_ROW_COUNT, LABELED_FRACTION, TIMED_ROW_COUNT, RING_SEED_COUNT = 12_000, 0.2, 100, 5


def measure_cycles(integer_model, rows):
    with tempfile.TemporaryDirectory() as directory:
        for name, text in render_library(integer_model, "model", "0").items():
            Path(directory, name).write_text(text, encoding="utf-8")
        run = run_on_emulator(
            Path(directory),
            LibraryInterface.from_model(integer_model, "model"),
            "avr",
            integer_model.ranges.number_type.cast(rows),
        )
    return run.cycles["is_anomaly"].mean(), run.cycles["score"].mean()


def evaluate_data_set(path, options):
    rng, data = np.random.default_rng(options["seed"]), np.load(path)
    subset = rng.permutation(len(data["y"]))[:MAX_ROW_COUNT]
    rows, labels = data["X"][subset].astype(np.float32), data["y"][subset].astype(int)
    train, test, train_labels, test_labels = train_test_split(
        rows, labels, train_size=0.5, stratify=labels, random_state=0
    )
    labelled = tinyforest.train(
        train, np.where(rng.random(len(train)) < LABELED_FRACTION, train_labels, -1), **options
    )
    unlabelled = tinyforest.train(train, **options)

    # Each reading of a swapped row is normal; only their combination is anomalous.
    normal = test[test_labels == 0]
    swapped = np.where(rng.random(normal.shape) < 0.5, normal, rng.permutation(normal))
    is_swapped = np.repeat([0, 1], len(normal))
    return (
        average_precision_score(test_labels, labelled.raw(test)),
        average_precision_score(test_labels, unlabelled.raw(test)),
        roc_auc_score(is_swapped, unlabelled.raw(np.vstack([normal, swapped]))),
        labelled.forest.tree_count,
        *measure_cycles(labelled.integer_model, normal[:TIMED_ROW_COUNT]),
    )


def evaluate_ring(options):
    rng = np.random.default_rng(options["seed"])
    detector = tinyforest.train(sample_ring(rng, 2000), **options)
    return roc_auc_score(
        np.repeat([0, 1], 1000),
        detector.raw(np.vstack([sample_ring(rng, 1000), sample_ring_hole(rng, 1000)])),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=DATA_SETS.split())
    add_data_option(parser)
    parser.add_argument("--flash", default="4KB")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()

    print("| --kind |", " | ".join(COLUMNS), "|\n|" + " --- |" * (1 + len(COLUMNS)))
    for title, variant in VARIANTS.items():
        runs = [variant | {"board": "uno", "flash": args.flash, "seed": seed} for seed in range(args.seeds)]
        results = [
            evaluate_data_set(args.data / "odds" / f"{name}.npz", run) for name in args.sets for run in runs
        ]
        means = (
            *np.mean(results, axis=0),
            np.mean([evaluate_ring(runs[0] | {"seed": seed}) for seed in range(RING_SEED_COUNT)]),
        )
        cells = (f"{mean:.3f}" if mean <= 1 else f"{mean:,.0f}" for mean in means)
        print(f"| {title} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
