"""Detection per byte and per cycle on an AVR: tinyforest beside forests compiled by emlearn.

emlearn writes the smallest and fastest C of the peers in kernels.py. It is given a plain isolation
forest, TiWS's trees, and a supervised forest. All get the same rows, labels and compiler.
"""

import argparse
import copy
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import kernels_peers
import numpy as np
from kernels import create_peer_candidate, create_tinyforest_candidate, try_measure_candidate
from sklearn.cluster import KMeans
from sklearn.ensemble import IsolationForest, RandomForestRegressor
from sklearn.metrics import average_precision_score
from sklearn.model_selection import train_test_split
from study import mask_labels

import tinyforest
from tinyforest.codegen.layouts import create_layout
from tinyforest.data.batch import UNLABELLED
from tinyforest.toolchain.driver import TooLargeError

MAX_ROW_COUNT, MAX_COLUMN_COUNT, MIN_FAULT_COUNT = 20_000, 40, 20
LABELLED_FRACTION, TIMED_ROW_COUNT = 0.2, 100
HALF_SPAN = 10_000  # readings are int16, with headroom for the valid ranges
CONFIGURATIONS = ((1024, "size"), (2048, "size"), (1024, "speed"), (2048, "speed"))  # (flash, optimize)
MAX_LEAF_VALUE = 18  # times kernels_peers.LEAF_SCALE, it fits a byte
MODIFIED_VARIANT = "uint8, integer sum"
TESTS = ("known", "unseen", "sensor")


@dataclass(frozen=True)
class Trial:
    """Half of a set to train on, and three tests made of the other half."""

    train: np.ndarray
    labels: np.ndarray
    labels_of_one_kind: np.ndarray
    normal: np.ndarray
    faults: dict[str, np.ndarray]

    @classmethod
    def create(cls, x, y, seed):
        rng = np.random.default_rng(seed)
        cluster = KMeans(2, n_init=3, random_state=0).fit_predict(x[y == 1] / x.std(axis=0).clip(1e-9))
        unseen = np.zeros(len(y), bool)
        unseen[y == 1] = cluster == np.bincount(cluster).argmin()
        train, test = train_test_split(np.arange(len(y)), train_size=0.5, stratify=y, random_state=seed)
        low, span = x[train].min(axis=0), np.ptp(x[train], axis=0).clip(1e-9)
        rows = np.rint(HALF_SPAN * (2 * (x - low) / span - 1)).clip(-32768, 32767).astype(np.int16)
        labels, normal = mask_labels(y[train], LABELLED_FRACTION, rng), rows[test[y[test] == 0]]
        faults = (
            rows[test[y[test] == 1]],
            rows[test[unseen[test]]],
            generate_sensor_faults(normal, rows[train], rng),
        )
        one_kind = np.where(unseen[train], UNLABELLED, labels)
        return cls(rows[train], labels, one_kind, normal, dict(zip(TESTS, faults, strict=True)))

    def compute_precision(self, score, test):
        if not len(faults := self.faults[test]):
            return np.nan
        is_fault = np.repeat([0, 1], [len(self.normal), len(faults)])
        return average_precision_score(is_fault, score(np.vstack([self.normal, faults])))


