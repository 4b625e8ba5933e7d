"""SIGTERM, SIGHUP and Ctrl-C end a command at once, or while it trains after the step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megaplug.errors import Stopped

TERMINATING = signal.SIGTERM, signal.SIGHUP


@contextmanager
def raising() -> Iterator[None]:
    """A signal raises Stopped, so that files are closed on the way out."""
    raised = False

    def stop(number: int, _: Any) -> None:
        nonlocal raised
        if not raised or number == signal.SIGINT:  # a scheduler and a launcher may each send one
            raised = True
            raise Stopped(number)

    with _handling(stop):
        yield


@contextmanager
def noting(then: Callable[[], None] = lambda: None) -> Iterator[Callable[[], int]]:
    """Yields a function that gives the signal received, or 0. A second Ctrl-C still raises."""
    received = 0

    def note(number: int, _: Any) -> None:
        nonlocal received
        if received and number == signal.SIGINT:
            raise Stopped(number)
        received = received or number
        then()

    with _handling(note):
        yield lambda: received


@contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """A signal that is ignored stays so, as SIGHUP is under nohup and Ctrl-C in our ranks."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, *TERMINATING) if is_main else ()
    before = {
        number: signal.signal(number, handler)
        for number in numbers
        if signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
