"""One small detector of each kind, which together use every C template."""

import functools
from functools import partial

import numpy as np

from benchmarks.distance_models import build_distance_model
from benchmarks.profile_models import build_learning_model
from benchmarks.spectral_models import build_spectral_model
from tests.export.detectors import train_detector
from tests.support import ROOT
from tinyforest import load
from tinyforest.codegen.generator import render_explain_section, render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.codegen.sampling_queue import render_queue_section
from tinyforest.export.project import SelfTestCase, render_self_test_section


def load_fixture(name, optimize="size"):
    return load(ROOT / f"tests/fixtures/format-1/{name}.json").integer_model, optimize


def train_model(optimize="size", **options):
    return train_detector(**options).integer_model, optimize


FORMULAS = ("a=volts*amps/temp", "b=sqrt(abs(volts))+log(amps)", "c=min(volts,amps)-max(amps,temp)")
SPECTRAL = "power kurtosis envelope impulsiveness flat"

# Each builder returns (integer_model, optimize).
KINDS = {
    "distance": partial(train_model, select="greedy", board="uno", flash=1500),
    "distance-trees": partial(build_distance_model, "int16", trees=3, bounded=1, used_columns=3, seed=1),
    "distance-branches": partial(build_distance_model, "int32", trees=2, optimize="speed", center=1 << 20),
    "loadable": partial(train_model, "loadable", select="greedy", loadable=True, board="uno", flash=4000),
    "learning": partial(train_model, select="greedy", learn_on_device=True, board="uno", flash=8000),
    "learning-trees": partial(
        build_learning_model, partial(build_distance_model, "int16", dimensions=5, trees=3, bounded=1), 4, 2
    ),
    "learning-smoothing": partial(
        train_model, select="greedy", learn_on_device=True, smooth=4, active="volts > 20", steady="2/3"
    ),
    "forest": partial(load_fixture, "standard"),
    "forest-branches": partial(train_model, "speed"),
    "integer-forest": partial(load_fixture, "int16-tiws"),
    "imported": partial(load_fixture, "imported"),
    "extended": partial(load_fixture, "extended"),
    "pairwise": partial(load_fixture, "pairwise"),
    "expressions": partial(train_model, feature=FORMULAS, steady="2/3", trees=12),
    "windows": partial(load_fixture, "every-window-feature"),
    "smoothing": partial(
        train_model, select="greedy", smooth=4, active="volts > 20", board="uno", flash=3000
    ),
    "spectrum": partial(build_spectral_model, SPECTRAL, sums="rms", bands=2, segment=32, highpass=0.05),
    "healthy": partial(build_distance_model, "int16"),
    "debounce": partial(train_model, steady="2/3", trees=3),
}


@functools.cache
def build_kind(kind):
    return KINDS[kind]()


@functools.cache
def render_kind(kind):
    """Return the text of model.h and model.c with every optional function, and their interface."""
    integer_model, optimize = build_kind(kind)
    interface = LibraryInterface.from_model(integer_model, "model")
    case = SelfTestCase(np.ones((1, interface.input_count), interface.number_type.dtype), 1, 1, False)
    sections = [render_queue_section, render_explain_section, partial(render_self_test_section, [case, case])]
    return render_library(integer_model, "model", "0", optimize, sections), interface


def write_kind(kind, directory):
    """Write model.h and model.c into `directory`, and return their interface."""
    sources, interface = render_kind(kind)
    for file_name, text in sources.items():
        (directory / file_name).write_text(text, encoding="utf-8")
    return interface
