"""Serves in-place ops where torch must see the write: the op works on copies, and `copy_` writes them back.

Autograd, torch.func and torch.compile all know what `copy_` does, to a view too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.core import lists
from phikernels.errors import InvalidArgumentError
from phikernels.registry.schema import Op
from phikernels.torch.memory.operands import Operand, Ragged, Sparse, map_values, values_of


def result_names(op: Op) -> tuple[str, ...]:
    """Name what an op returns when it works on copies: its outputs, then any other inputs that it wrote."""
    return (*op.outputs, *[name for name in op.mutates if name not in op.outputs])


def with_written(op: Op, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Return one entry for each of `result_names`."""
    return [*outputs, *(inputs[op.inputs.index(name)] for name in result_names(op)[len(outputs) :])]


def copied(op: Op, inputs: Sequence[Operand]) -> list[Operand]:
    """Replace each input that the op writes with a copy."""
    named = zip(op.inputs, inputs, strict=True)
    return [map_values(_copy, operand) if name in op.mutates else operand for name, operand in named]


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def write_back(op: Op, inputs: Sequence[Operand], results: Sequence[Operand]) -> list[Operand]:
    """Copy the results into the inputs that the op writes, and return its outputs, with those inputs among them."""
    named = dict(zip(result_names(op), results, strict=True))
    for name in op.mutates:
        given = inputs[op.inputs.index(name)]
        for target, new in zip(lists.members(values_of(given)), lists.members(values_of(named[name])), strict=False):
            target.copy_(new)
        named[name] = None if named[name] is None else given
    return [named[name] for name in op.outputs]


def check_writable(op: Op, arguments: Sequence[Any]) -> None:
    """Refuse an argument that would be copied on its way to the kernel, since the write would be lost."""
    for name in op.mutates:
        given = arguments[op.inputs.index(name)]
        for member in given if name in op.annotations.list_inputs and given is not None else [given]:
            values = member.values if isinstance(member, (Sparse, Ragged)) else member
            if values is not None and not isinstance(values, torch.Tensor):
                raise InvalidArgumentError(
                    f"{name} is written in place, so it must be a torch tensor, got {type(values).__name__}"
                )
            if values is not None and values.is_sparse and not values.is_coalesced():
                raise InvalidArgumentError(f"{name} is written in place, so it must be coalesced")
