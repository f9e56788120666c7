"""Checks an op's definition, and matches a kernel's parameters to its op's."""

import inspect
from collections.abc import Callable
from typing import Any

from phikernels.core.caches import cache
from phikernels.errors import InvalidArgumentError
from phikernels.registry.entries import Arg, Kernel, qualified_name
from phikernels.registry.schema import REQUIRED, Attrs, Op


def accepted(function: Callable[..., Any], attrs: Attrs) -> Attrs:
    """Those of `attrs` that a function has parameters for."""
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return attrs
    return {name: value for name, value in attrs.items() if name in parameters}


@cache(1024)
def attributes_of(kernel: Kernel, op: Op, member: str = "function") -> tuple[str, ...]:
    """Return the attributes that a kernel, or its `supports`, is given."""
    function = getattr(kernel, member)
    named = inspect.signature(function).parameters
    return tuple(name for name in accepted(function, op.defaults) if name in named or name not in op.grad_only)


@cache(1024)
def lacking_from(kernel: Kernel, op: Op) -> tuple[str, ...]:
    """Return the attributes that could change a kernel's result, but that it does not know.

    `**attrs` does not show that it knows an `implied` one. It is still given that, since it may pass its attributes on.
    """
    named = inspect.signature(kernel.function).parameters
    known = {name for name in attributes_of(kernel, op) if name in named or name not in op.implied}
    # A kernel finds the place in its context.
    return tuple(name for name in op.defaults if name not in {*known, *op.grad_only, op.annotations.place_attribute})


def check_definition(op: Op) -> None:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if any(parameter.kind in variadic for parameter in op.signature.parameters.values()):
        raise InvalidArgumentError(
            f"{op.name}: an op names each of its parameters, so it cannot take * or **; "
            "annotate a list of tensors as `list[phi.Meta]`"
        )
    if not op.outputs:
        raise InvalidArgumentError(f"{op.name}: an op needs at least one output")
    for name in op.inputs:
        if (default := op.signature.parameters[name].default) is not None and default is not REQUIRED:
            raise InvalidArgumentError(
                f"{op.name}: {name} is positional, so it is a tensor and can default only to None; "
                "put attributes after a *"
            )
    single_inputs = tuple(name for name in op.inputs if name not in op.annotations.list_inputs)
    for rule, names, known in [
        ("key", [op.key] if op.key is not None else [], op.inputs),
        ("each of mutates", op.mutates, op.inputs),
        ("each of shape_only", () if callable(op.shape_only) else op.shape_only, op.inputs),
        ("each value of per_entry", (op.per_entry or {}).values(), single_inputs),
        (
            "each of columnwise, and each key of per_entry,",
            [*op.columnwise, *(op.per_entry or ())],
            (*op.inputs, *op.outputs),
        ),
        ("each of implied and grad_only", [*op.implied, *op.grad_only], tuple(op.defaults)),
        ("each of rulebooks", op.rulebooks, (*op.inputs, *op.outputs)),
        ("each key of views and structure", [*op.views, *op.structure], op.outputs),
        ("each value of views and structure", [*op.views.values(), *op.structure.values()], op.inputs),
    ]:
        for name in names:
            if name not in known:
                raise InvalidArgumentError(f"{op.name}: {rule} must be one of {', '.join(known)}, got {name!r}")


def check_kernel(op: Op, kernel: Kernel) -> None:
    _check_parameters(op, kernel.function)
    for name, wanted in kernel.inputs.items():
        if name not in op.inputs or not isinstance(wanted, Arg):
            raise InvalidArgumentError(
                f"{op.name}: inputs must map some of {', '.join(op.inputs)} to an Arg, got {name!r}: {wanted!r}"
            )
    if kernel.supports is not None and not callable(kernel.supports):
        raise InvalidArgumentError(f"{op.name}: supports must be a function, got {kernel.supports!r}")


def _check_parameters(op: Op, function: Callable[..., Any]) -> None:
    """A kernel takes a context, then the op's tensors by their names, then at least the attributes with no default."""
    if not callable(function):
        raise InvalidArgumentError(f"{op.name}: a kernel must be a function, got {function!r}")
    signature = inspect.signature(function)
    positional = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    taken = accepted(function, op.defaults)
    problems = [
        f"{found} should be {name}" for found, name in zip(positional[1:], op.inputs, strict=False) if found != name
    ]
    required = [name for name, value in op.defaults.items() if value is REQUIRED and name not in op.grad_only]
    problems += [f"{name} is missing" for name in required if name not in (*taken, op.annotations.place_attribute)]
    problems += [
        f"the op has no attribute {name}"
        for name, p in signature.parameters.items()
        if p.kind is p.KEYWORD_ONLY and name not in op.defaults
    ]
    try:
        signature.bind("ctx", *op.inputs, **taken)
    except TypeError as error:
        problems.append(str(error))
    if problems:
        wanted = ", ".join(["ctx", *op.inputs, *(["*", *op.defaults] if op.defaults else [])])
        # The author cannot read such an op's definition in any file.
        origin = f"\n{inspect.getdoc(op.body)}" if op.is_on_demand and op.body.__doc__ else ""
        raise InvalidArgumentError(
            f"{op.name}: the signature of {qualified_name(function)} must be ({wanted}), but {problems[0]}{origin}"
        )
