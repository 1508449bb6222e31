"""Propagation of KeyboardInterrupt through PyAV, which would otherwise discard it.

Python runs a signal's handler at the next bytecode. PyAV runs bytecode where it cannot pass an exception on: while it
builds the traceback of an error, such as the end of a file, and while FFmpeg calls back for more bytes.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

Item = TypeVar("Item")


def iter_interruptibly(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items. The caller's own code, between them, runs with the signal handler as it was."""
    while True:
        with _preserve_interrupt():
            item = next(items, None)
        if item is None:
            return
        yield item


@contextmanager
def _preserve_interrupt() -> Iterator[None]:
    """Re-raise, on exit, any exception that the SIGINT handler raised within the block."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    raised: list[BaseException] = []

    def record_interrupt(signal_number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, handler)  # the exception may interrupt the `finally` block below
        try:
            handler(signal_number, frame)
        except BaseException as interrupt:
            raised.append(interrupt)
            raise

    try:
        signal.signal(signal.SIGINT, record_interrupt)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is record_interrupt:  # the handler may have installed another
            signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised.pop() from None
