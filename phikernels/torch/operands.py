"""How sparse and ragged tensors look in torch, and the one form in which the bridge handles every argument."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from phikernels.errors import InvalidArgumentError
from phikernels.tensors.base import as_tensor
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch.crossing import to_torch, uncompiled
from phikernels.torch.indexes import FrozenIndex, Index, unwrap

# An output of this name is a plan: it is never turned into a torch tensor, so its table is not built.
RULEBOOK = "rulebook"


class Sparse(NamedTuple):
    """`values[i]` at the site `indices[:, i]` of a tensor of `shape`. Rows keep their order."""

    indices: Index
    values: torch.Tensor
    shape: tuple[int, ...]


class Ragged(NamedTuple):
    """Sequence `i` is `values[offsets[i]:offsets[i + 1]]`. A tuple of offsets gives levels, outermost first."""

    values: torch.Tensor
    offsets: Index | tuple[Index, ...]


class Operand(NamedTuple):
    """The values, then any sites or levels. An absent tensor has no parts, and only a sparse one has a `grid`."""

    parts: tuple[Any, ...] = ()
    grid: tuple[int, ...] | None = None

    @property
    def values(self) -> Any:
        return self.parts[0] if self.parts else None

    def with_values(self, values: Any) -> "Operand":
        return Operand((values, *self.parts[1:]), self.grid) if self.parts else self


def tensors_of(operands: Sequence[Operand]) -> list[torch.Tensor]:
    return [unwrap(part) for operand in operands for part in operand.parts if not isinstance(part, Rulebook)]


def device_of(operands: Sequence[Operand]) -> torch.device:
    """The device among the operands, else the CPU."""
    return next((tensor.device for tensor in tensors_of(operands) if not tensor.is_cpu), torch.device("cpu"))


def sites_dtype(operands: Sequence[Operand]) -> torch.dtype:
    """The dtype of an output's sites, which a compiled graph has to know whichever backend makes them."""
    sites = [unwrap(operand.parts[1]) for operand in operands if operand.grid is not None]
    return torch.int32 if sites and sites[0].dtype == torch.int32 else torch.int64


def parse(name: str, argument: Any) -> Operand:
    if argument is None:
        return Operand()
    if isinstance(argument, torch.Tensor) and argument.is_sparse:
        merged = argument.coalesce()
        argument = Sparse(merged.indices(), merged.values(), merged.shape)
    if isinstance(argument, Sparse):
        return _parse_sparse(name, argument)
    if isinstance(argument, Ragged):
        offsets: Any = argument.offsets
        is_nested = isinstance(offsets, (list, tuple)) and len(offsets) > 0 and not isinstance(offsets[0], int)
        levels = [as_part(f"{name}.offsets", level) for level in (offsets if is_nested else [offsets])]
        return Operand((as_part(f"{name}.values", argument.values), *levels))
    return Operand((argument if isinstance(argument, Rulebook) else as_part(name, argument),))


def _parse_sparse(name: str, sparse: Sparse) -> Operand:
    sites, values = as_part(f"{name}.indices", sparse.indices), as_part(f"{name}.values", sparse.values)
    if not isinstance(sparse.shape, (list, tuple)):
        raise InvalidArgumentError(f"{name}.shape must be a tuple of integers, got {sparse.shape!r}")
    shape = tuple(sparse.shape)
    if len(sites.shape) != 2 or shape[sites.shape[0] :] != tuple(values.shape[1:]) or sites.shape[0] > len(shape):
        raise InvalidArgumentError(
            f"{name} must have indices [sparse dims, nnz] and values [nnz, *the other dims] for its shape {shape}, "
            f"got indices {tuple(sites.shape)} and values {tuple(values.shape)}"
        )
    return Operand((values, sites), shape[: sites.shape[0]])


def as_part(name: str, value: Any) -> Index:
    if isinstance(value, FrozenIndex):
        return value
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise InvalidArgumentError(f"{name} has the layout {value.layout}; pass a Sparse or a Ragged")
        return value
    if isinstance(value, np.ndarray):
        return _from_numpy(name, value)
    if isinstance(value, (list, tuple, range)):
        return torch.tensor(value)
    raise InvalidArgumentError(f"{name} must be a torch tensor, got {type(value).__name__}")


@uncompiled
def _from_numpy(name: str, array: Any) -> torch.Tensor:
    """torch itself refuses reversed views and foreign byte order."""
    return to_torch(as_tensor(array, name))


def present(output: Operand, arguments: Sequence[Any], inputs: Sequence[Operand]) -> Any:
    """An output in the form that the arguments came in."""
    if len(output.parts) < 2:
        return output.values
    values, *structure = output.parts
    if any(isinstance(part, FrozenIndex) for operand in inputs for part in operand.parts[1:]):
        structure = [part if isinstance(part, FrozenIndex) else FrozenIndex(part, None) for part in structure]
    else:
        structure = [part.thaw() if isinstance(part, FrozenIndex) else part for part in structure]
    if output.grid is None:
        return Ragged(values, structure[0] if len(structure) == 1 else tuple(structure))
    shape = (*output.grid, *values.shape[1:])
    if any(isinstance(argument, torch.Tensor) and argument.is_sparse for argument in arguments):
        return torch.sparse_coo_tensor(unwrap(structure[0]), values, shape, check_invariants=False).coalesce()
    return Sparse(structure[0], values, shape)
