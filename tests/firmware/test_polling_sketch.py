"""The example that polls its sensors, built by arduino-builder and run on simavr."""

import re

import numpy as np

import tinyforest
from tests.firmware.boards import start_simulated_arduino
from tests.firmware.test_arduino import build_example, install_library
from tinyforest.device.port import open_port

RATE, WINDOW, RESULT_COUNT = 1000, 128, 20
# A 49 Hz vibration that follows the board's clock, as a real one does, plus uniform noise.
VIBRATION_SOURCE = """static int read_vibration() {
  static uint16_t seed;
  seed = seed * 25173u + 13849u;
  return lround(1000 * sin(micros() * (2e-6 * PI * 49))) + (seed >> 10);
}
"""


def test_slow_push_does_not_distort_the_next_window(tmp_path):
    seconds = np.arange(400 * WINDOW) / RATE
    noise = np.random.default_rng(0).integers(64, size=len(seconds))
    rows = (np.round(1000 * np.sin(2 * np.pi * 49 * seconds)) + noise)[:, None]
    detector = tinyforest.train(rows, window=WINDOW, rate=RATE, board="uno", flash="8KB", ram=1000)
    library = install_library(detector, tmp_path / "fan")
    sketch = library / "examples/Detect/Detect.ino"
    text = re.sub(r"(_IN_\w+), -?\d+\)", r"\1, read_vibration())", sketch.read_text(encoding="utf-8"))
    sketch.write_text(text.replace("// YOUR SENSORS", VIBRATION_SOURCE + "//"), encoding="utf-8")
    with (
        start_simulated_arduino(tmp_path, build_example(library, "Detect")) as name,
        open_port(name, 115200) as port,
    ):
        port.timeout = 120
        lines = [port.readline().decode().strip() for _ in range(RESULT_COUNT)]
    assert sum(line.endswith("anomaly:0") for line in lines) >= RESULT_COUNT - 2, lines
