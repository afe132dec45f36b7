"""Records a sketch's serial output to a CSV file that training reads unchanged."""

import csv
import io
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import serial

from tinyforest.common.boards import DEFAULT_BAUD
from tinyforest.common.errors import TinyforestError
from tinyforest.data.serial_lines import SerialLine, SerialLineParser
from tinyforest.device.port import open_port, read_available

MARK_KEY, STOP_KEY = " ", "q"


@dataclass
class Recording:
    """The state of a recording. The fields are the keys of `record --json`."""

    path: Path
    columns: list[str] = field(default_factory=list)
    label: str = "fault"
    rows: int = 0
    faults: int = 0
    rate: float | None = None  # rows per second
    broken: int = 0  # rejected lines
    examples: list[str] = field(default_factory=list)  # the first of them
    marking: bool = False  # whether new rows are labelled as faults
    unplugged: bool = False


def record_port(
    port_name: str,
    path: Path,
    baud: int = DEFAULT_BAUD,
    seconds: float | None = None,
    max_rows: int | None = None,
    read_keys: Callable[[], str] = str,
    on_update: Callable[[Recording], None] = lambda _: None,
) -> Recording:
    """Append rows from `port_name` to the new file `path`, until `seconds`, `max_rows` or a disconnect.

    `read_keys` returns the keys pressed since its last call: MARK_KEY starts and ends a fault, and
    STOP_KEY ends the recording. `on_update` receives the state after every poll.
    """
    writer = _RecordingWriter(path, math.inf if max_rows is None else max_rows)
    try:
        with open_port(port_name, baud) as port:
            _poll_port(
                port,
                writer,
                time.monotonic() + (math.inf if seconds is None else seconds),
                read_keys,
                on_update,
            )
    finally:
        writer.close()
    if not writer.recording.rows:
        cause = next(iter(writer.recording.examples), "it sent nothing")
        raise TinyforestError(
            f"no rows came from {port_name} ({cause}): check that the sketch prints lines such as 1,2 or "
            f"a:1,b:2, and that it runs at --baud {baud}"
        )
    return writer.recording


def _poll_port(
    port: serial.Serial,
    writer: _RecordingWriter,
    deadline: float,
    read_keys: Callable[[], str],
    on_update: Callable[[Recording], None],
) -> None:
    recording, keys = writer.recording, ""
    while STOP_KEY not in keys and time.monotonic() < deadline and recording.rows < writer.max_rows:
        keys = read_keys().lower()
        try:
            received = read_available(port)
        except OSError:
            recording.unplugged = True
            return
        writer.add_bytes(received)
        recording.marking ^= keys.count(MARK_KEY) % 2 == 1
        on_update(recording)


class _RecordingWriter:
    def __init__(self, path: Path, max_rows: float) -> None:
        self.recording, self.max_rows = Recording(path), max_rows
        self._parser = SerialLineParser()
        self._start_time: datetime | None = None
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("xb", buffering=0)
        except FileExistsError as error:
            raise TinyforestError(f"{path} exists: choose another file; train reads several") from error
        except OSError as error:
            raise TinyforestError(f"cannot write {path}: {error.strerror}; choose another path") from error

    def add_bytes(self, received: bytes) -> None:
        self._save_lines(self._parser.feed(received, (datetime.now().astimezone(), self.recording.marking)))

    def close(self) -> None:
        try:
            if self.recording.rows < self.max_rows:
                self._save_lines(self._parser.finish())
        finally:
            self._file.close()
            if not self.recording.rows:
                self.recording.path.unlink()

    def _save_lines(self, lines: list[SerialLine]) -> None:
        recording, parser = self.recording, self._parser
        recording.broken, recording.examples = parser.rejected_count, parser.rejected_examples
        if not (lines := lines[: int(min(len(lines), self.max_rows - recording.rows))]):
            return
        table = []
        if not recording.rows:
            recording.columns, recording.label = parser.columns, _get_unique_name("fault", parser.columns)
            table.append([_get_unique_name("timestamp", parser.columns), *recording.columns, recording.label])
        for line in lines:
            arrival_time, is_marked = line.tag
            self._start_time = self._start_time or arrival_time
            table.append([arrival_time.isoformat(timespec="milliseconds"), *line.cells, str(int(is_marked))])
        self._append_rows(table)
        recording.rows += len(lines)
        recording.faults += sum(line.tag[1] for line in lines)
        if (elapsed := (arrival_time - self._start_time).total_seconds()) > 0:
            recording.rate = (recording.rows - 1) / elapsed

    def _append_rows(self, table: list[list[str]]) -> None:
        """Write whole rows or none: a truncated number would parse as another number."""
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(table)
        remaining, start_offset = text.getvalue().encode(), self._file.tell()
        try:
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        except OSError as error:
            self._file.seek(self._file.truncate(start_offset))
            self.max_rows = self.recording.rows
            raise TinyforestError(
                f"cannot write {self.recording.path}: {error.strerror}; "
                f"its first {self.recording.rows:,} rows are saved: record the rest elsewhere"
            ) from error


def _get_unique_name(name: str, columns: list[str]) -> str:
    while name in map(str.lower, columns):
        name = f"pc_{name}"
    return name
