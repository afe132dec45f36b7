import numpy as np
import pytest

import tinyforest
from tests.export.detectors import train_detector, train_windowed_detector
from tests.support import require_compiler
from tinyforest.codegen.generator import render_library
from tinyforest.codegen.library import LibraryInterface
from tinyforest.export.project import select_self_test_cases
from tinyforest.toolchain.linker import measure_linked_size
from tinyforest.verification.vectors import VectorSet

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "rows", [RNG.lognormal(0, 2, (2000, 6)), RNG.standard_t(2, (1000, 300))], ids=["skewed", "wide"]
)
def test_cases_cover_both_verdicts_without_training_rows(rows):
    integer_model = tinyforest.train(rows, trees=30).integer_model
    vectors = VectorSet.create(integer_model)
    cases = select_self_test_cases(integer_model, vectors)
    assert [case.anomaly for case in cases][:: len(cases) - 1] == [False, True]
    assert not any((rows.astype(np.float32) == case.rows).all(axis=1).any() for case in cases)


def test_debounced_case_pushes_enough_samples_to_alarm():
    vectors = VectorSet.create(integer_model := train_windowed_detector().integer_model)
    normal, *_, invalid = select_self_test_cases(integer_model, vectors)
    assert (normal.anomaly, invalid.anomaly, invalid.push_count) == (False, True, 8 + 4)


@pytest.mark.parametrize("core", ["avr", "cortex-m0"])
def test_uncalled_self_test_adds_no_flash(tmp_path, core):
    require_compiler(core)
    detector = train_detector()
    exported = detector.export(tmp_path / "motor", board=core).folder / "lib/motor/src"
    for file, text in render_library(detector.integer_model, "motor", detector.hash, "size").items():
        (tmp_path / file).write_text(text, encoding="utf-8")
    interface = LibraryInterface.from_model(detector.integer_model, "motor")
    assert measure_linked_size(exported, interface, core) == measure_linked_size(tmp_path, interface, core)
