"""Small trained detectors and file helpers, shared by the export, verification and firmware tests."""

import functools

import numpy as np
import pyarrow as pa

import tinyforest

AWKWARD_NAMES = ("abs", "min", "PI", "A0", "int", "2x", "temp (°C)", "a*/b", "a b", "a_b", "slash\\")


def generate_readings(names=("volts", "amps", "temp"), integer=False, seed=0, row_count=2000):
    values = np.random.default_rng(seed).normal(40, 9, (row_count, len(names))).astype(np.float32)
    return pa.table(dict(zip(names, (values.round() if integer else values).T, strict=True)))


@functools.cache
def train_detector(names=("volts", "amps", "temp"), integer=False, seed=0, **options):
    options = {"trees": 4, "samples": 16, "select": "none"} | options
    return tinyforest.train(generate_readings(names, integer), seed=seed, **options)


def train_windowed_detector():
    return train_detector(("x", "y"), True, window=8, hop=4, window_features="mean,rms,max", steady="2/3")


def replace_text(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), encoding="utf-8")


def wrap_function(source_path, signature, body):
    """Inject a fault: replace a public C function with `body`, which can call the real one as `original`."""
    name = signature.partition("(")[0].split()[-1]
    text = source_path.read_text(encoding="utf-8")
    wrapped = f"#define {name} original\n{text}#undef {name}\n{signature} {{ {body} }}\n"
    source_path.write_text(wrapped, encoding="utf-8")
