"""Directories of recordings, and labels from their paths."""

import numpy as np
import pytest

from tests.data.support import read_table
from tinyforest.common.errors import TinyforestError
from tinyforest.data.options import ReadOptions

LABEL_OPTIONS = ReadOptions(label_from_path=True)


def create_files(root, names):
    """Each file holds one reading: its index in `names`."""
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"a\n{index}\n")
    return root


def test_directory_is_read_in_natural_order_without_other_files(tmp_path):
    names = ["b/2.csv", "b/10.csv", "b/2003.10.22", "README.txt", "plot.png", ".git/a.csv", "b/._2.csv"]
    create_files(tmp_path, names)
    np.save(tmp_path / "a.npy", [7.0, 9.0])
    (tmp_path / "model.json").write_text('{"tinyforest_model_format":2,"model":{"columns":["a"]}}\n')
    table = read_table(tmp_path, columns=["a"])
    assert table.rows == [[7], [9], [0], [1], [2]]
    assert table.text["file"] == [str(tmp_path / name) for name in ["a.npy", "a.npy", *names[:3]]]
    assert "2 files of another type" in table.notes
    assert "model.json is a model" in table.notes


def test_file_column_does_not_replace_one_of_the_log(tmp_path):
    (tmp_path / "a.csv").write_text("file,a\nx,1\n")
    table = read_table(tmp_path, ReadOptions(ids=("file",)))
    assert table.text == {"source_file": [str(tmp_path / "a.csv")], "file": ["x"]}


@pytest.mark.parametrize(
    "expected",
    [
        {"normal/0.csv": 0, "normal/1.csv": 0, "fault/0.csv": 1, "unlabelled/0.csv": -1},
        {"train/Healthy/a.csv": 0, "train/BrokenTooth/a.csv": 1},
        {"nominal.4f2a.csv": 0, "anomaly.91c0.csv": 1, "no anomaly.77.csv": 0},
        {"regular_signals.csv": 0, "abnormal_signals.csv": 1},
        {"fault_free/a.csv": 0, "not_ok/a.csv": 1, "fault/normal_load.csv": 1},
        {"normal/a.csv": 0, "imbalance/6g/a.csv": 1},
        {"0/1.csv": 0, "1/0.csv": 1},
    ],
)
def test_labels_follow_directory_and_file_names(tmp_path, expected):
    table = read_table(create_files(tmp_path / "good_data", expected), LABEL_OPTIONS)
    assert [label for _, label in sorted(zip(table.rows, table.labels, strict=True))] == [*expected.values()]


def test_files_given_singly_are_labelled_by_their_directory(tmp_path):
    create_files(tmp_path, names := ["normal/a.csv", "fault/a.csv"])
    assert read_table([tmp_path / name for name in names], LABEL_OPTIONS).labels == [0, 1]


def test_paths_without_a_normal_class_are_rejected(tmp_path):
    with pytest.raises(TinyforestError, match="no label in walk, wave"):
        read_table(create_files(tmp_path, ["walk/1.csv", "wave/1.csv"]), LABEL_OPTIONS)
    with pytest.raises(TinyforestError, match="needs files"):
        read_table(np.ones((3, 2)), LABEL_OPTIONS)
