import numpy as np
import pytest

from tests.data.support import read_table
from tinyforest.common.errors import TinyforestError
from tinyforest.data.options import ReadOptions

RNG = np.random.default_rng(0)
COUNT = np.arange(200)
NOISE = RNG.normal(size=200).round(3)
MILLIS = np.cumsum(RNG.integers(99, 103, 200))


def build_log_with_column(name, cells):
    return f"{name},vibration\n" + "".join(f"{cell},{x}\n" for cell, x in zip(cells, NOISE, strict=True))


CLOCKS = {
    "millis": MILLIS,
    "millis()": MILLIS % 5000,
    "Time (s)": MILLIS / 1000,
    "time": COUNT // 80,
    "t": np.cumsum(RNG.exponential(size=200)),
    "t_ms": MILLIS[::-1],
    "espTime": MILLIS,
    "timestamp": RNG.permutation(MILLIS),
    "x0": MILLIS,
    "reading_id": COUNT + 5000,
    "lfd": COUNT + 1,
    "when": 1_700_000_000 + COUNT // 3,
    "at": [f"2024-03-01T12:{row // 60:02}:{row % 60:02}Z" for row in COUNT],
    "Datum": ["31.01.2024 08:15"] * 200,
    "logged": ["Jan 31 08:15:02"] * 200,
    "Unnamed: 0": RNG.permutation(COUNT),
}
READINGS = {
    "temp": np.linspace(20, 80, 200),
    "level": COUNT * 0.01,
    "pressure": 1000 + COUNT,
    "T": 20 + np.sqrt(COUNT).round(),
    "t1": 20 + np.sqrt(COUNT),
    "x0": 3000 + 15 * COUNT + RNG.integers(-7, 8, 200),
    "speed (m/s)": COUNT * 2,
    "time": RNG.integers(30, 120, 200),
    "pulse_micros": RNG.integers(900, 1100, 200),
    "count": RNG.poisson(5, 200),
    "frequency": RNG.normal(2.4e9, 1e3, 200),
}


@pytest.mark.parametrize("name", CLOCKS)
def test_clock_column_becomes_id_with_note(read_text, name):
    table = read_text(build_log_with_column(name, CLOCKS[name]))
    assert (table.columns, table.ids, table.options.ids) == (("vibration",), (name,), (name,))
    assert table.text[name] == [str(cell) for cell in CLOCKS[name]]
    assert f"Column {name}" in table.notes


@pytest.mark.parametrize("name", READINGS)
def test_increasing_sensor_stays_a_reading(read_text, name):
    assert read_text(build_log_with_column(name, READINGS[name])).columns == (name, "vibration")


def test_keep_overrides_clock_detection(read_text):
    assert read_text(build_log_with_column("millis", MILLIS), keep=("millis",)).columns == (
        "millis",
        "vibration",
    )


def test_clock_detection_is_per_category(read_text):
    cells = [f"d{row % 4},{row % 4 * 9000 + row}" for row in COUNT]
    assert read_text(build_log_with_column("device,time", cells), categories=("device",)).ids == ("time",)


def test_pandas_index_column_becomes_id(read_text):
    assert read_text(",a\n7,1.5\n2,2.5\n").ids == ("row",)


@pytest.mark.parametrize(
    "cells", [["on", "off"], ["true", "false"], ["12 V", "11 A"], ["10.0.0.1", "10.0.0.2"]]
)
def test_text_column_requires_role(read_text, cells):
    text = build_log_with_column("state", cells * 100)
    with pytest.raises(TinyforestError, match=r"column state .* holds text .*--id, --ignore, --category"):
        read_text(text)
    assert read_text(text, ignore=("state",)).columns == ("vibration",)


def test_empty_column_is_left_out_and_named(read_text):
    text = build_log_with_column("spare", [""] * 200)
    table = read_text(text)
    assert (table.columns, table.errors) == (("vibration",), {})
    assert "no numbers in the first 200 rows: spare" in table.notes
    assert read_text(text, keep=("spare",)).columns == ("spare", "vibration")


def test_one_error_names_every_column_that_needs_a_role(read_text):
    rows = [f"Setting {row},{row},{x},on" if row < 3 else f",,{x},on" for row, x in enumerate(NOISE)]
    with pytest.raises(TinyforestError, match=r"column key .*likewise state.*column value .* is empty in"):
        read_text("\n".join(["key,value,a,state", *rows]))


