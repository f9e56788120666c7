"""Makes a torch function of any op, from its schema.

torch.compile traces this file and what it calls, unless that is marked `uncompiled`. It cannot evaluate
`A | B` on types, which is why the package gives `isinstance` tuples.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry import listing
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry
from phikernels.torch import eager, library
from phikernels.torch.crossing import is_traced, phi_dtype, uncompiled
from phikernels.torch.operands import Operand, parse, present, tensors_of

AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@functools.cache
def function_for(op: Op) -> Callable[..., Any]:
    library.define(op)
    # `bind` reads these cached properties, and torch.compile cannot trace their first use.
    _ = op.inputs, op.defaults

    def function(*tensors: Any, **keywords: Any) -> Any:
        try:
            arguments, attrs = op.bind(tensors, keywords)
            inputs = [parse(name, argument) for name, argument in zip(op.inputs, arguments, strict=True)]
        except InvalidArgumentError as error:
            open_with(op.name, error)
            raise
        route = library.call if is_traced(tensors_of(inputs)) else eager.call
        outputs = [present(output, arguments, inputs) for output in route(op, _autocast(op, inputs), attrs)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    function.__name__ = function.__qualname__ = op.name
    function.__module__, function.__doc__ = "phikernels.torch", op.body.__doc__
    # The op's annotations describe its Metas, not the tensors that this function takes.
    parameters = [p.replace(annotation=p.empty) if p.name in op.inputs else p for p in op.signature.parameters.values()]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _autocast(op: Op, inputs: Sequence[Operand]) -> Sequence[Operand]:
    """Torch's own policy: a convolution runs in the low precision, and other ops in the widest among their inputs."""
    floats = [each.values for each in inputs if _is_autocast(each.values)]
    if not floats:
        return inputs
    dtype = floats[0].dtype if all(values.dtype == floats[0].dtype for values in floats) else torch.float32
    if "kernel" in op.inputs:
        dtype = torch.get_autocast_dtype(floats[0].device.type)
    if not _has_kernel(op.name, dtype):
        dtype = torch.float32
    return [each.with_values(each.values.to(dtype)) if _is_autocast(each.values) else each for each in inputs]


def _is_autocast(values: Any) -> bool:
    return (
        isinstance(values, torch.Tensor)
        and values.dtype in AUTOCAST_DTYPES
        and not values.is_meta
        and torch.is_autocast_enabled(values.device.type)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_kernel(op: str, dtype: torch.dtype) -> bool:
    return _search_registry(op, dtype)


@uncompiled
def _search_registry(op: str, dtype: torch.dtype) -> bool:
    key = _search_registry, op, dtype
    if (found := registry.derived.get(key)) is None:
        found = registry.derived[key] = bool(listing.kernels(op=op, dtype=phi_dtype(dtype)))
    return found
