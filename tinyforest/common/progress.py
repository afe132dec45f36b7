"""Progress of long tasks. The library reports it; the command line decides how to display it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

type ProgressCallback = Callable[[float], None]
type ProgressDisplay = Callable[[str, float | None], AbstractContextManager[ProgressCallback]]

_display: ContextVar[ProgressDisplay | None] = ContextVar("display", default=None)


def track_task(description: str, total: float | None = None) -> AbstractContextManager[ProgressCallback]:
    """Open a task of `total` units. The context yields a callback that takes each increment."""
    display = _display.get()
    return display(description, total) if display else nullcontext(lambda _: None)


def use_display(display: ProgressDisplay | None) -> AbstractContextManager[object]:
    """Send the tasks opened in this context to `display`; None hides them."""
    return _display.set(display)
