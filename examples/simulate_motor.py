"""Writes motor.csv and motor_healthy.csv: a simulated pump motor, logged once a second."""

from pathlib import Path

import numpy as np

ROW_COUNT, EPISODE_COUNT, EPISODE_ROWS = 6000, 36, 5
HEALTHY_ROW_COUNT = 3000


def simulate_log(rng: np.random.Generator, episode_count: int = EPISODE_COUNT) -> list[str]:
    load = np.clip(0.6 + 0.2 * np.sin(np.arange(ROW_COUNT) / 37) + rng.normal(0, 0.06, ROW_COUNT), 0.15, 1)
    volts = rng.normal(24, 0.12, ROW_COUNT) - 0.4 * load
    amps = 0.6 + 3.2 * load + rng.normal(0, 0.06, ROW_COUNT)
    rpm = 3050 - 420 * load + rng.normal(0, 14, ROW_COUNT)
    recent_load = np.convolve(np.pad(load, (8, 0), "edge"), np.ones(9) / 9, "valid")
    temperature = 34 + 21 * recent_load + rng.normal(0, 0.7, ROW_COUNT)
    vibration = (0.11 + 0.08 * load) * rng.lognormal(0, 0.12, ROW_COUNT)

    fault = np.zeros(ROW_COUNT, int)
    starts = rng.choice(np.arange(20, ROW_COUNT - 20, 20), episode_count, replace=False)
    for episode, start in enumerate(starts):
        rows, severity = slice(start, start + EPISODE_ROWS), rng.uniform(0.5, 1.2)
        fault[rows] = 1
        if episode % 3 == 0:  # a worn bearing
            vibration[rows] *= 1 + 0.9 * severity
            temperature[rows] += 5 * severity
        elif episode % 3 == 1:  # a jammed impeller
            amps[rows] += 1.4 * severity
            rpm[rows] -= 330 * severity
        else:  # a sagging supply
            volts[rows] -= 1.1 * severity
            rpm[rows] -= 140 * severity

    lines = ["millis,volts,amps,rpm,temperature,vibration,fault"]
    for second, row in enumerate(zip(volts, amps, rpm, temperature, vibration, fault, strict=True)):
        lines.append("{},{:.2f},{:.2f},{:.0f},{:.1f},{:.3f},{}".format(1000 * second, *row))
    return lines


def simulate_healthy_log(rng: np.random.Generator) -> list[str]:
    return [line.rpartition(",")[0] for line in simulate_log(rng, 0)[: 1 + HEALTHY_ROW_COUNT]]


if __name__ == "__main__":
    healthy_lines = simulate_healthy_log(np.random.default_rng(1))
    Path(__file__).with_name("motor_healthy.csv").write_text("\n".join(healthy_lines) + "\n")
    Path(__file__).with_name("motor.csv").write_text("\n".join(simulate_log(np.random.default_rng(0))) + "\n")
