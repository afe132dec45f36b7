import csv
import io

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import tinyforest
from tests.support import ROOT, get_cli_error, get_public_data_path, run_cli, write_csv
from tinyforest.quantization.integer_model import INVALID_SCORE


def generate_sine(sample_count, period, noise, seed):
    wave = 100 + 50 * np.sin(2 * np.pi * np.arange(sample_count) / period)
    return (wave + np.random.default_rng(seed).normal(0, noise, sample_count))[:, None]


@pytest.mark.parametrize(("period", "noise"), [(100, 0), (37.3, 1)])
@pytest.mark.parametrize(("window", "hop"), [(4, 1), (20, 20), (50, 10), (200, 200)])
def test_sine_stuck_for_20_samples_is_anomaly(window, hop, period, noise):
    detector = tinyforest.train(generate_sine(8000, period, noise, 0), window=window, hop=hop, board="uno")
    signal = generate_sine(2000, period, noise, 1)
    signal[1010:1030] = signal[1010]
    alarms = detector.predict(signal)
    ends = np.arange(window - 1, len(signal), hop)
    overlaps_fault = (ends > 1010) & (ends - window < 1029)
    assert alarms[overlaps_fault].any()
    assert alarms[~overlaps_fault].mean() <= 0.12


@pytest.mark.parametrize(("speed", "min_auroc"), [("low", 0.99), ("high", 0.96)])
@pytest.mark.parametrize(
    ("options", "max_ram"),
    [({"board": "bluepill_f103c8"}, 2560), ({"board": "uno", "window_features": "mean,rms,flat"}, 256)],
    ids=["spectrum", "levels"],
)
def test_4_kb_model_separates_weighted_fan_from_balanced(speed, min_auroc, options, max_ram):
    balanced, weighted = (
        pd.read_csv(get_public_data_path("fan", f"{speed}_{s}.csv.gz")) for s in ("balanced", "weighted")
    )
    half = len(balanced) // 400 * 200
    detector = tinyforest.train(balanced[:half], window=200, hop=200, flash="4KB", **options)
    normal, faulty = detector.score(balanced[half:]), detector.score(weighted)
    assert roc_auc_score(np.repeat([0, 1], [len(normal), len(faulty)]), np.r_[normal, faulty]) >= min_auroc
    cost = detector.model.explicit_budget.estimate_cost(detector.integer_model)
    assert cost.flash <= 4096 and cost.ram <= max_ram


def test_vibration_example_faults_are_detected():
    examples = ROOT / "examples"
    detector = tinyforest.train(
        examples / "vibration.csv", label="fault", window=100, board="uno", flash="4KB"
    )
    by_second = detector.predict(examples / "vibration_faults.csv").reshape(6, 10).sum(axis=1)
    assert by_second[::2].sum() <= 2
    assert by_second[1::2].min() >= 2


def test_interleaved_categories_have_independent_windows():
    signals = {"a": generate_sine(900, 20, 1, 0)[:, 0], "b": 30 * generate_sine(900, 7, 1, 1)[:, 0]}
    log = pd.DataFrame(
        {"device": np.tile(list(signals), 900), "x": np.column_stack([*signals.values()]).ravel()}
    )
    fleet = tinyforest.train(log, category="device", window=16, hop=8, select="none", trees=10)
    raw = fleet.raw(log)
    for index, (device, signal) in enumerate(signals.items()):
        expected = fleet.for_category(device).raw(pd.DataFrame({"x": signal}))
        assert raw[index::2].tolist() == expected.tolist()
    assert raw.max() < INVALID_SCORE


def test_saved_model_gives_same_scores(tmp_path):
    rows = np.random.default_rng(0).normal(10, 1, (2000, 2))
    options = {"window": 16, "hop": 3, "steady": "2/3", "feature": ["r=log(x0)/x1", "s=sin(x0)"]}
    detector = tinyforest.train(rows, names=["x0", "x1"], select="none", trees=10, **options)
    detector.save(tmp_path / "model.json")
    loaded = tinyforest.load(tmp_path / "model.json")
    assert loaded.raw(rows).tolist() == detector.raw(rows).tolist()
    assert loaded.predict(rows).tolist() == detector.predict(rows).tolist()


def test_errors_name_zero_division_and_host_only_function(tmp_path):
    rows = np.random.default_rng(0).uniform([20, 1], [25, 3], (500, 2))
    log, model = write_csv(tmp_path / "log.csv", rows, ["volts", "amps"]), tmp_path / "model.json"
    run_cli(
        "train",
        log,
        "--feature",
        "ohms=volts/amps",
        "--feature",
        "w=exp(amps)",
        "--board",
        "uno",
        "-o",
        model,
    )

    output = run_cli("score", model, "-", input="volts,amps\n22,0\n", status=2).stdout
    (row,) = csv.DictReader(io.StringIO(output))
    assert row["raw"] == "65535" and "ohms is undefined: a division by zero" in row["reason"]

    assert "exp()" in get_cli_error("export", model, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
