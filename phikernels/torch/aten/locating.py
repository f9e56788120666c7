"""Says which module of a model is running, forward or backward."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as modules

from phikernels.torch import internals

# How many entries into modules and exits from them are remembered, for the backward pass.
MOST_EVENTS = 100_000


class _Stack(threading.local):
    def __init__(self) -> None:
        self.labels: list[str] = []
        # The names of the outermost module's descendants, by their ids.
        self.names: dict[int, str] = {}


@contextlib.contextmanager
def locating() -> Iterator[Callable[[], str | None]]:
    """Yield a function that describes where in a model the present call is made, or returns None."""
    stack = _Stack()
    # The number of the next node of the autograd graph, and the module that runs from then on.
    events: collections.deque[tuple[int, str | None]] = collections.deque(maxlen=MOST_EVENTS)

    def note() -> None:
        events.append((internals.next_node_number(), stack.labels[-1] if stack.labels else None))

    def enter(module: torch.nn.Module, *ignored: Any) -> None:
        if not stack.labels:
            stack.names = {id(each): name for name, each in module.named_modules()}
        name, kind = stack.names.get(id(module)), type(module).__name__
        stack.labels.append(f"the module {name} ({kind})" if name else f"the module {kind}")
        note()

    def leave(*ignored: Any) -> None:
        del stack.labels[-1:]
        note()

    def locate() -> str | None:
        if stack.labels or (node := internals.running_node_number()) is None:
            return stack.labels[-1] if stack.labels else None
        label = next((label for first, label in reversed(events) if first <= node), None)
        return f"the backward pass of {label}" if label else "a backward pass"

    with modules.register_module_forward_pre_hook(enter), modules.register_module_forward_hook(leave, always_call=True):
        yield locate
