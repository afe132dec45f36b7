import csv
import io
import json

import numpy as np
import pytest

from tinyforest.data.output import CsvWriter, JsonLinesWriter

SPECIAL_STRINGS = ["plain", "a,b", 'say "hi"', "two\nlines", "tab\t\\", "é ✅", ""]


def write_batches(writer_type, names, *batches):
    stream = io.BytesIO()
    writer = writer_type(stream, names)
    for columns in batches:
        writer.write(columns)
    return stream.getvalue().decode()


def test_csv_writer_omits_unnecessary_quotes():
    columns = [
        ["12:00 a", "-1.5"],
        np.array([0.25, 1]),
        np.array([7, 65535], np.uint16),
        np.array([False, True]),
        {1: "why"},
    ]
    empty_columns = [[], np.empty(0), np.empty(0), np.empty(0), {}]
    text = write_batches(CsvWriter, ["id", "score", "raw", "anomaly", "reason"], empty_columns, columns)
    assert text == "id,score,raw,anomaly,reason\n12:00 a,0.25,7,0,\n-1.5,1,65535,1,why\n"


def test_csv_writer_round_trips_special_characters():
    text = write_batches(CsvWriter, ['na,"me', "n"], [SPECIAL_STRINGS, np.arange(7)])
    assert [row[0] for row in csv.reader(io.StringIO(text))] == ['na,"me', *SPECIAL_STRINGS]


@pytest.mark.parametrize("formula", ["=1+1", "@SUM(A1)", "+A1", "-2+cmd|x", " =1", "-\nA1", "-1+1"])
def test_csv_writer_escapes_spreadsheet_formulas(formula):
    rows = csv.reader(io.StringIO(write_batches(CsvWriter, [formula], [[formula]])))
    assert list(rows) == [["'" + formula]] * 2


def test_json_lines_writer_round_trips_special_characters():
    numbers = np.array([0.5, np.nan, np.inf, 1e-7, 2, 3, 4])
    lines = write_batches(JsonLinesWriter, ['"id"', "x"], [SPECIAL_STRINGS, numbers]).splitlines()
    assert [json.loads(line) for line in lines] == [
        {'"id"': text, "x": x if np.isfinite(x) else None}
        for text, x in zip(SPECIAL_STRINGS, numbers, strict=True)
    ]
