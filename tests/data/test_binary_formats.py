"""Audio, MATLAB, HDF5, NumPy and Excel files, written by code that is independent of their readers."""

import datetime
import gzip
import io
import pickle
import struct
import sys
import tracemalloc
import wave
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.io.wavfile
import xlsxwriter

from tests.data.support import get_sample_rate, read_table
from tinyforest.common import limits
from tinyforest.common.errors import TinyforestError
from tinyforest.data.formats.mat_elements import split_variables
from tinyforest.data.options import ReadOptions
from tinyforest.data.table import open_table

MATRIX = np.random.default_rng(0).normal(size=(40, 3))
PCM_SUBFORMAT = bytes.fromhex("0100000000001000800000aa00389b71")


def encode_pcm(frames, sample_width):
    return b"".join(
        int(value).to_bytes(sample_width, "little", signed=sample_width > 1) for value in np.ravel(frames)
    )


def write_wav(path, content, channel_count=1, sample_width=2):
    with wave.open(str(path), "wb") as file:
        file.setparams((channel_count, sample_width, 12_500, 0, "NONE", ""))
        file.writeframes(content)
    return path


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm:ss"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return path


@pytest.mark.parametrize("sample_width", [1, 2, 3, 4])
def test_wav_samples_keep_their_stored_integers(tmp_path, sample_width):
    high = 2 ** (8 * sample_width - 1)
    frames = [[0, 255], [128, 7]] if sample_width == 1 else [[-high, high - 1], [-1, 7]]
    path = write_wav(tmp_path / "a.wav", encode_pcm(frames, sample_width), 2, sample_width)
    assert (read_table(path).rows, get_sample_rate(path)) == (frames, 12_500)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_wav_is_neither_scaled_nor_clipped(tmp_path, dtype):
    scipy.io.wavfile.write(tmp_path / "a.wav", 100, frames := (9 * MATRIX).astype(dtype))
    table = read_table(tmp_path / "a.wav", ReadOptions(names=("x", "y", "z")))
    assert (table.columns, table.rows) == (("x", "y", "z"), frames.tolist())


def test_extensible_wav_with_an_extra_chunk_is_read(tmp_path):
    frames = np.arange(-12, 12).reshape(4, 6) * 300_001
    layout = struct.pack("<HHIIHHHHI", 0xFFFE, 6, 48_000, 48_000 * 18, 18, 24, 22, 24, 63) + PCM_SUBFORMAT
    chunks = {b"fmt ": layout, b"JUNK": b"abcd", b"data": encode_pcm(frames, 3)}
    body = b"WAVE" + b"".join(key + struct.pack("<I", len(chunk)) + chunk for key, chunk in chunks.items())
    (tmp_path / "a").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert read_table(tmp_path / "a").rows == frames.tolist()


def test_truncated_wav_gives_its_whole_frames(tmp_path):
    path = write_wav(tmp_path / "a.wav", encode_pcm([5, -3, 8, 1], 2))
    path.write_bytes(path.read_bytes()[:-3])
    assert read_table(path).rows == [[5], [-3]]


def test_wav_with_unset_sizes_is_read_and_left_unchanged(tmp_path):
    path = write_wav(tmp_path / "a.wav", b"")
    assert read_table(path).rows == []
    path.write_bytes(content := path.read_bytes() + encode_pcm([5, -3, 8], 2))
    assert (read_table(path).rows, path.read_bytes()) == ([[5], [-3], [8]], content)


def test_wav_ramp_is_not_a_counter(tmp_path):
    assert read_table(write_wav(tmp_path / "a.wav", encode_pcm(range(100), 2))).columns == ("x0",)


def test_long_wav_is_streamed(tmp_path):
    path = write_wav(tmp_path / "a.wav", bytes(32 << 20))
    with open_table(path, ReadOptions()) as table:
        tracemalloc.start()
        row_count = sum(map(len, table.iter_batches()))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert row_count == 16 << 20
    assert peak < 16 << 20


