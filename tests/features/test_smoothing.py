"""Moving averages: the integer recursion, the stream, and detectors trained with `smooth`."""

import numpy as np
import pytest
from scipy.signal import lfilter

import tinyforest
from tests.support import require_compiler
from tinyforest.data.batch import UNLABELLED, Batch
from tinyforest.data.sample import Extrema
from tinyforest.features.moving_average import NO_RESTART, compute_moving_sums
from tinyforest.features.pipeline import plan_pipeline
from tinyforest.features.ranges import ValidRanges
from tinyforest.features.settings import FeatureSettings
from tinyforest.features.smoothing import compute_neighbor_correlations, parse_smoothing_length
from tinyforest.features.stream import FeatureStream
from tinyforest.model.options import Options
from tinyforest.model.summary import summarize_model

NAMES = ("noise", "pressure", "temperature")


def generate_process_rows(row_count, seed=0):
    """Two columns of white noise, and a slow one with the same deviation of 1."""
    rows = np.random.default_rng(seed).normal(size=(row_count, 3))
    rows[:, 2] = lfilter([np.sqrt(1 - 0.97**2)], [1, -0.97], rows[:, 2])
    return (rows + np.array([0, 1000, 20])).astype(np.float32)


def plan_smoothing(rows, **settings):
    ranges = ValidRanges.fit(NAMES, Extrema.from_rows(rows), "float")
    return plan_pipeline(FeatureSettings(smooth=8, **settings), ranges, rows)


def compute_features(pipeline, rows, boundaries=()):
    stream = FeatureStream(pipeline)
    batches = (
        Batch(rows[indices], np.full(len(indices), UNLABELLED, np.int8), indices)
        for indices in np.split(np.arange(len(rows)), boundaries)
    )
    return np.vstack([stream.push(batch).values for batch in batches])


@pytest.fixture(scope="module")
def detector():
    return tinyforest.train(generate_process_rows(3000), smooth="auto", names=NAMES)


def test_moving_sums_match_hand_worked_values():
    samples = np.array([[100], [100], [-7], [30_000], [0]], np.int16)
    sums = compute_moving_sums(samples, np.full_like(samples, NO_RESTART), np.array([0]), 2)
    # The outlier counts as the average, 31, plus 1024.
    assert sums.ravel().tolist() == [100, 175, 125, 1149, 862]


