"""The public ways to add ops, backends, places and kernels."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from phikernels.core import attributes
from phikernels.core.devices import PlaceKind
from phikernels.core.dtypes import DType, as_dtype
from phikernels.core.geometry import Geometry
from phikernels.core.layouts import Layout, as_layout
from phikernels.dispatcher.calls import dispatch
from phikernels.errors import InvalidArgumentError, PhiError, PluginWarning, UnknownOpError
from phikernels.registry import annotations, discovery
from phikernels.registry.entries import Arg, Backend, Kernel, KernelKey, qualified_name
from phikernels.registry.schema import BUILT_IN_PREFIX, Op, Samples, Shortcut, Workloads
from phikernels.registry.signatures import check_definition, check_kernel
from phikernels.registry.tables import registry

F = TypeVar("F", bound=Callable[..., Any])

AUTOCASTS = ("lower", "promote", "float32")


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
    workloads: Workloads | str | None = None,
    mutates: Sequence[str] = (),
    views: Mapping[str, str] | None = None,
    structure: Mapping[str, str] | None = None,
    geometry: Callable[..., Geometry] | None = None,
    rulebooks: Sequence[str] | None = None,
    shape_only: Collection[str] | Callable[..., Collection[str]] = (),
    shortcut: Callable[..., Shortcut | None] | None = None,
    autocast: str | None = None,
    tolerance: float | Mapping[Any, float] | None = None,
    random: bool = False,
    flops: Callable[..., int] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define an op from a function whose signature is its schema, and return the callable op.

    Positional parameters are tensors, and keyword-only ones are attributes. The body receives a Meta for each tensor,
    raises on bad arguments and returns a Meta for each output. It must depend on nothing else, as it is not run again
    for a repeated call. One dot in `name` makes a namespace. docs/adding-an-op.md explains each rule.

    key: the tensor whose layout and dtype choose the kernel; by default the first.
    grad: the gradient op. Its parameters bind by name to this op's inputs, outputs, attributes and `<output>_grad`.
    normalize: `(*metas, **attrs)` to the attributes that it makes canonical.
    bounds: `(*metas, **attrs)` to the valid `range` of each index argument, by name.
    samples: `(dtype)` to `(tensors, attrs)` pairs for `phikernels check`, or such a function's "module:name".
    validate: `(*tensors, **attrs)`, for any other check that needs the data. It runs on every call.
    workloads: `(dtype)` to `(name, (tensors, attrs))` pairs for `phikernels bench`, or its "module:name".
    mutates: the inputs that kernels write in place.
    views: for each output that may share an input's memory, that input.
    structure: for each output that has an input's sites or offsets, that input. Kernels may return bare values.
    geometry: `(*metas, **attrs)` to the Geometry that kernels find as `ctx.geometry`.
    rulebooks: the inputs and outputs that may be a Rulebook; by default those named `rulebook`.
    shape_only: a gradient op's inputs whose values are not read, or a function from `(**attrs)` to them.
    shortcut: `(wanted, *metas, **attrs)` to a cheaper call that gives the gradients of the `wanted` inputs, or None.
    autocast: "lower", "promote" or "float32"; by default "lower" if an input is named `kernel`, else "promote".
    tolerance: how far kernels may differ from `reference`, for all dtypes or by dtype.
    random: whether the outputs differ from run to run, so that their values are not compared.
    flops: `(*tensors, **attrs)` to the floating-point operations of a call, for PyTorch's FlopCounterMode.
    """
    is_valid = isinstance(name, str) and name.count(".") <= 1 and all(map(str.isidentifier, name.split(".")))
    if not is_valid or name.startswith(BUILT_IN_PREFIX):
        raise InvalidArgumentError(
            f"define_op: name must be an identifier, or a namespace other than phi, a dot and an identifier; "
            f"got {name!r}"
        )
    output_names = _names(outputs)

    def define(body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(body)
        def call(*tensors: Any, **attrs: Any) -> Any:
            return dispatch(op.name, *tensors, **attrs)

        call.__name__ = name.rpartition(".")[2]
        inputs = [p.name for p in inspect.signature(body).parameters.values() if p.kind is not p.KEYWORD_ONLY]
        named_rulebook = [*(each for each in inputs if "rulebook" in each), *({"rulebook"} & set(output_names))]
        usual_autocast = "lower" if "kernel" in inputs else "promote"
        op = Op(
            name=name,
            body=body,
            function=call,
            outputs=output_names,
            annotations=annotations.read(body, output_names),
            key=key,
            grad=grad,
            normalize=normalize,
            bounds=bounds,
            validate=validate,
            samples=samples,
            workloads=workloads,
            mutates=_names(mutates),
            views=dict(views or {}),
            structure=dict(structure or {}),
            geometry=geometry,
            rulebooks=frozenset(named_rulebook if rulebooks is None else _names(rulebooks)),
            shape_only=shape_only if callable(shape_only) else _names(shape_only),
            shortcut=shortcut,
            autocast=attributes.choice(f"{name}: autocast", autocast or usual_autocast, AUTOCASTS),
            tolerance=_tolerances(f"{name}: tolerance", tolerance),
            random=attributes.flag(f"{name}: random", random),
            flops=flops,
            plugin=discovery.running_plugin(),
        )
        check_definition(op)
        with registry.lock:
            registry.add_op(op)
            _admit_waiting_kernels(op)
        return call

    return define


def _names(given: Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _tolerances(name: str, given: Any) -> dict[DType | None, float]:
    """Return the tolerances by dtype, with None for every dtype."""
    by_dtype = given if isinstance(given, Mapping) else {} if given is None else {None: given}
    found = {key if key is None else as_dtype(key, name): attributes.real(name, by_dtype[key]) for key in by_dtype}
    if not all(0 <= value < math.inf for value in found.values()):
        raise InvalidArgumentError(f"{name} must be finite and not negative, got {given!r}")
    return found


def _admit_waiting_kernels(op: Op) -> None:
    """A kernel that does not fit is dropped with a warning, since the op's author is not to blame."""
    ready = [each for each in registry.waiting if each[0].key.op == op.name]
    registry.waiting[:] = [each for each in registry.waiting if each not in ready]
    for kernel, override in ready:
        try:
            check_kernel(op, kernel)
            registry.add_kernels([kernel], override)
        except PhiError as error:
            warnings.warn(f"the kernel {kernel} is not used: {error}", PluginWarning, stacklevel=1)


def register_backend(backend: Backend) -> Backend:
    """Add a backend from a script, with no package or entry point."""
    discovery.plugins()
    registry.add_backend(backend, discovery.running_plugin())
    return backend


def register_place(kind: PlaceKind) -> PlaceKind:
    """Add a kind of place from a script, with no package or entry point."""
    discovery.plugins()
    registry.add_place_kind(kind, discovery.running_plugin())
    return kind


def register_kernel(
    op: str,
    *,
    backend: str,
    layout: Layout | str = Layout.ANY,
    dtypes: Iterable[Any],
    inputs: Mapping[str, Arg] | None = None,
    supports: Callable[..., str | None] | None = None,
    override: bool = False,
    variant: str | None = None,
    priority: int = 0,
    allows_shortcut: bool = False,
) -> Callable[[F], F]:
    """Register `kernel(ctx, *tensors, **attrs)` under one key for each of `dtypes`. The function is returned as it is.

    inputs: the form in which the kernel wants each named tensor.
    supports: `(*metas, **attrs)` to None, or to the reason for declining a call.
    override: go before another function's kernel of the same variant, until `unregister_kernel`.
    variant: a name that tells this kernel from others under the same key.
    priority: among a key's variants, the highest is tried first.
    allows_shortcut: for a gradient kernel, whether the forward op's `shortcut` may be used in its place.
    """
    is_one = isinstance(dtypes, str | type | np.dtype) or not isinstance(dtypes, Iterable)
    listed = [as_dtype(dtype, "dtypes") for dtype in ([dtypes] if is_one else dtypes)]
    if not listed:
        raise InvalidArgumentError(f"{op}: dtypes must name at least one dtype")
    if variant is not None and (not isinstance(variant, str) or not variant or "/" in variant):
        raise InvalidArgumentError(f"{op}: variant must be a name with no slash, got {variant!r}")
    rank, kernel_layout = attributes.integer(f"{op}: priority", priority), as_layout(layout)

    def register(function: F) -> F:
        with registry.lock:
            # A plugin that is still being imported may declare its backend further down.
            if discovery.all_declared() or backend in registry.backends:
                discovery.find_backend(backend)
            definition, plugin = _op_for_kernel(op), discovery.running_plugin()
            keys = [KernelKey(definition.name if definition else op, backend, kernel_layout, each) for each in listed]
            rest = function, dict(inputs or {}), supports, plugin, variant, rank, allows_shortcut
            kernels = [Kernel(key, *rest) for key in keys]
            if definition is None:
                registry.waiting += [(kernel, override) for kernel in kernels]
            else:
                check_kernel(definition, kernels[0])
                registry.add_kernels(kernels, override)
        return function

    return register


def _op_for_kernel(name: str) -> Op | None:
    """Return None for an op that may be installed later. In a script, an unknown name with no namespace is a typo."""
    try:
        return discovery.find_op(name)
    except UnknownOpError:
        if isinstance(name, str) and ("." in name or not discovery.is_settled()):
            return None
        raise


def unregister_kernel(function: Callable[..., Any]) -> None:
    """Remove a function from all its keys. Any kernel that it overrode serves again."""
    if not registry.remove_kernels(lambda kernel: kernel.function == function):
        raise InvalidArgumentError(f"unregister_kernel: {qualified_name(function)} is not a registered kernel")
