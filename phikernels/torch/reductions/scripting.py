"""Lets TorchScript and torch's tracers record a Python function, whose body they cannot follow, as one operator."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from phikernels.torch import internals
from phikernels.torch.memory import indexes

F = TypeVar("F", bound=Callable[..., Any])

# TorchScript reads annotations, and knows no FrozenIndex.
if typing.TYPE_CHECKING:
    Index: typing.TypeAlias = indexes.Index
else:
    Index = torch.Tensor

_library = torch.library.Library("phikernels_scatter", "DEF")


def _schema_of(function: Callable[..., Any]) -> str:
    return torch.library.infer_schema(function, mutates_args=())


def define_operator(library: torch.library.Library, name: str, function: Callable[..., Any], schema: str = "") -> None:
    """Make `function` a torch operator in `library`. Autograd sees what it calls."""
    # A call may write to `out`, so TorchScript must keep it even if its result is not used.
    library.define(name + (schema or _schema_of(function)), "CONSERVATIVE")
    library.impl(name, function, "CompositeImplicitAutograd")


def scriptable(function: F) -> F:
    """Have `torch.jit.script`, `torch.jit.trace` and `torch.fx` record a call of `function(caller, src, ...)` whole.

    Saved scripts hold the function's name and signature, so those must not change.
    """
    name, signature = function.__name__, inspect.signature(function)
    define_operator(_library, name, function)
    # Under `torch.jit.trace` a size is a tensor, and it follows the inputs only if it is passed as one.
    traced_schema = _schema_of(function).replace("SymInt? dim_size", "Tensor? dim_size")
    define_operator(_library, f"{name}_traced", function, traced_schema)
    operator, traced = (getattr(torch.ops.phikernels_scatter, each) for each in (name, f"{name}_traced"))

    @functools.wraps(function)
    def call(caller: str, src: Any, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and internals.is_jit_tracing():
            named = signature.bind(caller, src, *arguments, **keywords).arguments
            return traced(**{key: _for_trace(key, value) for key, value in named.items()})
        return (operator if isinstance(src, torch.fx.Proxy) else function)(caller, src, *arguments, **keywords)

    internals.register_script_builtin(call, f"{_library.ns}::{name}")
    return typing.cast(F, call)


def _for_trace(name: str, value: Any) -> Any:
    is_tensor = name in ("index", "indptr", "dim_size") and value is not None
    value = indexes.unwrap(value)
    return torch.as_tensor(value) if is_tensor and not isinstance(value, torch.Tensor) else value