@pytest.mark.parametrize("shift", [1, 3, 6])
def test_parallel_blocks_equal_the_sequential_recursion(shift):
    rng, time = np.random.default_rng(shift), np.arange(5003)
    # Constant and periodic signals never forget a wrong start; steps exceed the excursion limit.
    columns = [rng.normal(0, 300, len(time)), 0 * time + 5, time % 2 * 64, time // 700 % 2 * 60_000 - 30_000]
    samples = np.column_stack(columns).astype(np.int16)
    restarts = np.where(rng.random(samples.shape) < 0.001, samples, NO_RESTART).astype(np.int16)
    actual = compute_moving_sums(samples, restarts, np.full(4, 77), shift)
    for column in range(4):
        total, expected = 77, []
        for sample, restart in zip(samples[:, column].tolist(), restarts[:, column].tolist(), strict=True):
            total = total if restart == NO_RESTART else restart << shift
            average = total >> shift
            total += sorted([min(average, 0) - 1024, sample, max(average, 0) + 1024])[1] - average
            expected.append(total)
        assert actual[:, column].tolist() == expected


def test_averages_match_scipy_within_two_steps():
    rows = generate_process_rows(2000)
    pipeline = plan_smoothing(rows)
    assert pipeline.feature_names == (*NAMES, "noise.avg", "pressure.avg", "temperature.avg")
    assert pipeline.source_features.tolist() == [0, 1, 2, 0, 1, 2]
    starts = np.append(
        rows[:, :2].mean(axis=0, dtype=float), rows[0, 2]
    )  # only the slow one starts at its reading
    expected = np.hstack([rows, starts + lfilter([1 / 8], [1, -7 / 8], rows - starts, axis=0)])
    scales, offsets = pipeline.smoothing.feature_scales
    assert (abs(compute_features(pipeline, rows) * scales + offsets - expected) <= 2 * scales).all()
    assert (scales[:3] < np.ptp(rows, axis=0) / 400).all()


def test_invalid_rows_leave_the_averages_unchanged():
    rows = generate_process_rows(600)
    pipeline, is_invalid = plan_smoothing(rows), np.arange(600) % 7 == 0
    features = compute_features(pipeline, np.where(is_invalid[:, None], [np.nan, 1e9, 20], rows))
    assert np.isnan(features[is_invalid]).all()
    np.testing.assert_array_equal(features[~is_invalid], compute_features(pipeline, rows[~is_invalid]))


def test_recordings_restart_the_averages_for_any_batch_boundaries():
    rows = generate_process_rows(600)
    pipeline, separate = plan_smoothing(rows, recording_rows=200), plan_smoothing(rows)
    rows[199:203, 0] = np.nan  # the restart waits for a valid row, which is in a later batch
    expected = np.vstack([compute_features(separate, part) for part in np.split(rows, 3)])
    for boundaries in ([], [1, 1, 200, 201, 202, 450], range(1, 600)):
        np.testing.assert_array_equal(compute_features(pipeline, rows, list(boundaries)), expected)


def test_small_lasting_shift_is_detected_and_explained(detector):
    shifted = generate_process_rows(1000, 1) + np.float32([0, 1.5, 0])
    unsmoothed = tinyforest.train(generate_process_rows(3000))
    assert detector.predict(shifted).mean() > 0.8 > 0.3 > unsmoothed.predict(shifted).mean()
    assert detector.predict(generate_process_rows(5000, 2)).mean() < 0.03
    top_features = [text.split(";")[0] for text in detector.explain(shifted) if text]
    assert np.mean([name.startswith("pressure") for name in top_features]) > 0.9


def test_score_is_graded_for_25_spans(detector):
    span = np.ptp(generate_process_rows(3000)[:, 1])
    for sign in (-1, 1):
        scores = [
            detector.raw(np.float32([[0, 1000 + sign * count * span, 20]]))[0] for count in (2, 8, 25.5, 200)
        ]
        assert detector.model.categories[0].threshold < scores[0] < scores[1] < scores[2] < scores[3] == 65535


def test_alarm_ends_soon_after_a_huge_outlier(detector):
    rows = generate_process_rows(4000, 3)
    rows[50::100, 1] += 150
    alarm_rates = detector.predict(rows).reshape(-1, 100).mean(axis=0)
    assert alarm_rates[50] == 1
    assert alarm_rates[59:].mean() < 0.04


def test_slow_signal_does_not_alarm_after_a_restart(detector):
    recordings = np.split(generate_process_rows(6000, 4)[:1200], 100)
    assert np.mean([detector.predict(rows).mean() for rows in recordings]) < 0.03


def test_update_rescales_and_keeps_both_levels_normal(detector):
    offset = np.float32([0, 500, 0])
    updated = detector.update(generate_process_rows(3000, 5) + offset)
    for level in (0, offset):
        assert updated.predict(generate_process_rows(2000, 6) + level)[1000:].mean() < 0.05


def test_saved_model_gives_the_same_scores(detector, tmp_path):
    detector.save(tmp_path / "model.json")
    rows = generate_process_rows(300, 7)
    np.testing.assert_array_equal(tinyforest.load(tmp_path / "model.json").raw(rows), detector.raw(rows))


def test_52_float_columns_fit_an_uno(tmp_path):
    require_compiler("avr")
    rows = np.random.default_rng(0).normal(50, 1, (400, 52))
    detector = tinyforest.train(rows, smooth="auto", board="uno", flash=4096, ram=1024)
    assert len(detector.model.categories[0].integer_model.computed_features) == 104
    export = detector.export(tmp_path / "process")
    assert export.verification
    assert export.linked_flash <= 4096


def test_cross_validation_purges_rows_that_share_an_average():
    assert (7 / 8) ** Options().override({"smooth": "auto"}).selection_settings.overlap < 0.05


@pytest.mark.parametrize(
    ("value", "expected"), [("auto", 8), (" AUTO", 8), (2, 2), ("20", 16), (24, 32), (256, 256)]
)
def test_length_is_the_nearest_power_of_two(value, expected):
    assert parse_smoothing_length(value) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"smooth": value}, "from 2 to 256") for value in (0, 1, -4, 257, "", "8.5", "fast", "9" * 5000)),
        ({"smooth": 8, "window": 16}, "give one of them"),
        ({"smooth": 8, "names": ("a", "a.avg", "b")}, "already a column"),
    ],
    ids=range(10),
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tinyforest.TinyforestError, match=message):
        tinyforest.train(generate_process_rows(100), **options)


def test_onnx_export_is_refused(detector, tmp_path):
    with pytest.raises(tinyforest.TinyforestError, match="--smooth"):
        detector.export_onnx(tmp_path / "model.onnx")


def test_correlation_is_measured_in_a_sparse_sample():
    rows = generate_process_rows(200_000)
    positions = np.flatnonzero(np.random.default_rng(0).random(len(rows)) < 0.03)
    correlations = compute_neighbor_correlations(rows[positions], positions, 2)
    np.testing.assert_allclose(correlations, [0, 0, 0.96], atol=0.15)


def test_summary_suggests_smoothing_only_for_correlated_rows(detector):
    def suggests_smoothing(model):
        return any("--smooth" in note for note in summarize_model(model).detectors[0].notes)

    rows = generate_process_rows(1000)
    assert suggests_smoothing(tinyforest.train(rows).model)
    assert not suggests_smoothing(tinyforest.train(np.random.default_rng(0).permutation(rows)).model)
    assert not suggests_smoothing(detector.model)
