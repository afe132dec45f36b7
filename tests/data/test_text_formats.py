"""JSON, LabVIEW, buffers, oscilloscope exports, units and records on several lines."""

import gzip
import json
import random

import numpy as np
import pytest

from tests.data.support import get_sample_rate
from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.data.options import ReadOptions
from tinyforest.data.table import open_table

ROWS = np.random.default_rng(0).normal(20, 3, (40, 2)).round(2).tolist()
TIMES = [1_700_000_000 + index for index in range(40)]
RECORDS = [{"ts": ts, "a": a, "b": b} for ts, (a, b) in zip(TIMES, ROWS, strict=True)]


def format_json_lines(records, prefix=""):
    return "".join(f"{prefix}{json.dumps(record)}\n" for record in records)


def format_rows(pattern):
    return "".join(pattern.format(*row, n=index, t=index / 1000) + "\n" for index, row in enumerate(ROWS))


def create_edge_impulse(names, values, indent=None):
    payload = {
        "interval_ms": 0.16,
        "sensors": [{"name": name, "units": "g"} for name in names],
        "values": values,
    }
    return (
        json.dumps({"protected": {"alg": "none"}, "signature": "0", "payload": payload}, indent=indent) + "\n"
    )


JSON_LAYOUTS = {
    "flat": (format_json_lines(RECORDS), "ts a b"),
    "compressed": (gzip.compress(format_json_lines(RECORDS).encode()), "ts a b"),
    "banner": ("Connected\n22.5}\n" + format_json_lines(RECORDS), "ts a b"),
    "serial monitor": (format_json_lines(RECORDS, "12:00:01.123 -> "), "ts a b"),
    "quoted numbers": (format_json_lines({k: str(v) for k, v in r.items()} for r in RECORDS), "ts a b"),
    "nested": (
        format_json_lines({"ts": r["ts"], "m": {"a": r["a"], "n": {"b": r["b"]}}} for r in RECORDS),
        "ts m.a m.n.b",
    ),
    "vector": (format_json_lines({"ts": r["ts"], "v": [r["a"], r["b"]]} for r in RECORDS), "ts v.0 v.1"),
    "named readings": (
        format_json_lines(
            {"ts": r["ts"], "r": [{"name": k, "value": r[k], "unit": "C"} for k in "ab"]} for r in RECORDS
        ),
        "ts r.a r.b",
    ),
    "batches": (format_json_lines({"r": RECORDS[i : i + 5]} for i in range(0, 40, 5)), "r.ts r.a r.b"),
    "parallel lists": (
        format_json_lines(
            {k: [r[k] for r in part] for k in RECORDS[0]} for part in (RECORDS[:3], RECORDS[3:])
        ),
        "ts a b",
    ),
    "lists": (format_json_lines([*r.values()] for r in RECORDS), "x0 x1 x2"),
    "array": (json.dumps(RECORDS), "ts a b"),
    "array with a line end": (json.dumps(RECORDS) + "\n", "ts a b"),
    "indented array": (json.dumps(RECORDS, indent=2), "ts a b"),
    "indented records": ("\n".join(json.dumps(r, indent=2) for r in RECORDS), "ts a b"),
    "list under a key": (json.dumps({"channel": {"id": 7}, "feeds": RECORDS}) + "\n", "ts a b"),
    "columns": (json.dumps({k: [r[k] for r in RECORDS] for k in RECORDS[0]}), "ts a b"),
}


@pytest.mark.parametrize("layout", JSON_LAYOUTS)
def test_json_layouts_give_the_same_rows(read_text, layout):
    content, names = JSON_LAYOUTS[layout]
    table = read_text(content)
    assert ([*table.ids, *table.columns], table.rows) == (names.split(), ROWS)
    assert table.text[table.ids[0]] == [*map(str, TIMES)]
    assert read_text(content, table.columns, names=table.options.names).rows == ROWS


def test_json_lines_errors_affect_only_their_rows(read_text):
    lines = [
        '{"a":1,"b":true}',
        '{"a":2,',
        "",
        '{"b":false,"a":3,"c":1}',
        '{"a":null,"b":0}',
        '{"a":"x","b":0}',
    ]
    table = read_text("\n".join([lines[0]] * 3 + lines), ("a", "b"))
    assert table.rows[3:] == [[1, 1], [None, None], [3, 0], [None, 0], [None, 0]]
    assert table.errors == {4: 'not a JSON record: {"a":2,', 6: "a is empty", 7: "a is not a number: x"}
    assert "line 8 (a is empty)" in table.notes


def test_json_lines_blocks_agree_whichever_parser_reads_them(read_text, monkeypatch):
    monkeypatch.setattr("tinyforest.data.text_stream.BLOCK_BYTES", 500)
    records = [{"unit": " é", "stamp": 1.7e12 + n, "m": {"a": n / 8}, "fault": n % 2 == 0} for n in range(60)]
    options = {"label": "fault", "categories": ("unit",), "ids": ("stamp",)}
    clean = read_text(format_json_lines(records), ("m.a",), **options)
    spaced = read_text(format_json_lines(records).replace("\n", "\n\n"), ("m.a",), **options)
    assert (clean.rows, clean.labels, clean.text) == (spaced.rows, spaced.labels, spaced.text)
    assert (clean.rows[9], clean.labels[:2], clean.text["stamp"][1]) == ([1.125], [1, 0], "1700000000001")


