"""`record`, as a user runs it, with a pseudo-terminal as the board."""

import csv
import json
import os
import select
import signal
import struct
import subprocess
from contextlib import contextmanager

import pytest

from tests.firmware.boards import open_pseudo_terminal
from tests.support import COMMAND, ENVIRONMENT, get_cli_error, wait_until
from tinyforest.data.options import ReadOptions
from tinyforest.data.table import open_table

fcntl = pytest.importorskip("fcntl", reason="needs pseudo-terminals")
termios = pytest.importorskip("termios", reason="needs pseudo-terminals")


def has_flushed_input(board):
    """Opening a port discards its input. In packet mode, the board's end is notified of that."""
    return select.select([], [], [board], 0)[2] and board.read(1)[0] & termios.TIOCPKT_FLUSHREAD


def press_key(keyboard, terminal, key):
    """The recorder reads the second, unbound key only after it has handled the first."""
    for byte in (key, b"x"):
        os.write(keyboard, byte)
        wait_until(lambda: not select.select([terminal], [], [], 0)[0])


def read_saved_rows(log):
    return list(csv.reader(log.read_text(encoding="utf-8").splitlines()))


@contextmanager
def start_recorder(log, *arguments, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with open_pseudo_terminal() as (board, port):
        fcntl.ioctl(board, termios.TIOCPKT, struct.pack("i", 1))
        command = [*COMMAND, "record", port, "-o", log, "--json", *arguments]
        with subprocess.Popen(command, env=ENVIRONMENT, text=True, **options) as process:
            try:
                wait_until(lambda: has_flushed_input(board), timeout=60)
                yield board, process
            finally:
                process.kill()


def send_rows(board, log, row_count):
    before = max(len(read_saved_rows(log)), 1)
    board.write(
        b"".join(b"volts:%d.50,temp (\xc2\xb0C):%d\r\n" % (row % 3, 20 - row % 7) for row in range(row_count))
    )
    wait_until(lambda: len(read_saved_rows(log)) == before + row_count)


@pytest.mark.parametrize("termination", ["Ctrl-C", "kill", "unplug"])
def test_record_keeps_all_rows_on_termination(tmp_path, termination):
    with start_recorder(log := tmp_path / "my log.csv") as (board, process):
        board.write(b"\xfe\xffBooting\r\n")
        send_rows(board, log, 30)
        if termination == "unplug":
            board.close()
        else:
            process.send_signal(signal.SIGINT if termination == "Ctrl-C" else signal.SIGTERM)
        summary = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, summary["rows"], summary["broken"]) == (0, 30, 1)
    assert summary["unplugged"] == (termination == "unplug")
    with open_table([log], ReadOptions(label="fault")) as table:
        (batch,) = table.iter_batches()
        assert (tuple(table.columns), tuple(table.ids)) == (("volts", "temp (°C)"), ("timestamp",))
    assert batch.values.tolist() == [[row % 3 + 0.5, 20 - row % 7] for row in range(30)]


def test_space_key_toggles_fault_label(tmp_path):
    keyboard, terminal = os.openpty()
    with start_recorder(log := tmp_path / "log.csv", stdin=terminal) as (board, process):
        for _ in range(2):
            send_rows(board, log, 10)
            press_key(keyboard, terminal, b" ")
        send_rows(board, log, 10)
        os.write(keyboard, b"q")
        assert json.loads(process.communicate(timeout=60)[0])["faults"] == 10
    assert [row[-1] for row in read_saved_rows(log)] == ["fault", *"0" * 10, *"1" * 10, *"0" * 10]


def test_pending_rows_are_saved_before_layout_is_resolved(tmp_path):
    with start_recorder(log := tmp_path / "log.csv", "--seconds", "1.5") as (board, process):
        board.write(b"fault:1,b:2\nfault:3,b:4\nfault:5,b")
        assert json.loads(process.communicate(timeout=60)[0])["label"] == "pc_fault"
    assert [row[1:] for row in read_saved_rows(log)] == [
        ["fault", "b", "pc_fault"],
        ["1", "2", "0"],
        ["3", "4", "0"],
    ]


def test_full_disk_leaves_complete_rows(tmp_path):
    resource = pytest.importorskip("resource")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))

    with start_recorder(log := tmp_path / "log.csv", preexec_fn=limit_file_size) as (board, process):
        send_rows(board, log, 10)
        board.write(b"volts:1.50,temp (\xc2\xb0C):2\r\n" * 10)
        assert "rows are saved" in process.communicate(timeout=60)[1]
    assert process.returncode == 1 and len(read_saved_rows(log)) > 10
    assert log.read_text(encoding="utf-8").endswith(",0\n")


def test_unparseable_input_suggests_baud_and_removes_file(tmp_path):
    with start_recorder(log := tmp_path / "log.csv", "--seconds", "1") as (board, process):
        board.write(b"\x80\xf8x\x00\xf8" * 50)
        assert "--baud 115200" in process.communicate(timeout=60)[1]
    assert process.returncode == 1 and not log.exists()


def test_existing_file_and_missing_port_are_rejected(tmp_path):
    log = tmp_path / "log.csv"
    assert "no such port" in get_cli_error("record", tmp_path / "ttyNONE", "-o", log)
    assert not log.exists()
    log.write_text("mine")
    assert "exists" in get_cli_error("record", tmp_path / "ttyNONE", "-o", log)
    assert log.read_text() == "mine"
