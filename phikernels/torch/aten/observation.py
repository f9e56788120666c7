"""Shows traces and watchers the calls that torch's own kernels serve, as calls of `reference`."""

import contextlib
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from phikernels.core.devices import CPU, Place
from phikernels.core.layouts import Layout
from phikernels.dispatcher import settings
from phikernels.dispatcher.tracing import TraceRecord, open_traces, watchers
from phikernels.dispatcher.transforms import Transform
from phikernels.registry.entries import REFERENCE, KernelKey
from phikernels.torch import internals
from phikernels.torch.aten import keys, operands, routes
from phikernels.torch.aten.schemas import Named, Operator
from phikernels.torch.memory.crossing import phi_dtype

T = TypeVar("T")

# Set in the caller's context once it is entered, so that a call made within another keeps what that one has set.
_is_adopted = ContextVar("phikernels_in_callers_context", default=False)


def in_torch(operator: Operator, named: Named, memory: routes.Memory, run: Callable[[], T]) -> T:
    """Return `run()`, which has torch compute the call. If `memory` is a device's, that is a fallback."""
    listeners = [records.append for records in open_traces.get()]
    if watchers:
        with contextlib.suppress(operands.Declined), keys.plainly():
            listeners += _watching(operator, named, memory)
    if not listeners:
        return run()
    start = time.perf_counter()
    returned = run()
    seconds, is_fallback = time.perf_counter() - start, memory.device.type != "cpu"
    first = next(iter(operator.tensors(named, [operator.key or ""]) or operator.tensors(named)), None)
    dtype = phi_dtype(first.dtype if first is not None and first.dtype in operands.DTYPES else torch.uint8)
    key = KernelKey(operator.name, REFERENCE, Layout.ANY, dtype)
    record = TraceRecord(key, seconds, _copies(operator, named, memory.place), is_fallback)
    for listen in listeners:
        listen(record)
    return returned


def _watching(operator: Operator, named: Named, memory: routes.Memory) -> list[Callable[[TraceRecord], None]]:
    """Watchers see the call as a kernel would get it, so an in-place call is one of its functional operator."""
    options = settings.settings_of((REFERENCE,), "allow", None, False)
    route = routes.route_through(operator.functional or operator, operator, named, memory, options)
    plan, tensors = routes.arguments_of(route, memory)
    return [watch(plan, tensors) for watch in watchers]


def _copies(operator: Operator, named: Named, place: Place) -> tuple[Transform, ...]:
    moved = (each.name for each in operator.inputs if place is not CPU and operator.tensors(named, [each.name]))
    return tuple(Transform(name, "place", place, CPU) for name in moved)


def as_the_caller(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function with the options and traces of whoever started the backward pass that this thread runs."""
    is_blank = settings.chosen.get() is None and not open_traces.get() and not _is_adopted.get()
    if not is_blank or (context := internals.backward_context()) is None:
        return function(*arguments)
    context = context.copy()
    context.run(_is_adopted.set, True)
    return context.run(function, *arguments)
