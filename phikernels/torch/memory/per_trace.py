"""Keeps what was derived from a tensor while torch traces a graph, so that the graph computes it only once."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.weak import WeakTensorKeyDictionary

from phikernels.torch import internals

T = TypeVar("T")

# The attribute of a tracer in which its values are kept, so that they go when it does.
_ATTRIBUTE = "_phikernels_derived"
# The latest `torch.jit.trace` and its values, since it takes no attribute.
_jit_traces: list[Any] = [None, None]


def _values_for(tensor: torch.Tensor) -> dict[Any, Any]:
    """Return the values of this trace for the tensor's present content. Outside a trace nothing is kept."""
    if torch.compiler.is_dynamo_compiling() or tensor.is_inference():
        return {}
    if internals.is_jit_tracing():
        if _jit_traces[0] is not (trace := internals.jit_trace()):
            _jit_traces[:] = trace, WeakTensorKeyDictionary()
        by_tensor = _jit_traces[1]
    elif (mode := get_proxy_mode()) is not None:
        by_tensor = vars(mode.tracer).setdefault(_ATTRIBUTE, WeakTensorKeyDictionary())
    else:
        return {}
    values: dict[Any, Any] = by_tensor.setdefault(tensor, {}).setdefault(internals.version_of(tensor), {})
    return values


def kept(tensor: torch.Tensor, key: Any, build: Callable[[], T]) -> T:
    """Return what `build` gave earlier in this trace, for this tensor and key."""
    if torch.compiler.is_dynamo_compiling():
        return build()
    # A symbolic size cannot be hashed, but equal symbols print alike.
    values, name = _values_for(tensor), repr(key)
    if name not in values:
        values[name] = build()
    found: T = values[name]
    return found


def per_trace(build: Callable[..., T]) -> Callable[..., T]:
    """Keep `build(tensor, *arguments)` for the rest of the trace. The arguments hold no tensors but traced sizes."""

    @functools.wraps(build)
    def cached(tensor: torch.Tensor, /, *arguments: Any) -> T:
        return kept(tensor, (build, arguments), lambda: build(tensor, *arguments))

    return cached
