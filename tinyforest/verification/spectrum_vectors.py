"""Synthetic windows for a pipeline with a spectrum, as fractions of each input's range."""

import numpy as np

from tinyforest.common.arrays import Floats
from tinyforest.features.schema import FeatureSchema
from tinyforest.features.stream import transform_readings

SHAPING_ITERATIONS = 6
AMPLITUDES = (2.0**-22, 2.0**-14, 2.0**-7, 0.5)  # from below one sample step to the whole range


def generate_extreme_spectra(rng: np.random.Generator, length: int, input_count: int) -> Floats:
    """Windows x samples x inputs that reach the extremes of the block exponents and of each FFT stage."""
    time = np.arange(length)
    ramp = 2.0 ** (-30 * time / length)
    noise = rng.choice([-1, 1], length)
    waveforms = [noise, np.cos(np.pi * time**2 / length), np.cos(0.7 * time), time == length // 2]
    scaled = [
        amplitude * waveform
        for waveform, amplitude in zip(waveforms * 2, [*AMPLITUDES, *AMPLITUDES[::-1]], strict=True)
    ]
    windows = 0.5 + np.array([*scaled, ramp * noise / 2, ramp[::-1] * noise / 2, (time < 3) * noise / 2])
    return np.broadcast_to(windows[..., None], (*windows.shape, input_count))


def shape_noise(schema: FeatureSchema, windows: Floats) -> Floats:
    """Filter `windows` (windows x samples x inputs) until each band has its median power in training."""
    pipeline, statistics = schema.pipeline, schema.ranges.statistics
    windowing, ranges = pipeline.windowing, pipeline.input_ranges.narrow()
    if not (windowing and windowing.spectrum and windowing.spectrum.bands[0] and statistics):
        return windows
    spectrum, settings = windowing.spectrum, pipeline.settings.replace(hop=None, active=None)
    pipeline = pipeline.replace(settings=settings, activity=None)
    bins = np.rint(np.fft.rfftfreq(windowing.length) * spectrum.fft_length).clip(1)
    windows = windows.copy()
    for _ in range(SHAPING_ITERATIONS):
        readings = (ranges.low + (ranges.high - ranges.low) * windows.clip(0, 1)).reshape(
            -1, len(ranges.names)
        )
        features = transform_readings(pipeline, readings)
        deficits = np.nan_to_num(statistics.baseline_values[0] - features) * windowing.feature_scales[0]  # dB
        deficits = deficits.reshape(len(windows), len(spectrum.bands), -1)[..., -len(spectrum.bands[0]) :]
        for signal in pipeline.raw_signals:
            weights = np.array(
                [(bins >= band.first_bin) & (bins <= band.last_bin) for band in spectrum.bands[signal]]
            )
            weights[:, 0] = False  # keeps the mean
            gains = 10 ** (deficits[:, signal] @ weights / weights.sum(axis=0).clip(1) / 20)
            windows[..., signal] = np.fft.irfft(np.fft.rfft(windows[..., signal]) * gains, windowing.length)
    return windows
