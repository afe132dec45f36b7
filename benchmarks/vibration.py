"""Detection on raw vibration with healthy training data, beside float FFT bands with k-means."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import tinyforest
from benchmarks.arguments import add_data_option

PEER_BAND_COUNT, PEER_CLUSTER_COUNT = 8, 32
COLUMNS = ("machine", "samples x axes", "recall", "peer", "AUROC on another unit", "peer", "false alarms")

type Scorer = Callable[[np.ndarray], np.ndarray]


def flatten_windows(windows: np.ndarray) -> np.ndarray:
    return windows.reshape(-1, windows.shape[2])


def compute_peer_features(windows: np.ndarray) -> np.ndarray:
    """For `windows` (windows, samples, axes): the logs of band power, variance and kurtosis, and skewness."""
    signals = np.moveaxis(windows - windows.mean(axis=1, keepdims=True, dtype=float), 1, 2)
    powers = abs(np.fft.rfft(signals * np.hanning(signals.shape[2]))[..., 1:]) ** 2
    bands = powers.reshape(*signals.shape[:2], PEER_BAND_COUNT, -1).sum(axis=3)
    scaled = signals / signals.std(axis=2, keepdims=True)
    logs = np.log(np.dstack([bands, signals.var(axis=2), np.mean(scaled**4, axis=2)]))
    return np.dstack([logs, np.mean(scaled**3, axis=2)]).reshape(len(windows), -1)


def fit_peer(windows: np.ndarray) -> Scorer:
    scaler = StandardScaler()
    features = scaler.fit_transform(compute_peer_features(windows))
    clusters = KMeans(min(PEER_CLUSTER_COUNT, len(windows) // 4), random_state=0).fit(features)
    return lambda scored: clusters.transform(scaler.transform(compute_peer_features(scored))).min(axis=1)


def measure_unit(unit: list[np.ndarray], other_unit: list[np.ndarray]) -> list[float]:
    """Each unit is its healthy and its faulty windows. The result has the figures in COLUMNS."""
    (training, later), length = np.array_split(unit[0], 2), unit[0].shape[1]
    detector = tinyforest.train(
        flatten_windows(training),
        window=length,
        recording_rows=length,
        board="bluepill_f103c8",
        flash=4096,
        ram=4096,
    )
    scorers: list[Scorer] = [lambda windows: detector.raw(flatten_windows(windows)), fit_peer(training)]
    is_faulty = np.repeat([False, True], [len(windows) for windows in other_unit])
    return [
        *(np.mean(score(unit[1]) > np.quantile(score(later), 0.99)) for score in scorers),
        *(roc_auc_score(is_faulty, score(np.concatenate(other_unit))) for score in scorers),
        detector.predict(flatten_windows(later)).mean(),
    ]


def print_row(name: str, shape: str, figures: np.ndarray) -> None:
    print(
        "|", " | ".join([name, shape, *(f"{each:.2f}" for each in figures[:-1]), f"{figures[-1]:.1%}"]), "|"
    )


def benchmark_machines(data: Path) -> None:
    print("|", " | ".join(COLUMNS), "|\n" + "| --- " * len(COLUMNS) + "|")
    table = []
    for path in sorted((data / "vibration").glob("*.npz")):
        arrays = np.load(path)
        names = [name for name in arrays.files if name.endswith("_healthy")]
        units = [[arrays[name], arrays[name.replace("_healthy", "_faulty")]] for name in names]
        table.append(
            np.mean([measure_unit(unit, units[index - 1]) for index, unit in enumerate(units)], axis=0)
        )
        print_row(path.stem, "{} x {}".format(*units[0][0].shape[1:]), table[-1])
    print_row("mean", "", np.mean(table, axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    benchmark_machines(parser.parse_args().data)
