"""Writes bearing.csv and bearing_test.csv to the working directory: an accelerometer at 12 kHz, in mg.

No real bearing was measured. The first log is healthy. After two seconds, the second has a spall on the outer
race: each ball that passes it rings a resonance of the housing. That adds 2% to the RMS.
"""

import numpy as np

SAMPLE_RATE_HZ, ROTATION_HZ, IMPACTS_PER_ROTATION, RESONANCE_HZ = 12_000, 29.5, 3.585, 3300
HARMONIC_AMPLITUDES = {1: 300, 2: 120, 23: 150}  # imbalance, misalignment and a gear mesh


def simulate_log(rng: np.random.Generator, healthy_seconds: int, damaged_seconds: int) -> np.ndarray:
    time = np.arange((healthy_seconds + damaged_seconds) * SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ
    rotations = np.cumsum(ROTATION_HZ * (1 + 0.005 * np.sin(2 * time))) / SAMPLE_RATE_HZ
    shaft = sum(size * np.sin(2 * np.pi * order * rotations) for order, size in HARMONIC_AMPLITUDES.items())
    is_damaged = time >= healthy_seconds
    impacts = 350 * np.diff(np.floor(IMPACTS_PER_ROTATION * rotations), prepend=0) * is_damaged
    impulse_response = np.exp(-np.arange(48) / 8) * np.sin(2 * np.pi * RESONANCE_HZ * time[:48])
    housing = np.convolve(impacts + rng.normal(0, 25, len(time)), impulse_response)[: len(time)]
    return np.column_stack([1000 + shaft + housing + rng.normal(0, 20, len(time)), is_damaged]).round()


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for name, seconds in {"bearing.csv": (20, 0), "bearing_test.csv": (2, 2)}.items():
        np.savetxt(name, simulate_log(rng, *seconds), "%d", ",", header="z,fault", comments="")
