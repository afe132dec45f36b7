"""The host's side of the protocol that firmware/harness/tinyforest_harness.h defines."""

import binascii
import re
import struct
import time

import numpy as np
import serial

from tinyforest.codegen.library import LibraryInterface
from tinyforest.codegen.status import Status
from tinyforest.common.arrays import Rows
from tinyforest.common.errors import TinyforestError
from tinyforest.common.progress import track_task
from tinyforest.device.port import read_available
from tinyforest.quantization.reference import TestOutput
from tinyforest.toolchain.driver import pack_rows

BEGIN_FRAME, ROWS_FRAME, TIMES_FRAME = b"BRT"
BLOB_FRAME, LOAD_FRAME = b"MN"
LOAD_REPLY = struct.Struct("<BI")  # the status, and the id of the selected model
PROFILE_FRAME = ord("P")
READY_FLAG, ANOMALY_FLAG = 1, 2
MAX_PAYLOAD_BYTES = 26  # its frame fits a 64-byte receive buffer
SMALL_PAYLOAD_BYTES = 10  # and this one's a 32-byte buffer, as on an ATtiny
RESULT_DTYPE = np.dtype([("flags", "u1"), ("score", "<u2")])

BOOT_TIMEOUT = 1.0  # seconds; opening the port resets many boards, and their bootloader would get our bytes
MIN_RETRY_INTERVAL, MAX_RETRY_INTERVAL = 0.1, 0.5  # seconds

_FRAME_PATTERN = re.compile(rb":((?:[0-9a-f]{2}){4,64})\r?\n")
_MAX_FRAME_BYTES = 140


def encode_frame(sequence: int, frame_type: int, payload: bytes) -> bytes:
    """Return the line that carries `payload`, with its one-byte `sequence` and `frame_type` and a CRC."""
    content = bytes([sequence, frame_type]) + payload
    return b":%s%04x\n" % (binascii.hexlify(content), binascii.crc_hqx(content, 0xFFFF))


