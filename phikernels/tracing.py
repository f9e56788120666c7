"""Records the calls made within a block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from phikernels.entries import KernelKey
from phikernels.transforms import Transform


@dataclass(frozen=True, slots=True)
class Call:
    key: KernelKey
    seconds: float
    transforms: tuple[Transform, ...]
    fallback: bool


# The lists of the traces that are open, outermost first.
open_traces: ContextVar[tuple[list[Call], ...]] = ContextVar("phikernels_traces", default=())


@contextlib.contextmanager
def trace() -> Iterator[list[Call]]:
    """A list that gains a record of each call that this thread or task completes, pullbacks included.

    A traced call waits for its device, so that `seconds` is the time that the work took.
    """
    calls: list[Call] = []
    token = open_traces.set((*open_traces.get(), calls))
    try:
        yield calls
    finally:
        open_traces.reset(token)
