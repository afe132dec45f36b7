import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tests.data.support import read_table
from tests.support import ENVIRONMENT
from tinyforest.common.errors import TinyforestError
from tinyforest.data.options import ReadOptions
from tinyforest.data.table import open_table

FRAME = pd.DataFrame(
    {
        "at": pd.date_range("2024-01-01", periods=3, freq="s"),
        "site": pd.Categorical(["a", None, "b"]),
        "temp": np.array([1.5, np.nan, 2.5], np.float32),
        "rpm": pd.array([7, 5, None], "Int64"),
        "fault": [True, False, None],
    }
)


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", f"import sys\nfrom tinyforest.data.table import *\n{code}", *arguments]
    return subprocess.Popen(
        command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
    )


@pytest.mark.parametrize("source_type", ["frame", "arrow", "mapping", "parquet", "csv"])
def test_source_types_give_same_table(tmp_path, source_type):
    FRAME.to_parquet(tmp_path / "parquet")
    FRAME.to_csv(tmp_path / "csv", index=False)
    data = {"frame": FRAME, "arrow": pa.table(FRAME), "mapping": dict(FRAME)}.get(
        source_type, tmp_path / source_type
    )
    table = read_table(data, ReadOptions(label="fault", categories=("site",)))
    assert (table.columns, table.ids) == (("temp", "rpm"), ("at",))
    assert (table.rows, table.labels) == ([[1.5, 7], [None, 5], [2.5, None]], [1, 0, -1])
    assert (table.text["site"], list(table.errors)) == (["a", "", "b"], [1, 2])


def test_string_column_of_digits_is_not_a_reading():
    with pytest.raises(TinyforestError, match=r"column unit .* holds text"):
        read_table(pd.DataFrame({"unit": ["1", "2"], "a": [1, 2]}))


def test_columns_of_multiple_files_are_matched_by_name(tmp_path):
    (tmp_path / "1").write_text("a,b\n1,2\n")
    (tmp_path / "2").write_text("")
    (tmp_path / "3").write_bytes(gzip.compress(b"y;b;a;c\nyes;4,5;3;0\n"))
    pd.DataFrame({"b": [6], "a": [5]}).to_parquet(tmp_path / "4")
    paths = [tmp_path / name for name in "1234"]
    table = read_table(paths, ReadOptions(label="y"))
    assert (table.rows, table.labels) == ([[1, 2], [3, 4.5], [5, 6]], [-1, 1, -1])
    assert "2 is empty" in table.notes
    assert "column that the first file lacks: c of" in table.notes
    with open_table(paths, ReadOptions(label="y")) as opened:
        assert [batch.source_index for batch in opened.iter_batches()] == [0, 1, 2]


def test_header_only_file_does_not_decide_roles(tmp_path):
    (tmp_path / "1").write_text("at,a\n")
    (tmp_path / "2").write_text("at,a\n12:00,1.5\n")
    assert read_table([tmp_path / "1", tmp_path / "2"]).rows == [[1.5]]


def test_label_column_missing_from_all_files_is_rejected(tmp_path):
    (tmp_path / "1").write_text("a,b\n1,2\n")
    (tmp_path / "2").write_text("")
    for names in ("11", "12"):
        with pytest.raises(TinyforestError, match="no column y"):
            read_table([tmp_path / name for name in names], ReadOptions(label="y"))


