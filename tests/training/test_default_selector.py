"""What the default selector detects, and whether its false-alarm rate holds on new rows."""

import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.metrics import average_precision_score

import tinyforest
from tests.support import ROOT, load_odds
from tests.training.scenarios import mask_labels, simulate_log, simulate_normal_rows
from tinyforest.training.time_series import compute_correlation_times, estimate_drift

UNO = {"board": "uno", "flash": 2048}
MOTOR = np.genfromtxt(ROOT / "examples" / "motor.csv", delimiter=",", skip_header=1)
MOTOR_ROWS, MOTOR_TRUTH = MOTOR[:, 1:-1], MOTOR[:, -1].astype(int)


def get_category(detector):
    return detector.model.get_single_category()


def get_notes(detector):
    return " ".join(get_category(detector).metrics.notes)


def simulate_autoregression(rng, shape, correlation):
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=shape), axis=0)


@pytest.mark.parametrize("options", [{}, UNO])
def test_broken_relation_alarms_although_each_column_is_in_range(options):
    detector = tinyforest.train(simulate_normal_rows(0, 2000), **options)
    rows, truth = simulate_log(1)
    assert detector.predict(rows[truth == 1]).mean() > 0.9
    assert not get_category(detector).forest.split_count


def test_gap_between_two_states_alarms():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 3)) + np.repeat([0, 20, 0, 20], 750)[:, None]
    detector = tinyforest.train(rows, **UNO)
    assert detector.predict([[0, 0, 0], [20, 20, 20], [10, 10, 10], [0, 20, 0]]).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("tolerance", [{}, {"volts": 0.2}])
def test_small_fault_within_one_of_two_distant_states_alarms(tolerance):
    def simulate(seed):
        rng = np.random.default_rng(seed)
        rpm = 1500 * rng.integers(1, 3, 2000) + rng.normal(0, 40, 2000)
        return np.column_stack([rpm, rpm / 500 + rng.normal(0, 0.02, 2000), rng.normal(24, 0.05, 2000)])

    detector = tinyforest.train(simulate(0), names=["rpm", "amps", "volts"], tolerance=tolerance, **UNO)
    assert detector.predict(simulate(1) + np.array([0, 0.25, 0])).mean() > 0.95


def test_score_rises_with_distance_far_beyond_the_training_range():
    detector = tinyforest.train(np.random.default_rng(0).normal(size=(2000, 4)), **UNO)
    raw = detector.raw(np.outer([3, 5, 8, 15, 30, 60, 150], [1, 0, 0, 0]))
    assert (np.diff(raw) > 0).all()
    assert raw[-1] < 65535


def test_shift_between_two_recordings_does_not_blind_the_column():
    rng = np.random.default_rng(0)
    detector = tinyforest.train(rng.normal(20, 1, (2070, 1))).update(rng.normal(25, 1, (1930, 1)))
    assert detector.predict([[20], [25], [32], [42]]).tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("options", "has_distance"),
    [({}, True), ({"trees": 20, **UNO}, True), ({"trees": 20}, False), ({"select": "none"}, False)],
)
def test_forest_option_without_budget_or_labels_gives_the_pure_forest(options, has_distance):
    detector = tinyforest.train(simulate_normal_rows(0, 500), **options)
    assert (get_category(detector).distance is not None) == has_distance


def test_budget_too_small_for_the_term_gives_trees_and_a_note():
    detector = tinyforest.train(np.random.default_rng(0).normal(size=(300, 100)), board="uno", flash=1024)
    assert get_category(detector).forest.split_count
    assert "too small for the distance term" in get_notes(detector)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_refusal_names_a_budget_whose_detector_is_of_use(is_labelled):
    rows, truth = simulate_log(0, 1000)
    data = (rows, truth) if is_labelled else (rows[truth == 0],)
    with pytest.raises(tinyforest.TinyforestError) as error:
        tinyforest.train(*data, board="uno", flash=100)
    detector = tinyforest.train(*data, board="uno", flash=int(str(error.value).split()[-1]))
    rows, truth = simulate_log(1)
    assert average_precision_score(truth, detector.raw(rows)) > 0.8


