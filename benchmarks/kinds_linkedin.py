"""AUROC compared with linkedin/isolation-forest's published table, in float and in integers.

As in that benchmark, a forest is fitted to the rows that it scores, unscaled.
"""

import argparse
import csv

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.arguments import add_data_option
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.kinds import grow_forest
from tinyforest.forest.settings import ForestSettings
from tinyforest.quantization.quantize import quantize_forest

MODELS = {
    "StandardIF": ForestSettings(),
    "ExtendedIF_0": ForestSettings("extended", extension=0, scale=False),
    "ExtendedIF_max": ForestSettings("extended", scale=False),
    "our default extended": ForestSettings("extended"),
}
FILE_NAMES = {"forestcover": "cover"}


def measure_aurocs(rows, labels, settings, seed_count, max_normal_count):
    """Mean AUROC in float and in integers. The ranges are unbounded, so only the trees score."""
    schema = FeatureSchema.from_ranges(ValidRanges.unbounded(tuple(map(str, range(rows.shape[1])))))
    results = []
    for seed in range(seed_count):
        forest = grow_forest(rows, settings.replace(seed=seed))
        normal_indices = np.random.default_rng(seed).permutation(np.flatnonzero(labels == 0))[
            :max_normal_count
        ]
        scored = np.concatenate([np.flatnonzero(labels), normal_indices])
        scores = forest.score(rows[scored]), quantize_forest(forest, schema).compute_raw_scores(rows[scored])
        results.append([roc_auc_score(labels[scored], score) for score in scores])
    return np.mean(results, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help="as the table names them; by default all that are present")
    add_data_option(parser)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--normals", type=int, default=10_000, help="normal rows scored, at most")
    args = parser.parse_args()

    with (args.data / "linkedin_benchmark.csv").open() as table:
        published = {(row["dataset"], row["model"]): float(row["auroc"]) for row in csv.DictReader(table)}
    print("Each cell: published / float / integer\n")
    print("| set |", " | ".join(MODELS), "|\n|" + " --- |" * (1 + len(MODELS)))
    gaps, losses = [], []
    for name in args.sets or dict.fromkeys(name for name, _ in published):
        if not (path := args.data / "odds" / f"{FILE_NAMES.get(name, name)}.npz").exists():
            continue
        data, cells = np.load(path), []
        for model, settings in MODELS.items():
            float_auroc, integer_auroc = measure_aurocs(
                data["X"].astype(np.float32), data["y"], settings, args.seeds, args.normals
            )
            published_aurocs = [published[name, model]] if (name, model) in published else []
            gaps += [abs(float_auroc - auroc) for auroc in published_aurocs]
            losses.append(float_auroc - integer_auroc)
            cells.append(
                " / ".join(f"{auroc:.3f}" for auroc in (*published_aurocs, float_auroc, integer_auroc))
            )
        print(f"| {path.stem} |", " | ".join(cells), "|", flush=True)
    print(f"\nLargest gap to the table {max(gaps):.4f}; largest loss in integers {max(losses):.4f}")


if __name__ == "__main__":
    main()
