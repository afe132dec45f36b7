"""The example that samples in a timer interrupt, built by arduino-builder and run on simavr."""

import re

import numpy as np
import pytest

import tinyforest
from tests.export.detectors import replace_text
from tests.firmware.boards import start_simulated_arduino
from tests.firmware.test_arduino import build_example, install_library
from tinyforest.device.port import open_port

WINDOW, RESULT_COUNT = 128, 12
NOISE_SOURCE = (
    "static uint16_t seed;\nstatic int read_noise() { seed = seed * 25173u + 13849u; return seed >> 8; }\n"
)


def generate_noise(row_count):
    """The rows of three axes that NOISE_SOURCE gives."""
    seeds = [0]
    for _ in range(3 * row_count):
        seeds.append((seeds[-1] * 25173 + 13849) % 65536)
    return (np.array(seeds[1:]) >> 8).reshape(-1, 3)


@pytest.fixture(scope="module")
def detector():
    features = "spectrum,power,flat"
    options = {"window": WINDOW, "window_features": features, "rate": 1000, "flash": "8KB", "ram": 1300}
    return tinyforest.train(generate_noise(150 * WINDOW), board="uno", **options)


def run_sketch(detector, directory, line_count, *replacements):
    """The first `line_count` lines that the sketch prints for NOISE_SOURCE, after the text `replacements`."""
    library = install_library(detector, directory / "fan")
    sketch = library / "examples/Sample/Sample.ino"
    text = re.sub(r"(_IN_\w+), -?\d+\)", r"\1, read_noise())", sketch.read_text(encoding="utf-8"))
    sketch.write_text(text.replace("// YOUR SENSORS", NOISE_SOURCE + "//"), encoding="utf-8")
    for old, new in replacements:
        replace_text(sketch, old, new)
    with (
        start_simulated_arduino(directory, build_example(library, "Sample")) as name,
        open_port(name, 115200) as port,
    ):
        port.timeout = 120
        return [port.readline().decode().strip() for _ in range(line_count)]


def test_uno_scores_three_axes_at_1_khz_without_losing_a_sample(detector, tmp_path):
    rows = generate_noise(RESULT_COUNT * WINDOW)
    expected = [
        f"score:{raw},anomaly:{65535 * int(alarm)}"
        for raw, alarm in zip(detector.raw(rows), detector.predict(rows), strict=True)
    ]
    assert run_sketch(detector, tmp_path, RESULT_COUNT) == expected


def test_slow_main_loop_reports_an_overrun(detector, tmp_path):
    lines = run_sketch(detector, tmp_path, 1, ("void loop() {", "void loop() {\n  delay(300);"))
    assert lines[0].startswith("overrun")
