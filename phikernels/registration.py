"""The public ways to add ops, backends and kernels."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from phikernels import discovery, registry
from phikernels.dispatcher import dispatch
from phikernels.dtypes import as_dtype
from phikernels.entries import Arg, Backend, Kernel, KernelKey, qualified_name
from phikernels.errors import InvalidArgumentError
from phikernels.layouts import Layout, as_layout
from phikernels.schema import REQUIRED, Op, Samples
from phikernels.signatures import check_kernel

F = TypeVar("F", bound=Callable[..., Any])


def define_op(
    name: str,
    *,
    outputs: Sequence[str] = ("out",),
    key: str | None = None,
    grad: str | None = None,
    normalize: Callable[..., Mapping[str, Any]] | None = None,
    bounds: Callable[..., Mapping[str, range]] | None = None,
    samples: Samples | str | None = None,
    validate: Callable[..., None] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define an op from a function whose signature is its schema, and return the callable op.

    Positional parameters are tensors, and keyword-only ones attributes. The body receives a Meta for each tensor,
    raises on bad arguments and returns a Meta for each output. It must depend on nothing else, as it is not run
    again for a repeated call.

    key: the tensor whose layout and dtype choose the kernel; by default the first.
    grad: the gradient op, whose parameters bind by name to this op's inputs, outputs, attributes and `out_grad`.
    normalize: `(*metas, **attrs)` to the attributes that it makes canonical.
    bounds: `(*metas, **attrs)` to the valid `range` of each index argument, by name.
    samples: `(dtype)` to `(tensors, attrs)` pairs for `phikernels check`, or such a function's "module:name".
    validate: `(*tensors, **attrs)`, for any other check that needs the data. It runs on every call.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise InvalidArgumentError(f"define_op: name must be an identifier, got {name!r}")
    output_names = (outputs,) if isinstance(outputs, str) else tuple(outputs)

    def define(body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(body)
        def call(*tensors: Any, **attrs: Any) -> Any:
            return dispatch(name, *tensors, **attrs)

        call.__name__ = name
        plugin = discovery.running_plugin()
        op = Op(name, body, call, output_names, key, grad, normalize, bounds, validate, samples, plugin)
        _check_schema(op)
        registry.add_op(op)
        return call

    return define


def _check_schema(op: Op) -> None:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if any(parameter.kind in variadic for parameter in op.signature.parameters.values()):
        raise InvalidArgumentError(f"{op.name}: an op names each of its parameters, so it cannot take * or **")
    if not op.inputs or not op.outputs:
        raise InvalidArgumentError(f"{op.name}: an op needs at least one tensor argument and one output")
    for name in op.inputs:
        if (default := op.signature.parameters[name].default) is not None and default is not REQUIRED:
            raise InvalidArgumentError(
                f"{op.name}: {name} is positional, so it is a tensor and can default only to None; "
                "put attributes after a *"
            )
    if op.key is not None and op.key not in op.inputs:
        raise InvalidArgumentError(f"{op.name}: key must be one of {', '.join(op.inputs)}, got {op.key!r}")


def register_backend(backend: Backend) -> Backend:
    """Add a backend from a script, with no package or entry point."""
    discovery.plugins()
    registry.add_backend(backend, discovery.running_plugin())
    return backend


def register_kernel(
    op: str,
    *,
    backend: str,
    layout: Layout | str = Layout.ANY,
    dtypes: Iterable[Any],
    inputs: Mapping[str, Arg] | None = None,
    supports: Callable[..., str | None] | None = None,
    override: bool = False,
) -> Callable[[F], F]:
    """Register `kernel(ctx, *tensors, **attrs)` under one key for each of `dtypes`. The function is returned as it is.

    inputs: the form in which the kernel wants each named tensor.
    supports: `(*metas, **attrs)` to None, or to the reason for declining a call.
    override: take the place of another function's kernel, until `unregister_kernel`.
    """
    is_one = isinstance(dtypes, str | type | np.dtype) or not isinstance(dtypes, Iterable)
    listed = [as_dtype(dtype, "dtypes") for dtype in ([dtypes] if is_one else dtypes)]
    if not listed:
        raise InvalidArgumentError(f"{op}: dtypes must name at least one dtype")
    keys = [KernelKey(op, backend, as_layout(layout), dtype) for dtype in listed]

    def register(function: F) -> F:
        with registry.lock:
            # A plugin that is still being imported may declare its backend further down.
            if discovery.all_declared() or backend in registry.backends:
                discovery.find_backend(backend)
            definition = discovery.find_op(op)
            check_kernel(definition, function)
            _check_extras(definition, inputs or {}, supports)
            plugin = discovery.running_plugin()
            registry.add_kernels(
                (Kernel(key, function, dict(inputs or {}), supports, plugin) for key in keys), override
            )
        return function

    return register


def _check_extras(op: Op, inputs: Mapping[str, Arg], supports: object) -> None:
    for name, wanted in inputs.items():
        if name not in op.inputs or not isinstance(wanted, Arg):
            raise InvalidArgumentError(
                f"{op.name}: inputs must map some of {', '.join(op.inputs)} to an Arg, got {name!r}: {wanted!r}"
            )
    if supports is not None and not callable(supports):
        raise InvalidArgumentError(f"{op.name}: supports must be a function, got {supports!r}")


def unregister_kernel(function: Callable[..., Any]) -> None:
    """Remove a function from all its keys. Any kernel that it overrode serves again."""
    if not registry.remove_kernels(lambda kernel: kernel.function == function):
        raise InvalidArgumentError(f"unregister_kernel: {qualified_name(function)} is not a registered kernel")
