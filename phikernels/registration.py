"""The public ways to add ops, backends, places and kernels."""

import functools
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
from phikernels.registry.schema import BUILT_IN_PREFIX, Op, Samples, Workloads
from phikernels.registry.signatures import check_definition, check_kernel
from phikernels.registry.tables import Definer, registry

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
    rulebooks: Sequence[str] = (),
    shape_only: Collection[str] | Callable[..., Collection[str]] = (),
    per_entry: Mapping[str, str] | None = None,
    columnwise: Sequence[str] = (),
    implied: Mapping[str, Any] | None = None,
    grad_only: Sequence[str] = (),
    autocast: str = "promote",
    tolerance: float | Mapping[Any, float] | None = None,
    random: bool = False,
    known_as: Sequence[str] = (),
    flops: Callable[..., int | dict[str, int]] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Define an op from a function whose signature is its schema, and return the callable op.

    Positional parameters are tensors, and keyword-only ones are attributes. The body receives a Meta for each tensor,
    raises on bad arguments and returns a Meta for each output. It must depend on nothing else, as it is not run again
    for a repeated call. One dot in `name` makes a namespace. Below, `metas` are the inputs' Metas.

    outputs: the outputs' names.
    key: the input whose layout and dtype choose the kernel; by default the first, or with none the first output.
    grad: the gradient op. Its parameters bind by name to this op's inputs, outputs, attributes and `<output>_grad`.
    normalize: `(*metas, **attrs)` to a dict of the attributes that it makes canonical.
    bounds: `(*metas, **attrs)` to the valid `range` of each index argument, by name. The dispatcher checks them.
    samples: `(dtype)` to `(tensors, attrs)` pairs for `phikernels check`, or such a function's "module:name".
    validate: `(*tensors, **attrs)`, for any other check that needs the data. It runs on every call.
    workloads: `(dtype)` to `(name, (tensors, attrs))` pairs for `phikernels bench`, or its "module:name". By default
        the largest sample is timed.
    mutates: the inputs that kernels write in place.
    views: for each output that may share an input's memory, that input.
    structure: for each output that has an input's sites or offsets, that input. Kernels may then return bare values.
        A ragged output with fewer levels keeps the outer ones.
    geometry: `(*metas, **attrs)` to the Geometry that kernels find as `ctx.geometry`.
    rulebooks: the inputs and outputs that may be a Rulebook, whose table is built only on request.
    shape_only: a gradient op's inputs whose values are not read, or a function from `(**attrs)` to them. Kernels get
        zeros, or None for an optional input that is an output of the forward op. In a dict, each such input has the
        names of the outputs that do read it, and is left out only when none of those is needed.
    per_entry: for each dense input or output that has a row for each entry of a sparse matrix, that matrix. `{}` says
        that there is none. It lets a CSR kernel serve a COO matrix that is not sorted by row.
    columnwise: the inputs and outputs of shape `[rows, ...]` whose columns the op treats one by one, in the same way.
        `torch.vmap` over these inputs is then one call, and not a loop.
    implied: the value of an attribute for a kernel or a case file that does not name it, where that is not its
        default. With it, a default can change and kernels that were written before stay right.
    grad_only: the attributes that only the gradient op reads, so that this op's kernels need not take them.
    autocast: what PyTorch's autocast computes in: "lower" for its low precision, "promote" for the widest dtype among
        the inputs, or "float32".
    tolerance: how far kernels may differ from `reference`, for all dtypes or by dtype.
    random: whether the outputs differ from run to run, so that their values are not compared.
    known_as: other libraries' names for the op. They do not call it, but the error for an unknown op leads here.
    flops: `(*tensors, **attrs)` to the floating-point operations of a call, for PyTorch's FlopCounterMode. A dict
        gives them for each output, so that an output which is not needed is not counted.
    """
    is_valid = isinstance(name, str) and all(map(str.isidentifier, name.split(".")))
    if not is_valid or name.startswith(BUILT_IN_PREFIX) or (name.count(".") > 1 and not registry.definer_of(name)):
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
            rulebooks=frozenset(_names(rulebooks)),
            shape_only=shape_only if callable(shape_only) or isinstance(shape_only, Mapping) else _names(shape_only),
            per_entry=None if per_entry is None else dict(per_entry),
            known_as=_names(known_as),
            columnwise=frozenset(_names(columnwise)),
            implied=dict(implied or {}),
            grad_only=frozenset(_names(grad_only)),
            autocast=attributes.choice(f"{name}: autocast", autocast, AUTOCASTS),
            tolerance=_tolerances(f"{name}: tolerance", tolerance),
            random=attributes.flag(f"{name}: random", random),
            flops=flops,
            plugin=discovery.running_plugin(),
            is_on_demand=registry.definer_of(name) is not None,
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
    """A kernel that does not fit is dropped with a warning, since the op's author is not to blame.

    If it waited only because its op is defined on demand, its plugin fails as it would have at the registration.
    """
    ready = [each for each in registry.waiting if each[0].key.op == op.name]
    registry.waiting[:] = [each for each in registry.waiting if each not in ready]
    for kernel, override in ready:
        try:
            check_kernel(op, kernel)
            registry.add_kernels([kernel], override)
        except PhiError as error:
            if op.is_on_demand and kernel.plugin:
                registry.waiting += ready[ready.index((kernel, override)) + 1 :]
                discovery.fail(kernel.plugin, error)
                return _admit_waiting_kernels(op)
            warnings.warn(f"the kernel {kernel} is not used: {error}", PluginWarning, stacklevel=1)


def register_namespace(name: str, define: Callable[[str], object] | str) -> None:
    """Add a namespace whose ops are defined when they are first named, as those of `aten` are.

    `define` is a function or its "module:name". It gets an op's full name, which may have more dots, and passes it to
    `define_op`, or raises UnknownOpError. An ImportError means that the ops' library is not installed. A plugin's
    kernels for such ops wait until they are needed, so that loading the plugin does not import that library.
    """
    if not isinstance(name, str) or not name.isidentifier() or f"{name}." == BUILT_IN_PREFIX:
        raise InvalidArgumentError(f"register_namespace: name must be an identifier other than phi, got {name!r}")
    if not isinstance(define, str) and not callable(define):
        raise InvalidArgumentError(f"register_namespace: define must be a function or 'module:name', got {define!r}")
    with registry.lock:
        if name in registry.definers or any(each.partition(".")[0] == name for each in registry.ops):
            raise InvalidArgumentError(f"register_namespace: the name {name} is taken")
        registry.definers[name] = Definer(define, discovery.running_plugin())
        registry.changed()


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
    deterministic: bool = True,
) -> Callable[[F], F]:
    """Register `kernel(ctx, *tensors, **attrs)` under one key for each of `dtypes`. The function is returned as it is.

    inputs: the form in which the kernel wants each named tensor.
    supports: `(*metas, **attrs)` to None, or to the reason for declining a call.
    override: go before another function's kernel of the same variant, until `unregister_kernel`.
    variant: a name that tells this kernel from others under the same key.
    priority: among a key's variants, the highest is tried first.
    deterministic: False if the last bits may vary from run to run, as with atomics. Such a kernel is never chosen
        while the option `deterministic` is set.
    """
    is_one = isinstance(dtypes, str | type | np.dtype) or not isinstance(dtypes, Iterable)
    listed = [as_dtype(dtype, "dtypes") for dtype in ([dtypes] if is_one else dtypes)]
    if not listed:
        raise InvalidArgumentError(f"{op}: dtypes must name at least one dtype")
    if variant is not None and (not isinstance(variant, str) or not variant or "/" in variant):
        raise InvalidArgumentError(f"{op}: variant must be a name with no slash, got {variant!r}")
    rank, kernel_layout = attributes.integer(f"{op}: priority", priority), as_layout(layout)
    is_deterministic = attributes.flag(f"{op}: deterministic", deterministic)

    def register(function: F) -> F:
        with registry.lock:
            # A plugin that is still being imported may declare its backend further down.
            if discovery.all_declared() or backend in registry.backends:
                discovery.find_backend(backend)
            definition, plugin = _op_for_kernel(op), discovery.running_plugin()
            keys = [KernelKey(definition.name if definition else op, backend, kernel_layout, each) for each in listed]
            rest = function, dict(inputs or {}), supports, plugin, variant, rank, is_deterministic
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
    is_on_demand = isinstance(name, str) and registry.definer_of(name)
    if is_on_demand and discovery.running_plugin():
        return registry.ops.get(name)
    try:
        return discovery.find_op(name)
    except discovery.MissingLibraryError:
        return None
    except UnknownOpError:
        if isinstance(name, str) and not is_on_demand and ("." in name or not discovery.is_settled()):
            return None
        raise


def unregister_kernel(function: Callable[..., Any]) -> None:
    """Remove a function from all its keys. Any kernel that it overrode serves again."""
    if not registry.remove_kernels(lambda kernel: kernel.function == function):
        raise InvalidArgumentError(f"unregister_kernel: {qualified_name(function)} is not a registered kernel")
