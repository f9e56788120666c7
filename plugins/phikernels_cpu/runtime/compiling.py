"""Lets one thread at a time import or compile loops, and tells the user why the first call is slow."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator

import phikernels as phi

_compile_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads, so none may be halfway through compiling when it starts.
    os.register_at_fork(
        before=_compile_lock.acquire, after_in_parent=_compile_lock.release, after_in_child=_compile_lock.release
    )


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Let one thread at a time into the block, and put off Ctrl-C until its end.

    Numba imports more of itself as it compiles, and cannot recover from being stopped halfway through an import.
    """
    with _compile_lock, phi.interrupts_held():
        yield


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
