"""Checks which tools are installed, and says how to install the others."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tinyforest.common.boards import CORES
from tinyforest.common.errors import TinyforestError, format_install_hint
from tinyforest.device.platformio import find_platformio
from tinyforest.device.port import describe_attached_ports, list_attached_ports
from tinyforest.toolchain.compilers import check_host_compiler, find_cross_tool
from tinyforest.toolchain.emulator import import_unicorn, load_simavr


@dataclass(frozen=True)
class Tool:
    name: str
    needed_for: str
    found: bool
    detail: str  # what was found, or how to install it


def check_tools() -> list[Tool]:
    """Return the status of every optional tool."""
    cores = {core.compiler: core for core in CORES.values() if core.compiler}
    return [
        _check_tool("C compiler", "verify; fast scoring", check_host_compiler),
        *(
            _check_tool(compiler, f"linking, emulating {core.family}", partial(find_cross_tool, core.name))
            for compiler, core in cores.items()
        ),
        _check_tool("simavr", "emulating avr", lambda: load_simavr() and "libsimavr"),
        _check_tool("Unicorn", "emulating arm, riscv", lambda: import_unicorn().__version__),
        _check_tool("PlatformIO", "build, flash", lambda: " ".join(find_platformio())),
        _check_tool("serial port", "record; verify on a board", _require_ports),
        _check_tool("fastavro", "import", partial(_require_module, "fastavro", "import")),
        _check_tool("onnx", "export --format onnx", partial(_require_module, "onnx", "onnx")),
        _check_tool("pyspark", "tinyforest.spark", partial(_require_module, "pyspark", "spark")),
    ]


def _check_tool(name: str, needed_for: str, find: Callable[[], object]) -> Tool:
    try:
        return Tool(name, needed_for, True, str(find()))
    except TinyforestError as error:
        return Tool(name, needed_for, False, str(error))


def _require_ports() -> str:
    if not (ports := list_attached_ports()):
        raise TinyforestError(describe_attached_ports())
    return ", ".join(ports)


def _require_module(module: str, extra: str) -> str:
    if not importlib.util.find_spec(module):
        raise TinyforestError(format_install_hint(extra))
    return "installed"
