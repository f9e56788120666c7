"""Lets TorchScript and torch's tracers record a Python function, whose body they cannot follow, as one operator.

The stand-in for torch_scatter has them record torch's own operators instead.
"""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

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


def cuda_version() -> int:
    """Return torch's CUDA version as CUDA writes it, such as 12080 for 12.8, or -1 if torch has no CUDA."""
    if torch.version.cuda is None:
        return -1
    major, minor = torch.version.cuda.split(".")[:2]
    return 1000 * int(major) + 10 * int(minor)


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
        if (
            not torch.compiler.is_dynamo_compiling()
            and internals.is_jit_tracing()
            and not torch.onnx.is_in_onnx_export()
        ):
            named = signature.bind(caller, src, *arguments, **keywords).arguments
            return traced(**{key: _for_trace(key, value) for key, value in named.items()})
        return (operator if isinstance(src, torch.fx.Proxy) else function)(caller, src, *arguments, **keywords)

    internals.register_script_builtin(call, f"{_library.ns}::{name}")
    return typing.cast(F, call)


def recorded_as(plain: Callable[..., Any]) -> Callable[[F], F]:
    """Have a scripted, traced or exported program hold `plain` in place of a function. torch.compile does not."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if not _makes_a_program():
                return function(*arguments, **keywords)
            return plain(*map(indexes.unwrap, arguments), **{k: indexes.unwrap(v) for k, v in keywords.items()})

        # Pickle finds a function by its module and name, which would lead to the wrapped one.
        call.__module__ = "torch_scatter"
        return scripted_as(plain, typing.cast(F, call))

    return decorate


def scripted_as(source: Callable[..., Any], function: F) -> F:
    """Have TorchScript compile `source` wherever it meets `function`."""
    function.__prepare_scriptable__ = lambda: source  # type: ignore[attr-defined]
    return function


def _makes_a_program() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return internals.is_exporting()
    return internals.watchers()[0] and (
        internals.is_jit_tracing() or internals.is_exporting() or get_proxy_mode() is not None
    )


def _for_trace(name: str, value: Any) -> Any:
    is_tensor = name in ("index", "indptr", "dim_size") and value is not None
    value = indexes.unwrap(value)
    return torch.as_tensor(value) if is_tensor and not isinstance(value, torch.Tensor) else value
