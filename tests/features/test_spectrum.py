"""The integer FFT, moments, envelope and high-pass filter, against SciPy and against their range analysis."""

import numpy as np
import pytest
from scipy import signal, stats

import tinyforest
from tests.features.pipelines import compute_physical_features, create_batch, run_pipeline
from tinyforest.data.sample import Extrema
from tinyforest.features.envelope import Envelope
from tinyforest.features.fft import compute_bin_powers, compute_group_twiddles
from tinyforest.features.pipeline import plan_pipeline, rescale_features, rescale_pipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.segments import MAX_NORM, Segments, compute_log2
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.spectrum import SPECTRUM_STATISTICS, Band, Spectrum
from tinyforest.features.stream import FeatureStream

ENVELOPE_BAND = (0.2, 0.3)


def create_spectral_pipeline(rows, segment_length, taper="sine", sums=(), type_name="float", **settings):
    """One signal, with headroom, every statistic, and a band for each 4 bins."""
    ranges = ValidRanges.fit(("x",), Extrema.from_rows(rows), type_name).widen(2)
    last_bins = range(4, (1 << (segment_length - 1).bit_length()) // 2 + 1, 4)
    bands = tuple(Band(f"bin{last_bin}", last_bin - 3, last_bin) for last_bin in last_bins)
    envelopes = (Envelope.design(*ENVELOPE_BAND),)
    spectrum = Spectrum(segment_length, SPECTRUM_STATISTICS, (bands,), envelopes, taper)
    return plan_pipeline(FeatureSettings(**settings), ranges, rows).with_spectrum(spectrum, sums)


def generate_vibration(row_count, seed=0):
    """A tone 30 dB above heavy-tailed noise, on a level of 9.81."""
    noise = np.random.default_rng(seed).standard_t(5, row_count)
    return (9.81 + np.sin(0.83 * np.arange(row_count)) + 0.02 * noise).astype(np.float32)[:, None]


def split_segments(rows, window, segment_length):
    """Windows x segments x samples, each segment less its mean."""
    windows = rows[:, 0].astype(float).reshape(-1, window)[:, window % segment_length :]
    return signal.detrend(windows.reshape(len(windows), -1, segment_length), type="constant")


def generate_extreme_segments(length):
    """Length x segments: full-scale and tiny impulses, steps, tones, chirps and random signs."""
    time, rng = np.arange(length)[:, None], np.random.default_rng(length)
    tones = np.cos(np.pi * time * np.arange(1, length + 1) / length + rng.uniform(0, 7, length))
    shapes = [time == time.T, time >= time.T, tones, np.sign(tones), np.cos(time**2 * rng.random(50))]
    shapes = np.hstack([*shapes, rng.choice([-1, 1], (length, 50))])
    amplitudes = [*(2.0 ** rng.uniform(0, 30, 12)), 1, 15, 16, 16383, 32767, 2**30 - 1]
    return np.hstack([shapes * sign * (each // 1) for each in amplitudes for sign in (1, -1)]).astype(
        np.int32
    )


def test_log2_is_within_four_steps():
    values = np.unique(np.geomspace(1, 2**32 - 1, 20_000).astype(np.int64))
    logarithms = compute_log2(values, np.full(len(values), 3))
    assert abs(logarithms - 256 * (np.log2(values) + 3)).max() < 4
    assert (np.diff(logarithms) >= 0).all()


@pytest.mark.parametrize("length", [8, 16, 128, 256])
def test_fft_magnitudes_are_within_eight_steps_of_numpy(length):
    samples = np.random.default_rng(0).normal(size=(length, 200))
    samples = np.rint(samples * MAX_NORM * 0.99 / np.linalg.norm(samples, axis=0)).astype(np.int32)
    expected = abs(np.fft.rfft(samples, axis=0, norm="ortho"))[1:] * np.sqrt(2)
    np.testing.assert_allclose(np.sqrt(compute_bin_powers(samples)), expected, rtol=0, atol=8)


@pytest.mark.parametrize("length", [8, 9, 100, 128, 255, 256])
def test_extreme_segments_stay_within_the_proved_norms(length):
    segments = Segments(generate_extreme_segments(length), 1)
    assert -32768 <= segments.samples.min() <= segments.samples.max() <= 32767
    norms = np.linalg.norm(segments.normalized, axis=0)
    assert MAX_NORM * 0.8 < norms.max() <= MAX_NORM
    spectrum = Spectrum(length, ("power",), ((),))
    powers = spectrum.compute_powers(segments)
    assert powers.min() > 0 and powers.max() < 2**30 and powers.sum(axis=0).max() < 2**31
    assert abs(np.array(compute_group_twiddles(spectrum.fft_length))).max() < 2**15


@pytest.mark.parametrize(
    ("window", "segment_length", "taper"),
    [(128, 128, "sine"), (100, 100, "hann"), (2048, 256, "hann"), (500, 166, "sine"), (4096, 8, "sine")],
)
def test_band_powers_match_welch(window, segment_length, taper):
    rows = generate_vibration(20 * window)
    pipeline = create_spectral_pipeline(rows, segment_length, taper, window=window)
    features, fft_length = compute_physical_features(pipeline, rows), pipeline.windowing.spectrum.fft_length
    weights = signal.get_window("hann", segment_length) ** (1 if taper == "hann" else 0.5)
    segments = split_segments(rows, window, segment_length).reshape(20, -1)
    _, density = signal.welch(segments, window=weights, noverlap=0, nfft=fft_length)
    density[:, -1] *= 2  # the last bin counts like the others
    expected = 10 * np.log10(density[:, 1:].reshape(20, -1, 4).sum(axis=2) / fft_length)
    actual = np.array([values for name, values in features.items() if ".bin" in name]).T
    depths, errors = features["x.power"][:, None] - expected, abs(actual - expected)
    assert errors[depths < 30].max() < 0.15
    assert errors[depths < 50].max() < 1


@pytest.mark.parametrize(("window", "segment_length"), [(128, 128), (1000, 250)])
def test_moments_and_envelope_match_scipy(window, segment_length):
    rows = np.random.default_rng(0).standard_t(4, (30 * window, 1)).astype(np.float32) * 300 + 20_000
    features = compute_physical_features(create_spectral_pipeline(rows, segment_length, window=window), rows)
    segments, smoothing = split_segments(rows, window, segment_length), 1 / 4
    band = signal.lfilter(*signal.butter(1, ENVELOPE_BAND, "bandpass", fs=1), segments)
    envelopes = signal.lfilter([smoothing], [1, smoothing - 1], abs(band))[..., segment_length // 8 :]
    expected = {
        "x.power": segments.var(axis=(1, 2)),
        "x.kurtosis": stats.kurtosis(segments.reshape(30, -1), axis=1, fisher=False),
        "x.envelope": envelopes.mean(axis=(1, 2)) ** 2,
        "x.impulsiveness": (envelopes.max(axis=(1, 2)) / envelopes.mean(axis=(1, 2))) ** 2,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(features[name], 10 * np.log10(values), atol=0.15, err_msg=name)


@pytest.mark.parametrize("band", [(0, 0), (0, 0.5), (0.5, 0.5), (0.004, 0.02), (0.25, 0.251)])
def test_designed_envelope_cannot_overflow(band):
    assert Envelope.design(*band).compute_output_bound(256) < 2**15


def test_envelope_with_resonant_rounding_error_is_rejected():
    with pytest.raises(ValueError, match="can overflow"):
        Spectrum(256, ("envelope",), ((),), (Envelope(-32766, 16383, 0),))


def test_power_follows_a_signal_100_times_larger_than_training():
    rows = generate_vibration(1280) - np.float32(9.81)
    pipeline = create_spectral_pipeline(rows, 128, window=128)
    normal, large = (compute_physical_features(pipeline, rows * gain) for gain in (1, 100))
    np.testing.assert_allclose(large["x.power"] - normal["x.power"], 40, atol=0.1)


def test_ripple_is_resolved_on_a_level_20000_times_larger():
    time = np.arange(200_000)
    level, ripple = 200 * np.sin(time / 30_000), np.sin(2 * np.pi * 26.5 / 128 * time)
    rows = [(level + amplitude * ripple).astype(np.float32)[:, None] for amplitude in (0.02, 0.1)]
    pipeline = create_spectral_pipeline(rows[0], 100, "hann", window=100)
    for amplitude, readings in zip((0.02, 0.1), rows, strict=True):
        power = compute_physical_features(pipeline, readings)["x.bin28"]
        np.testing.assert_allclose(power, 10 * np.log10(amplitude**2 / 2), atol=0.5)


def test_flat_counts_repeats_but_not_saturated_samples():
    rows = generate_vibration(256)
    stuck, offset = rows.copy(), rows + np.float32(100)
    stuck[140:150] = stuck[140]
    spectral = create_spectral_pipeline(rows, 64, window=128)
    assert compute_physical_features(spectral, stuck)["x.flat"].tolist() == [0, 9]
    summed = spectral.with_spectrum(None, ("p2p", "flat"))
    assert run_pipeline(summed, offset).values.tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("cutoff", [0.001, 0.02, 0.25])
def test_highpass_loses_3_db_at_cutoff_and_40_db_a_decade(cutoff):
    time = np.arange(4096 * 12)[:, None]
    tones = [(50 + np.sin(2 * np.pi * each * time)).astype(np.float32) for each in (cutoff, 0.45)]
    pipeline = create_spectral_pipeline(tones[0], 256, sums=("rms",), window=4096, highpass_cutoff=cutoff)
    slow = (50 + np.sin(2 * np.pi * cutoff / 4 * time)).astype(np.float32)
    levels = [compute_physical_features(pipeline, rows)["x.rms"][1:] for rows in (*tones, slow)]
    gains = 10 * np.log10(2 * np.mean(np.square(levels), axis=1))
    pole = np.tan(np.pi * cutoff) * np.sqrt(np.sqrt(2) - 1)
    stage = signal.butter(1, np.arctan(pole) / np.pi, "highpass", fs=1)
    expected = 40 * np.log10(abs(signal.freqz(*stage, [cutoff, 0.45, cutoff / 4], fs=1)[1]))
    np.testing.assert_allclose(gains, expected, atol=0.2)
    assert gains[0] == pytest.approx(-3, abs=0.2)


def test_filtered_features_do_not_depend_on_batches_and_restart_with_recordings():
    rows = generate_vibration(900)
    rows[[0, 431]] = np.nan
    settings = {"window": 64, "hop": 40, "highpass_cutoff": 0.01, "recording_rows": 300}
    pipeline = create_spectral_pipeline(rows[1:400], 32, **settings)
    whole, stream = run_pipeline(pipeline, rows).values, FeatureStream(pipeline)
    parts = [stream.push(create_batch(part)).values for part in np.split(rows, [1, 1, 30, 300, 333, 899])]
    np.testing.assert_array_equal(np.vstack(parts), whole)
    np.testing.assert_array_equal(run_pipeline(pipeline, rows[600:]).values, whole[12:])
    assert np.isnan(whole[:, 0]).sum() == 3


@pytest.mark.parametrize("type_name", ["float", "int16"])
def test_rescaled_pipeline_keeps_its_spectrum_and_converts_its_features(type_name):
    rows = np.rint(100 * generate_vibration(1280))
    pipeline = create_spectral_pipeline(rows, 64, type_name=type_name, window=128)
    rescaled = rescale_pipeline(pipeline, Extrema.from_rows(20 * rows), 20 * rows)
    assert rescaled.feature_names == pipeline.feature_names
    assert np.isfinite(run_pipeline(rescaled, 20 * rows).values).all()
    converted = rescale_features(run_pipeline(pipeline, rows).values.astype(float), pipeline, rescaled)
    np.testing.assert_allclose(converted[:, :5], run_pipeline(rescaled, rows).values[:, :5], atol=4)


def test_highpass_option_hides_sway_and_needs_a_window_and_a_rate():
    time, rng = np.arange(40_000), np.random.default_rng(0)
    healthy, swaying, rough = (
        (sway * np.sin(time / 400) + np.sin(time) + noise * rng.normal(size=len(time)))[:, None]
        for sway, noise in ((0, 0.1), (8, 0.1), (8, 0.3))
    )
    detector = tinyforest.train(healthy, window=128, rate=1000, highpass=50)
    assert detector.predict(swaying).mean() < 0.05 and detector.predict(rough).mean() > 0.95
    for options, message in (
        ({"rate": 1000}, "give --window"),
        ({"window": 128}, "add --rate"),
        ({"window": 128, "rate": 100}, "1/4 of the sample rate"),
    ):
        with pytest.raises(tinyforest.TinyforestError, match=message):
            tinyforest.train(healthy, highpass=50, **options)
