"""Serves a call that has no kernel by one of torch's decompositions, if none of its parts would need the host.

That is found out by a rehearsal: the decomposition runs on tensors with no data, and its calls choose their kernels
without running them.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.dispatcher.settings import Settings
from phikernels.registry.tables import registry
from phikernels.torch import internals
from phikernels.torch.aten import inference
from phikernels.torch.aten.inference import Spec
from phikernels.torch.aten.operands import Declined
from phikernels.torch.aten.schemas import Named, Operator

# The operators that are being decomposed. Many decompositions end in a call of the operator that they began with.
_open: ContextVar[tuple[Operator, ...]] = ContextVar("phikernels_decomposing", default=())
_rehearsing: ContextVar[bool] = ContextVar("phikernels_rehearsing", default=False)

is_rehearsal = _rehearsing.get


def refuse_rehearsal() -> None:
    """Give up a rehearsal, if there is one, because the call needs data or the host."""
    if _rehearsing.get():
        raise Declined


@contextlib.contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def run(operator: Operator, named: Named, device: torch.device, settings: Settings) -> Any:
    """Return the call's result, or raise Declined."""
    # A decomposition would draw other random numbers than the CPU does for the same seed.
    if operator in _open.get() or operator.is_random or named.get("generator") is not None:
        raise Declined
    outlined = inference.outline(named)
    function = _choice(registry.revision, operator, outlined, device, settings, _open.get())
    if function is None or isinstance(specs := inference.expected(operator, outlined), str):
        raise Declined
    with _holding(_open, (*_open.get(), operator)):
        results = operator.unpack(operator.call(named, function))
    taken = [each.untyped_storage() for each in operator.tensors(named)]

    def conforming(result: Any, spec: Spec) -> Any:
        """A decomposition may return other strides than the operator does, or an argument's memory."""
        if not isinstance(result, torch.Tensor):
            return result
        is_shared = any(result.untyped_storage() is each for each in taken)
        taken.append(result.untyped_storage())
        is_right = result.stride() == spec.strides and result.device == device and not result.storage_offset()
        return result if is_right and not is_shared else spec.empty(device).copy_(result)

    for at, (found, spec) in enumerate(zip(results, specs, strict=False)):
        if spec and not operator.returned[at]:
            results[at] = list(map(conforming, found, spec)) if type(spec) is list else conforming(found, spec)
    return operator.pack(results, named)


@cache(4096)
def _choice(
    revision: int, operator: Operator, outlined: tuple[Any, ...], device: torch.device, settings: Settings, outer: Any
) -> Callable[..., Any] | None:
    candidates = [internals.decomposition_of(operator.overload)]
    if operator.has_kernel("CompositeExplicitAutograd"):
        candidates.insert(0, internals.kernel_of(operator.overload, "CompositeExplicitAutograd"))
    for function in filter(None, candidates):
        # Whatever goes wrong here, the host gives torch's own result or error.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            with _holding(_open, (*outer, operator)), _holding(_rehearsing, True):
                named = inference.filled(operator, outlined, lambda spec: spec.empty(device), device)
                results = operator.unpack(operator.call(named, function))
            specs = inference.expected(operator, outlined)
            if not isinstance(specs, str) and all(map(_agrees, results, specs)):
                return function
    return None


def _agrees(result: Any, wanted: Any) -> bool:
    found = [(tuple(each.shape), each.dtype) for each in lists.members(result)]
    return found == [(spec.shape, spec.dtype) for spec in lists.members(wanted)]
