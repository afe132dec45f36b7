"""Lists, opens and reads serial ports."""

import errno

import serial
from serial.tools import list_ports

from tinyforest.common.errors import TinyforestError

POLL_SECONDS = 0.05


def list_attached_ports() -> list[str]:
    """Return the names of the USB serial ports. A PC also has dozens of unconnected built-in ports."""
    return sorted(port.device for port in list_ports.comports() if port.vid is not None)


def describe_attached_ports() -> str:
    """Return a hint for error messages that lists the attached ports."""
    ports = list_attached_ports()
    return f"these are attached: {', '.join(ports)}" if ports else "no board is attached: plug one in by USB"


def open_port(name: str, baud: int) -> serial.Serial:
    """Open the port or pySerial URL `name` exclusively at `baud` bits per second."""
    try:
        return serial.serial_for_url(name, baud, timeout=POLL_SECONDS, write_timeout=2, exclusive=True)
    except (OSError, ValueError, OverflowError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EACCES:
            hint = "no permission; on Linux, join the dialout group and log in again"
        elif code in (errno.EBUSY, errno.EAGAIN) or "PermissionError" in str(error):  # the last on Windows
            hint = "it is in use; close the serial monitor"
        else:
            hint = (
                f"{'there is no such port' if code == errno.ENOENT else error}; {describe_attached_ports()}"
            )
        raise TinyforestError(f"cannot open {name}: {hint}") from error


def read_available(port: serial.Serial) -> bytes:
    """Return the bytes received, waiting at most POLL_SECONDS. Raises OSError if `port` is disconnected."""
    return port.read(port.in_waiting or 1)