def test_missing_and_corrupt_files_are_rejected(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(FRAME.to_parquet()[:-40])
    (tmp_path / "empty").mkdir()
    for name, cause in [
        ("absent.csv", "there is no file"),
        ("empty", "has no data files"),
        ("cut.parquet", "cannot read"),
    ]:
        with pytest.raises(TinyforestError, match=cause):
            read_table(tmp_path / name)


def test_array_batches_share_memory():
    rows = np.ones((5, 2), np.float32)
    with open_table(rows, ReadOptions(label="fault", ids=("time",)), ("a", "b")) as table:
        (batch,) = table.iter_batches()
    assert np.shares_memory(batch.values, rows)


def test_array_input_accepts_common_shapes_and_label_types():
    assert read_table([[1, 2], [3, 4], [5, 6]], labels=[True, None, "normal"]).labels == [1, -1, 0]
    assert read_table(pd.DataFrame({"a": [1.5, 0.5]}), labels=np.array([np.nan, 1])).labels == [-1, 1]
    assert read_table([1, 2], columns=("a", "b")).rows == [[1, 2]]
    assert read_table(pd.Series([1, 2])).rows == [[1], [2]]
    assert read_table(np.ma.masked_equal([[1, 9]], 9)).rows == [[1, None]]
    assert read_table(np.array([(1, 2.5)], [("a", "i2"), ("b", ">f4")])).rows == [[1, 2.5]]


@pytest.mark.parametrize(
    ("data", "arguments", "cause"),
    [
        (np.ones((2, 3)), {"columns": ("a", "b")}, "3 columns but the model takes 2"),
        (np.ones((2, 2, 2)), {}, "not a table"),
        ([[1, 2], [3]], {}, "differ in length"),
        (np.ones((2, 2)), {"labels": [1]}, "as many labels as rows"),
        (FRAME[["temp"]], {"labels": [1, 0, 0, 0]}, "as many labels as rows"),
        (np.ones((2, 2)), {"labels": [0, 2]}, r"labels\[1\]"),
        (np.array([["a", "b"]]), {}, "holds text"),
    ],
)
def test_invalid_arrays_are_rejected(data, arguments, cause):
    with pytest.raises(TinyforestError, match=cause):
        read_table(data, **arguments)


def test_pyarrow_and_pandas_are_imported_only_when_needed(tmp_path):
    (tmp_path / "log.csv").write_text("time,site,a,y\n1,é,2.5,0\n2,b,x,1\n3,b,1.5,\n", encoding="utf-8")
    code = """
for data, options in ([[1, 2]], ReadOptions()), (sys.argv[1], ReadOptions("y", categories=("site",))):
    with open_table(data, options) as table:
        [batch.take(np.arange(1)) for batch in table.iter_batches()]
    print("pyarrow" in sys.modules, "pandas" in sys.modules)
"""
    assert start_python(code, tmp_path / "log.csv").communicate()[0].split() == [
        b"False",
        b"False",
        b"True",
        b"False",
    ]


ECHO_BATCHES = """
options = ReadOptions(ids=("time",), names=("time", "a", "b"))
with open_table("-", options, ("a", "b")) as table:
    for batch in table.iter_batches():
        print(batch.values.tolist(), flush=True)
"""


@pytest.mark.parametrize("start", [b"", b"time,a,b\n", b"CPU 240 MHz\n"])
def test_pipe_yields_each_line_on_arrival(start):
    with start_python(ECHO_BATCHES, bufsize=0) as child:
        child.stdin.write(start)
        for sent, row in [
            (b"12:00,1,2\r\n", b"[[1.0, 2.0]]"),
            (b"junk\n12:01,3", b"[[nan, nan]]"),
            (b"4,5\n", b"[[34.0, 5.0]]"),
        ]:
            child.stdin.write(sent)
            assert child.stdout.readline().strip() == row
    assert child.returncode == 0


@pytest.mark.parametrize("first", ["CPU 240 MHz\n", "Version: 2\n", "a,b\n"])
def test_banner_alone_does_not_decide_stream_dialect(read_text, monkeypatch, first):
    monkeypatch.setattr("tinyforest.data.text_stream.BLOCK_BYTES", 1)
    assert read_text(first + "1.5,2\n", ("a", "b"), names=("time", "a", "b")).rows == [[1.5, 2]]


def test_fast_pipe_is_batched_and_repeatable():
    code = """
with open_table("-", ReadOptions(), repeatable=sys.argv[1] == "2") as table:
    for _ in range(int(sys.argv[1])):
        sizes = [len(batch) for batch in table.iter_batches()]
        print(sum(sizes), len(sizes) < 200)
"""
    content = b"a,b\n" + b"1.5,20.25\n" * 400_000
    assert start_python(code, "1").communicate(content)[0].split() == [b"400000", b"True"]
    assert start_python(code, "2").communicate(gzip.compress(content))[0].split() == [b"400000", b"True"] * 2


def test_exit_with_open_pipe_is_clean():
    with start_python(
        'with open_table("-", ReadOptions(), ["a"]): pass', bufsize=0, stderr=subprocess.PIPE
    ) as child:
        child.stdin.write(b"a\n1\n")
        assert (child.wait(60), child.stderr.read()) == (0, b"")