class HarnessClient:
    """Retries each request for `timeout` seconds. `hint` tells the user how to flash the harness."""

    def __init__(
        self,
        port: serial.Serial,
        interface: LibraryInterface,
        timeout: float,
        hint: str,
        has_small_buffer: bool = False,
    ) -> None:
        self.payload_bytes = SMALL_PAYLOAD_BYTES if has_small_buffer else MAX_PAYLOAD_BYTES
        self.port, self.interface, self.timeout, self.hint = port, interface, timeout, hint
        self.retry_count = 0
        self._sequence = 0
        self._buffer = b""  # the most recent bytes since the last reply
        self._retry_interval = MAX_RETRY_INTERVAL
        self._has_replied = False
        self._begin_payload = b""  # any byte keeps the loaded blob

    def read_model_hash(self) -> str:
        """Wait for the board to boot, and return the hash of the model in its firmware."""
        deadline = time.monotonic() + BOOT_TIMEOUT
        while time.monotonic() < deadline and b"tinyforest harness" not in self._buffer:
            self._fill_buffer()
        model_hash = self._send_request(BEGIN_FRAME).decode(errors="replace")
        self.retry_count = 0
        return model_hash

    def load_blob(self, blob: bytes) -> tuple[Status, str]:
        """Send `blob` for later runs. Return the loader's status and the selected model's id."""
        chunk_bytes = self.payload_bytes - 2
        for start in range(0, len(blob), chunk_bytes):
            self._send_request(BLOB_FRAME, start.to_bytes(2, "little") + blob[start : start + chunk_bytes])
        if len(reply := self._send_request(LOAD_FRAME)) != LOAD_REPLY.size:
            raise TinyforestError(
                f"the firmware on {self.port.name} was built without --loadable: {self.hint}"
            )
        status, model_id = LOAD_REPLY.unpack(reply)
        self._begin_payload = b"\1"
        return Status(status), f"{model_id:08x}"

    def run(self, rows: Rows) -> TestOutput:
        """Call the entry points on `rows` (rows x inputs), from the initial state."""
        stream = pack_rows(rows, self.interface).tobytes()
        replies = self._send_stream(ROWS_FRAME, stream, len(rows) * RESULT_DTYPE.itemsize)
        results = np.frombuffer(replies, RESULT_DTYPE)
        ready = np.flatnonzero(results["flags"] & READY_FLAG)
        is_anomaly = results["flags"][ready] & ANOMALY_FLAG != 0
        return TestOutput(ready, results["score"][ready].astype(np.int64), is_anomaly)

    def run_commands(self, stream: bytes, count: int) -> TestOutput:
        """Run the `count` commands of tinyforest_profile.h in `stream`, from the initial state."""
        results = np.frombuffer(self._send_stream(PROFILE_FRAME, stream, 4 * count), "<u4")
        return TestOutput(np.arange(count), results.astype(np.int64), np.zeros(count, bool))

    def _send_stream(self, frame_type: int, stream: bytes, reply_size: int) -> bytearray:
        replies = bytearray()
        self._send_request(BEGIN_FRAME, self._begin_payload)
        with track_task(f"Scoring on {self.port.name}", len(stream)) as advance:
            for start in range(0, len(stream), self.payload_bytes):
                replies += self._send_request(frame_type, stream[start : start + self.payload_bytes])
                advance(self.payload_bytes)
        if len(replies) != reply_size:
            raise TinyforestError(f"the firmware on {self.port.name} takes rows of another size: {self.hint}")
        return replies

    def read_timings(self) -> dict[str, tuple[int, int]]:
        """Return each entry point's total and maximum microseconds in the last run, by the board's clock."""
        timed = [entry for entry in self.interface.entry_points if entry != "init"]
        return dict(zip(timed, struct.iter_unpack("<II", self._send_request(TIMES_FRAME)), strict=False))

    def _send_request(self, frame_type: int, payload: bytes = b"") -> bytes:
        """Repeat the request until a valid reply arrives, and return the reply's payload."""
        self._sequence = (self._sequence + 1) % 256
        start_time = time.monotonic()
        while (send_time := time.monotonic()) < start_time + self.timeout:
            try:
                self.port.write(encode_frame(self._sequence, frame_type, payload))
            except OSError as error:
                raise self._create_disconnect_error() from error
            if reply := self._wait_for_reply(send_time + self._retry_interval):
                round_trip = time.monotonic() - start_time
                self._retry_interval = min(max(4 * round_trip, MIN_RETRY_INTERVAL), MAX_RETRY_INTERVAL)
                self._has_replied = True
                if reply[1] != frame_type:
                    raise TinyforestError(
                        f"the board on {self.port.name} restarted during verification: "
                        "check its power supply, its watchdog and its free RAM"
                    )
                return reply[2:-2]
            self.retry_count += 1
        raise TinyforestError(self._describe_timeout())

    def _wait_for_reply(self, deadline: float) -> bytes | None:
        while time.monotonic() < deadline:
            for match in _FRAME_PATTERN.finditer(self._fill_buffer()):
                reply = binascii.unhexlify(match[1])
                if reply[0] == self._sequence and binascii.crc_hqx(reply, 0xFFFF) == 0:
                    self._buffer = b""
                    return reply
        return None

    def _fill_buffer(self) -> bytes:
        try:
            self._buffer = self._buffer[-_MAX_FRAME_BYTES:] + read_available(self.port)
        except OSError as error:
            raise self._create_disconnect_error() from error
        return self._buffer

    def _create_disconnect_error(self) -> TinyforestError:
        return TinyforestError(f"{self.port.name} was disconnected: plug the board in and verify again")

    def _describe_timeout(self) -> str:
        name, baud, timeout = self.port.name, self.port.baudrate, f"{self.timeout:g} s"
        if self._has_replied:
            return f"the board on {name} stopped responding for {timeout}: reset it and retry"
        sample = max(self._buffer.splitlines(), key=len, default=b"")[:40].decode(errors="replace")
        received = f"it only sent text such as {sample!a}" if sample else "it sent nothing"
        return f"no harness responded on {name} at {baud} baud in {timeout} ({received}): {self.hint}"
