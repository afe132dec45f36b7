import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.features.pipelines import compute_physical_features, create_pipeline, run_pipeline
from tinyforest.common.errors import TinyforestError
from tinyforest.data.sample import Extrema
from tinyforest.features.settings import FeatureSettings, parse_steady
from tinyforest.features.window_statistics import MAX_FEATURE, STATISTICS, SignalWindows, compute_max_sample


@pytest.mark.parametrize(("length", "hop"), [(16, 1), (50, 7), (200, 200), (33, 90), (4096, 1000)])
@pytest.mark.parametrize(("offset", "amplitude"), [(0.002, 1e-4), (101325, 40), (-3, 1)])
def test_statistics_match_floating_point_definitions(length, hop, offset, amplitude):
    rng, time = np.random.default_rng(length), np.arange(3 * length + 200)
    signal = (offset + amplitude * (np.sin(time / 9) + rng.normal(0, 0.3, len(time)))).astype(np.float32)
    pipeline = create_pipeline(signal[:, None], window=length, hop=hop)
    actual = compute_physical_features(pipeline, signal[:, None])

    windows = sliding_window_view(signal.astype(float), length)[::hop]
    centered = windows - windows.mean(axis=1, keepdims=True)
    halves = windows[:, : length // 4 * 4].reshape(len(windows), -1, 2, 2).mean(axis=3)
    expected = {
        "x.mean": windows.mean(axis=1),
        "x.rms": windows.std(axis=1),
        "x.min": windows.min(axis=1),
        "x.max": windows.max(axis=1),
        "x.p2p": np.ptp(windows, axis=1),
        "x.band2": np.sqrt((np.diff(halves)[..., 0] ** 2).mean(axis=1)) / 2,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=0.03 * amplitude, err_msg=name)
    slopes = np.polyfit(np.arange(length), centered.T, 1)[0]
    np.testing.assert_allclose(actual["x.slope"] * length, slopes * length, atol=0.03 * amplitude)
    np.testing.assert_allclose(actual["x.crest"], abs(centered).max(axis=1) / windows.std(axis=1), rtol=0.03)


def test_crossings_and_flat_match_known_values():
    rows = np.array([[1, 9, 9, 9, 9, 1, 1, 9, 1, 1, 1, 9]]).T
    pipeline = create_pipeline(rows, window=6, hop=3, window_features=("flat", "crossings"))
    actual = compute_physical_features(pipeline, rows)
    assert actual["x.crossings"].tolist() == [2, 3, 3]
    assert actual["x.flat"].tolist() == [3, 1, 2]


def test_flat_is_longest_run_within_each_window():
    samples = np.random.default_rng(0).choice(2, 600, p=[0.85, 0.15])
    actual = STATISTICS["flat"].compute(SignalWindows(samples, np.arange(591), 10, 0))
    changes = [
        np.flatnonzero(np.diff(each, prepend=2, append=2)) for each in sliding_window_view(samples, 10)
    ]
    assert actual.tolist() == [np.diff(each).max() - 1 for each in changes]


@pytest.mark.parametrize("band", [1, 2, 3, 4])
def test_tone_peaks_in_its_own_band(band):
    rows = np.sin(2 * np.pi * 0.72 / 2**band * np.arange(512))[:, None]
    pipeline = create_pipeline(rows, window=512)
    actual = compute_physical_features(pipeline, rows)
    assert np.argmax([actual[f"x.band{number}"][0] for number in range(1, 5)]) == band - 1


def test_features_and_accumulators_never_overflow():
    for length in [*range(2, 70), 127, 128, 255, 256, 1023, 1024, 2047, 2048, 2049, 4095, 4096]:
        time, max_sample = np.arange(length), compute_max_sample(length)
        waveforms = [time >> octave & 1 for octave in range(13)] + [time >= length // 2, time == 0]
        samples = np.concatenate([*waveforms, *(1 - waveform for waveform in waveforms)])
        assert length // 2 * max_sample**2 < 2**32
        for amplitude in (1, 2, max_sample):
            windows = SignalWindows(samples * amplitude, np.arange(0, len(samples), length), length, 1)
            for statistic in STATISTICS.values():
                if length >= statistic.min_length:
                    assert abs(statistic.compute(windows)).max() <= MAX_FEATURE, (statistic.name, length)


def test_ranges_from_few_windows_accept_held_out_windows():
    violation_rates = []
    for seed in range(20):
        rows = np.rint(np.random.default_rng(seed).normal(500, 3, (32 * 200, 3)))
        pipeline = create_pipeline(rows, window=32)
        features = run_pipeline(pipeline, rows).values
        violation_rates.append(
            pipeline.fit_feature_ranges(Extrema.from_rows(features[:12]))
            .find_violations(features[12:])
            .any(axis=1)
            .mean()
        )
    assert np.mean(violation_rates) < 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hop": 5}, "give --window"),
        ({"window": 1}, "2 or more"),
        ({"window": 8, "hop": 0}, "1 or more"),
        ({"window": 5000}, "limit of 4,096"),
        ({"window": 8, "window_features": ("rsm",)}, "choose from mean"),
        ({"window": 8, "window_features": ("band4",)}, "--window 16"),
        ({"window": 8, "recording_rows": 7}, "no whole window"),
        ({"window": 8, "recording_rows": 2**63}, "past the limit"),
        ({"recording": "run"}, "only to --window"),
        ({"steady": (4, 3)}, "K <= N"),
        ({"steady": (1, 33)}, "32"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(TinyforestError, match=message):
        FeatureSettings(**settings)


def test_feature_count_above_limit_is_rejected():
    with pytest.raises(TinyforestError, match="5,200 features is past the limit"):
        create_pipeline(np.ones((2, 400)), map(str, range(400)), window=16)


def test_parse_steady_accepts_slash_and_of():
    assert parse_steady("3/5") == parse_steady("3 of 5") == (3, 5)
    with pytest.raises(TinyforestError, match="not K/N"):
        parse_steady("3")
