"""Learning a unit's baseline, through the Python API and the command line."""

import json
import zlib

import numpy as np
import pytest

import tinyforest
from tests.learning.units import (
    avoid_fault_band,
    generate_band_faults,
    generate_rows,
    generate_vibration,
    train_labelled_detector,
    train_row_detector,
    train_window_detector,
)
from tests.support import get_cli_error, run_cli, write_csv
from tinyforest import TinyforestError
from tinyforest.common.checksum import append_crc
from tinyforest.distance.profile import get_slot_dtype
from tinyforest.training.learning_settings import THRESHOLD_MARGIN, compute_threshold_factor


@pytest.fixture(scope="module")
def learnt():
    return train_row_detector().learn(generate_rows(200, 1, offset=30))


@pytest.mark.parametrize("noise", [0.5, 1, 4])
def test_unit_outside_the_training_range_detects_after_learning(noise):
    factory, healthy = train_row_detector(), generate_rows(2000, 2, 30, noise)
    detectors = [factory.learn(generate_rows(100, seed, 30, noise)) for seed in (1, 4, 5, 6, 7, 8)]
    detector = detectors[0]
    assert factory.predict(healthy).all()
    assert np.mean([each.predict(healthy) for each in detectors]) < 0.02
    assert detector.predict(healthy + np.array([0, 0.025 * noise, 0, 0])).mean() > 0.95  # within its range
    assert detector.predict(generate_rows(100, 3)).all()


@pytest.mark.parametrize(("option", "low", "high"), [("10%", 0.02, 0.15), ("0.1%", 0, 0.003)])
def test_threshold_follows_the_false_alarm_rate(option, low, high):
    detector = train_row_detector(false_alarms=option).learn(generate_rows(1000, 1, 30))
    assert low <= detector.predict(generate_rows(20_000, 2, 30)).mean() <= high


@pytest.mark.parametrize("degrees", [4, 32])
def test_threshold_factor_matches_simulated_distances(degrees):
    logarithms = np.log(np.random.default_rng(0).chisquare(degrees, 400_000))
    logarithms -= logarithms.mean()
    expected = THRESHOLD_MARGIN * np.quantile(logarithms, 0.99) / abs(logarithms).mean()
    assert compute_threshold_factor(degrees, 0.01) / 16 == pytest.approx(expected, rel=0.04)


def test_score_never_falls_further_out(learnt):
    rows = np.tile(generate_rows(1, 0, 30, 0), (200, 1))
    rows[:, 2] += np.geomspace(15, 1e6, 200)
    raw = learnt.raw(rows)
    assert (np.diff(raw) >= 0).all()
    assert learnt.predict(rows).all()
    assert len(np.unique(raw)) > 30
    assert raw[-1] == 65535


def test_further_states_are_added_until_full_and_start_over_discards_them(learnt):
    detector, offsets = learnt, (30, 10, -10, -30)
    for offset in offsets[1:]:
        assert detector.predict(generate_rows(50, 4, offset)).all()
        detector = detector.learn(generate_rows(100, 5, offset))
    for offset in offsets:
        assert detector.predict(generate_rows(1000, 6, offset)).mean() < 0.03
    assert detector.predict(generate_rows(100, 7, 20)).all()
    with pytest.raises(TinyforestError, match="maximum of 4 states"):
        detector.learn(generate_rows(100, 8))
    assert detector.learn(generate_rows(200, 1, 30), start_over=True).profile == learnt.profile


def test_invalid_rows_are_not_learnt(learnt):
    rows = np.insert(generate_rows(200, 1, 30), [0, 50, 120], np.array([[np.nan], [np.inf], [1e30]]), axis=0)
    assert train_row_detector().learn(rows).profile == learnt.profile