@pytest.mark.parametrize(
    "array", [MATRIX, MATRIX.T, MATRIX.astype(">f8"), np.asfortranarray(MATRIX), MATRIX.reshape(4, 10, 3)]
)
def test_npy_layouts_give_the_same_rows(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    assert read_table(tmp_path / "a.npy").rows == MATRIX.tolist()


def test_first_axis_of_three_separates_recordings(tmp_path):
    np.save(tmp_path / "a.npy", MATRIX.reshape(4, 10, 3))
    with open_table([tmp_path / "a.npy"] * 2, ReadOptions()) as table:
        assert [(batch.source_index, len(batch)) for batch in table.iter_batches()] == [
            (i, 10) for i in range(8)
        ]


def test_structured_array_names_its_columns(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1.5, 1, "a"), (2.5, 0, "b")], "f4,i1,U1"))
    table = read_table(tmp_path / "a.npy", ReadOptions(label="f1", ids=("f2",)))
    assert (table.rows, table.labels, table.text) == ([[1.5], [2.5]], [1, 0], {"f2": ["a", "b"]})


def save_matlab_73(path, variables):
    h5py = pytest.importorskip("h5py")

    def write_group(group, fields):
        for name, value in fields.items():
            if isinstance(value, dict):
                write_group(group.create_group(name), value)
            else:
                is_text = isinstance(value, str)
                group[name] = np.atleast_2d(np.uint16([*map(ord, value)]) if is_text else value).T
                group[name].attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")

    with h5py.File(path, "w", userblock_size=512) as file:
        write_group(file, variables)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def save_npz(path, variables):
    flat = {}
    for name, value in variables.items():
        flat |= (
            {f"{name}.{key}": field for key, field in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
    with path.open("wb") as file:
        np.savez_compressed(file, **flat)


@pytest.fixture(params=[scipy.io.savemat, save_matlab_73, save_npz], ids=["mat5", "mat73", "npz"])
def save_variables(request, tmp_path):
    def save_file(name="a.mat", **variables):
        request.param(tmp_path / name, variables)
        return tmp_path / name

    return save_file


def test_only_array_is_read_with_its_rate(save_variables):
    path = save_variables(signal=MATRIX, Fs=12e3, rpm=1797.0, remark="drive end")
    assert (read_table(path).rows, get_sample_rate(path)) == (MATRIX.tolist(), 12e3)


def test_struct_of_vectors_is_a_table(save_variables):
    table = read_table(save_variables(run={"a": MATRIX[:, 0], "b": MATRIX[:, 1], "unit": "g", "gain": 2.0}))
    assert (table.columns, table.rows) == (("a", "b"), MATRIX[:, :2].tolist())


def test_several_arrays_need_the_variable_option(save_variables):
    path = save_variables(X=MATRIX, y=np.arange(40.0) % 2, short=np.ones(5))
    with pytest.raises(TinyforestError, match=r"several arrays: X \(40x3\).*short.*--variable"):
        read_table(path)
    table = read_table(path, ReadOptions(variable=("X", "y"), label="y"))
    assert (table.columns, table.rows, table.labels) == (("X_0", "X_1", "X_2"), MATRIX.tolist(), [0, 1] * 20)
    for variable, cause in [(("X", "short"), "differ in length"), (("z",), "has no array z")]:
        with pytest.raises(TinyforestError, match=cause):
            read_table(path, ReadOptions(variable=variable))


def test_wildcards_match_differently_named_arrays_of_each_file(save_variables):
    paths = [
        save_variables(f"{n}.mat", **{f"X{n}_DE": MATRIX[:, n], f"X{n}_FE": MATRIX[:, 2]}) for n in (0, 1)
    ]
    table = read_table(paths, ReadOptions(variable=("*_DE", "*_FE")))
    assert (table.columns, table.rows) == (("DE", "FE"), MATRIX[:, ::2].tolist() + MATRIX[:, 1:].tolist())


def test_matlab_struct_arrays_and_cells_are_searched(tmp_path):
    channels = np.array([("force", MATRIX[:, 0]), ("speed", MATRIX[:5, 1])], [("Name", "O"), ("Data", "O")])
    samples = np.array([tuple(row) for row in MATRIX], [(name, "O") for name in "xyz"])
    cells = np.array(["text", MATRIX], object)
    scipy.io.savemat(tmp_path / "a.mat", {"run": {"Y": channels}, "log": samples, "cells": cells})
    for variable, expected in [("run.Y.2.Data", MATRIX[:5, 1:2]), ("log", MATRIX), ("cells", MATRIX)]:
        assert read_table(tmp_path / "a.mat", ReadOptions(variable=(variable,))).rows == expected.tolist()


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [(176, 0, "invalid type 0"), (176, 14, "invalid type 14"), (145, 8, "4 elements, not 5")],
    ids=["unknown type", "nested array", "complex flag"],
)
def test_matlab_tags_that_crash_scipy_are_rejected(tmp_path, offset, value, cause):
    scipy.io.savemat(path := tmp_path / "a.mat", {"a": MATRIX, "b": MATRIX})
    content = bytearray(path.read_bytes())
    content[offset] = value
    path.write_bytes(content)
    with pytest.raises(TinyforestError, match=cause):
        read_table(path)


def test_matlab_files_of_each_version_and_byte_order_split_into_the_same_variables():
    paths = list(Path(scipy.io.matlab.__file__).parent.glob("tests/data/test*_[4-7].*.mat"))
    assert len(paths) > 50
    for path in (path for path in paths if "hdf5" not in path.name):
        with path.open("rb") as file:
            parts = [scipy.io.loadmat(part) for part in split_variables(file)]
        actual = {name: value for part in parts for name, value in part.items()}
        assert repr(actual) == repr(scipy.io.loadmat(path)), path


@pytest.mark.parametrize("corruption", ["checksum", "no checksum", "compressed twice"])
def test_corrupt_compressed_matlab_variable_is_rejected(tmp_path, corruption):
    scipy.io.savemat(path := tmp_path / "a.mat", {"a": MATRIX}, do_compression=True)
    content = path.read_bytes()
    stream = {
        "checksum": content[136:-1] + bytes([content[-1] ^ 1]),
        "no checksum": content[136:-4],
        "compressed twice": zlib.compress(content[128:]),
    }[corruption]
    path.write_bytes(content[:128] + struct.pack("=II", 15, len(stream)) + stream)
    with pytest.raises(TinyforestError, match="MATLAB file"):
        read_table(path)


def test_matlab_version_4_is_read(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"a": MATRIX}, format="4")
    assert read_table(tmp_path / "a.mat").rows == MATRIX.tolist()


