import bz2
import gzip
import lzma
import re

import pytest

from tinyforest.common.errors import TinyforestError

CLEAN = "temp,rpm,fault\n21.5,1200,0\n-3.25,950,1\n20.75,1010,\n"
ROWS = [[21.5, 1200], [-3.25, 950], [20.75, 1010]]
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")
BANNER = "ets Jun  8 2016 00:22:57\n\nrst:0x1 (POWERON_RESET),boot:0x13\nCPU 240 MHz\nentry 0x400806ac\n"


def format_lines(pattern, text=CLEAN):
    return "".join(pattern.format(line) + "\n" for line in text.splitlines())


DIALECTS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "comma and tab": CLEAN.replace(",", ",\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "quotes": format_lines('"{}"').replace(",", '","'),
    "quotes after spaces": format_lines('"{}"').replace(",", '", "'),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "blank rows": "\n" + CLEAN.replace("\n", "\n \n") + ",,\n,,\n",
    "comments": f"# rig 4, day 2\n{HEADER}\n# 1,2,0\n{BODY}// end\n",
    "long preamble": "# setting 1\n" * 5000 + CLEAN,
    "commented header": "# " + CLEAN,
    "title": "Motor test\n\n" + CLEAN,
    "padded title": "Motor test,,\nRate,100,\n,,\n" + CLEAN,
    "boot banner": BANNER + CLEAN,
    "excel's separator line": "sep=;\n" + SEMICOLONS,
    "units row": f"{HEADER}\n°C,1/min,\n{BODY}",
    "group row": "motor,motor,\n" + CLEAN,
    "separator ends every line": format_lines("{},"),
    "separator ends the rows": HEADER + "\n" + format_lines("{},", BODY),
    "separator ends the header": f"{HEADER},\n{BODY}",
    "serial monitor": format_lines("12:00:01.123 -> {}"),
    "serial monitor and banner": format_lines("12:00:01.123 -> {}", BANNER + CLEAN),
    "platformio monitor": format_lines("12:00:01.123 > {}"),
    "colours": format_lines("\x1b[0;32m{}\x1b[0m"),
    "header after a reset": BODY.replace("\n", f"\n{HEADER}\n", 1),
    "joined files": CLEAN.replace("-3.25", f"\ufeff{HEADER}\n-3.25"),
    "other spellings": CLEAN.replace("-3.25", "\u22123.25").replace("1200", "+1.2E3"),
    "thousands": CLEAN.replace("1200", '"1,200.0"').replace("1010", '"1,010"'),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("columns", [None, ("temp", "rpm")], ids=["training", "scoring"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_parses_to_reference_table(read_text, dialect, columns):
    table = read_text(DIALECTS[dialect], columns, label="fault")
    assert (table.columns, table.rows, table.labels) == (("temp", "rpm"), ROWS, [0, 1, -1])


@pytest.mark.parametrize(
    "text",
    [
        "21.5,1200\n-3.25,950\n20.75,1010\n",
        BANNER + "21.5,1200\n-3.25,950\n20.75,1010\n",
        "21,5;1200\n-3,25;950\n20,75;1010\n",
        " 21.5  1200\n-3.25   950 \n20.75  1010\n",
        "21.5,1200,\n-3.25,950,\n20.75,1010,\n",
    ],
)
def test_headerless_file_keeps_first_row(read_text, text):
    table = read_text(text)
    assert (table.columns, table.rows) == (("x0", "x1"), ROWS)
    assert read_text(text, names=("a", "b")).columns == ("a", "b")


@pytest.mark.parametrize(
    "line", ["temp:{},rpm:{}", "temp: {}\trpm: {}", "temp={} rpm={}", "temp: {} °C, rpm: {}/min"]
)
def test_serial_plotter_pairs_name_the_columns(read_text, line):
    table = read_text("Booting\n" + "".join(line.format(*row) + "\n" for row in ROWS) + "rpm:5,temp:7\n")
    assert (table.columns, table.rows) == (("temp", "rpm"), [*ROWS, [None, None]])


def test_pair_with_different_unit_is_invalid(read_text):
    assert read_text("load: 5 mA\nload: 7 mA\nload: 1 A\n").rows == [[5], [7], [None]]


def test_preamble_of_table_width_is_skipped(read_text):
    table = read_text("Name,Motor\nRate,100\n\nstamp,v\n12:00,1.5\n12:01,2.5\n12:02,1\n")
    assert (table.columns, table.rows) == (("v",), [[1.5], [2.5], [1]])


def test_names_keep_accents_units_and_punctuation(read_text):
    table = read_text('temp (°C),"flow, l/min",de\u0301bit ,2x,a*/b,end\\\n1,2,3,4,5,6\n')
    assert table.columns == ("temp (°C)", "flow, l/min", "débit", "2x", "a*/b", "end\\")


def test_short_names_are_not_parsed_as_units(read_text):
    assert read_text("U,I,P\nV,A,W\n1,2,2\n3,1,3\n").columns == ("U", "I", "P")


def test_numeric_header_is_accepted(read_text):
    assert read_text("0,1\n0.5,2.5\n").columns == ("0", "1")
    assert read_text("label,100,200\n0,0.5,2.5\n", label="label").columns == ("100", "200")
    assert read_text("7,8\n0.5,2.5\n", header=1).rows == [[0.5, 2.5]]
    assert read_text("8,7\n0.5,2.5\n", ("7", "8")).rows == [[2.5, 0.5]]


def test_quoted_cell_spans_lines_and_blocks(read_text, monkeypatch):
    monkeypatch.setattr("tinyforest.data.text_stream.BLOCK_BYTES", 70_001)
    table = read_text("note,a\n" + '"one,\n""two""\nthree",1.5\n' * 12_000, ["a"], ids=("note",))
    assert table.text["note"] == ['one,\n"two"\nthree'] * 12_000
    assert not table.errors


def test_ids_that_start_with_a_hash_are_not_comments(read_text):
    assert read_text("unit,a\n#1,5\n#2,3\n", ids=("unit",)).text == {"unit": ["#1", "#2"]}


def test_totals_row_is_skipped(read_text):
    table = read_text("day,a\n2024-01-01,1\n2024-01-02,3\n2024-01-03,2\nTotal,6\n")
    assert table.rows == [[1], [3], [2]]
    assert "row of totals" in table.notes


@pytest.mark.parametrize(
    ("content", "option", "options", "rows"),
    [
        (
            "a\tb\n1,234\t2,500\n3,100\t4,000\n",
            "--decimal",
            {"decimal": "point"},
            [[1234, 2500], [3100, 4000]],
        ),
        ("a\tb\n1,234\t2,500\n3,100\t4,000\n", "--decimal", {"decimal": "comma"}, [[1.234, 2.5], [3.1, 4]]),
        ("a;b\n1.234;2,5\n3.100;4,5\n", "--decimal", {"decimal": "comma"}, [[1234, 2.5], [3100, 4.5]]),
        ("temp\n21,5\n20,25\n", "--decimal", {"decimal": "comma"}, [[21.5], [20.25]]),
        ("Hello, world\n1,2,3\n4,1,6\n", "--header 0", {"header": 0}, [[1, 2, 3], [4, 1, 6]]),
        ("°C,b\n1,2\n".encode("cp1252"), "--encoding", {"encoding": "cp1252"}, [[1, 2]]),
        ("a,b\r\n1,2\r\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}, [[1, 2]]),
        ("a~b\n1~2\n", "--separator", {"separator": "~"}, [[1, 2]]),
    ],
)
def test_ambiguous_file_error_names_resolving_option(read_text, content, option, options, rows):
    with pytest.raises(TinyforestError, match=option):
        read_text(content)
    assert read_text(content, **options).rows == rows


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "have 2 and 4 cells"),
        ('{"a": 1,\n', "as JSON"),
        ("a,a\n1,2\n", "2 columns named a"),
        ("a,b\n1,2\nb,a\n2,1\n", "line 3 starts a table with other columns"),
        ("a\n1.5\n(2.5)\n3.5\n(1.0)\n2.0\n", "minus sign"),
        (b"PK\x03\x04....", "as a zip archive"),
        (gzip.compress(CLEAN.encode())[:-12], "cannot read"),
        (",".join(["1"] * 4097), "4,097 columns is past the limit"),
        ("a\n1\n" + "7" * (2 << 20) + "\n2\n", "line past the limit"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_unreadable_file_error_names_cause(read_text, content, cause):
    with pytest.raises(TinyforestError, match=cause):
        read_text(content)
