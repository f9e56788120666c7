"""Lets one thread at a time import or compile loops, and tells the user why the first call is slow."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_compile_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads, so none may be halfway through compiling when it starts.
    os.register_at_fork(
        before=_compile_lock.acquire, after_in_parent=_compile_lock.release, after_in_child=_compile_lock.release
    )


def compiling(task: Callable[[], T]) -> T:
    """Import or compile loops: one task at a time, and off the main thread, which alone receives Ctrl-C.

    Numba imports more of itself as it compiles, and cannot recover from being stopped halfway through an import.
    """

    def locked() -> T:
        with _compile_lock:
            return task()

    if threading.current_thread() is not threading.main_thread():
        return locked()
    with ThreadPoolExecutor(1, "phikernels-compiler") as compiler:
        try:
            outcome = compiler.submit(locked)
        except RuntimeError:
            # The interpreter is shutting down.
            return locked()
        return outcome.result()


@contextlib.contextmanager
def announcing(name: str) -> Iterator[None]:
    """Say that a loop is being compiled: on a terminal in a line that vanishes, and in a log only the first time."""
    if not (sys.stderr and sys.stderr.isatty()):
        _announce_once()
        yield
        return
    message = f"phikernels: compiling {name} for this processor; later runs load it from disk"
    print(message, end="\r", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(" " * len(message), end="\r", file=sys.stderr, flush=True)


@functools.cache
def _announce_once() -> None:
    if sys.stderr:
        print("phikernels: compiling cpu kernels as they are needed; later runs load them from disk", file=sys.stderr)
