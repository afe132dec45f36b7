"""Converts the board manifests of installed PlatformIO platforms to the fields of a Board."""

import os
import re
from pathlib import Path

import msgspec

from tinyforest.common.records import require

ESP32_PARTITION_BYTES = 1_310_720  # of an application, in the Arduino core's default partition table
MAX_NEAR_FLASH_BYTES = 1 << 16  # beyond this, an AVR needs ELPM

# Armv8-M cores without an entry in CORES run the code of the nearest one.
_ARM_CORES = {
    **{f"cortex-{name}": f"cortex-{name}" for name in ("m0", "m0plus", "m3", "m4", "m7", "m33")},
    "cortex-m0+": "cortex-m0plus",
    "cortex-m23": "cortex-m0plus",
    "cortex-m55": "cortex-m33",
    "cortex-m85": "cortex-m33",
}
# The first pattern that matches the whole `build.mcu` gives the core.
_MCU_CORES = {
    r"attiny(4|5|9|10|11|12|15|20|28|40|102|104)": None,  # a reduced instruction set
    r"attiny(2|4|8|16|32)[012][24678]": "avr",  # the 0, 1 and 2 series have a multiplier
    r"attiny.*|at90usb(82|162)|atmega(8|16|32)u2": "avr-tiny",
    r"atmega.*|at90(usb|can|pwm).*|avr\d+[de].*": "avr",
    r"esp32(s\d)?|esp8266": "xtensa",
    r"esp32[chp]\d+|gd32vf.*|fe310": "rv32",
}


class _Build(msgspec.Struct):
    mcu: str = ""
    cpu: str = ""
    march: str = ""
    f_cpu: str | int = ""


class _Upload(msgspec.Struct):
    maximum_size: int
    maximum_ram_size: int
    offset_address: str | int = 0


class _Manifest(msgspec.Struct):
    name: str
    build: _Build
    upload: _Upload
    frameworks: list[str] = []


def get_platformio_directory() -> Path:
    """Return PlatformIO's core directory, which holds the platforms and toolchains that it downloaded."""
    return Path(os.environ.get("PLATFORMIO_CORE_DIR") or "~/.platformio").expanduser()


def find_board_manifests() -> dict[str, Path]:
    """Return each installed board's manifest by its id in lower case. The first platform by name wins."""
    paths = sorted(get_platformio_directory().glob("platforms/*/boards/*.json"), reverse=True)
    return {path.stem.lower(): path for path in paths}


def parse_board_manifest(path: Path, content: bytes) -> dict[str, object]:
    """Return the Board fields in `content`, read from `path`. Raise ValueError for an unsupported CPU."""
    manifest = msgspec.json.decode(content, type=_Manifest, strict=False)
    build, upload = manifest.build, manifest.upload
    platform = path.parent.parent.name.partition("@")[0]  # a second version is installed as NAME@VERSION
    core, flash = _find_core(build), upload.maximum_size
    require(core, f"its CPU {build.cpu or build.mcu!r} is not an AVR, a Cortex-M, an RV32IM or an Xtensa")
    if core == "avr" and flash > MAX_NEAR_FLASH_BYTES:
        core = "avr-mega"
    if platform == "espressif32":
        flash = min(flash, ESP32_PARTITION_BYTES)
    elif (bootloader_bytes := int(str(upload.offset_address), 0) & 0xFFFFFF) < flash:  # without the base
        flash -= bootloader_bytes
    clock = re.fullmatch(r"(\d{1,10})U?L?", str(build.f_cpu))
    fields = {
        "name": manifest.name.strip(),
        "core": core,
        "platform": platform if "arduino" in manifest.frameworks else None,  # the sketches need Arduino
        "mcu": build.mcu.lower() or None,
        "mhz": int(clock[1]) / 1e6 if clock else None,
        "flash": flash,
        "ram": upload.maximum_ram_size,
    }
    has_software_serial = core == "avr-tiny" and build.mcu.lower().startswith("attiny")
    return fields | ({"baud": 9600, "led": "none"} if has_software_serial else {})


def _find_core(build: _Build) -> str | None:
    if build.cpu.lower() in _ARM_CORES:
        return _ARM_CORES[build.cpu.lower()]
    if build.march.startswith("rv32im"):
        return "rv32"
    matches = (core for pattern, core in _MCU_CORES.items() if re.fullmatch(pattern, build.mcu.lower()))
    return next(matches, None)
