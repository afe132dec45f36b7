import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import tinyforest


def generate_ar1_rows(seed, row_count, autocorrelation=0.0):
    noise = np.random.default_rng(seed).normal(size=(row_count + 500, 5))
    return lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise, axis=0)[500:]


@pytest.mark.parametrize("autocorrelation", [0, 0.95], ids=["independent", "autocorrelated"])
@pytest.mark.parametrize(("training_row_count", "batch_size"), [(4000, 30), (4000, 500), (300, 3000)])
def test_drift_false_positive_rate_is_below_five_percent(autocorrelation, training_row_count, batch_size):
    alarms = []
    for seed in range(10):
        detector = tinyforest.train(generate_ar1_rows(seed, training_row_count, autocorrelation), trees=30)
        for batch_index in range(15):
            alarms.append(
                detector.drift(generate_ar1_rows([seed, batch_index + 1], batch_size, autocorrelation))[
                    0
                ].verdict
                == "moved"
            )
    assert np.mean(alarms) < 0.05


@pytest.mark.parametrize(
    ("shift", "scale", "direction"),
    [(0.6, 1, "up"), (-0.6, 1, "down"), (0, 2.5, "wider"), (0, 0.3, "narrower")],
)
def test_drift_reports_shifted_column_and_direction(shift, scale, direction):
    batch = generate_ar1_rows(1, 600)
    batch[:, 3] = batch[:, 3] * scale + shift
    (result,) = tinyforest.train(generate_ar1_rows(0, 4000)).drift(batch)
    assert (result.verdict, [(m.column, m.direction) for m in result.columns]) == (
        "moved",
        [("x3", direction)],
    )


def test_drift_detects_step_within_batch():
    batch = generate_ar1_rows(1, 1000)
    batch[500:, 0] += 2
    assert tinyforest.train(generate_ar1_rows(0, 4000)).drift(batch)[0].columns[0].column == "x0"


def test_drift_is_measured_per_category():
    def generate_fleet(seed, **shifts):
        frames = [
            pd.DataFrame(generate_ar1_rows([seed, n], 500) + shift).assign(pump=name)
            for n, (name, shift) in enumerate(shifts.items())
        ]
        return pd.concat(frames).rename(columns=str)

    result = tinyforest.train(generate_fleet(0, a=0, b=9), category="pump").drift(
        generate_fleet(1, a=0, b=10, c=0)
    )
    assert [(each.category, each.verdict) for each in result] == [
        ("a", "steady"),
        ("b", "moved"),
        ("c", "unknown"),
    ]