def test_outlier_during_learning_does_not_become_normal():
    rows = generate_rows(100, 1, 30)
    rows[60, 2] += 100
    detector = train_row_detector().learn(rows)
    assert detector.predict(rows[60:61]).all()
    assert detector.predict(generate_rows(500, 2, 30) + np.array([0, 0, 25, 0])).mean() > 0.9


def test_nothing_to_learn_is_reported():
    rows = generate_rows(300, 1)
    with pytest.raises(TinyforestError, match="needs 100 usable rows, got 99"):
        train_row_detector().learn(rows[:99])
    rows[:, 2] = 41
    with pytest.raises(TinyforestError, match="x2 never changed"):
        train_row_detector().learn(rows)
    with pytest.raises(TinyforestError, match="120 were from a stopped machine"):
        train_window_detector().learn(generate_vibration(120, 1, amplitude=12))
    with pytest.raises(TinyforestError, match="120 were invalid"):
        train_window_detector().learn(generate_vibration(120, 1, amplitude=0))
    with pytest.raises(TinyforestError, match="300 were from a stopped machine"):
        train_row_detector(active="x3 > 900").learn(generate_rows(300, 1, -20))


def test_windows_learn_another_speed():
    healthy = generate_vibration(400, 2, frequency=0.23)
    detector = train_window_detector().learn(generate_vibration(100, 1, frequency=0.23))
    assert train_window_detector().predict(healthy).all()
    assert detector.predict(healthy).mean() < 0.03
    assert detector.predict(healthy + generate_vibration(400, 3, frequency=0.4, amplitude=400)).mean() > 0.95


def test_constant_training_column_is_still_watched():
    def add_column(rows, value):
        return np.column_stack([rows, np.full(len(rows), value)])

    factory = tinyforest.train(add_column(generate_rows(500, 0), 3.3), learn_on_device=True)
    detector = factory.learn(add_column(generate_rows(100, 1), 3.2))
    assert detector.predict(add_column(generate_rows(500, 2), 3.2)).mean() < 0.03
    assert detector.predict(add_column(generate_rows(500, 2), 3.1)).all()


def test_tolerance_holds_on_a_quiet_unit():
    detector = train_row_detector(tolerance="x2=6").learn(generate_rows(100, 1, noise=0.1))
    assert not detector.predict(generate_rows(500, 2, noise=0.1) + np.array([0, 0, 6, 0])).any()


def test_trees_score_only_where_they_transfer():
    factory, faults = train_labelled_detector(), generate_band_faults(500, 3)
    similar = factory.learn(avoid_fault_band(generate_rows(200, 2)))
    assert similar.predict(faults).mean() > 0.8
    assert similar.predict(avoid_fault_band(generate_rows(2000, 4))).mean() < 0.04
    shifted = factory.learn(generate_rows(200, 2) + np.array([0, 0, 4, 0]))  # healthy in the faults' band
    assert not shifted.category_model.profile.uses_trees
    assert shifted.predict(generate_rows(2000, 4) + np.array([0, 0, 4, 0])).mean() < 0.03


def test_tracking_follows_ageing_and_still_catches_a_slow_fault(learnt):
    def generate_drifting_rows(seed, count, start, end):
        return generate_rows(count, seed, 30) + np.outer(np.linspace(start, end, count), [0, 0, 3, 0])

    aged, healthy = (
        learnt.track(generate_drifting_rows(2, 1000, 0, 1.4)),
        generate_drifting_rows(3, 4000, 1.4, 1.4),
    )
    assert aged.raw(healthy).mean() < learnt.raw(healthy).mean() - 500
    assert aged.predict(healthy).mean() < 0.02
    worn = aged.track(generate_drifting_rows(4, 6000, 1.4, 8))
    assert worn.predict(generate_drifting_rows(5, 500, 8, 8)).mean() > 0.95
    assert learnt.track(generate_drifting_rows(6, 200, 12, 12)).profile == learnt.profile


