"""Putting off SIGTERM and Ctrl-C until a step has ended, so that a checkpoint can be saved first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """The event is set once a stop is asked for. A second Ctrl-C stops at once."""
    asked, received = threading.Event(), set()

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)
        asked.set()

    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
    if asked.is_set():
        raise KeyboardInterrupt
