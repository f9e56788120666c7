"""Matches a kernel's parameters to its op's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from phikernels.entries import Kernel, qualified_name
from phikernels.errors import InvalidArgumentError
from phikernels.schema import REQUIRED, Attrs, Op


def accepted(function: Callable[..., Any], attrs: Attrs) -> Attrs:
    """Those of `attrs` that a function has parameters for."""
    parameters = inspect.signature(function).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return attrs
    return {name: value for name, value in attrs.items() if name in parameters}


def accepted_by(kernel: Kernel, op: Op, attrs: Attrs) -> Attrs:
    """`accepted`, with the signature read only once: a sparse network plans afresh for each new set of sites."""
    return {name: attrs[name] for name in _attribute_names(kernel, op)}


@functools.lru_cache(maxsize=1024)
def _attribute_names(kernel: Kernel, op: Op) -> tuple[str, ...]:
    return tuple(accepted(kernel.function, op.defaults))


def check_kernel(op: Op, function: Callable[..., Any]) -> None:
    """A kernel takes a context, then the op's tensors by their names, then at least the attributes with no default."""
    if not callable(function):
        raise InvalidArgumentError(f"{op.name}: a kernel must be a function, got {function!r}")
    signature = inspect.signature(function)
    positional = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    taken = accepted(function, op.defaults)
    problems = [
        f"{found} should be {name}" for found, name in zip(positional[1:], op.inputs, strict=False) if found != name
    ]
    problems += [f"{name} is missing" for name, value in op.defaults.items() if value is REQUIRED and name not in taken]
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
        raise InvalidArgumentError(
            f"{op.name}: the signature of {qualified_name(function)} must be ({wanted}), but {problems[0]}"
        )
