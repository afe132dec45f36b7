import numpy as np
import pyarrow as pa
import pytest

from tests.features.pipelines import create_batch, create_pipeline, run_pipeline
from tinyforest.data.batch import FAULT, NORMAL, UNLABELLED
from tinyforest.features.stream import FeatureStream

ROWS = np.random.default_rng(0).normal(size=(300, 2))


@pytest.mark.parametrize(("window", "hop"), [(None, None), (2, 1), (16, 1), (16, 5), (16, 16), (16, 40)])
def test_output_is_independent_of_batch_boundaries(window, hop, monkeypatch):
    rng, rows = np.random.default_rng(1), ROWS.copy()
    pipeline = create_pipeline(
        rows, window=window, hop=hop, expressions=("r=x/y",), steady=(2, 3), recording="run"
    )
    rows[[40, 41, 170], [0, 1, 1]] = np.nan, 1e6, 0
    recordings = pa.array(np.repeat(["a", "b", "a"], [77, 9, 214]))
    log = create_batch(
        rows, rng.choice([-1, 0, 1], 300, p=[0.02, 0.96, 0.02]), text={"run": recordings}, errors={9: "cut"}
    )

    def run_in_batches(boundaries):
        stream, results = FeatureStream(pipeline), []
        for index in np.split(np.arange(300), boundaries):
            windows = stream.push(log.take(index))
            alarms = stream.debounce(windows.positions % 7 < 4)
            for row, position in enumerate(windows.positions):
                details = windows.labels[row], alarms[row], windows.errors.get(position)
                results.append((position, windows.values[row].tobytes(), *details))
        return results

    expected = run_in_batches([])
    monkeypatch.setattr("tinyforest.features.stream.SAMPLES_PER_CHUNK", 50)
    assert run_in_batches([]) == expected
    assert any(error for *_, error in expected)
    assert run_in_batches(np.arange(300)) == run_in_batches(np.sort(rng.integers(300, size=40))) == expected


def test_windows_restart_with_each_file_and_recording():
    stream = FeatureStream(create_pipeline(ROWS, window=10, hop=5))
    assert stream.push(create_batch(ROWS[:17])).positions.tolist() == [9, 14]
    assert stream.push(create_batch(ROWS[:17], first_position=17, source_index=1)).positions.tolist() == [
        26,
        31,
    ]

    recordings = {"run": pa.array(["a"] * 14 + ["b"] * 9 + ["c"] * 10)}
    windows = run_pipeline(
        create_pipeline(ROWS, window=10, hop=5, recording="run"), ROWS[:33], text=recordings
    )
    assert windows.positions.tolist() == [9, 32]
    assert windows.text["run"].to_pylist() == ["a", "c"]

    windows = run_pipeline(create_pipeline(ROWS, window=10, hop=5, recording_rows=16), ROWS[:32])
    assert windows.positions.tolist() == [9, 14, 25, 30]


@pytest.mark.parametrize(
    ("reading", "reason"), [(np.nan, "y is not a number"), (1e6, "y is 1000000: outside")]
)
def test_invalid_sample_invalidates_only_its_windows(reading, reason):
    pipeline, rows = create_pipeline(ROWS, window=10, hop=1), ROWS.copy()
    rows[50, 1] = reading
    windows, clean = run_pipeline(pipeline, rows), run_pipeline(pipeline, ROWS)
    assert list(windows.errors) == list(range(50, 60))
    assert all(error.startswith(reason) for error in windows.errors.values())
    assert np.isnan(windows.values[41:51]).all()
    assert (windows.values[windows.get_usable_mask()] == np.delete(clean.values, range(41, 51), axis=0)).all()


def test_reader_error_propagates_to_its_windows():
    windows = run_pipeline(create_pipeline(ROWS, window=10), ROWS[:30], errors={12: "line 14 is cut short"})
    assert windows.errors == {19: "line 14 is cut short"}


def test_window_label_is_fault_if_any_row_and_normal_if_all():
    labels = [0, 0, 0, 0, 1, -1, 0, -1, 0, -1, -1, -1]
    windows = run_pipeline(create_pipeline(ROWS, window=3), ROWS[:12], labels=labels)
    assert windows.labels.tolist() == [NORMAL, FAULT, UNLABELLED, UNLABELLED]


def test_debounce_counts_recent_verdicts_of_same_recording():
    stream = FeatureStream(create_pipeline(ROWS, steady=(2, 3), recording_rows=8))
    stream.push(create_batch(ROWS[:10]))
    alarms = stream.debounce(np.array([1, 0, 0, 1, 0, 1, 1, 1, 1, 1], bool))
    assert alarms.tolist() == [0, 0, 0, 0, 0, 1, 1, 1, 0, 1]
