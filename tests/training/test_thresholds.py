import numpy as np
import pytest

from tests.training.scenarios import (
    UNO_BUDGET,
    create_context,
    fit_detector,
    mask_labels,
    predict_alarms,
    score_rows,
    simulate_log,
    simulate_normal_rows,
)
from tinyforest.codegen.budget import Budget
from tinyforest.common.errors import TinyforestError
from tinyforest.data.sample import Sample
from tinyforest.model.metrics import resolve_threshold
from tinyforest.model.options import parse_false_alarms, parse_threshold
from tinyforest.training.cross_validation import split_by_time

SMALL_BUDGET = Budget("avr", flash=1000)
NORMAL_ROWS = simulate_normal_rows(99, 20_000)


@pytest.mark.parametrize(("method", "budget"), [("none", Budget()), ("greedy", SMALL_BUDGET)])
def test_new_normal_rows_alarm_at_the_requested_rate(method, budget):
    contexts = (
        create_context(simulate_normal_rows(seed, 5000), None, budget, seed=seed) for seed in range(4)
    )
    models = (fit_detector(context, method=method)[0] for context in contexts)
    assert 0.007 < np.mean([predict_alarms(model, NORMAL_ROWS) for model in models]) < 0.013


def test_threshold_is_not_biased_by_stored_training_rows():
    rows, test_rows = simulate_normal_rows(0, 1500), NORMAL_ROWS[:3000]
    context = create_context(rows, kind="pairwise", trees=30, store_rows=True)
    model, _ = fit_detector(context, false_alarms=0.05)
    biased_rate = np.mean(score_rows(model, test_rows) > np.quantile(score_rows(model, rows), 0.95))
    assert 0.02 < predict_alarms(model, test_rows).mean() < 0.08 < biased_rate


@pytest.mark.parametrize("row_count", [3000, 12_000], ids=["few labelled normals", "many"])
def test_unlabelled_faults_do_not_raise_the_threshold(row_count):
    (rows, truth), (test_rows, test_truth) = simulate_log(0, row_count, 0.08), simulate_log(1, 10_000)
    model, metrics = fit_detector(create_context(rows, mask_labels(truth), SMALL_BUDGET))
    faults = test_rows[test_truth == 1]
    oracle_recall = np.mean(score_rows(model, faults) > np.quantile(score_rows(model, NORMAL_ROWS), 0.99))
    recall = predict_alarms(model, faults).mean()
    assert recall > oracle_recall - 0.05
    assert predict_alarms(model, NORMAL_ROWS).mean() < 0.025
    assert metrics.detection.recall == pytest.approx(recall, abs=0.1)


def test_labels_biased_toward_faults_do_not_raise_the_false_alarm_rate():
    rates = []
    for seed in range(6):
        rng, rows = np.random.default_rng(seed), simulate_normal_rows(seed, 3000)
        truth = rng.random(len(rows)) < 0.02
        rows[truth, 2] += 2.5  # overlaps the normal distribution
        labels = np.where(rng.random(len(rows)) < np.where(truth, 0.25, 0.012), truth, -1)
        model, _ = fit_detector(create_context(rows, labels, SMALL_BUDGET))
        rates.append(predict_alarms(model, NORMAL_ROWS).mean())
    assert 0.005 < np.mean(rates) < 0.017


def test_20_consecutive_normal_rows_among_faults_suffice():
    rows, truth = simulate_normal_rows(0, 1000), np.arange(1000) >= 20
    rows[truth, 2] += 8
    model, metrics = fit_detector(create_context(rows, truth, SMALL_BUDGET))
    assert predict_alarms(model, rows[truth]).all()
    assert metrics.detection.recall > 0.95


