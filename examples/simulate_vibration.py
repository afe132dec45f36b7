"""Writes vibration.csv and vibration_faults.csv: a simulated accelerometer on a motor, at 1 kHz, in mg.

No real motor was measured. The first log is healthy. The second has three faults between healthy segments.
"""

from pathlib import Path

import numpy as np

SAMPLE_RATE_HZ, ROTATION_HZ = 1000, 24.5


def simulate_log(rng: np.random.Generator, condition_by_second: list[str]) -> list[str]:
    condition = np.repeat(condition_by_second, SAMPLE_RATE_HZ)
    time = np.arange(len(condition)) / SAMPLE_RATE_HZ
    angle = 2 * np.pi * np.cumsum(ROTATION_HZ * (1 + 0.01 * np.sin(time))) / SAMPLE_RATE_HZ
    amplitude = np.where(condition == "imbalance", 55, 40)
    x = amplitude * np.cos(angle) + 12 * np.cos(2 * angle) + rng.normal(0, 8, len(time))
    y = amplitude * np.sin(angle) + 9 * np.sin(3 * angle) + rng.normal(0, 8, len(time))
    z = 1000 + 15 * np.sin(angle + 1) + rng.normal(0, 8, len(time))

    impacts = np.diff(np.floor(3.6 * angle / (2 * np.pi)), prepend=0) * (condition == "bearing")
    impulse_response = (
        25 * np.exp(-np.arange(12) / 3) * np.cos(2 * np.pi * 380 * np.arange(12) / SAMPLE_RATE_HZ)
    )
    z += np.convolve(impacts, impulse_response)[: len(time)]

    sticking = (condition == "sticking") & (np.arange(len(time)) % 100 >= 80)
    y = y[np.maximum.accumulate(np.where(sticking, 0, np.arange(len(time))))]

    rows = np.column_stack([x, y, z, condition != "healthy"]).round().astype(int)
    return ["x,y,z,fault", *(",".join(map(str, row)) for row in rows)]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    logs = {
        "vibration.csv": ["healthy"] * 30,
        "vibration_faults.csv": ["healthy", "imbalance", "healthy", "bearing", "healthy", "sticking"],
    }
    for name, condition_by_second in logs.items():
        Path(__file__).with_name(name).write_text("\n".join(simulate_log(rng, condition_by_second)) + "\n")
