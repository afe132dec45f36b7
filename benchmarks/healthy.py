"""Detection, flash, RAM and cycles on an AVR after training on healthy rows alone, beside float detectors.

Half of a set's normal rows train. Average precision is that of the other half against the set's real
anomalies, against rows with one column offset by 3 deviations, and against rows with one column taken
from another row. RAM is static data plus stack, without the input array. Cycles are the mean of a
verdict on a normal row. The peers get standardized rows, so their costs leave out the scaling.
"""

import argparse
from pathlib import Path

import emlearn
import numpy as np
from kernels import create_peer_candidate, create_tinyforest_candidate
from kernels_peers import Peer
from measurement import compile_object
from sklearn.cluster import KMeans
from sklearn.covariance import LedoitWolf
from sklearn.metrics import average_precision_score
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import tinyforest
from benchmarks.arguments import add_data_option
from tinyforest.toolchain.driver import TooLargeError
from tinyforest.toolchain.emulator import run_on_emulator
from tinyforest.toolchain.linker import measure_linked_size

MAX_COLUMN_COUNT, NARROW_COLUMN_COUNT, MAX_NORMAL_COUNT = 40, 16, 12_000
NETWORK_SETS = ("http", "smtp")  # traffic logs, not measurements
FLASH_BUDGETS = (1024, 2048)
TIMED_ROW_COUNT, PEER_TIMED_ROW_COUNT = 200, 8  # a peer's time hardly depends on the row
COMPONENT_COUNT, CENTER_COUNT = 3, 32
FAULT_KINDS = ("real", "offset", "swapped")


