"""The TiWS paper's study, for a plain forest, TiWS and greedy selection.

Each repetition splits a set into stratified halves, labels part of the training half, and measures
average precision on the other half with the integer scores of the export.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.model_selection import train_test_split

from benchmarks.arguments import add_data_option
from tinyforest.codegen.budget import Budget
from tinyforest.data.batch import UNLABELLED
from tinyforest.data.sample import Sample
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.schema import FeatureSchema
from tinyforest.forest.settings import ForestSettings
from tinyforest.inference.native.scoring import compute_raw_scores
from tinyforest.training.context import SelectionContext
from tinyforest.training.metrics import ScoreHistogram
from tinyforest.training.selection import SELECTORS

LABELLED_FRACTIONS = (0.05, 0.1, 0.2, 0.5)
METHODS = {"plain": "none", "TiWS": "tiws", "greedy": "greedy"}
COLORS = {"plain": "0.55", "TiWS": "darkorange", "greedy": "tab:blue"}
TOY_NORMAL_COUNT, TOY_FAULT_COUNT = 1900, 100


def generate_two_clusters(rng):
    normal = rng.normal(0, 0.15, (TOY_NORMAL_COUNT, 2)) + rng.choice([-1, 1], (TOY_NORMAL_COUNT, 1))
    return normal, rng.uniform(-1.6, 1.6, (TOY_FAULT_COUNT, 2))


def generate_ring(rng):
    angle, radius = rng.uniform(0, 2 * np.pi, TOY_NORMAL_COUNT), rng.normal(1, 0.1, (TOY_NORMAL_COUNT, 1))
    return radius * np.column_stack([np.cos(angle), np.sin(angle)]), rng.normal(0, 0.2, (TOY_FAULT_COUNT, 2))


def load_data_sets(directory, max_rows):
    for path in sorted((directory / "odds").glob("*.npz")):
        data = np.load(path)
        x, y = data["X"], data["y"].astype(np.int8)
        if len(y) > max_rows:
            x, _, y, _ = train_test_split(x, y, train_size=max_rows, stratify=y, random_state=0)
        yield path.stem, x, y
    for name, generate in {"two clusters": generate_two_clusters, "ring": generate_ring}.items():
        rows = np.vstack(generate(np.random.default_rng(0)))
        yield f"toy: {name}", rows, np.repeat([0, 1], [TOY_NORMAL_COUNT, TOY_FAULT_COUNT])


def mask_labels(truth, fraction, rng):
    """Label the given fraction of each class, and at least one row of it."""
    labels = np.full(len(truth), UNLABELLED)
    for label in (0, 1):
        rows = rng.permutation(np.flatnonzero(truth == label))
        labels[rows[: max(1, round(fraction * len(rows)))]] = label
    return labels


def run_repetition(x, y, seed, flash):
    """Return average precision, tree count and flash bytes, with shape (fractions, methods, 3)."""
    train, test, truth, test_truth = train_test_split(x, y, train_size=0.5, stratify=y, random_state=seed)
    names, results = tuple(f"x{column}" for column in range(x.shape[1])), []
    for fraction in LABELLED_FRACTIONS:
        labels = mask_labels(truth, fraction, np.random.default_rng(seed))
        ranges = ValidRanges.fit(names, Sample.from_rows(train, labels).extrema)
        sample = Sample.from_rows(ranges.number_type.cast(train), labels)
        for method in METHODS.values():
            budget = Budget("avr", flash=flash if method == "greedy" else None)
            context = SelectionContext(
                sample,
                FeatureSchema.from_ranges(ranges),
                ForestSettings(seed=seed),
                budget,
                uses_distance_term=True,
            )
            model = SELECTORS[method](context).integer_model
            histogram = ScoreHistogram.from_scores(
                compute_raw_scores(model, ranges.number_type.cast(test)), test_truth == 1
            )
            results.append(
                (histogram.average_precision, model.forest.tree_count, budget.estimate_cost(model).flash)
            )
    return np.reshape(results, (len(LABELLED_FRACTIONS), len(METHODS), 3))


def print_row(name, means):
    """The plain forest ignores labels, so it has one column."""
    at_20_percent = means[LABELLED_FRACTIONS.index(0.2)]
    precisions = (" / ".join(f"{precision:.2f}" for precision in row[1:, 0]) for row in means)
    sizes = (
        " / ".join(f"{trees:.0f}" for trees in at_20_percent[1:, 1]),
        " / ".join(f"{flash / 1024:.1f}" for flash in at_20_percent[:, 2]),
    )
    print(f"| {name} | {at_20_percent[0, 0]:.2f} | {' | '.join([*precisions, *sizes])} |", flush=True)


def plot_results(results, path):
    from matplotlib import pyplot

    figure, (by_set, by_fraction) = pyplot.subplots(
        1, 2, figsize=(9, 5.6), width_ratios=(3, 2), layout="constrained"
    )
    means = np.array(list(results.values()))[..., 0]
    at_20_percent = means[:, LABELLED_FRACTIONS.index(0.2)]
    order = np.argsort(at_20_percent[:, -1])
    names = np.array(list(results))[order]
    by_set.hlines(names, at_20_percent[order].min(axis=1), at_20_percent[order].max(axis=1), "0.85", zorder=0)
    for column, (method, color) in enumerate(COLORS.items()):
        by_set.plot(at_20_percent[order, column], names, "o", color=color, label=method)
        by_fraction.plot(
            np.multiply(LABELLED_FRACTIONS, 100), means[..., column].mean(axis=0), "o-", color=color
        )
    by_set.set(xlabel="average precision", title="Each set, 20% labelled", xlim=(0, 1.02))
    by_fraction.set(xlabel="% of the training rows labelled", title="Mean of all sets", ylim=(0, 1))
    by_set.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help="by default every set present, and the two toy sets")
    add_data_option(parser)
    parser.add_argument("--repetitions", type=int, default=10)
    parser.add_argument("--rows", type=int, default=40_000, help="larger sets are sampled down to this")
    parser.add_argument(
        "--flash", type=int, default=2048, help="greedy's budget on an Uno; the others have none"
    )
    parser.add_argument("--plot", type=Path, help="where to save the figure")
    args = parser.parse_args()

    fraction_headers = [f"{fraction:.0%}: TiWS / greedy" for fraction in LABELLED_FRACTIONS]
    headers = ["Set", "Plain", *fraction_headers, "Trees at 20%", "KB at 20%: plain / TiWS / greedy"]
    print(f"| {' | '.join(headers)} |\n|{' --- |' * len(headers)}")
    results = {}
    for name, x, y in load_data_sets(args.data, args.rows):
        if name in args.sets or not args.sets:
            results[name] = np.mean(
                [run_repetition(x, y, seed, args.flash) for seed in range(args.repetitions)], 0
            )
            print_row(name, results[name])
    print_row("mean", np.mean(list(results.values()), axis=0))
    if args.plot:
        plot_results(results, args.plot)


if __name__ == "__main__":
    main()
