"""Turns a sensor log into an anomaly detector for a microcontroller."""

import importlib
from typing import TYPE_CHECKING

from tinyforest.common.errors import TinyforestError
from tinyforest.common.version import __version__

if TYPE_CHECKING:
    from tinyforest.api import from_sklearn, from_spark, load, train
    from tinyforest.detector import Detector

__all__ = ["Detector", "TinyforestError", "__version__", "from_sklearn", "from_spark", "load", "train"]


def __getattr__(name: str) -> object:
    """The API is imported on first use, so that `tinyforest --help` does not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'tinyforest' has no attribute {name!r}")
    return getattr(importlib.import_module("tinyforest.api"), name)
