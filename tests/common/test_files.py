import errno
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import read_tree
from tinyforest import TinyforestError
from tinyforest.common.files import write_atomically, write_files_atomically


@pytest.mark.parametrize(
    ("failure", "expected"),
    [(OSError(errno.ENOSPC, "No space left"), TinyforestError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failed_write_leaves_only_the_old_file(tmp_path, monkeypatch, failure, expected):
    def raise_failure(_):
        raise failure

    (path := tmp_path / "model.json").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(expected):
        write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_write_preserves_mode_and_symlink(tmp_path):
    (path := tmp_path / "model.json").touch(0o600)
    (link := tmp_path / "current.json").symlink_to(path)
    mode = path.stat().st_mode
    write_atomically(link, b"new")
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode) == (True, b"new", mode)


@pytest.mark.parametrize(("owner", "function"), [(os, "fsync"), (Path, "replace")])
def test_interrupt_at_any_step_rolls_back_all_files(tmp_path, monkeypatch, owner, function):
    for name in ("changed", "deleted"):
        (tmp_path / name).write_bytes(b"old")
    changes = {tmp_path / "deleted": None, tmp_path / "changed": b"1", tmp_path / "a/b/created": b"2"}
    before, original, calls = read_tree(tmp_path), getattr(owner, function), itertools.count()

    def interrupt_after_call(*arguments):
        original(*arguments)
        if next(calls) == failing_call:
            raise KeyboardInterrupt

    monkeypatch.setattr(owner, function, interrupt_after_call)
    for failing_call in range(2):  # noqa: B007 (read by interrupt_after_call)
        calls = itertools.count()
        with pytest.raises(KeyboardInterrupt):
            write_files_atomically(changes)
        assert read_tree(tmp_path) == before
    write_files_atomically(changes)
    assert read_tree(tmp_path) == {"changed": b"1", "a": None, "a/b": None, "a/b/created": b"2"}


def test_concurrent_threads_leave_one_complete_file(tmp_path, monkeypatch):
    contents = [bytes([index]) * (1000 + index) for index in range(4)]
    barrier = threading.Barrier(len(contents), timeout=60)
    monkeypatch.setattr(os, "fsync", lambda _: barrier.wait())  # all threads stage before any renames
    path = tmp_path / "cache" / "model.json"
    with ThreadPoolExecutor(len(contents)) as pool:
        list(pool.map(write_atomically, itertools.repeat(path), contents))
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() in contents


@pytest.mark.parametrize("name", ["directory", "file/child", "x" * 300])
@pytest.mark.parametrize("others", [(), ("other",)])
def test_unwritable_path_raises_and_changes_nothing(tmp_path, name, others):
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(TinyforestError, match="cannot write"):
        write_files_atomically({tmp_path / target: b"new" for target in (*others, name)})
    assert read_tree(tmp_path) == {"directory": None, "file": b"old"}
