"""Clocks and running totals as ids, recordings at gaps and resets, and the sample rate."""

import wave
from datetime import datetime, timedelta

import numpy as np
import pytest

import tinyforest
from tests.data.support import read_table
from tests.support import get_cli_error, parse_csv, run_cli
from tinyforest import TinyforestError
from tinyforest.data import arrow, text_stream
from tinyforest.data.options import ReadOptions
from tinyforest.data.table import open_table
from tinyforest.data.timestamps import parse_times

RNG = np.random.default_rng(7)
COUNT = np.arange(400)
START = datetime(2023, 12, 31, 23, 57, 10)  # 400 rows at 1 Hz cross a year's end
SPELLINGS = {
    "Year,Month,Day,Hour,Minute,Second": "%Y,%m,%d,%H,%M,%S",
    "dd,mm,yy,hh,min,ss": "%d,%m,%y,%H,%M,%S",
    "c0,c1,c2,c3,c4,c5": "%Y,%m,%d,%H,%M,%S",
    "h,m,s": "%H,%M,%S",
    "hhmmss": "%H%M%S",
    "gps": "%H%M%S.00",
    "date,time": "%d%m%y,%H%M%S",
    "logged": "%Y%m%d%H%M%S",
    "name": "%Y%m%d_%H%M%S",
    "iso": "%Y-%m-%dT%H:%M:%S.000+02:00",
    "Datum,Zeit": "%d.%m.%Y,%H:%M:%S",
    "when": "%m/%d/%Y %I:%M:%S %p",
    "ctime": "%a %b %d %H:%M:%S %Y",
    "at": "%H:%M:%S",
}


def write_log(path, header, cells, lines_before=None):
    """Write the clock `cells` beside a noisy reading. `lines_before` maps a row index to an extra line."""
    noise, extra = np.random.default_rng(0).normal(size=len(cells)), lines_before or {}
    rows = (
        (f"{extra[index]}\n" if index in extra else "") + f"{cell},{value:.3f}\n"
        for index, (cell, value) in enumerate(zip(cells, noise, strict=True))
    )
    path.write_text(f"{header},x\n{''.join(rows)}")
    return path


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log.csv"


def find_starts(path, **options):
    """Return the indices of the rows that start a further recording, and the measured rate."""
    with open_table(path, ReadOptions(is_stateful=True, **options)) as table:
        numbers = np.concatenate([batch.recording_numbers for batch in table.iter_batches()])
    return (np.flatnonzero(np.diff(numbers)) + 1).tolist(), table.options.timing.rate


@pytest.mark.parametrize("header", SPELLINGS)
def test_clock_spelling_gives_ids_rate_and_gap(log_path, header):
    times = [START + timedelta(seconds=int(row + 1000 * (row >= 333))) for row in COUNT]
    write_log(log_path, header, [time.strftime(SPELLINGS[header]) for time in times])
    table = read_table(log_path)
    assert (table.columns, table.ids) == (("x",), tuple(header.split(",")))
    assert all(f"Column {name} " in table.notes for name in table.ids)
    assert find_starts(log_path) == ([333], 1)


