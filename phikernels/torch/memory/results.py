"""Gives an op's outputs to torch, in the forms that its arguments came in."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.tensors.base import Tensor
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch.memory.crossing import to_torch, torch_dtype
from phikernels.torch.memory.devices import device_at, torch_stream
from phikernels.torch.memory.indexes import FrozenIndex, Index, unwrap, wrap
from phikernels.torch.memory.operands import Operand, Ragged, Sparse, Structured
from phikernels.torch.modes import uncompiled


def present(output: Operand, arguments: Sequence[Any], inputs: Sequence[Operand], keeps_frozen: bool) -> Any:
    """Return an output in the form that the arguments came in."""
    if type(output) is list:
        return [present(member, arguments, inputs, keeps_frozen) for member in output]
    if type(output) is not Structured:
        return _for_torch(output, keeps_frozen) if type(output) is Tensor else output
    values, structure, grid = output
    assert isinstance(values, torch.Tensor)
    if grid is not None and len(structure) == 2:
        crows, cols = [_thawed(part) for part in structure]
        return torch.sparse_csr_tensor(crows, cols, values, (*grid, *values.shape[1:]), check_invariants=False)
    is_frozen = is_torch_sparse = False
    for argument, operand in zip(arguments, inputs, strict=True):
        for given, each in zip(argument, operand, strict=True) if type(operand) is list else [(argument, operand)]:
            for part in each.structure if type(each) is Structured else ():
                is_frozen = is_frozen or isinstance(part, FrozenIndex)
                is_torch_sparse = is_torch_sparse or isinstance(given, torch.Tensor)
    parts = []
    for part in structure:
        parts.append(
            _thawed(part) if not is_frozen else part if isinstance(part, FrozenIndex) else FrozenIndex(part, None)
        )
    if grid is None:
        return Ragged(values, parts[0] if len(parts) == 1 else tuple(parts))
    shape = (*grid, *values.shape[1:])
    if is_torch_sparse:
        return torch.sparse_coo_tensor(unwrap(parts[0]), values, shape, check_invariants=False).coalesce()
    return Sparse(parts[0], values, shape)


def _thawed(part: Index) -> Any:
    return part.thaw() if isinstance(part, FrozenIndex) else part


@uncompiled
def _for_torch(frozen: Tensor, keeps_frozen: bool = False) -> Any:
    with torch_stream(device_at(frozen.place)):
        return wrap(frozen, torch_dtype(frozen.dtype)) if keeps_frozen else to_torch(frozen)


def as_torch_leaf(leaf: Any) -> torch.Tensor | None:
    """Return a leaf as a torch tensor, for reading only. A Rulebook becomes None, and its user finds it again."""
    if isinstance(leaf, Tensor):
        return None if isinstance(leaf, Rulebook) else _for_torch(leaf)
    tensor: torch.Tensor | None = unwrap(leaf)
    return tensor
