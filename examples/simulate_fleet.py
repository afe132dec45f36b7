"""Writes monday.csv and tuesday.csv here: three simulated pumps, one of which starts to run hot."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

PUMPS = {"north": (2.0, 45), "south": (3.5, 52), "west": (5.0, 38)}  # typical amps and temperature
MINUTES = 1440


def simulate_log(day: datetime, temperature_offsets: dict[str, float]) -> str:
    rng, lines = np.random.default_rng(day.day), ["time,pump,amps,temperature"]
    for minute in range(MINUTES):
        for pump, (amps, temperature) in PUMPS.items():
            load = rng.normal(1, 0.05)
            celsius = temperature * load + temperature_offsets.get(pump, 0) + rng.normal(0, 0.5)
            lines.append(
                f"{day + timedelta(minutes=minute):%Y-%m-%dT%H:%M},{pump},{amps * load:.3f},{celsius:.1f}"
            )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    for name, day, temperature_offsets in (("monday", 1, {}), ("tuesday", 2, {"south": 2.5})):
        with Path(f"{name}.csv").open("x") as log:
            log.write(simulate_log(datetime(2024, 1, day), temperature_offsets))