def test_mostly_empty_column_is_rejected(read_text):
    text = "a,checked\n" + "".join(f"{row % 7},{'' if row % 10 else 1}\n" for row in range(100))
    with pytest.raises(TinyforestError, match=r"checked .* empty in 90 .* --label"):
        read_text(text)


def test_id_category_and_echo_cells_are_verbatim(read_text):
    table = read_text("unit,site,a\n007,1.50,2.50\n", echo=("a",), ids=("unit",), categories=("site",))
    assert (table.text, table.rows) == ({"unit": ["007"], "site": ["1.50"], "a": ["2.50"]}, [[2.5]])


def test_category_values_are_unicode_normalized(read_text):
    assert read_text("site,a\né,1\ne\u0301,2\n", categories=("site",)).text == {"site": ["é", "é"]}
    undecodable = read_text("site,a\né,1\nè,2\n".encode("cp1252"), categories=("site",))
    assert "--encoding" in undecodable.errors[0]


def test_label_words_are_case_insensitive(read_text):
    words = ["1", "TRUE", "Yes", " Anomaly", "1.0", "0", "false", "NO", "Normal", "0.0", ""]
    table = read_text("a,y\n" + "".join(f"5,{word}\n" for word in words), label="y")
    assert table.labels == [1] * 5 + [0] * 5 + [-1]


@pytest.mark.parametrize("word", ["maybe", "2", "-1"])
def test_invalid_label_error_gives_line_number(read_text, word):
    with pytest.raises(TinyforestError, match=f'line 5 has the label "{word}"'):
        read_text(f"title\na,y\n1,0\n\n2,{word}\n", label="y")


@pytest.mark.parametrize(
    "option", [{"label": "y"}, {"ids": ("y",)}, {"categories": ("y",)}, {"keep": ("y",)}]
)
def test_missing_column_error_lists_actual_columns(read_text, option):
    with pytest.raises(TinyforestError, match="no column y: its columns are a, b"):
        read_text("a,b\n1,2\n", **option)


def test_undeclared_label_column_adds_note(read_text):
    assert "give it to --label" in read_text("a,fault\n1.5,0\n2.5,1\n").notes


def test_scoring_matches_columns_by_name(read_text):
    table = read_text("note,B,a\nhello,2,1\n", ("a", "b"), label="fault", ids=("time",))
    assert (table.rows, table.ids, table.labels) == ([[1, 2]], (), [-1])
    with pytest.raises(TinyforestError, match="no column b"):
        read_text("a,c\n1,2\n", ("a", "b"))


def test_names_differing_only_in_case_are_distinct(read_text):
    assert read_text("t,T\n1,20.5\n", ids=("t",)).columns == ("T",)
    with pytest.raises(TinyforestError, match="no column T"):
        read_text("t,c\n1,2\n", ("t", "T"))


@pytest.mark.parametrize("line", ["12:00,1.5,7,0", "12:00,1.5,7,", "12:00,1.5,7", "1.5,7"])
def test_headerless_rows_use_training_layout(read_text, tmp_path, line):
    trained = read_text("time,a,b,fault\n11:59,2.5,3,0\n", label="fault")
    (tmp_path / "tail").write_text(line + "\n")
    assert read_table(tmp_path / "tail", trained.options, trained.columns).rows == [[1.5, 7]]


def test_unknown_row_layout_is_rejected(read_text):
    with pytest.raises(TinyforestError, match="no header and 3 columns, not 2"):
        read_text("1,2,3\n", ("a", "b"))
    with pytest.raises(TinyforestError, match="have 3 and 2 cells"):
        read_text("c,b,a\n" + "1,2\n" * 5, ("a", "b"))


def test_by_position_matches_columns_by_order(tmp_path):
    (path := tmp_path / "log.csv").write_text("q,y,p\n1,0,2\n")
    assert read_table(path, ReadOptions(label="y"), ("x0", "x1"), by_position=True).rows == [[1, 2]]
    with pytest.raises(TinyforestError, match="takes 2 by position"):
        read_table(path, columns=("x0", "x1"), by_position=True)
