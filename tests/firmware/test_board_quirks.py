"""What differs between boards and their cores: the LED, the receive buffer and the names of headers."""

import re

import pytest
import serial

from tests.export.detectors import train_detector
from tests.firmware.boards import run_command, start_simulated_arduino
from tests.firmware.test_arduino import build_example, install_library
from tests.support import require_program
from tinyforest import TinyforestError
from tinyforest.verification import verify

ATTINY_RECEIVE_BUFFER_BYTES = 32
MOCK_ARDUINO_HEADER = """
#include <stdint.h>
#include <stdio.h>
#define F(text) (text)
#define LED_BUILTIN 13
enum { LOW, HIGH, OUTPUT };
static struct {
    void begin(long) {}
    template <class T> void print(T) {}
    template <class T> void println(T) {}
} Serial;
static unsigned long micros() { return 0; }
static void pinMode(int, int) { printf("output "); }
static void digitalWrite(int, int level) { printf("level=%d ", level); }
"""


@pytest.mark.parametrize(
    ("board", "expected"),
    [("uno", "output level=0 level=1 "), ("blackpill_f411ce", "output level=1 level=0 "), ("attiny85", "")],
)
def test_sketch_lights_led_on_anomaly_where_pin_is_free(tmp_path, board, expected):
    require_program("c++", "g++")
    train_detector().export(tmp_path / "motor", board=board)
    (tmp_path / "Arduino.h").write_text(MOCK_ARDUINO_HEADER)
    (tmp_path / "test.cpp").write_text(
        '#include "motor/src/main.cpp"\nint main() { setup(); report(0, false); report(0, true); }\n'
    )
    run_command(
        "c++", "-I.", "-Imotor/lib/motor/src", "test.cpp", "motor/lib/motor/src/motor.c", cwd=tmp_path
    )
    assert run_command(tmp_path / "a.out") == expected


def test_frames_for_attiny_fit_its_receive_buffer(tmp_path, monkeypatch):
    frames, write = [], serial.Serial.write
    monkeypatch.setattr(
        serial.Serial, "write", lambda port, data: (frames.append(data), write(port, data))[1]
    )
    monkeypatch.setattr(verify, "MAX_PORT_BYTES", 400)
    image = build_example(install_library(train_detector(), tmp_path / "motor"), "Harness")
    with start_simulated_arduino(tmp_path, image) as port:
        verify.verify_export(tmp_path / "motor", on=port, board="attiny85", baud=115200)
    assert max(map(len, frames)) < ATTINY_RECEIVE_BUFFER_BYTES  # a ring buffer holds one byte fewer


@pytest.mark.parametrize("name", ["analog", "clock", "uart", "interrupt", "utils", "pwm", "dac", "Sync"])
def test_name_of_core_header_is_refused(tmp_path, name):
    with pytest.raises(TinyforestError, match=f"use --name {name.lower()}_detector"):
        train_detector().export(tmp_path / "motor", name=name)


def test_zephyr_module_does_not_take_reserved_name(tmp_path):
    """Zephyr stops on a module named current, since it sets ZEPHYR_CURRENT_MODULE_DIR itself."""
    train_detector().export(tmp_path / "current")
    name = re.search(r'^name: "(\w+)"', (tmp_path / "current/zephyr/module.yml").read_text(), re.MULTILINE)[1]
    assert name != "current"