def test_profile_bytes_round_trip_and_select_the_newer_slot(learnt):
    factory, rows, data = train_row_detector(), generate_rows(100, 2, 30), learnt.profile
    assert zlib.crc32(data[:-4]).to_bytes(4, "little") == data[-4:]
    assert (factory.with_profile(data).raw(rows) == learnt.raw(rows)).all()
    other = factory.learn(generate_rows(100, 3)).profile
    oldest = append_crc(other[:5] + b"\xff" + other[6:-4])
    for image in (oldest + data, data + oldest, b"\xff" * len(data) + data + b"\xff" * 99):
        assert factory.with_profile(image).profile == data
    assert get_slot_dtype(32).itemsize <= 400


def test_corrupt_or_foreign_profile_is_refused(learnt):
    factory, data, rng = train_row_detector(), learnt.profile, np.random.default_rng(0)
    for index in range(len(data)):
        for corrupt in (data[:index], data[:index] + bytes([data[index] ^ 4]) + data[index + 1 :]):
            with pytest.raises(TinyforestError, match=r"bytes, got|CRC"):
                factory.with_profile(corrupt)
    for _ in range(100):
        with pytest.raises(TinyforestError, match="out of range"):
            factory.with_profile(append_crc(data[:5] + rng.bytes(len(data) - 9)))
    with pytest.raises(TinyforestError, match="hash"):
        train_row_detector(false_alarms="10%").with_profile(data)


def test_unsupported_uses_are_refused(learnt, tmp_path):
    rows = generate_rows(300, 0)
    with pytest.raises(TinyforestError, match="train it with --learn-on-device"):
        tinyforest.train(rows).learn(rows)
    with pytest.raises(TinyforestError, match="drop --select none"):
        tinyforest.train(rows, learn_on_device=True, select="none")
    with pytest.raises(TinyforestError, match=r"(is|give) --flash [3-9]\d{3}"):
        tinyforest.train(rows, learn_on_device=True, board="uno", flash=1500)
    with pytest.raises(TinyforestError, match="drop --loadable"):
        train_row_detector().export(tmp_path / "unit", loadable=True)
    for export in (learnt.export, learnt.export_onnx):
        with pytest.raises(TinyforestError, match="one unit's profile"):
            export(tmp_path / "unit")


@pytest.mark.parametrize(("column", "change"), [(0, 15), (1, -0.15), (2, 30), (3, -200), (2, 1200)])
def test_profile_explains_an_alarm_far_from_the_training_unit(learnt, column, change):
    rows = generate_rows(50, 2, 30)
    rows[:, column] += change
    explanations = train_row_detector().with_profile(learnt.profile).explain(rows)
    assert {explanation.split(";")[0] for explanation in explanations} == {f"x{column}"}
    assert explanations == learnt.explain(rows)


def test_profile_explains_an_alarm_of_the_trees():
    learnt = train_labelled_detector().learn(avoid_fault_band(generate_rows(400, 3)))
    columns = [explanation.split(";")[0] for explanation in learnt.explain(generate_band_faults(100, 4))]
    assert columns.count("x2") > 80


def test_command_line_learns_shows_and_scores(learnt, tmp_path):
    factory, unit, saved = tmp_path / "factory.json", tmp_path / "unit.json", tmp_path / "unit.bin"
    train_row_detector().save(factory)
    log = write_csv(tmp_path / "unit.csv", generate_rows(200, 1, 30))
    run_cli("learn", factory, log, "-o", unit, "--save-profile", saved)
    assert saved.read_bytes() == learnt.profile == tinyforest.load(unit).profile
    summary = json.loads(run_cli("learn", factory, "--profile", saved, "-o", unit, "--json").stdout)
    assert summary["detectors"][0]["profile"]["states"] == 1
    assert sum(summary["detectors"][0]["profile"]["prototype_rows"]) == 200
    run_cli("report", unit, log, "-o", tmp_path / "report.html")
    assert "not a profile" in get_cli_error("learn", factory, log, "-o", unit, "--save-profile", log)
