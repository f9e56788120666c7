"""Takes the calls of chosen operators from torch's dispatcher, on one thread and within one block.

Each operator gets a Python kernel under a dispatch key that is otherwise off, and under which all other operators fall
through in C++. So those never enter Python, and outside the block none does.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch

from phikernels.errors import BackendUnavailableError
from phikernels.torch import internals
from phikernels.torch.aten import keys, observation
from phikernels.torch.aten.operands import Declined
from phikernels.torch.aten.schemas import Named, Operator

# Gets a call, and a function that has torch compute it. It returns the result, or raises Declined to pass the call on.
Handler: TypeAlias = Callable[[Operator, Named, Callable[[], Any]], Any]

# The innermost first.
_handlers: ContextVar[tuple[Handler, ...]] = ContextVar("phikernels_aten_handlers", default=())
_taken: set[Operator] = set()
_lock = threading.Lock()


@functools.cache
def _libraries() -> tuple[torch.library.Library, ...]:
    everywhere = torch.library.Library("_", "IMPL")
    for key in (keys.BELOW_AUTOGRAD, keys.ABOVE_AUTOGRAD):
        if internals.has_fallback(key):
            raise BackendUnavailableError(f"another library, or this release of torch, uses the dispatch key {key}")
        everywhere.fallback(torch.library.fallthrough_kernel, key)
    return torch.library.Library("aten", "IMPL"), everywhere


@contextlib.contextmanager
def intercepting(operators: Iterable[Operator], handler: Handler) -> Iterator[None]:
    """Offer `handler` the calls of these operators, and perhaps of others, on dense tensors that have memory."""
    with _lock:
        library = _libraries()[0]
        # Kernels are never removed, since another thread may be inside one.
        for operator in set(operators) - _taken:
            library.impl(operator.overload, functools.partial(_kernel, operator), _key_of(operator), with_keyset=True)
            _taken.add(operator)
    token = _handlers.set((handler, *_handlers.get()))
    try:
        with internals.with_key(keys.BELOW_AUTOGRAD), internals.with_key(keys.ABOVE_AUTOGRAD):
            yield
    finally:
        _handlers.reset(token)


@functools.cache
def _ordinary_keys() -> Any:
    """Any other key means a sparse or meta tensor, a subclass, a dispatch mode, a transform, a tracer or autocast."""
    own = keys.BELOW_AUTOGRAD, keys.ABOVE_AUTOGRAD
    return internals.key_set("CPU", "CUDA", "BackendSelect", "ADInplaceOrView", "AutogradCPU", "AutogradCUDA", *own)


def _is_ordinary(key_set: Any) -> bool:
    return bool(not key_set.raw_repr() & ~_ordinary_keys().raw_repr())


@internals.never_compiled
def _kernel(operator: Operator, key_set: Any, /, *args: Any, **kwargs: Any) -> Any:
    named = operator.bind(args, kwargs)

    def in_torch() -> Any:
        own = _only(_key_of(operator))
        # Calls that torch's kernel makes are offered too, except where `redispatch` would refuse a number.
        # While torch compiles, its Python dispatcher would put our key back, and so call this again.
        if not operator.numbers(named) and not key_set.has(torch.DispatchKey.PythonDispatcher):
            return operator.overload.redispatch(key_set - own, *args, **kwargs)
        with internals.without_keys(own):
            return operator.call(named)

    def offer() -> Any:
        for handler in _handlers.get():
            with contextlib.suppress(Declined):
                return handler(operator, named, in_torch)
        return in_torch()

    if not _is_ordinary(key_set) or (operator.is_composite and is_tracked(operator, named)):
        return in_torch()
    return offer() if _handlers.get() else observation.as_the_caller(offer)


def _key_of(operator: Operator) -> str:
    return keys.ABOVE_AUTOGRAD if operator.is_composite else keys.BELOW_AUTOGRAD


_only = functools.cache(internals.key_set)


def is_tracked(operator: Operator, named: Named) -> bool:
    """Say whether autograd must see the parts of a composite call: for a derivative, or to count a write."""
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in operator.tensors(named))
    return needs_gradient or bool(operator.declared_writes) or internals.watchers()[1]