class FileCreator:
    """Creates `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([FileCreator(tmp_path / "created")] * 2)
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", objects)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(objects))
    for name, cause in [("a.npy", "pickled"), ("a.npz", "no numeric array"), ("a.pkl", "pickle")]:
        with pytest.raises(TinyforestError, match=cause):
            read_table(tmp_path / name)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("array", "cause"),
    [(1j * MATRIX, "complex"), (np.ones((2,) * 4), "shape"), (np.ones((0, 3)), "is empty")],
)
def test_array_that_is_not_a_table_is_rejected(tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(TinyforestError, match=cause):
        read_table(tmp_path / "a.npy")


def test_sheet_with_title_units_and_dates_keeps_exact_values(tmp_path):
    values = (np.random.default_rng(0).integers(1, 10**9, (300, 2)) / [1e3, 1e20]).tolist()
    start = datetime.datetime(2024, 3, 30)
    rows = [[start + datetime.timedelta(minutes=n), *row, n % 2, n == 1] for n, row in enumerate(values)]
    head = [["Pump 4"], [], ["when", 'flow, "net"', "leak\nrate", "unit", "fault"], ["", "l/min", "l/min"]]
    path = write_workbook(tmp_path / "a.xlsx", Notes=[["Measured in March"]], Data=head + rows)
    table = read_table(path, ReadOptions(label="fault", categories=("unit",)))
    assert (table.columns, table.ids, table.rows) == (('flow, "net"', "leak rate"), ("when",), values)
    assert (table.text["unit"], table.labels) == (["0", "1"] * 150, [0, 1] + [0] * 298)


def test_several_sheets_need_the_sheet_option(tmp_path):
    path = write_workbook(
        tmp_path / "a.xlsx", May=[["a"], [1], [5], [2]], June=[["a"], [4], ["n/a"], [3], [9]]
    )
    with pytest.raises(TinyforestError, match=r"several sheets: May, June.*--sheet"):
        read_table(path)
    table = read_table(path, ReadOptions(sheet="june"))
    assert table.rows == [[4], [None], [3], [9]]
    assert "a.xlsx row 3" in table.notes


def test_sheet_with_a_distant_cell_is_rejected_before_loading(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", 1)
        sheet.write("XFD1048576", 1)
    with pytest.raises(TinyforestError, match=r"cells in a sheet .* past the limit"):
        read_table(tmp_path / "a.xlsx")


def test_compressed_arrays_are_limited_by_their_loaded_size(save_variables, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 1 << 20)
    with pytest.raises(TinyforestError, match=r"MiB of data .* past the limit of 1:"):
        read_table(save_variables(a=np.zeros(1 << 18)))


def test_missing_library_error_names_the_extra(tmp_path, monkeypatch):
    scipy.io.savemat(tmp_path / "a.mat", {"a": MATRIX})
    write_workbook(tmp_path / "a.xlsx", Data=MATRIX)
    (tmp_path / "a.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    for name, module, extra in [
        ("a.mat", "scipy.io", "matlab"),
        ("a.xlsx", "python_calamine", "excel"),
        ("a.h5", "h5py", "hdf5"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(TinyforestError, match=rf"pip install .*\[{extra}\]"):
            read_table(tmp_path / name)


def create_zip():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("a.csv", "a\n1\n")
    return content.getvalue()


@pytest.mark.parametrize("columns", [None, ("x0",)], ids=["training", "scoring"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (np.random.default_rng(0).bytes(5000), "binary file"),
        (MATRIX.astype(np.float32).tobytes(), "binary file"),
        ((500 + 50 * MATRIX).astype(np.int16).tobytes(), "binary file"),
        ((20 * MATRIX).astype(np.int16).tobytes(), "binary file"),
        (bytes(4096), "binary file"),
        (b"TDSm\x0e\0\0\0", "TDMS"),
        (create_zip(), "extract it"),
        (gzip.compress(b"RIFF\0\0\0\0WAVEfmt "), "plain file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_binary_file_is_not_blamed_on_its_encoding(read_text, content, cause, columns):
    with pytest.raises(TinyforestError, match=cause) as error:
        read_text(content, columns)
    assert "--encoding" not in str(error.value)


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: write_wav(path, encode_pcm(range(60), 2), 2),
        lambda path: path.write_bytes(b"") or np.lib.format.open_memmap(path, "w+", "f4", (9, 2)).flush(),
        lambda path: save_npz(path, {"a": MATRIX[:4]}),
        lambda path: scipy.io.savemat(path, {"a": {"b": MATRIX[:4]}}, appendmat=False, do_compression=True),
        lambda path: write_workbook(path, Data=MATRIX[:4]),
    ],
    ids=["wav", "npy", "npz", "mat", "xlsx"],
)
def test_fuzzed_file_is_read_or_rejected_in_one_line(tmp_path, write_file):
    write_file(path := tmp_path / "a")
    original, rng = path.read_bytes(), np.random.default_rng(0)
    for attempt in range(60):
        content = np.frombuffer(original, np.uint8).copy()
        content[rng.integers(len(content), size=2)] = rng.integers(256, size=2)
        path.write_bytes(content[: rng.integers(len(content))] if attempt % 4 == 0 else content)
        try:
            read_table(path)
        except TinyforestError as error:
            assert "\n" not in str(error)
