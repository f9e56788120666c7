"""Links an op to its gradient op, by the names of their parameters."""

from collections.abc import Callable, Mapping
from typing import Any

from phikernels.discovery import find_op
from phikernels.dispatcher import as_tuple, dispatch
from phikernels.errors import InvalidArgumentError
from phikernels.planning import analyse, bind
from phikernels.schema import REQUIRED, Attrs, Op
from phikernels.settings import current, using
from phikernels.tensors import Tensor


def vjp(op: str, /, *tensors: Any, **attrs: Any) -> tuple[Any, Callable[[Any], tuple[Tensor | None, ...]]]:
    """Run an op, and return its outputs with a pullback.

    The pullback takes the gradient of the first output and returns one entry for each tensor argument, None where
    there is no gradient. It runs under the options of this call. Gradients are dense, and shaped like the values.
    """
    forward = find_op(op)
    backward, settings = gradient_op(forward), current()
    inputs, attrs = bind(forward, tensors, attrs)
    outputs = dispatch(op, *inputs, **attrs)
    canonical = analyse(forward, inputs, attrs).attrs
    saved = dict(zip(forward.outputs, as_tuple(outputs), strict=True)) | dict(zip(forward.inputs, inputs, strict=True))
    saved = {name: value for name, value in saved.items() if name in backward.inputs}

    def pullback(out_grad: Any) -> tuple[Tensor | None, ...]:
        arguments, grad_attrs = gradient_call(backward, saved | {"out_grad": out_grad}, canonical)
        with using(settings):
            gradients = as_tuple(dispatch(backward.name, *arguments, **grad_attrs))
        by_name = dict(zip(backward.outputs, gradients, strict=True))
        return tuple(by_name.get(f"{name}_grad") for name in forward.inputs)

    return outputs, pullback


def gradient_op(forward: Op) -> Op:
    """The op's gradient op, once it is known that each of its parameters and outputs has a meaning."""
    if forward.grad is None:
        raise InvalidArgumentError(f"{forward.name} has no gradient")
    backward = find_op(forward.grad)
    strays = [name for name in backward.inputs if name not in (*forward.inputs, *forward.outputs, "out_grad")]
    strays += [name for name, value in backward.defaults.items() if value is REQUIRED and name not in forward.defaults]
    if strays:
        raise InvalidArgumentError(
            f"{backward.name}: {strays[0]} is not an input, output or attribute of {forward.name}, nor out_grad"
        )
    wanted = [f"{name}_grad" for name in forward.inputs]
    if not set(backward.outputs) <= set(wanted):
        raise InvalidArgumentError(f"{backward.name}: its outputs {backward.outputs} must be named from {wanted}")
    return backward


def gradient_call(backward: Op, tensors: Mapping[str, Any], attrs: Attrs) -> tuple[list[Any], Attrs]:
    """A gradient op's arguments, picked from the forward's named tensors (and `out_grad`) and attributes."""
    return [tensors[name] for name in backward.inputs], {k: v for k, v in attrs.items() if k in backward.defaults}
