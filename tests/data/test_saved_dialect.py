"""A saved model reads later files as it read its training log, unless they show another dialect."""

import numpy as np
import pytest

import tinyforest

VALUES = np.random.default_rng(0).integers(2000, 3000, (200, 2))


def train_and_reload(tmp_path, content, **options):
    (tmp_path / "log").write_bytes(content)
    tinyforest.train(tmp_path / "log", trees=5, **options).save(tmp_path / "model.json")
    return tinyforest.load(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("suffix", "options"), [("", {"decimal": "comma"}), (",0", {})], ids=["given", "detected"]
)
def test_saved_decimal_mark_resolves_only_ambiguous_numbers(tmp_path, suffix, options):
    text = "a;b\n" + "".join(f"{a};{b / 1000:.3f}{suffix}\n" for a, b in VALUES)
    detector = train_and_reload(tmp_path, text.encode(), **options)
    expected = detector.raw([[2500, 2400]])
    assert expected != detector.raw([[2500, 2.4]])
    for later in ("2500;2.400\n", "a;b\n2500;2400.0\n", "a,b\n2500.000,2400.000\n"):
        (tmp_path / "later").write_text(later)
        assert detector.raw(tmp_path / "later") == expected
    (tmp_path / "later").write_text("2500;2.400\n")
    assert detector.update(tmp_path / "later").hash == detector.update([[2500, 2400]]).hash


def test_saved_encoding_and_separator_do_not_bind_later_files(tmp_path):
    text = "°C~b\n" + "".join(f"{a}~{b}\n" for a, b in VALUES)
    detector = train_and_reload(tmp_path, text.encode("utf-16"), encoding="utf-16", separator="~")
    (tmp_path / "later").write_text(text.replace("~", ","), encoding="utf-8")
    for name in ("log", "later"):
        assert np.array_equal(detector.raw(tmp_path / name), detector.raw(VALUES))


def test_buffers_train_the_same_model_as_their_samples(tmp_path):
    text = "".join(",".join(map(str, buffer)) + "\n" for buffer in VALUES.reshape(25, 16))
    detector = train_and_reload(tmp_path, text.encode(), buffer_per_line=2)
    assert detector.hash == tinyforest.train(VALUES, window=8, trees=5).hash
    assert np.array_equal(detector.raw(tmp_path / "log"), detector.raw(VALUES))