def generate_sensor_faults(normal, train, rng):
    """One row for every twenty normal ones, with a third of its readings anywhere in their range."""
    rows = rng.choice(normal, max(20, len(normal) // 20))
    is_corrupted = rng.permuted(np.tile(np.arange(rows.shape[1]) % 3 == 0, (len(rows), 1)), axis=1)
    uniform = rng.integers(train.min(axis=0), train.max(axis=0), rows.shape, np.int16, endpoint=True)
    return np.where(is_corrupted, uniform, rows)


def fit_isolation_forest(rows, labels, tree_count):
    forest = IsolationForest(n_estimators=tree_count, random_state=0).fit(rows)
    return kernels_peers.convert_to_regressor(forest, np.asarray), -1


def fit_tiws(rows, labels):
    forest, sign = fit_isolation_forest(rows, labels, 100)
    known = labels != UNLABELLED
    scores = sign * np.array([tree.predict(rows[known]) for tree in forest.estimators_])
    order = np.argsort([-average_precision_score(labels[known], score) for score in scores])
    prefixes = [average_precision_score(labels[known], score) for score in scores[order].cumsum(axis=0)]
    forest.estimators_ = [forest.estimators_[tree] for tree in order[: 100 - np.argmax(prefixes[::-1])]]
    return forest, sign


def fit_classifier(rows, labels, tree_count):
    """As a regressor of the label, since emlearn's classifier gives only votes."""
    known = labels != UNLABELLED
    forest = RandomForestRegressor(tree_count, max_features="sqrt", max_leaf_nodes=10, random_state=0)
    return forest.fit(rows[known], MAX_LEAF_VALUE * labels[known]), 1


PEERS = {
    "isolation forest, 10 trees": lambda *data: fit_isolation_forest(*data, 10),
    "isolation forest, 100 trees": lambda *data: fit_isolation_forest(*data, 100),
    "TiWS": fit_tiws,
    "classifier, 7 trees": lambda *data: fit_classifier(*data, 7),
    "classifier, 28 trees": lambda *data: fit_classifier(*data, 28),
}


def scale_to_uint8(rows):
    return np.rint((rows / HALF_SPAN + 1) * 127.5).clip(0, 255)


def compute_precisions(trial, fit):
    """The model for all labels, and its precision in each test. `fit` gives a model and its scorer."""
    model, score = fit(trial.labels)
    both_labels = trial.labels_of_one_kind.max() == 1
    unseen = trial.compute_precision(fit(trial.labels_of_one_kind)[1], "unseen") if both_labels else np.nan
    return model, (trial.compute_precision(score, "known"), unseen, trial.compute_precision(score, "sensor"))


def measure_on_avr(candidate):
    """Flash and the mean cycles of a verdict, on a Mega if an Uno is too small."""
    try:
        flash, _, _, score, verdict = try_measure_candidate(candidate, "avr", None)
    except TooLargeError:
        flash, _, _, score, verdict = try_measure_candidate(candidate, "avr-mega", None)
    return flash, np.fmin(score, verdict)


def evaluate_tinyforest(trial, measures_cost, tree_sizes):
    """Adds the bytes and the splits of the default layout's trees to `tree_sizes`, by flash budget."""
    for flash, layout in CONFIGURATIONS:

        def fit(labels, flash=flash, layout=layout):
            options = {"board": "uno", "input": "int16", "flash": flash, "optimize": layout}
            detector = tinyforest.train(trial.train, labels, **options)
            return detector, detector.raw

        detector, quality = compute_precisions(trial, fit)
        if layout == "size":
            trees = create_layout(detector.integer_model, layout)
            trees = trees.tree_layout if detector.integer_model.distance else trees
            tree_sizes[flash].append((trees.stream_bytes, trees.trees.split_count))
        candidate = create_tinyforest_candidate(
            detector.integer_model, layout, trial.normal[:TIMED_ROW_COUNT]
        )
        cost = measures_cost and measure_on_avr(candidate)
        yield f"tinyforest --flash {flash} --optimize {layout}", quality, cost


def evaluate_peers(trial, measures_cost):
    for name, fit_forest in PEERS.items():
        for c_type, transform in (("int16", np.asarray), ("uint8", scale_to_uint8)):

            def fit(labels, fit_forest=fit_forest, transform=transform):
                forest, sign = fit_forest(transform(trial.train), labels)
                return forest, lambda rows: sign * forest.predict(transform(rows))

            forest, quality = compute_precisions(trial, fit)
            builds = {c_type: kernels_peers.generate_emlearn(adapt_thresholds(forest), f"{c_type}_t")}
            if c_type == "uint8":
                builds[MODIFIED_VARIANT] = kernels_peers.convert_to_integer_sum(builds[c_type])
            for title, peer in builds.items():
                candidate = create_peer_candidate(peer, transform(trial.normal[:TIMED_ROW_COUNT]))
                yield f"emlearn {title}: {name}", quality, measures_cost and measure_on_avr(candidate)


def adapt_thresholds(forest):
    """Round the thresholds up: emlearn tests `<` where scikit-learn tests `<=`."""
    forest = copy.deepcopy(forest)
    for tree in forest.estimators_:
        tree.tree_.threshold[:] = np.floor(tree.tree_.threshold) + 1
    return forest


def load_data_sets(directory, names):
    for path in sorted((directory / "odds").glob("*.npz")):
        x, y = np.load(path)["X"].astype(float), np.load(path)["y"].astype(np.int8)
        if len(y) > MAX_ROW_COUNT:
            x, _, y, _ = train_test_split(x, y, train_size=MAX_ROW_COUNT, stratify=y, random_state=0)
        if path.stem in names or (
            not names and x.shape[1] <= MAX_COLUMN_COUNT and y.sum() >= MIN_FAULT_COUNT
        ):
            yield x, y


def print_ratios(table, peers, column, title):
    """Compare the most precise peer with the cheapest tinyforest models that are at least as precise."""
    best = max(peers, key=lambda name: table[name][column])
    matches = [
        row for name, row in table.items() if "tinyforest" in name and row[column] >= table[best][column]
    ]
    ratios = table[best][-2:] / np.min(matches, axis=0)[-2:] if matches else None
    verdict = "{:.1f}x our flash, {:.1f}x our cycles".format(*ratios) if matches else "we do not match it"
    print(f"On {title}, the best peer is {best}: {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help=f"by default those with up to {MAX_COLUMN_COUNT} columns")
    parser.add_argument("--data", type=Path, default=os.environ.get("TINYFOREST_DATA"))
    parser.add_argument("--seeds", type=int, default=3, help="splits of each set; the first is compiled")
    parser.add_argument("--skip-peers", action="store_true", help="measure tinyforest alone")
    args = parser.parse_args()
    if not args.data:
        parser.error("give --data, or set TINYFOREST_DATA")

    np.seterr(all="warn", under="ignore")  # importing emlearn makes every one an error
    qualities, costs, tree_sizes = defaultdict(list), defaultdict(list), defaultdict(list)
    for x, y in load_data_sets(args.data, args.sets):
        for seed in range(args.seeds):
            trial, measures_cost = Trial.create(x, y, seed), seed == 0
            for name, quality, cost in (
                *evaluate_tinyforest(trial, measures_cost, tree_sizes),
                *(() if args.skip_peers else evaluate_peers(trial, measures_cost)),
            ):
                qualities[name].append(quality)
                costs[name] += [cost] * measures_cost

    table = {}
    print(f"| Detector | {' | '.join(TESTS)} | mean | flash | cycles |\n|{' --- |' * 7}")
    for name in qualities:
        quality, cost = np.nanmean(qualities[name], axis=0), np.nanmean(costs[name], axis=0)
        table[name] = np.array([*quality, quality.mean(), *cost])
        cells = [f"{figure:.3f}" for figure in table[name][:-2]] + [f"{figure:,.0f}" for figure in cost]
        print(f"| {name} | {' | '.join(cells)} |")
    for flash, sizes in tree_sizes.items():
        byte_count, split_count = np.mean(sizes, axis=0)
        print(f"With --flash {flash}: {split_count:.0f} splits, of {byte_count / split_count:.2f} B each")
    if args.skip_peers:
        return
    unmodified = [name for name in table if "emlearn" in name and MODIFIED_VARIANT not in name]
    for peers in (unmodified, [name for name in table if MODIFIED_VARIANT in name]):
        print_ratios(table, peers, len(TESTS), "the mean")
        print_ratios(table, peers, 0, "known faults")


if __name__ == "__main__":
    main()
