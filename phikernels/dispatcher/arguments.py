"""The first step of a call: matches the arguments to the op's inputs, and makes Tensors of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from phikernels.core import foreign
from phikernels.core.devices import CPU
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry.schema import Attrs, Op
from phikernels.tensors.base import Tensor, as_tensor
from phikernels.tensors.conversion import converted
from phikernels.tensors.rulebooks import Rulebook

# For each input: a Tensor, a list of Tensors, or None. Where no kernel will run, a Meta may stand for a Tensor.
Arguments = tuple[Any, ...]


def bind(
    op: Op, arguments: Sequence[Any], keywords: Attrs, convert: Callable[[Any, str, str], Any] | None = None
) -> tuple[Arguments, Attrs]:
    """Return one entry for each of the op's inputs, and the attributes that were given.

    `convert(value, name, label)` replaces the usual conversion of each argument or list member.
    """
    try:
        values, attrs = op.bind(arguments, keywords)
        convert = convert or (lambda value, name, label: as_argument(op, value, name, label))
        return tuple(_each(op, name, value, convert) for name, value in zip(op.inputs, values, strict=True)), attrs
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise


def bind_to_inspect(op: Op, arguments: Sequence[Any], keywords: Attrs) -> tuple[Arguments, Attrs]:
    """Bind for a call that will not run. Only the arguments' forms matter."""

    def convert(value: Any, name: str, label: str) -> Any:
        return as_argument(op, foreign.inspectable(value, label), name, label)

    return bind(op, arguments, keywords, convert)


def _each(op: Op, name: str, value: Any, convert: Callable[[Any, str, str], Any]) -> Any:
    if value is None:
        return None
    if name not in op.annotations.list_inputs:
        return convert(value, name, name)
    if not isinstance(value, list | tuple) or hasattr(value, "_as_phi_tensor"):
        found = "one tensor" if hasattr(value, "shape") else type(value).__name__
        raise InvalidArgumentError(f"{name} must be a list of tensors, got {found}")
    for at, member in enumerate(value):
        if member is None:
            raise InvalidArgumentError(f"{name}[{at}] must be a tensor, got None")
    return [convert(member, name, f"{name}[{at}]") for at, member in enumerate(value)]


def as_argument(op: Op, value: Any, name: str, label: str) -> Tensor | Meta:
    if isinstance(value, Meta):
        return value
    # A Rulebook's length is unknown until its table is built, so no other argument's shape checks could trust it.
    if isinstance(value, Rulebook) and name not in op.rulebooks:
        return as_tensor(value.data, label)
    return converted(value, label)


def is_copied(value: Any, tensor: Tensor) -> bool:
    """Say whether making `tensor` of `value` copied it, so that a write to the tensor would not reach the caller."""
    if isinstance(value, np.ndarray):
        return not value.dtype.isnative
    if isinstance(value, list | tuple):
        return True
    if isinstance(value, Tensor):
        return False
    if hasattr(value, "__dlpack__") or hasattr(value, "tocsr") or tensor.place is not CPU:
        return not foreign.is_shared(tensor.data, value)
    # Anything else was read by NumPy. If reading it again gives other memory, each reading is a copy.
    return tensor.data.size > 0 and not np.may_share_memory(np.asarray(value), tensor.data)


def finish_writes(written: Sequence[tuple[Any, Tensor]]) -> None:
    """Complete an in-place call for each mutated argument, given as the caller's object and the Tensor made of it."""
    for value, tensor in written:
        if isinstance(value, np.ndarray) and not value.dtype.isnative:
            value[...] = tensor.data