@pytest.mark.parametrize(
    ("spelling", "seconds"), [("%H%M", 300), ("%Y%m%d%H%M", 300), ("%Y%m%d", 86_400), ("%d/%m/%y %H:%M", 900)]
)
def test_clock_without_seconds_gives_its_rate(log_path, spelling, seconds):
    cells = [(START + timedelta(seconds=seconds * row)).strftime(spelling) for row in range(400)]
    assert find_starts(write_log(log_path, "logged", cells)) == ([], 1 / seconds)


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("millis", (64_000 + 10 * COUNT) % 2**16, ([], 100)),
        ("micros", (2**32 - 99_000 + 500 * COUNT) % 2**32, ([], 2000)),
        ("millis", 10 * (COUNT % 130), ([130, 260, 390], 100)),
        ("millis", np.floor(2.5 * COUNT).astype(int), ([], 400)),
        ("millis", 10 * np.delete(COUNT, [50, 90, 91, 200]), ([], 100)),
        ("t_ms", 20 * COUNT + RNG.integers(-9, 10, 400), ([], pytest.approx(50, rel=0.01))),
        ("ts", 1_700_000_000 + COUNT // 50 + 60 * (COUNT >= 250), ([250], pytest.approx(50, rel=0.25))),
        ("timestamp", 1_700_000_000_000 + 40 * COUNT, ([], 25)),
        ("time_ms", 160 * (COUNT // 16) + COUNT % 16 // 8, ([], pytest.approx(100, rel=0.05))),
        ("time", 3 * COUNT + 500 * (COUNT >= 77), ([77], None)),
        ("seq", COUNT % 256, ([], None)),
        ("sample", COUNT % 100, ([100, 200, 300], None)),
    ],
)
def test_numeric_clock_breaks_only_at_gaps_and_resets(log_path, header, cells, expected):
    assert find_starts(write_log(log_path, header, cells)) == expected


@pytest.mark.parametrize(
    ("name", "cells", "is_id"),
    [
        ("odometer", 5000 + COUNT // 37, True),
        ("energy_kwh", np.cumsum(RNG.random(400) < 0.2) / 10, True),
        ("zaehler", np.cumsum(RNG.poisson(3, 400)), True),
        ("weekday", COUNT // 24 % 7, True),
        ("oven", np.round(200 - 180 * np.exp(-COUNT / 150), 1), False),
        ("bearing", np.round(30 + COUNT / 100), False),
        ("tank", np.round(COUNT / 50 + RNG.normal(0, 0.02, 400), 2), False),
        ("total_power", RNG.normal(900, 20, 400), False),
        ("min", RNG.integers(10, 20, 400), False),
    ],
)
def test_running_total_is_id_and_rising_sensor_is_reading(log_path, name, cells, is_id):
    write_log(log_path, name, cells)
    assert read_table(log_path).ids == (name,) * is_id
    assert read_table(log_path, ReadOptions(keep=(name,))).columns == (name, "x")


@pytest.mark.parametrize(
    ("lines_before", "expected"),
    [
        (dict.fromkeys([130, 260, 390], ""), [130, 260, 390]),
        (dict.fromkeys([100, 150, 200, 300], ""), [100, 200, 300]),
        (dict.fromkeys([40, 160, 280], "# capture"), [40, 160, 280]),
        ({200: ""}, []),
        (dict.fromkeys([31, 170, 222], ","), []),
        (dict.fromkeys(range(1, 400), ""), []),
        ({77: "y,x"}, [77]),
    ],
)
def test_captures_break_and_stray_lines_do_not(log_path, lines_before, expected):
    write_log(log_path, "y", RNG.normal(size=400).round(2), lines_before)
    assert find_starts(log_path)[0] == expected


def test_windows_of_interleaved_devices_do_not_depend_on_block_size(log_path, monkeypatch):
    times = {"a": 10 * COUNT + 10**6 * (COUNT >= 225), "b": 777_000 + 10 * COUNT}
    write_log(log_path, "device,millis", [f"{name},{times[name][row]}" for row in COUNT for name in times])
    detector = tinyforest.train(log_path, category="device", window=10, select="none", trees=5)
    expected = detector.raw(log_path)
    assert (len(expected), detector.options.rate) == (22 + 17 + 40, 100)
    monkeypatch.setattr(text_stream, "BLOCK_BYTES", 97)
    assert np.array_equal(detector.raw(log_path), expected)


def test_score_restarts_in_a_pipe_and_fails_without_a_window(tmp_path, log_path):
    write_log(log_path, "millis", 10 * COUNT + 3_600_000 * (COUNT >= 225))
    tinyforest.train(log_path, window=50, select="none", trees=5).save(model := tmp_path / "model.json")
    output = run_cli("score", model, "-", input=log_path.read_text(), status=(0, 2)).stdout
    last_rows = [int(row["millis"]) % 3_600_000 // 10 for row in parse_csv(output)]
    assert last_rows == [49, 99, 149, 199, 274, 324, 374]
    assert "no whole window" in get_cli_error("drift", model, write_log(log_path, "millis", 10 * COUNT[:49]))
    for row_count, cause in ((49, "49 rows hold no whole window of 50"), (0, "no rows")):
        assert cause in get_cli_error("score", model, write_log(log_path, "millis", 10 * COUNT[:row_count]))


@pytest.mark.parametrize(
    ("header", "options", "step", "message"),
    [
        ("millis", {"window": 20}, 100, "10 Hz.*100 Hz"),
        ("millis", {"window": 20}, 8, "125 Hz.*100 Hz"),
        ("millis", {"smooth": 8}, 20, "50 Hz.*100 Hz"),
        ("time", {"window": 20}, 20, "per 20 of time.*per 10 of time"),
    ],
)
def test_other_rate_is_refused_naming_both(tmp_path, log_path, header, options, step, message):
    detector = tinyforest.train(write_log(log_path, header, 10 * COUNT), select="none", trees=5, **options)
    other = write_log(tmp_path / "other.csv", header, step * COUNT)
    for call in (detector.raw, detector.update, lambda path: tinyforest.train([log_path, path], **options)):
        with pytest.raises(TinyforestError, match=message):
            call(other)
    assert len(detector.raw(other, ignore=header)) == len(detector.raw(log_path))


def test_debounce_alarms_at_a_lower_rate(log_path):
    detector = tinyforest.train(write_log(log_path, "millis", 10 * COUNT), steady="3/5")
    log_path.write_text("millis,x\n" + "".join(f"{1000 * row},50\n" for row in range(20)))
    assert detector.predict(log_path)[6:].all()


def test_stated_rate_is_saved_exported_and_enforced(tmp_path):
    for rate in (8000, 16000):
        with wave.open(str(tmp_path / f"{rate}.wav"), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes(RNG.integers(-900, 900, 2000, np.int16).tobytes())
    tinyforest.train(tmp_path / "8000.wav", window=32, select="none", trees=3).save(tmp_path / "model.json")
    detector = tinyforest.load(tmp_path / "model.json")
    detector.export(tmp_path / "fan", board="uno")
    assert "FAN_SAMPLE_RATE_HZ 8000UL" in (tmp_path / "fan/lib/fan/src/fan.h").read_text()
    assert "SAMPLE_MICROS = 125UL" in (tmp_path / "fan/src/main.cpp").read_text()
    with pytest.raises(TinyforestError, match=r"16000 Hz.*8000 Hz"):
        detector.raw(tmp_path / "16000.wav")


def test_false_alarms_per_hour_use_the_clock(log_path):
    detector = tinyforest.train(write_log(log_path, "millis", 60_000 * COUNT), false_alarms="3/hour")
    assert detector.options.selection_settings.false_alarms == pytest.approx(3 / 60)
    with pytest.raises(TinyforestError, match="add --rate"):
        tinyforest.train(write_log(log_path, "time", COUNT), false_alarms="3/hour")


@pytest.mark.parametrize("time_format", ["ticks", "datetime", "packed", "packed_date", "year", "second"])
def test_time_parser_survives_random_text(time_format):
    rng, tokens = np.random.default_rng(0), [*"0123456789:-/. TZ,\né", "pm", "Jan", "2024", "inf", "9" * 30]
    for _ in range(30):
        cells = ["".join(rng.choice(tokens, rng.integers(12))) for _ in range(20)]
        times = parse_times({"t": time_format}, {"t": arrow.from_strings(cells)})
        assert times.shape[1] == 20
        assert not np.isinf(times).any()
