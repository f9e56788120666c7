"""Records the calls made within a block."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

from phikernels.dispatcher.transforms import Transform
from phikernels.registry.entries import KernelKey
from phikernels.registry.tables import registry


@dataclass(frozen=True, slots=True)
class TraceRecord:
    """One completed call."""

    key: KernelKey
    seconds: float
    transforms: tuple[Transform, ...]
    fallback: bool
    variant: str | None = None

    def __setstate__(self, state: Sequence[Any]) -> None:
        # A record from the first release has no variant.
        TraceRecord.__init__(self, *state)


# Called with the plan and the tensors before each call, on any thread. What it returns gets the call's record.
Watcher: TypeAlias = Callable[[Any, Sequence[Any]], Callable[[TraceRecord], None]]
watchers: list[Watcher] = []


# The lists of the traces that are open, outermost first.
open_traces: ContextVar[tuple[list[TraceRecord], ...]] = ContextVar("phikernels_traces", default=())
# Every open trace in the process, with the thread that opened it.
opened_on: dict[int, tuple[int, list[TraceRecord]]] = {}


@contextlib.contextmanager
def trace() -> Iterator[list[TraceRecord]]:
    """Yield a list that gains a record of each call that this thread or task completes, pullbacks included.

    A traced call waits for its device, so that `seconds` is the time that the work took.
    """
    calls: list[TraceRecord] = []
    token = open_traces.set((*open_traces.get(), calls))
    opened_on[id(calls)] = threading.get_ident(), calls
    try:
        yield calls
    finally:
        del opened_on[id(calls)]
        open_traces.reset(token)


@contextlib.contextmanager
def on_behalf_of(thread: int) -> Iterator[None]:
    """Record calls in the traces that another thread has open, as when it waits for a backward pass that runs here."""
    own = open_traces.get()
    others = (calls for opener, calls in opened_on.copy().values() if opener == thread != threading.get_ident())
    token = open_traces.set((*own, *(calls for calls in others if not any(calls is each for each in own))))
    try:
        yield
    finally:
        open_traces.reset(token)


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Show every call in the process to `watcher`, within the block."""
    # A plan records whether it is watched, so that other calls pay nothing for this.
    with registry.lock:
        watchers.append(watcher)
        registry.changed()
    try:
        yield
    finally:
        with registry.lock:
            watchers.remove(watcher)
            registry.changed()
