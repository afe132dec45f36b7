"""Detection and false alarms on slow multivariate logs, trained on healthy rows for an Uno with 4 KB."""

import argparse

import numpy as np
import pandas as pd

import tinyforest
from benchmarks.arguments import add_data_option

BUDGET = {"board": "uno", "flash": "4KB", "ram": "1KB"}
SKAB_TRAINING_ROWS = 400  # as in that benchmark's own protocol
SKAB_NON_SENSORS = ["datetime", "anomaly", "changepoint"]


def measure_tennessee_eastman(path, options):
    """Return the recall at 1% false alarms, and the recall and false-alarm rate of the trained threshold."""
    plant = np.load(path)
    detector = tinyforest.train(plant["train"], **BUDGET, **options)
    healthy = detector.score(plant["healthy"])
    faulty = np.array([detector.score(run)[plant["onset"] :] for run in plant["faulty"]])
    cutoff, threshold = np.quantile(healthy, 0.99), detector.threshold
    return np.mean(faulty > cutoff), np.mean(faulty > threshold), np.mean(healthy > threshold)


def measure_skab(directory, options):
    """Return the F1 score and the false-alarm rate, pooled over the recordings."""
    counts = np.zeros((2, 2))  # truth x verdict
    for path in sorted(directory.glob("*.csv")):
        log = pd.read_csv(path, sep=";")
        rows = log.drop(columns=SKAB_NON_SENSORS).to_numpy(np.float32)
        alarms = tinyforest.train(rows[:SKAB_TRAINING_ROWS], **BUDGET, **options).predict(rows)
        np.add.at(counts, tuple(np.array([log["anomaly"], alarms], int)[:, SKAB_TRAINING_ROWS:]), 1)
    return 2 * counts[1, 1] / (counts[1].sum() + counts[:, 1].sum()), counts[0, 1] / counts[0].sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    data = parser.parse_args().data
    print("| | Tennessee Eastman at 1% | its recall, false alarms | SKAB: F1, false alarms |")
    print("| --- | --- | --- | --- |")
    settings = {"`--select none`": {"select": "none"}, "default": {}, "`--smooth auto`": {"smooth": "auto"}}
    for title, options in settings.items():
        recall, own_recall, own_rate = measure_tennessee_eastman(data / "tep.npz", options)
        f1_score, rate = measure_skab(data / "skab", options)
        print(f"| {title} | {recall:.3f} | {own_recall:.3f}, {own_rate:.1%} | {f1_score:.3f}, {rate:.1%} |")


if __name__ == "__main__":
    main()
