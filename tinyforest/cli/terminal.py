"""Interactive terminal features: progress bars, a live status line and unbuffered key input."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from tinyforest.common.progress import ProgressCallback

TERMINATION_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


class ProgressBars:
    """Shows the outermost task on a terminal, and clears it when it ends."""

    def __init__(self) -> None:
        self._is_active = False

    @contextmanager
    def __call__(self, description: str, total: float | None) -> Iterator[ProgressCallback]:
        if self._is_active or not sys.stderr.isatty():
            yield lambda _: None
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        self._is_active = True
        try:
            with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
                task_id = bars.add_task(escape(description), total=total)
                yield lambda amount: bars.advance(task_id, amount)
        finally:
            self._is_active = False


@contextmanager
def open_status_line() -> Iterator[Callable[[str], None]]:
    """Yield a function that replaces a transient status (Rich markup) on standard error, if a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.live import Live

    with Live(console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
        yield live.update


@contextmanager
def open_key_reader(signal_key: str) -> Iterator[Callable[[], str]]:
    """Yield a non-blocking function that returns new key presses. A termination signal is `signal_key`."""
    signal_keys: list[str] = []
    with ExitStack() as cleanup:
        for number in (getattr(signal, name) for name in TERMINATION_SIGNALS if hasattr(signal, name)):
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:  # nohup ignores SIGHUP
                previous_handler = signal.signal(number, lambda *_: signal_keys.append(signal_key))
                cleanup.callback(signal.signal, number, previous_handler)
        read_keys = _create_key_reader(cleanup) if sys.stdin and sys.stdin.isatty() else str
        yield lambda: read_keys() + "".join(signal_keys)


if sys.platform == "win32":
    import msvcrt

    def _create_key_reader(cleanup: ExitStack) -> Callable[[], str]:
        return lambda: msvcrt.getwch() if msvcrt.kbhit() else ""

else:
    import select
    import termios
    import tty

    def _create_key_reader(cleanup: ExitStack) -> Callable[[], str]:
        descriptor = sys.stdin.fileno()
        with suppress(OSError):
            if os.tcgetpgrp(descriptor) != os.getpgrp():
                return str  # a background job that configures the terminal is stopped by SIGTTOU
        cleanup.enter_context(suppress(termios.error))  # the terminal may be closed before cleanup
        cleanup.callback(termios.tcsetattr, descriptor, termios.TCSADRAIN, termios.tcgetattr(descriptor))
        tty.setcbreak(descriptor, termios.TCSANOW)

        def read_keys() -> str:
            with suppress(OSError):
                if select.select([descriptor], [], [], 0)[0]:
                    return os.read(descriptor, 64).decode(errors="ignore")
            return ""

        return read_keys
