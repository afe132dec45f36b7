"""Models saved by a release must load in every later one. Add fixtures; never regenerate them."""

import json

import pytest

import tinyforest
from tests.support import ROOT, require_compiler, require_program
from tinyforest.model.file import encode_model
from tinyforest.model.schema import UntrainedCategory, format_category

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
LOG = FORMAT_1 / "log.csv"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def load_fixture(name):
    return tinyforest.load(FORMAT_1 / f"{name}.json")


def read_first_member(name):
    return json.loads((FORMAT_1 / f"{name}.json").read_text())["model"]["members"][0]


def assert_matches_release(detector, expected):
    entries = detector.model.trained_categories
    assert {format_category(entry.category): entry.model_hash for entry in entries} == expected["hashes"]
    assert detector.raw(LOG).tolist() == expected["raw"]
    assert "".join(str(int(verdict)) for verdict in detector.predict(LOG)) == expected["anomaly"]


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_preserves_scores_and_hashes_also_after_saving_as_format_2(name, tmp_path):
    detector, path = load_fixture(name), tmp_path / "model.json"
    assert_matches_release(detector, EXPECTED[name])
    detector.save(path)
    assert json.loads(path.read_text())["tinyforest_model_format"] == 2
    reloaded = tinyforest.load(path)
    assert_matches_release(reloaded, EXPECTED[name])
    assert encode_model(reloaded.model) == path.read_bytes()


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_exports_under_saved_budget_and_updates(name, tmp_path):
    require_program("cc", "gcc")
    detector = load_fixture(name)
    if detector.board:
        require_compiler(detector.board.core)  # the budget is checked against the linked size
    single = detector.for_category("a") if detector.categories else detector
    verification = single.export(tmp_path / "out").verification
    assert verification.built_rows > 0
    assert verification.model_hash in EXPECTED[name]["hashes"].values()
    if reservoir := single.category_model.reservoir:
        assert detector.update(LOG).model.categories[0].reservoir.rows_seen > reservoir.rows_seen


def test_format_1_preserves_validation_metrics():
    saved, metrics = read_first_member("greedy")["evidence"], load_fixture("greedy").category_model.metrics
    assert metrics.false_alarm_rate == saved["false_alarms"]
    assert metrics.training_scores.quantiles.tolist() == saved["training"]["quantiles"]
    assert metrics.normal_scores.quantiles.tolist() == saved["normals"]["quantiles"]
    assert metrics.detection.recall == saved["detection"]["caught"]
    assert metrics.detection.curve_recall.tolist() == saved["detection"]["recall"]


def test_format_1_untrained_category_keeps_rows_and_trains_on_update():
    detector = load_fixture("untrained-category")
    entry = detector.model.find_category("b")
    assert isinstance(entry, UntrainedCategory)
    assert entry.reservoir.rows_seen == 3
    with pytest.raises(tinyforest.TinyforestError, match="'b' has no detector: too few"):
        detector.for_category("b")
    assert detector.update(LOG).categories == ["a", "b"]
