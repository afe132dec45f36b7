import random

import pytest

from tinyforest.common import limits
from tinyforest.data.serial_lines import SerialLineParser

BOOT = b"\xff\x00ets Jun  8 00:22:57\r\nload:0x3f30,len:1184\r\nSensor v2\r\nrate: 100\r\n3\r\n2\r\n1\r\n"


def parse_stream(stream, block_size=7, starts_idle=True):
    parser = SerialLineParser()
    lines = parser.feed(b"") if starts_idle else []
    for start in range(0, len(stream), block_size):
        lines += parser.feed(stream[start : start + block_size])
    return parser, [line.cells for line in lines + parser.finish()]


@pytest.mark.parametrize(
    ("line", "columns"),
    [
        ("1.5,-2,3e2\r\n", ["x0", "x1", "x2"]),
        ("1.5, -2, 3E2,\n", ["x0", "x1", "x2"]),
        ("1.5\t-2\t3e2\t\r\n\r\n", ["x0", "x1", "x2"]),
        ("  1.5   -2 3e2 \n", ["x0", "x1", "x2"]),
        ("1.5;-2;3e2\n", ["x0", "x1", "x2"]),
        ("a:1.5,b2:-2,c:3e2\r\n", ["a", "b2", "c"]),
        ("a:1.5 b2:-2\tc:3e2 \r\n", ["a", "b2", "c"]),
        ("Temp (°C): 1.5, fan speed = -2, c: 3e2\n", ["Temp (°C)", "fan speed", "c"]),
    ],
)
@pytest.mark.parametrize("count", [1, 20])
def test_supported_line_formats_give_same_rows(line, columns, count):
    parser, rows = parse_stream(line.encode() * count)
    assert (parser.columns, rows, parser.rejected_count) == (columns, [["1.5", "-2", "3e2"]] * count, 0)


def test_boot_banner_and_truncated_line_are_reported():
    parser, rows = parse_stream(BOOT + b"10,20\r\n" * 9 + b"10,2")
    assert (rows, parser.rejected_count) == ([["10", "20"]] * 9, 8)
    assert parser.rejected_examples[2] == "line 3 is not a row of numbers: 'Sensor v2'"
    assert parse_stream(b"10,20\n10,2")[0].rejected_examples == ["line 2 was cut short: '10,2'"]


def test_partial_first_line_is_rejected():
    parser, rows = parse_stream(b"0,20\n10,20\n", starts_idle=False)
    assert (rows, parser.rejected_count) == ([["10", "20"]], 1)
    assert parse_stream(b"a:1\na:2\n", starts_idle=False)[1] == [["1"], ["2"]]


@pytest.mark.parametrize("header", [b"ax, ay\r\n", b"ax:\tay:\r\n", b"ax: ay:\n"])
def test_header_names_columns_and_may_repeat(header):
    parser, rows = parse_stream((header + b"1,2\r\n" * 10) * 2)
    assert (parser.columns, len(rows), parser.rejected_count, parser.rejected_examples) == (
        ["ax", "ay"],
        20,
        0,
        [],
    )
    assert parse_stream(b"Starting up\n1 2\n")[0].columns == ["x0", "x1"]


def test_units_and_names_with_leading_digits_are_accepted():
    parser, rows = parse_stream(b"temp:21.5C,1a:1 3v3:3.29 V\t%RH:40%\n" * 9)
    assert (parser.columns, rows) == (["temp", "1a", "3v3", "%RH"], [["21.5", "1", "3.29", "40"]] * 9)


@pytest.mark.parametrize("line", [b"a:1x,b:2mA\n", b"a:1,b:2A\n", b"a:1,b:2\n"])
def test_line_with_other_units_is_rejected(line):
    parser, rows = parse_stream(b"a:1,b:2mA\n" * 9 + line)
    assert (len(rows), parser.rejected_count) == (9, 1)


def test_reordered_pairs_are_matched_by_name():
    assert parse_stream(b"a:1,b:2\nb:4,a:3\n")[1] == [["1", "2"], ["3", "4"]]


def test_arduino_nan_and_ovf_are_kept():
    assert parse_stream(b"1.50,2.00\n" * 9 + b"nan,ovf\n")[1][-1] == ["nan", "inf"]


@pytest.mark.parametrize(
    "line",
    [
        "1,5;2,5",
        "1,,2",
        "1,2\r3",
        "a:1,a:2",
        "=cmd:1,b:2",
        "1_0,2",
        "\u0661,2",
        "0x1f,2",
        "a:0x1f,b:2",
        "12:30",
        "a:.50",
    ],
)
def test_ambiguous_line_is_rejected(line):
    parser, rows = parse_stream(f"{line}\n".encode() * 10)
    assert (rows, parser.rejected_count) == ([], 10)


@pytest.mark.parametrize("line", [b"7.50,3.20,8.00\r\n", b"volts:7.50,amps:3.20\r\n"])
@pytest.mark.parametrize("before", [2, 30])
def test_dropped_character_never_changes_fixed_decimal_reading(line, before):
    expected = [float(cell) for cell in parse_stream(line)[1][0]]
    for dropped_offset in range(len(line)):
        parser, rows = parse_stream(
            line * before + line[:dropped_offset] + line[dropped_offset + 1 :] + line * 10
        )
        assert all([float(cell) for cell in row] == expected for row in rows), dropped_offset
        assert len(rows) == before + 11 or parser.rejected_count == 1


def test_numbers_of_varying_length_are_all_kept():
    rng = random.Random(0)
    cells = [f"{round(rng.uniform(0, 9), rng.choice([0, 2, 2, 2, 2, 2])):g}" for _ in range(500)]
    assert parse_stream("".join(f"{cell}\n" for cell in cells).encode())[1] == [[cell] for cell in cells]


def test_unterminated_line_uses_bounded_memory():
    parser = SerialLineParser()
    for _ in range(5):
        parser.feed(b"1" * limits.MAX_LINE_BYTES)
    assert len(parser._tail) <= limits.MAX_LINE_BYTES + 1
    assert [line.cells for line in parser.feed(b"\n5\n") + parser.finish()] == [["5"]]


def test_fuzzed_stream_accounts_for_every_line():
    rng = random.Random(0)
    tokens = [
        *b"1 2.50 - . e , ; : = a nan \t \r \xff \x00 \xc2\xb0".split(b" "),
        b" ",
        b"\n",
        b"\n",
        b"1,2\n",
    ]
    for _ in range(1500):
        stream = b"".join(rng.choices(tokens, k=rng.randint(0, 80))) + b"\n"
        parser, rows = parse_stream(stream, rng.randint(1, 50))
        assert rows == parse_stream(stream, len(stream))[1]
        assert all(len([float(cell) for cell in row]) == len(parser.columns) for row in rows)
        written = [line.decode(errors="replace").strip(" \t\r") for line in stream.split(b"\n")]
        numbers = [line for line in written if line and not line[0].isalpha()]
        assert len(numbers) <= len(rows) + parser.rejected_count <= sum(map(bool, written))
