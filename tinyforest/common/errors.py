"""The one exception that users see."""

import importlib
from types import ModuleType


class TinyforestError(ValueError):
    """Bad input or a missing tool. The message is one line: the cause, then the remedy."""


def format_install_hint(extra: str) -> str:
    """Return the instruction that installs the optional dependency group `extra`."""
    return f'run pip install ".[{extra}]" in the tinyforest checkout'


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an error that says that `purpose` needs it and that `extra` provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TinyforestError(f"{purpose} needs {module}: {format_install_hint(extra)}") from error