def test_text_before_a_json_record_is_a_column(read_text):
    table = read_text(format_json_lines(RECORDS, "plant/pump "), categories=("prefix",))
    assert (table.rows, set(table.text["prefix"])) == (ROWS, {"plant/pump"})


def test_single_json_line_is_scored_as_a_record(read_text):
    assert read_text('{"ts":1,"v":[1,5]}\n', ("v.0", "v.1")).rows == [[1, 5]]


def test_variable_option_makes_a_short_list_a_run_of_samples(read_text):
    assert read_text('{"v":[1,5]}\n{"v":[4,2]}\n', variable=("v",)).rows == [[1], [5], [4], [2]]


@pytest.mark.parametrize("indent", [None, 4])
def test_edge_impulse_file_gives_sensors_and_rate(read_text, tmp_path, indent):
    table = read_text(create_edge_impulse(["accX", "accY"], ROWS, indent))
    assert (table.columns, table.rows, get_sample_rate(tmp_path / "log.csv")) == (
        ("accX", "accY"),
        ROWS,
        6250,
    )
    assert read_text(create_edge_impulse(["audio"], [3, -1, 2], indent)).rows == [[3], [-1], [2]]
    with pytest.raises(TinyforestError, match="one value per sensor"):
        read_text(create_edge_impulse(["a", "b"], [[1, 2, 3], [4]], indent))


def test_json_document_is_limited_in_size_but_not_in_line_length(read_text, monkeypatch):
    content = create_edge_impulse(["a", "b"], ROWS * 2000)
    assert len(content) > limits.MAX_LINE_BYTES
    assert len(read_text(content).rows) == 80_000
    monkeypatch.setattr(limits, "MAX_JSON_BYTES", 1 << 20)
    with pytest.raises(TinyforestError, match="past the limit"):
        read_text(content)


def create_labview(x_columns, names, row_pattern, segment_count=1):
    segment = (
        f"\t\nChannels\t2\t\t\nSamples\t40\t40\t\nDelta_X\t0.001\t0.001\t\n***End_of_Header***\t\t\t\n{names}\tComment\n"
        + format_rows(row_pattern).replace("\n", "\tfirst run\n", 1)
    )
    return (
        f"LabVIEW Measurement\t\nDecimal_Separator\t.\nX_Columns\t{x_columns}\n***End_of_Header***\t\n"
        + segment * segment_count
    )


@pytest.mark.parametrize("segment_count", [1, 3])
@pytest.mark.parametrize(("separator", "decimal"), ["\t.", "\t,", ",."])
@pytest.mark.parametrize(
    "layout",
    [
        ("No", "X_Value\ta\tb", "\t{}\t{}"),
        ("One", "X_Value\ta\tb", "{t}\t{}\t{}"),
        ("Multi", "X_Value\ta\tX_Value\tb", "{t}\t{}\t{t}\t{}"),
    ],
    ids=lambda layout: layout[0],
)
def test_labview_layouts_give_the_same_rows(read_text, tmp_path, layout, separator, decimal, segment_count):
    table = read_text(create_labview(*layout, segment_count).replace(".", decimal).replace("\t", separator))
    assert (table.columns, table.rows) == (("a", "b"), ROWS * segment_count)
    assert get_sample_rate(tmp_path / "log.csv") == 1000


@pytest.mark.parametrize(
    ("header", "pattern", "columns", "rate"),
    [
        ("x-axis,1,2\nsecond,Volt,Volt\n", "{t:+E},{:+E},{:+E}", ("1", "2"), None),
        ("X,CH1,CH2,\nSecond,Volt,Volt,\n", "{t},{},{},", ("CH1", "CH2"), None),
        ("CH1,CH2,Start,Increment,\nVolt,Volt,-1e-03,2e-05\n", "{},{},", ("CH1", "CH2"), 50_000),
        (
            "X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-1e-03,2e-05,\n",
            "{n},{},{},",
            ("CH1", "CH2"),
            50_000,
        ),
        ("Model,DSO\nPoints,40\nSource,CH1,CH2\nSecond,Volt,Volt\n", "{t},{},{}", ("CH1", "CH2"), None),
    ],
)
def test_oscilloscope_export_is_named_by_channel(read_text, tmp_path, header, pattern, columns, rate):
    table = read_text(header + format_rows(pattern))
    assert (table.columns, table.rows, get_sample_rate(tmp_path / "log.csv")) == (columns, ROWS, rate)
    assert read_text(header + format_rows(pattern), columns).rows == ROWS


