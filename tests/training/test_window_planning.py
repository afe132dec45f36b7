"""Which window features training watches, on simulated signals."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinyforest
from tests.codegen.test_pipeline import write_library
from tests.support import get_public_data_path, require_compiler
from tinyforest import TinyforestError
from tinyforest.features.window_request import WindowRequest
from tinyforest.quantization.reference import compute_expected_output
from tinyforest.toolchain.emulator import run_on_emulator

WINDOW, RATE = 128, 1000


def simulate_vibration(seed, window_count=300, gain=1.0, level=1.0, fault_amplitude=0.0):
    """Two tones and noise about `level`, as one column. The fault is a tone at 330 Hz."""
    rng, time = np.random.default_rng(seed), np.arange(window_count * WINDOW) / RATE
    tones = 0.03 * np.sin(2 * np.pi * 47.3 * time) + 0.01 * np.sin(2 * np.pi * 141.9 * time)
    fault = fault_amplitude * np.sin(2 * np.pi * 330 * time)
    return pd.DataFrame({"z": level + gain * (tones + rng.normal(0, 0.004, len(time))) + fault})


def simulate_axes(names):
    return pd.DataFrame({name: simulate_vibration(seed)["z"] for seed, name in enumerate(names)})


def train_detector(data=None, **options):
    return tinyforest.train(simulate_vibration(0) if data is None else data, **{"window": WINDOW} | options)


def get_watched_names(detector):
    names = detector.integer_model.schema.ranges.names
    return [names[feature] for feature in detector.integer_model.distance.used_features]


def get_spectrum(detector):
    return detector.integer_model.schema.pipeline.windowing.spectrum


def get_notes(detector):
    return " ".join(detector.model.categories[0].notes)


@pytest.fixture(scope="module")
def detector():
    return train_detector(rate=RATE)


def test_weak_tone_alarms_and_is_explained_in_hertz(detector):
    faulty = simulate_vibration(1, fault_amplitude=0.008)  # adds 3% to the RMS
    assert detector.predict(simulate_vibration(1)).mean() < 0.04
    assert detector.predict(faulty).mean() > 0.95
    name = detector.explain(faulty[:WINDOW])[0].split(";")[0]
    low, high = map(float, re.findall(r"(\d+)-(\d+)Hz", name)[0])
    assert low < 330 < high


@pytest.mark.parametrize("options", [{}, {"board": "uno"}])
def test_tilt_of_an_oscillating_signal_is_harmless(options):
    detector = train_detector(**options)
    for level in (1.0087, 0.8):
        assert detector.predict(simulate_vibration(1, level=level)).mean() < 0.04
    assert "not the level" in get_notes(detector)


def test_level_is_watched_when_named():
    detector = train_detector(window_features="mean,spectrum,flat")
    assert detector.predict(simulate_vibration(1, level=1.0087)).all()


@pytest.mark.parametrize("drift", [0, 0.01])
def test_level_of_a_slow_signal_is_watched_beside_vibration(drift):
    def simulate_log(seed, level, temperature):
        log, rng = simulate_vibration(seed, level=level), np.random.default_rng([seed, 1])
        cycle = 100 * drift * np.sin(np.arange(len(log)) / 700)
        return log.assign(temperature=temperature + cycle + rng.normal(0, 0.1, len(log)))

    detector = train_detector(simulate_log(0, 1, 40))
    assert detector.predict(simulate_log(1, 1.02, 40)).mean() < 0.04
    assert detector.predict(simulate_log(1, 1, 40.3 + 500 * drift)).all()


@pytest.mark.parametrize("options", [{}, {"board": "uno"}])
def test_ripple_on_a_wandering_level_is_resolved(options):
    def simulate_log(seed, ripple):
        rng, time = np.random.default_rng(seed), np.arange(40_000)
        level = 500 + 200 * np.sin(time / 2500 + seed)
        return (level + ripple * np.sin(0.9 * time) + rng.normal(0, 0.002, len(time)))[:, None]

    detector = train_detector(simulate_log(0, 0.02), window=100, **options)
    assert detector.predict(simulate_log(1, 0.02)).mean() < 0.05
    assert detector.predict(simulate_log(1, 0.1)).mean() >= 0.95


def test_damage_scores_above_another_load(detector):
    healthy, faulty = simulate_vibration(1, gain=1.3), simulate_vibration(1, gain=1.3, fault_amplitude=0.03)
    assert np.quantile(detector.raw(healthy), 0.99) < detector.raw(faulty).min()


def test_louder_vibration_scores_higher_without_becoming_invalid(detector):
    scores = [np.median(detector.raw(simulate_vibration(1, 20, gain))) for gain in (1, 2, 5, 30)]
    assert (np.diff([*scores, 65535]) > 0).all()


@pytest.mark.parametrize("options", [{}, {"board": "uno"}])
def test_allow_quieter_ignores_only_falls(detector, options):
    one_sided = train_detector(allow_quieter=True, **options)
    assert detector.predict(simulate_vibration(1, gain=0.5)).all()
    for gain in (0.8, 0.5, 0.02):
        assert one_sided.predict(simulate_vibration(1, gain=gain)).mean() <= 0.01
    assert one_sided.predict(simulate_vibration(1, gain=1.5)).all()
    assert one_sided.predict(simulate_vibration(1, gain=0.5, fault_amplitude=0.05)).all()
    assert (one_sided.raw(simulate_vibration(1, gain=0)) == 65535).all()


def test_allow_quieter_survives_saving_and_a_rescaling_update(tmp_path):
    train_detector(allow_quieter=True).save(tmp_path / "model.json")
    updated = tinyforest.load(tmp_path / "model.json").update(simulate_vibration(2, level=1.07))
    assert not updated.predict(simulate_vibration(1, gain=0.3, level=0.9)).any()
    assert updated.predict(simulate_vibration(1, gain=1.5)).all()


@pytest.mark.parametrize("options", [{}, {"window_features": "rms,band1"}])
def test_allow_quieter_keeps_the_idle_condition(options):
    detector = train_detector(allow_quieter=True, active="z.rms > 0.005", **options)
    assert (detector.raw(simulate_vibration(1, gain=0.1)) == 0).all()
    assert not detector.predict(simulate_vibration(1, gain=0.5)).any()


@pytest.mark.parametrize("core", ["avr", "cortex-m0"])
@pytest.mark.parametrize("features", ["rms,p2p,flat", "mean,spectrum,power,envelope,flat"])
def test_floors_match_on_emulators(core, features, tmp_path):
    require_compiler(core)
    integer_model = train_detector(allow_quieter=True, window_features=features).integer_model
    readings = pd.concat([simulate_vibration(1, 3, gain) for gain in (0.3, 1, 1.1, 3)]).to_numpy(np.float32)
    actual = run_on_emulator(tmp_path, write_library(integer_model, tmp_path), core, readings).outputs.raw
    np.testing.assert_array_equal(actual, compute_expected_output(integer_model, readings).raw)


@pytest.mark.parametrize(("axes", "window", "count"), [("z", 128, 1), ("xyz", 128, 0), ("xyz", 256, 3)])
def test_several_axes_get_envelopes_only_in_long_windows(axes, window, count):
    names = get_watched_names(train_detector(simulate_axes(axes), window=window, rate=RATE))
    assert sum(bool(re.fullmatch(r".\.envelope[\d.]+-\d+Hz", name)) for name in names) == count


def test_requested_band_is_watched():
    detector = train_detector(rate=RATE, band="320:340", window_features="flat")
    assert get_watched_names(detector) == ["z.band320-340Hz"]
    assert detector.predict(simulate_vibration(1, fault_amplitude=0.008)).mean() > 0.95


def test_smaller_ram_budget_gives_shorter_segments_then_running_sums():
    log = simulate_axes("xyz")
    large, small, tiny = (train_detector(log, board="bluepill_f103c8", ram=ram) for ram in (2048, 1000, 400))
    assert get_spectrum(small).segment_length < get_spectrum(large).segment_length == WINDOW
    assert get_spectrum(tiny) is None
    assert "No spectrum fits" in get_notes(tiny)


def test_suggested_budget_holds_a_spectrum():
    words = get_notes(train_detector(board="uno")).split()
    limits = {name: int(words[words.index(f"--{name}") + 1]) for name in ("flash", "ram")}
    detector = train_detector(board="uno", **limits)
    assert sum(name.endswith("fs") for name in get_watched_names(detector)) == 16


def test_smaller_flash_budget_gives_wider_bands_without_gaps():
    log = simulate_axes("xyz")
    detector = train_detector(log, board="bluepill_f103c8", flash=2700, ram=4096)
    spectrum = get_spectrum(detector)
    assert len(spectrum.bands[0]) < 16
    for name, bands in zip("xyz", spectrum.bands, strict=True):
        assert [index for band in bands for index in range(band.first_bin, band.last_bin + 1)] == list(
            range(1, spectrum.fft_length // 2 + 1)
        )
        assert {f"{name}.{band.name}" for band in bands} <= set(get_watched_names(detector))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"band": "90:130"}, "add --rate"),
        ({"band": "400:600", "rate": RATE}, "above 500 Hz"),
        ({"band": "0:2", "rate": RATE}, "raise --window"),
        ({"band": "130:90"}, "LOW < HIGH"),
        ({"band": "nan:5"}, "LOW < HIGH"),
        ({"band": "130"}, "not LOW:HIGH"),
        ({"band": "1:2", "window": None}, "give --window"),
        ({"allow_quieter": True, "window": None}, "give --window"),
        ({"window_features": "spectrum", "window": 6}, "--window 8"),
        ({"window_features": "spectra"}, "choose from .*spectrum"),
        ({"window_features": "spectrum", "board": "uno", "flash": 1000}, "no useful detector fits"),
    ],
)
def test_impossible_request_is_refused(options, message):
    with pytest.raises(TinyforestError, match=message):
        train_detector(**options)


@given(st.text("0123456789:.-+einfaHz ", max_size=12))
def test_band_parser_returns_an_ordered_range_or_refuses(text):
    try:
        ((low, high),) = WindowRequest(WINDOW, band=(text,)).frequency_ranges
    except TinyforestError:
        return
    assert 0 <= low < high < np.inf


def test_spectrum_detects_a_weak_imbalance_of_a_real_fan():
    """With twice the tolerance on each band's gain, recall falls to 0.71 and AUROC to 0.982."""
    arrays = np.load(get_public_data_path("vibration", "fan.npz"))
    groups = *np.array_split(arrays["high_healthy"], 2), arrays["high_faulty"]
    training, healthy, faulty = (windows.reshape(-1, 3) for windows in groups)
    options = {"recording_rows": WINDOW, "board": "bluepill_f103c8", "flash": 4096, "ram": 4096}
    detectors = (train_detector(training, seed=seed, **options) for seed in range(6))
    scores = [(detector.raw(healthy), detector.raw(faulty)) for detector in detectors]
    assert np.mean([faults > np.quantile(normals, 0.99) for normals, faults in scores]) > 0.75
    assert np.mean([faults[:, None] > normals for normals, faults in scores]) > 0.986
