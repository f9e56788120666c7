"""Keeps Ctrl-C out of imports. A library such as Numba, once half imported, cannot be imported again."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class _Holder:
    """A SIGINT handler that keeps the first signal back. A second goes through, in case the block hangs."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = handler
        self.is_open = True
        self.has_signal = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_signal = self.is_open and not self.has_signal
        if not self.has_signal:
            self.handler(number, frame)


@contextlib.contextmanager
def interrupts_held() -> Iterator[None]:
    """Delay a Ctrl-C that arrives within the block until its end. Use it around imports and compilation."""
    handler = signal.getsignal(signal.SIGINT)
    is_held_already = isinstance(handler, _Holder) and handler.is_open
    if is_held_already or not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    holder = _Holder(handler)
    try:
        signal.signal(signal.SIGINT, holder)
        yield
    finally:
        holder.is_open = False
        # A library that has just installed a handler of its own keeps it.
        if signal.getsignal(signal.SIGINT) is holder:
            signal.signal(signal.SIGINT, handler)
        if holder.has_signal:
            handler(signal.SIGINT, None)