@pytest.mark.parametrize(
    ("truth", "has_note"), [(np.arange(1000) // 20 == 5, True), (np.arange(1000) % 50 == 0, False)]
)
def test_faults_in_one_block_add_an_underestimation_note(truth, has_note):
    _, metrics = fit_detector(create_context(simulate_normal_rows(0, 1000), truth, SMALL_BUDGET))
    assert any("one time block" in note for note in metrics.notes) == has_note


def test_random_labels_give_chance_level_held_out_auroc():
    rows, labels = simulate_normal_rows(0, 400), np.random.default_rng(1).random(400) < 0.2
    model, metrics = fit_detector(create_context(rows, labels, UNO_BUDGET))
    training_auroc = np.mean(score_rows(model, rows[labels])[:, None] > score_rows(model, rows[~labels]))
    assert training_auroc > 0.75
    assert metrics.detection.auroc < 0.6


def test_contamination_changes_the_threshold_but_no_score():
    rows = simulate_log(0, 2000)[0]
    default, contaminated = (
        fit_detector(create_context(rows), contamination=value)[0] for value in (None, 0.1)
    )
    assert np.array_equal(score_rows(default, rows), score_rows(contaminated, rows))
    assert predict_alarms(contaminated, rows).mean() == pytest.approx(0.109, abs=0.015)


def test_worst_block_rate_reveals_drift():
    rows = simulate_normal_rows(0, 6000)
    rows[-500:, 2:4] += 2.5
    _, metrics = fit_detector(create_context(rows))
    assert metrics.false_alarm_rate <= 0.01 < 0.05 < metrics.worst_block_rate


def test_folds_purge_overlapping_windows():
    splits = split_by_time(Sample.from_rows(np.zeros((600, 1))), overlap=3)
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(600))
    assert {np.abs(train[:, None] - test).min() for train, test in splits} == {4}


@pytest.mark.parametrize("method", ["none", "greedy"])
@pytest.mark.parametrize("row_count", [2, 3, 9, 40])
def test_short_log_gives_a_note_and_no_training_alarm(method, row_count):
    rows = simulate_normal_rows(0, row_count)
    model, metrics = fit_detector(create_context(rows, trees=10), compute_curves=True, method=method)
    assert not predict_alarms(model, rows).any()
    assert any("too few" in note for note in metrics.notes)


@pytest.mark.parametrize("method", ["none", "greedy"])
def test_constant_log_accepts_only_its_own_row(method):
    context = create_context(np.full((50, 2), 1.5, np.float32), None, UNO_BUDGET)
    model, _ = fit_detector(context, compute_curves=True, method=method)
    assert predict_alarms(model, np.array([[1.5, 1.5], [1.5, 1.6]])).tolist() == [False, True]


def test_threshold_formats_resolve_to_raw_scores():
    rows = simulate_normal_rows(0, 1500)
    model, metrics = fit_detector(create_context(rows), threshold="95%")
    assert predict_alarms(model, rows).mean() == pytest.approx(0.05, abs=0.002)
    interpolated_rate = metrics.with_threshold(model.threshold).false_alarm_rate
    assert interpolated_rate == pytest.approx(metrics.false_alarm_rate, abs=0.005)
    assert resolve_threshold("100%", model, metrics) == score_rows(model, rows).max()
    assert resolve_threshold("0.6", model, None) == 39_321
    assert resolve_threshold("0.5s", model, None) == int(65_535 * (1 + model.forest.min_score) / 2)
    assert resolve_threshold("1", model, None) == 65_534  # an invalid row still alarms


@pytest.mark.parametrize("text", ["", "high", "1.2", "101%", "-0.5", "nan", "0.5x"])
def test_parse_threshold_rejects_invalid_text(text):
    with pytest.raises(TinyforestError, match="give a score up to 1"):
        parse_threshold(text)


@pytest.mark.parametrize(("text", "expected"), [("1%", 0.01), ("0.002", 0.002), ("2/hour", 2 / 36_000)])
def test_parse_false_alarms_returns_a_fraction(text, expected):
    assert parse_false_alarms(text, verdicts_per_second=10) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "cause"), [("1/hour", "--rate"), ("5", "every row"), ("1/eon", "not a rate")]
)
def test_parse_false_alarms_rejects_invalid_text(text, cause):
    with pytest.raises(TinyforestError, match=cause):
        parse_false_alarms(text)
