"""Makes a torch function of any op.

torch.compile traces this file and what it calls, unless that is marked `uncompiled`. It cannot evaluate
`A | B` on types, which is why the package gives `isinstance` tuples.
"""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from phikernels.core import lists
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry import listing
from phikernels.registry.discovery import find_op
from phikernels.registry.namespaces import Namespace
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry
from phikernels.torch import direct, internals
from phikernels.torch.grad import autograd, mutation
from phikernels.torch.memory import devices, kernel_calls
from phikernels.torch.memory.crossing import is_recorded, phi_dtype, uncompiled
from phikernels.torch.memory.operands import Operand, leaves_of, map_values, parse, present, values_of
from phikernels.torch.operators import library, schemas

AUTOCAST_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


@functools.cache
def function_for(op: Op) -> Callable[..., Any]:
    library.define(op)
    # `bind` reads these cached properties, and torch.compile cannot trace their first use.
    _ = op.inputs, op.defaults
    direct_count = len(op.inputs) if direct.may_serve(op) else None

    def function(*arguments: Any, **attrs: Any) -> Any:
        if len(arguments) == direct_count and not torch.compiler.is_dynamo_compiling():
            returned = direct.call(op, arguments, attrs)
            if returned is not direct.NOT_DIRECT:
                return returned
        return _call(op, arguments, attrs)

    function.__name__, function.__qualname__ = op.name.rpartition(".")[2], op.name
    function.__module__, function.__doc__ = "phikernels.torch", op.body.__doc__
    # The op's annotations describe its Metas, not the tensors that this function takes.
    parameters = [p.replace(annotation=p.empty) if p.name in op.inputs else p for p in op.signature.parameters.values()]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return function


def _call(op: Op, arguments: Sequence[Any], attrs: Attrs, is_shielded: bool = False) -> Any:
    # Where torch.compile gives up on this function, as it does for torch's sparse tensors, it would try its callees.
    if not (is_shielded or torch.compiler.is_dynamo_compiling()):
        return _call_uncompiled(op, arguments, attrs, True)
    try:
        arguments, attrs = op.bind(arguments, attrs)
        named = zip(op.inputs, arguments, strict=True)
        inputs = [parse(name, argument, name in op.annotations.list_inputs) for name, argument in named]
        if op.mutates:
            mutation.check_writable(op, arguments)
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    if internals.is_any_autocast_enabled() and not op.mutates:
        inputs = _autocast(op, inputs)
    leaves = leaves_of(inputs)
    if is_recorded(leaves):
        outputs, _ = schemas.call(schemas.Schemas(op, *_definition(op.name)), inputs, attrs, may_write=True)
    else:
        outputs = _call_eagerly(op, inputs, leaves, attrs)
    presented = [
        arguments[op.inputs.index(name)] if name in op.mutates else present(output, arguments, inputs)
        for name, output in zip(op.outputs, outputs, strict=True)
    ]
    return presented[0] if len(presented) == 1 else tuple(presented)


_call_uncompiled = uncompiled(_call)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _definition(name: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    return _define(name)


@uncompiled
def _define(name: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """Define the op again if it has been renamed or replaced since its function was made."""
    return library.define(find_op(name))[1:]


def _call_eagerly(op: Op, inputs: Sequence[Operand], leaves: Sequence[Any], attrs: Attrs) -> list[Operand]:
    """Pass by torch's dispatcher, so that frozen indexes reach the kernels, and autograd keeps them as they are."""
    if not autograd.is_tracked(leaves):
        return kernel_calls.run(op, inputs, attrs, devices.torch_options())
    if not internals.are_transforms_active():
        inputs = kernel_calls.with_indexes_kept(op, inputs, attrs)
    return autograd.call(autograd.Step(library.run, op, attrs, devices.torch_options()), inputs)


def _autocast(op: Op, inputs: Sequence[Operand]) -> list[Operand]:
    """Cast the floating inputs by the op's `autocast` rule, or to float32 if it has no kernel for that dtype."""
    floats = [values for each in inputs for values in lists.members(values_of(each)) if _is_autocast(values)]
    if not floats:
        return list(inputs)
    dtype = torch.float32
    if op.autocast == "lower":
        dtype = torch.get_autocast_dtype(floats[0].device.type)
    elif op.autocast == "promote" and all(values.dtype == floats[0].dtype for values in floats):
        dtype = floats[0].dtype
    if not _has_kernel(op.name, dtype):
        dtype = torch.float32
    return [map_values(lambda values: values.to(dtype) if _is_autocast(values) else values, each) for each in inputs]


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


@functools.cache
def namespace(prefix: str) -> types.ModuleType:
    """Present the ops whose names start with `prefix` as a module, whose attributes torch.compile does not trace."""
    ops, module = Namespace(prefix, function_for), types.ModuleType(f"phikernels.torch.{prefix}".removesuffix("."))

    def attribute(name: str) -> Any:
        if (found := registry.derived.get((module, name))) is None:
            with registry.lock:
                found = getattr(ops, name)
                found = namespace(f"{prefix}{name}.") if isinstance(found, Namespace) else found
                registry.derived[module, name] = found
        return found

    vars(module).update(__getattr__=attribute, __dir__=ops.__dir__)
    return module


EVERY_OP = namespace("")


def dispatch(op: str, /, *tensors: Any, **attrs: Any) -> Any:
    """Call the op with this name on torch tensors."""
    if not torch.compiler.is_compiling():
        return function_for(find_op(op))(*tensors, **attrs)
    found: Any = EVERY_OP
    for part in op.split("."):
        found = getattr(found, part)
    return found(*tensors, **attrs)