def test_labels_add_trees_that_beat_the_term_alone():
    rows, truth = load_odds("annthyroid")
    train, test = np.array_split(np.random.default_rng(0).permutation(len(rows)), 2)
    labelled = tinyforest.train(rows[train], mask_labels(truth[train]), **UNO)
    healthy = tinyforest.train(rows[train][truth[train] == 0], **UNO)
    precisions = [average_precision_score(truth[test], each.raw(rows[test])) for each in (labelled, healthy)]
    assert get_category(labelled).distance.dimension_count
    assert precisions[0] > precisions[1] + 0.1


def test_contamination_keeps_a_cluster_of_faults_from_getting_a_prototype():
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.vstack([rng.normal(size=(1940, 4)), rng.normal(5, 0.3, (60, 4))]))
    faults = rng.normal(5, 0.3, (200, 4))
    assert tinyforest.train(rows, contamination=0.04, **UNO).predict(faults).mean() > 0.95


@pytest.mark.parametrize("seed", range(2))
def test_unlabelled_faults_do_not_raise_the_threshold_when_some_are_labelled(seed):
    labels = np.full(len(MOTOR_TRUTH), -1)
    labels[np.random.default_rng(seed).choice(np.flatnonzero(MOTOR_TRUTH), 20, replace=False)] = 1
    alarms = tinyforest.train(MOTOR_ROWS, labels, board="uno", seed=seed).predict(MOTOR_ROWS)
    assert alarms[MOTOR_TRUTH == 1].mean() >= 0.9
    assert alarms[MOTOR_TRUTH == 0].mean() < 0.02


def test_faults_labelled_normal_are_counted_in_a_note():
    labels = np.zeros(len(MOTOR_TRUTH), int)
    labels[np.flatnonzero(MOTOR_TRUTH)[::9]] = 1
    assert "labelled normal look like" in get_notes(tinyforest.train(MOTOR_ROWS, labels, board="uno"))


def test_false_alarm_rate_holds_on_shuffled_rows():
    def simulate(seed, row_count):
        rng = np.random.default_rng(seed)
        return rng.gamma(2, size=(row_count, 5)).cumsum(axis=1) + 30 * rng.integers(2, size=(row_count, 1))

    rates = [
        tinyforest.train(simulate(seed, 3000), **UNO).predict(simulate(9, 20_000)).mean() for seed in range(4)
    ]
    assert 0.005 <= np.mean(rates) <= 0.015


def test_slow_column_is_named_and_does_not_alarm_later():
    rates = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        rows = np.column_stack([rng.normal(size=(1500, 3)), rng.normal(size=1500).cumsum()])
        detector = tinyforest.train(rows[:500], names=["a", "b", "c", "slow"], **UNO)
        rates.append(detector.predict(rows[500:]).mean())
        assert detector.predict(rows[500:] + np.array([8, 0, 0, 0])).mean() > 0.95
        assert "range of 'slow'" in get_notes(detector) or "range of slow" in get_notes(detector)
    assert np.mean(rates) < 0.03


def test_correlation_time_matches_the_autoregressive_formula():
    rng = np.random.default_rng(0)
    rows = np.column_stack([simulate_autoregression(rng, 100_000, each) for each in (0, 0.5, 0.9)])
    np.testing.assert_allclose(compute_correlation_times(rows), [1, 3, 19], rtol=0.15)


def test_drift_is_large_for_a_trend_and_small_for_steps_or_noise():
    noise = np.random.default_rng(0).normal(size=(1000, 3))
    drift = estimate_drift(
        noise + np.column_stack([np.arange(1000) / 100, 10 * (np.arange(1000) > 420), np.zeros(1000)])
    )
    assert drift[0] >= 1
    assert drift[1:].max() < 0.05