@pytest.mark.parametrize(
    "text",
    [
        format_rows("{}C,{}%"),
        format_rows("{}°C {}hPa"),
        "a;b\n" + format_rows("{} m/s²;{} kPa").replace(".", ","),
        "time,a,b\n" + format_rows("{n},{} mA,{}"),
        format_rows("30/03/2024 06:00:{n:02} {}C, {}C"),
        format_rows("06:00:{n:02} {},{}"),
        "3.3V,5V\n" + format_rows("{},{}"),
        "Booting 2 sensors\n" + format_rows("Temp: {} *C\n-----\nHumidity = {}%"),
    ],
)
def test_units_and_leading_times_are_separated_from_numbers(read_text, text):
    table = read_text(text)
    assert table.rows == ROWS
    assert read_text(text, table.columns, names=table.options.names).rows == ROWS


def test_number_with_another_unit_is_invalid(read_text):
    assert read_text("i,p\n5mA,2A\n7mA,1A\n1A,3A\n6mA,4mA\n").rows == [[5, 2], [7, 1], [None, 3], [6, None]]


def test_record_that_lost_a_line_does_not_shift_later_ones(read_text):
    lines = format_rows("a: {}\nb: {}").splitlines()
    table = read_text("\n".join(lines[:3] + lines[4:]))
    assert (table.columns, table.rows) == (("a", "b"), [ROWS[0], [ROWS[1][0], None], *ROWS[2:]])


def test_names_option_overrides_a_short_header(read_text):
    text = "a,b\n" + format_rows("{t},{},{}")
    with pytest.raises(TinyforestError, match="--names"):
        read_text(text)
    assert read_text(text, names=("t", "a", "b")).rows == ROWS


def format_buffers(buffers, separator=","):
    return "".join(separator.join(map(str, buffer)) + "\n" for buffer in buffers)


@pytest.mark.parametrize("separator", [",", ", ", ";", " ", "\t"])
def test_buffers_are_deinterleaved(read_text, separator):
    text = format_buffers(np.reshape(ROWS, (4, 20)), separator)
    for content in (text, text.replace("\n", f"{separator}\r\n"), "Logging\n" + text):
        table = read_text(content, buffer_per_line=2)
        assert (table.rows, table.options.window) == (ROWS, 10)


def test_buffer_may_be_wider_than_the_column_limit(read_text):
    assert len(read_text(format_buffers(np.ones((2, 3 * 2048))), buffer_per_line=3).rows) == 4096


def test_buffer_with_a_corrupt_first_cell_is_invalid_not_skipped(read_text):
    assert read_text('"1","2","3","4"\nERR,6,7,8\n', buffer_per_line=1).rows[3:6] == [[4], [None], [6]]


def test_short_buffer_keeps_later_windows_aligned(read_text):
    table = read_text("1,2,3\n4,5\n7,8,9\n1,2,3\n", buffer_per_line=1)
    assert table.rows[2:7] == [[3], [None], [None], [None], [7]]
    assert set(table.errors.values()) == {"2 values instead of 3"}


@pytest.mark.parametrize("options", [{"window": 4}, {"window": 5, "has_window_history": True}])
def test_buffers_are_recordings_if_windows_could_span_them(tmp_path, options):
    (tmp_path / "a").write_text(format_buffers(np.reshape(ROWS, (4, 20))))
    with open_table(tmp_path / "a", ReadOptions(buffer_per_line=2, **options)) as table:
        assert [(batch.source_index, len(batch)) for batch in table.iter_batches()] == [
            (i, 10) for i in range(4)
        ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"window": 40}, "--buffer-per-line"),
        ({"buffer_per_line": 3}, "not a buffer of 3"),
        ({"buffer_per_line": 2, "window": 40}, "fewer than the window"),
        ({"buffer_per_line": 0}, "1 or more"),
    ],
)
def test_mismatched_buffer_options_are_rejected(read_text, options, cause):
    with pytest.raises(TinyforestError, match=cause):
        read_text(format_buffers(np.reshape(ROWS, (2, 40))), **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        *((JSON_LAYOUTS[name][0][:400], {}) for name in ("nested", "named readings", "batches", "lists")),
        (json.dumps({"feeds": RECORDS[:4]}), {}),
        (create_edge_impulse("ab", ROWS[:4]), {}),
        (create_labview("One", "X_Value\ta\tb", "{t}\t{}\t{}")[:300], {}),
        ("X,CH1,Start,Increment,\nSequence,Volt,0,2e-05,\n0,1.5,\n1,2.5,\n2,0.5,\n", {}),
        (format_rows("06:00:{n:02} {}C, {}%")[:200], {}),
        (format_rows("a: {} V\nb: {}")[:200], {}),
        ("1,2,3,4\n5,6,7,8\n1,3,5,7\n", {"buffer_per_line": 2}),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_fuzzed_text_is_read_or_rejected_in_one_line(read_text, text, options):
    rng, tokens = (
        random.Random(0),
        [*'{}[]",:\n\t 1-e\\', "", "null", "[]", "{}", "1e999", "9" * 400, "\\ud800"],
    )
    for _ in range(60):
        characters = list(text)
        for index in rng.choices(range(len(text)), k=rng.randint(1, 3)):
            characters[index] = rng.choice(tokens)
        try:
            read_text("".join(characters), **options)
        except TinyforestError as error:
            assert "\n" not in str(error)