def split_set(values, labels, rng):
    """Return the training rows, the held-out normal rows, and the rows of each of FAULT_KINDS."""
    all_normal, anomalies = rng.permutation(values[labels == 0]), rng.permutation(values[labels == 1])
    train, normal = np.array_split(all_normal[:MAX_NORMAL_COUNT], 2)
    real = anomalies[: max(20, len(anomalies) * MAX_NORMAL_COUNT // len(all_normal))]
    count = max(40, len(normal) // 20)
    is_changed = np.eye(values.shape[1], dtype=bool)[rng.integers(values.shape[1], size=count)]
    shifts = 3 * train.std(axis=0) * rng.choice([-1, 1], (count, 1))
    shifts = shifts if (train % 1).any() else np.rint(shifts)
    offset = rng.choice(normal, count) + is_changed * shifts
    swapped = np.where(is_changed, rng.choice(normal, count), rng.choice(normal, count))
    return train, normal, (real, offset.astype(np.float32), swapped)


def fit_mixture(rows):
    mixture = GaussianMixture(COMPONENT_COUNT, reg_covar=1e-3, random_state=0).fit(rows)
    call = f"float parts[{COMPONENT_COUNT}], score; peer_score(x, MODEL_N_INPUTS, parts, &score)"
    peer = Peer("float", emlearn.convert(mixture).save(name="peer"), f"{call}; result.mean = -score")
    return lambda x: -mixture.score_samples(x), peer


def fit_mahalanobis(rows):
    """With a shrunk covariance: the robust estimate is singular on sets with discrete columns."""
    covariance = LedoitWolf().fit(rows)
    code = emlearn.distance.generate_code(covariance.location_, covariance.precision_, 0.0, "peer")
    return covariance.mahalanobis, Peer("float", code, "result.mean = peer_predict(x, MODEL_N_INPUTS)")


def fit_kmeans(rows):
    clusters = KMeans(min(CENTER_COUNT, len(rows) // 4), n_init=1, random_state=0).fit(rows)
    centers = ", ".join(map(str, clusters.cluster_centers_.ravel()))
    code = f"#include <avr/pgmspace.h>\nstatic const float centers[] PROGMEM = {{{centers}}};\n"
    code += Path(__file__).with_name("kmeans.c").read_text()
    peer = Peer("float", code, "result.mean = find_nearest_center(x)")
    return lambda x: clusters.transform(x).min(axis=1) ** 2, peer


PEERS = {"emlearn mixture": fit_mixture, "emlearn Mahalanobis": fit_mahalanobis, "float k-means": fit_kmeans}


def measure_costs(candidate, function):
    """Return flash, RAM, the mean cycles of `function`, and the scores. A Mega runs what an Uno cannot."""
    flags = (*candidate.flags, "-I", emlearn.includedir)
    for core in ("avr", "avr-mega"):
        with compile_object(candidate.sources, core, flags) as (directory, objects):
            size = measure_linked_size(directory, candidate.interface, core, flags=objects)
            try:
                run = run_on_emulator(directory, candidate.interface, core, candidate.rows, objects)
            except TooLargeError:
                continue
        return size.flash, size.static_ram + run.stack[function], run.cycles[function].mean(), run.outputs.raw
    return size.flash, size.static_ram, np.nan, None


def evaluate_tinyforest(train, normal, flash):
    detector = tinyforest.train(train, board="uno", flash=flash)
    rows = detector.integer_model.ranges.number_type.cast(normal[:TIMED_ROW_COUNT])
    candidate = create_tinyforest_candidate(detector.integer_model, "size", rows)
    *costs, raw = measure_costs(candidate, "is_anomaly")
    np.testing.assert_array_equal(raw, candidate.raw)
    return detector.raw, costs


def evaluate_peer(train, normal, fit):
    scaler = StandardScaler().fit(train.astype(float))
    score, peer = fit(scaler.transform(train.astype(float)))
    rows = scaler.transform(normal[:PEER_TIMED_ROW_COUNT].astype(float))
    *costs, upper_halves = measure_costs(create_peer_candidate(peer, rows.astype(np.float32)), "score")
    if upper_halves is not None:
        computed = (upper_halves.astype(np.uint32) << 16).view(np.float32)
        np.testing.assert_allclose(computed, score(rows), rtol=0.02, atol=0.05)
    return lambda x: score(scaler.transform(x.astype(float))), costs


def evaluate_set(values, labels):
    """Return, per detector, its precision on each of FAULT_KINDS, its flash, its RAM and its cycles."""
    train, normal, fault_sets = split_set(values, labels, np.random.default_rng(0))
    results = []
    for evaluate, setting in [
        *((evaluate_tinyforest, flash) for flash in FLASH_BUDGETS),
        *((evaluate_peer, fit) for fit in PEERS.values()),
    ]:
        score, costs = evaluate(train, normal, setting)
        precisions = [
            average_precision_score(
                np.repeat([0, 1], [len(normal), len(faults)]), score(np.vstack([normal, faults]))
            )
            for faults in fault_sets
        ]
        results.append([*precisions, *costs])
    return results


def print_row(title, results, kind=0, has_costs=True):
    cells = (
        " / ".join([f"{figures[kind]:.3f}", *(f"{cost:,.0f}" for cost in figures[-3:] if has_costs)])
        for figures in results
    )
    print(f"| {title} | {' | '.join(cells).replace('nan', '-')} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help=f"by default those with up to {MAX_COLUMN_COUNT} columns")
    add_data_option(parser)
    args = parser.parse_args()

    np.seterr(all="warn", under="ignore")  # importing emlearn makes every one an error
    names = [*(f"tinyforest {flash // 1024} KB" for flash in FLASH_BUDGETS), *PEERS]
    print(f"| Set (columns) | {' | '.join(names)} |\n|{' --- |' * (len(names) + 1)}")
    table, column_counts = [], []
    for path in sorted((args.data / "odds").glob("*.npz")):
        values, labels = np.load(path)["X"].astype(np.float32), np.load(path)["y"]
        is_default = values.shape[1] <= MAX_COLUMN_COUNT and path.stem not in NETWORK_SETS
        if path.stem in args.sets or (is_default and not args.sets):
            table.append(evaluate_set(values, labels))
            column_counts.append(values.shape[1])
            print_row(f"{path.stem} ({values.shape[1]})", table[-1])
    narrow = np.array(table)[np.array(column_counts) <= NARROW_COLUMN_COUNT]
    if len(narrow):
        print_row(f"**mean, up to {NARROW_COLUMN_COUNT} columns**", narrow.mean(axis=0))
    for index, kind in enumerate(FAULT_KINDS):
        print_row(f"**mean of all, {kind}**", np.mean(table, axis=0), index, has_costs=False)


if __name__ == "__main__":
    main()
