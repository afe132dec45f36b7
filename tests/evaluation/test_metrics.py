import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import tinyforest
from tests.support import run_cli, write_csv
from tinyforest.evaluation.metrics import LeakageDetector
from tinyforest.training.sampling import hash_rows


def generate_log(seed, row_count=3000):
    rng = np.random.default_rng(seed)
    labels = (rng.random(row_count) < 0.04).astype(np.int8)
    return rng.normal(size=(row_count, 3)) * (1 + 1.5 * labels[:, None]), labels


@pytest.fixture(scope="module")
def detector():
    return tinyforest.train(generate_log(0)[0], trees=8, select="none")  # few trees, so that scores tie


@pytest.mark.parametrize("row_count", [500, 150_000])
def test_metrics_match_scikit_learn(detector, row_count):
    rows, labels = generate_log(1, row_count)
    rows[::97, 1] = np.nan
    evaluation, scores, alarms = detector.evaluate(rows, labels), detector.score(rows), detector.predict(rows)
    assert evaluation.average_precision == pytest.approx(average_precision_score(labels, scores))
    assert evaluation.auroc == pytest.approx(roc_auc_score(labels, scores))
    assert (evaluation.detection, evaluation.false_alarms) == (
        alarms[labels == 1].mean(),
        alarms[labels == 0].mean(),
    )
    assert (evaluation.rows, evaluation.broken, evaluation.held_out) == (row_count, (scores == 1).sum(), True)


def test_unlabelled_rows_are_excluded_unless_no_row_is_normal(detector):
    rows, labels = generate_log(1)
    partial_labels = np.where(np.arange(len(rows)) < 1000, labels, -1)
    assert (
        detector.evaluate(rows, partial_labels).auroc == detector.evaluate(rows[:1000], labels[:1000]).auroc
    )
    only_faults = detector.evaluate(rows, np.where(labels, 1, -1))
    assert only_faults.auroc == detector.evaluate(rows, labels).auroc
    assert "count as normal" in only_faults.notes[0]


def test_single_class_gives_only_its_own_rate(detector):
    rows, _ = generate_log(1)
    clean, faulty = (detector.evaluate(rows, np.full(len(rows), label)) for label in (0, 1))
    assert clean.false_alarms == faulty.detection == detector.predict(rows).mean()
    assert clean.detection is clean.auroc is faulty.false_alarms is faulty.average_precision is None


def test_unlabelled_log_counts_as_healthy(detector):
    rows = generate_log(1)[0]
    evaluation = detector.evaluate(rows)
    assert evaluation.false_alarms == detector.predict(rows).mean() > 0
    assert evaluation.detection is evaluation.auroc is None and "--label" in evaluation.notes[0]


def test_leaked_training_rows_are_reported(detector):
    rows, labels = (
        np.concatenate([old[:300], new]) for old, new in zip(generate_log(0), generate_log(1), strict=True)
    )
    evaluation = detector.evaluate(rows, labels)
    assert (evaluation.held_out, evaluation.training_rows) == (False, 300)
    assert evaluation.notes[0].startswith("Not held out")
    assert tinyforest.Detector(detector.model.to_shareable()).evaluate(rows, labels).held_out is None


def test_leakage_is_detected_after_training_twice_on_a_log(detector):
    assert detector.update(generate_log(0)[0]).evaluate(*generate_log(0)).held_out is False


@pytest.mark.parametrize("row_count", [1000, 5000])
def test_selection_rows_are_not_held_out(detector, row_count):
    selected = detector.select(*generate_log(2, row_count))
    held_out = [
        selected.evaluate(*each).held_out
        for each in (generate_log(0), generate_log(2, row_count), generate_log(3))
    ]
    assert held_out == [False, False, True]


@pytest.mark.parametrize("deviation", [1, 4, 15, 100])
def test_chance_repeats_are_not_leakage(deviation):
    training, held_out = np.random.default_rng(0).normal(0, deviation, (2, 20_000, 3)).round()
    for rows, is_leaked in ((held_out, False), (held_out[:500], False), (training, True)):
        leakage_detector = LeakageDetector(hash_rows(training))
        leakage_detector.add_hashes(hash_rows(rows))
        assert bool(leakage_detector.leaked_row_count) == is_leaked


def test_each_category_has_its_own_metrics():
    def generate_fleet_log(seed, devices):
        rows, labels = generate_log(seed)
        return pd.DataFrame(rows, columns=list("abc")).assign(
            fault=labels, device=np.resize(devices, len(rows))
        )

    detector = tinyforest.train(
        generate_fleet_log(0, ["p", "q"]), category="device", label="fault", trees=8, select="none"
    )
    frame = generate_fleet_log(1, ["q", "p", "new"])
    evaluation, frame = detector.evaluate(frame), frame.assign(score=detector.score(frame))
    assert [each.category for each in evaluation.categories] == ["p", "q"]
    for each in evaluation.categories:
        category_rows = frame[frame.device == each.category]
        assert each.auroc == pytest.approx(roc_auc_score(category_rows.fault, category_rows.score))
    assert evaluation.rows == 3000 and "no detector count as alarms: 1,000" in evaluation.notes[-1]


def test_evaluate_command_prints_metrics_and_accepts_threshold(detector, tmp_path):
    rows, labels = generate_log(1)
    detector.save(tmp_path / "model.json")
    arguments = [
        "evaluate",
        tmp_path / "model.json",
        write_csv(tmp_path / "log.csv", rows, labels=labels),
    ]
    arguments += ["--label", "fault"]
    metrics = json.loads(run_cli(*arguments, "--json", "--threshold", "0.1").stdout)
    assert metrics["detection"] == metrics["false_alarms"] == 1
    assert f"AUROC {metrics['auroc']:.3f}" in run_cli(*arguments).stdout
