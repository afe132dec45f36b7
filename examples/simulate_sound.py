"""Writes four WAV files to the working directory: a simulated microphone at 16 kHz, on two pumps.

No real pump was recorded. pump.wav is healthy. In pump_leak.wav, a leak starts to hiss after two seconds,
about 25 dB below the pump's own sound. unit2.wav and unit2_leak.wav are the same for a second pump, which
runs faster and is further from its microphone.
"""

import wave

import numpy as np

SAMPLE_RATE_HZ, LEAK_BAND_HZ = 16_000, (5000, 7000)
UNITS = {"pump": (290, 1.0), "unit2": (310, 0.6)}  # the vane frequency in Hz, and the microphone's gain


def simulate_sound(
    rng: np.random.Generator, vane_hz: float, healthy_seconds: int, leaking_seconds: int
) -> np.ndarray:
    time = np.arange((healthy_seconds + leaking_seconds) * SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ
    frequencies = np.fft.rfftfreq(len(time), 1 / SAMPLE_RATE_HZ)

    def generate_noise(gains: np.ndarray) -> np.ndarray:
        noise = np.fft.irfft(np.fft.rfft(rng.normal(size=len(time))) * gains)
        return noise / noise.std()

    hum = sum(2000 / order * np.sin(2 * np.pi * order * vane_hz * time + order) for order in range(1, 6))
    flow = 600 * generate_noise(1 / np.hypot(frequencies, 300))
    hiss = 100 * generate_noise((frequencies > LEAK_BAND_HZ[0]) & (frequencies < LEAK_BAND_HZ[1]))
    return (hum + flow) * (1 + 0.1 * np.sin(3 * time)) + hiss * (time >= healthy_seconds)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for unit, (vane_hz, gain) in UNITS.items():
        for name, seconds in {f"{unit}.wav": (30, 0), f"{unit}_leak.wav": (2, 2)}.items():
            samples = gain * simulate_sound(rng, vane_hz, *seconds)
            with wave.open(name, "wb") as file:
                file.setparams((1, 2, SAMPLE_RATE_HZ, 0, "NONE", ""))
                file.writeframes(samples.round().astype("<i2").tobytes())
