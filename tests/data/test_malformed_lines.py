import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.support import read_table
from tinyforest.common.errors import TinyforestError

LINES = [f"{20 + (row * 7) % 10 / 4:.2f},{1000 + (row * 3) % 11}" for row in range(20)]
ROWS = [[float(cell) for cell in line.split(",")] for line in LINES]


def build_log(*extra, index=10, end="\n"):
    return "\n".join(["temp,rpm", *LINES[:index], *extra, *LINES[index:]]) + end


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("Booting v1.2", "1 cell instead of 2: Booting v1.2"),
        ("21.251003", "1 cell instead of 2: 21.251003"),
        ("21.25,100321.50,1004", "3 cells instead of 2: 21.25,100321.50,1004"),
        ("2125,1003", "temp has lost its decimal point: 2125"),
        (",1003", "temp is empty"),
        ("21.25,ovf", "rpm is not a number: ovf"),
        ("nan,1003", "temp is not a number"),
        ("#N/A,1003", "temp is not a number: #N/A"),
        ("21.2.5,1003", "temp is not a number: 21.2.5"),
        ("0x15,1003", "temp is not a number: 0x15"),
        ("2\x001.25,1003", "temp is not a number: 2?1.25"),
        ('"21.25,1003', 'temp is not a number: "21.25'),
    ],
)
@pytest.mark.parametrize("columns", [None, ("temp", "rpm")], ids=["training", "scoring"])
def test_malformed_line_keeps_its_position_and_is_reported(read_text, line, expected_error, columns):
    table = read_text(build_log(line), columns)
    assert table.errors == {10: expected_error}
    assert None in table.rows.pop(10)
    assert table.rows == ROWS
    assert "1 row could not be read" in table.notes
    assert f"log.csv line 12 ({expected_error})" in table.notes


def test_malformed_first_row_is_not_parsed_as_header(read_text):
    for line in ("oops,oops2", "21.5", "ovf,1003"):
        table = read_text(build_log(line, index=0), ("temp", "rpm"))
        assert (list(table.errors), table.rows[1:]) == ([0], ROWS)


def test_single_malformed_row_yields_nan(read_text):
    assert read_text("a,b,c\n1,2\n", ("a", "b")).rows == [[None, None]]


def test_stray_quotes_do_not_merge_rows(read_text):
    table = read_text(build_log('"x', "21.00,1001", 'y"'))
    assert (list(table.errors), table.rows[11]) == ([10, 12], [21, 1001])


def test_undecodable_bytes_invalidate_only_their_line(read_text):
    table = read_text(b"\xff\xfe\x00\x9c\n" + build_log("@").encode().replace(b"@", b"\xf0\x80,\xfe"))
    assert (list(table.errors), len(table.rows)) == ([10], 21)


@pytest.mark.parametrize("truncated", ["21.2", "21.25,", "21.25,10"])
def test_truncated_last_line_is_invalid(read_text, truncated):
    assert list(read_text(build_log(truncated, index=20, end="")).errors) == [20]


def test_truncated_decimals_or_label_are_detected(read_text):
    assert read_text("a\n" + "1.25\n3.50\n" * 5 + "2.7").errors == {10: "the last line is cut short"}
    assert list(read_text("a,y\n" + "1,normal\n" * 9 + "2,nor", label="y").errors) == [9]


def test_complete_last_line_needs_no_newline(read_text):
    assert read_text(build_log(end="")).rows == ROWS


def test_spike_is_not_reported_as_lost_decimal_point(read_text):
    assert read_text(build_log("2125.00,1003", "1000000,1003")).errors == {}


def test_headers_banners_and_comments_are_counted(read_text):
    table = read_text("Logger 2.1\n" + build_log("temp,rpm", "# pause", "temp,rpm"))
    assert table.rows == ROWS
    for note in ("1 line above the table", "line 1 (Logger 2.1)", "2 repeated headers", "1 comment line"):
        assert note in table.notes


@pytest.mark.parametrize(("separator", "late"), [(",", "2.5"), (";", "2,5")])
def test_type_change_after_a_million_rows_is_parsed(read_text, separator, late):
    table = read_text(
        f"a{separator}b\n" + f"1{separator}20\n" * 10**6 + f"{late}{separator}7\noff{separator}7\n"
    )
    assert table.rows[-2:] == [[2.5, 7], [None, 7]]
    assert "line 1000003 (a is not a number: off)" in table.notes


def test_result_is_independent_of_block_size(read_text, monkeypatch):
    rng = random.Random(0)
    irregular_lines = ["", "junk", "temp,rpm", "# note", "1,", "1,2,3", '"2.50", "7"', " 3.25 , 8 "]
    text = build_log(
        *(rng.choice(irregular_lines if rng.random() < 0.2 else LINES) for _ in range(300)), index=20
    )
    whole = read_text(text.replace("\n", "\r\n"), ("temp", "rpm"))
    for size in (1, 17, 256):
        monkeypatch.setattr("tinyforest.data.text_stream.BLOCK_BYTES", size)
        chunked = read_text(text.replace("\n", "\r\n"), ("temp", "rpm"))
        assert (chunked.rows, chunked.errors, chunked.notes) == (whole.rows, whole.errors, whole.notes)


TOKENS = [
    "a",
    "b",
    "1",
    "2.5",
    "-",
    ",",
    ",",
    ";",
    "\t",
    " ",
    "\n",
    "\n",
    "\r",
    '"',
    "#",
    ":",
    "é",
    "\0",
    "nan",
    "1e999",
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["", "a,b\n", "a;b\n1;2\n"]),
    st.lists(st.sampled_from(TOKENS), max_size=40),
    st.booleans(),
)
def test_fuzzed_text_parses_or_raises_one_line_error(tmp_path_factory, start, tokens, scoring):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    path.write_bytes((start + "".join(tokens)).encode())
    try:
        table = read_table(path, columns=("a", "b") if scoring else None)
    except TinyforestError as error:
        assert "\n" not in str(error)
    else:
        assert {index for index, row in enumerate(table.rows) if None in row} == set(table.errors)


@pytest.mark.parametrize("seed", range(120))
def test_dropped_character_corrupts_at_most_its_own_row(read_text, seed):
    rng = random.Random(seed)
    separator, mark = rng.choice([(",", "."), (", ", "."), (";", ","), (";", "."), ("\t", "."), ("\t", ",")])
    width, digits = rng.randint(2, 6), rng.choice([0, 1, 2, 4])
    rows = [[round(rng.gauss(20, 30), digits) for _ in range(width)] for _ in range(rng.randint(12, 40))]
    cell = rng.choice(["{}", "{}", '"{}"'])
    lines = [separator.join(cell.format(f"{x:.{digits}f}".replace(".", mark)) for x in row) for row in rows]
    corrupted_index = rng.randrange(1, len(rows))
    index = rng.randrange(len(lines[corrupted_index]))
    lines[corrupted_index] = lines[corrupted_index][:index] + lines[corrupted_index][index + 1 :]
    preamble = rng.choice([[], ["Boot 1.2", "", "Sensors ready"]])
    preamble += rng.choice([[], [separator.join(f"ch{column}" for column in range(width))]])
    prefix, end = rng.choice(["", "09:15:00.250 -> "]), rng.choice(["\n", "\r\n"])

    table = read_text("".join(prefix + line + end for line in preamble + lines))
    corrupted = table.rows.pop(corrupted_index)
    original = rows.pop(corrupted_index)
    assert table.rows == rows
    assert (
        corrupted_index in table.errors or sum(a != b for a, b in zip(corrupted, original, strict=True)) <= 1
    )
