"""How sparse and ragged tensors look in torch, and the form in which the bridge handles every argument and output.

An operand is a leaf, a `Structured` of leaves, or a list of either. A leaf is a torch tensor, a FrozenIndex, None, or
a Tensor that a kernel returned and that has not been given to torch: a Rulebook, or frozen integers.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
import torch

from phikernels.core.layouts import Layout
from phikernels.errors import InvalidArgumentError
from phikernels.tensors import construction
from phikernels.tensors.base import Tensor, as_tensor, in_form
from phikernels.tensors.forms import form_of
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch.memory.crossing import to_phi, to_torch
from phikernels.torch.memory.devices import HOST, torch_stream
from phikernels.torch.memory.indexes import FrozenIndex, Index, frozen_tensor, look_up, unwrap
from phikernels.torch.modes import uncompiled

SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr)
COO = Layout.SPARSE_COO
MERGE_ADVICE = "to sum the duplicates, call coalesce() on a torch.sparse_coo_tensor or on a SparseConvTensor"


class Sparse(NamedTuple):
    """`values[i]` at the site `indices[:, i]` of a tensor of `shape`. Rows keep their order."""

    indices: Index
    values: torch.Tensor
    shape: tuple[int, ...]

    def _as_phi_tensor(self) -> Tensor:
        return as_phi_tensor("the sparse tensor", self)


class Ragged(NamedTuple):
    """Sequence `i` is `values[offsets[i]:offsets[i + 1]]`. A tuple of offsets gives levels, outermost first."""

    values: torch.Tensor
    offsets: Index | tuple[Index, ...]

    def _as_phi_tensor(self) -> Tensor:
        return as_phi_tensor("the ragged tensor", self)


Leaf: TypeAlias = torch.Tensor | FrozenIndex | Tensor | None


@final
class Structured(NamedTuple):
    """Values with `(sites,)` or `(crows, cols)` in a `grid`, or with the levels of a ragged tensor and no grid."""

    values: Leaf
    structure: tuple[Index, ...]
    grid: tuple[int, ...] | None = None


Operand: TypeAlias = Leaf | Structured | list["Operand"]

# The types of operand that hold several leaves.
NESTED = frozenset({Structured, list})


def members_of(operands: Iterable[Operand]) -> list[Operand]:
    """Return the operands, with each list replaced by its members."""
    return [member for operand in operands for member in (operand if type(operand) is list else [operand])]


def leaves_of(operands: Iterable[Operand]) -> list[Any]:
    leaves: list[Any] = []
    for operand in operands:
        if type(operand) is Structured:
            leaves += [operand.values, *operand.structure]
        elif type(operand) is list:
            leaves += leaves_of(operand)
        else:
            leaves.append(operand)
    return leaves


def map_leaves(change: Callable[[Any], Any], operands: Iterable[Operand]) -> list[Operand]:
    """Apply `change` to each leaf, None included, in the order of `leaves_of`."""
    changed: list[Operand] = []
    for operand in operands:
        if type(operand) is Structured:
            changed.append(Structured(change(operand.values), tuple(map(change, operand.structure)), operand.grid))
        else:
            changed.append(map_leaves(change, operand) if type(operand) is list else change(operand))
    return changed


def values_of(operand: Operand) -> Any:
    """Return an operand's values, or for a list the list of its members' values."""
    if type(operand) is list:
        return [values_of(member) for member in operand]
    return operand.values if type(operand) is Structured else operand


def map_values(change: Callable[[torch.Tensor], Any], operand: Operand) -> Operand:
    """Apply `change` to the values that are torch tensors, and keep any structure."""
    if type(operand) is list:
        return [map_values(change, member) for member in operand]
    if type(operand) is Structured:
        values = change(operand.values) if isinstance(operand.values, torch.Tensor) else operand.values
        return Structured(values, operand.structure, operand.grid)
    return change(operand) if isinstance(operand, torch.Tensor) else operand


def device_of(operands: Iterable[Operand]) -> torch.device:
    """Return the device among the operands, else the CPU."""
    for operand in operands:
        if operand is None or (type(operand) is torch.Tensor and operand.is_cpu) or type(operand) is Tensor:
            continue
        tensor = operand._tensor if type(operand) is FrozenIndex else operand
        if type(tensor) is Structured:
            device = device_of((tensor.values, *tensor.structure))
        elif type(tensor) is list:
            device = device_of(tensor)
        else:
            device = tensor.device if isinstance(tensor, torch.Tensor) and not tensor.is_cpu else HOST
        if device is not HOST:
            return device
    return HOST


def sites_dtype(operands: Iterable[Operand]) -> torch.dtype:
    """Return the dtype of an output's sites, which a compiled graph has to know whichever backend makes them."""
    sparse = [each for each in members_of(operands) if type(each) is Structured and each.grid is not None]
    return torch.int32 if sparse and unwrap(sparse[0].structure[0]).dtype == torch.int32 else torch.int64


def parse(name: str, argument: Any, is_list: bool = False) -> Operand:
    """Make an operand of what a caller passed."""
    if argument is None:
        return None
    if is_list:
        return _parse_list(name, argument)
    if isinstance(argument, Sparse):
        return _parse_sparse(name, argument)
    if _is_torch_sparse(argument):
        return _parse_torch_sparse(name, argument)
    if isinstance(argument, Ragged):
        offsets: Any = argument.offsets
        is_nested = isinstance(offsets, (list, tuple)) and len(offsets) > 0 and not isinstance(offsets[0], int)
        levels = [as_part(f"{name}.offsets", level) for level in (offsets if is_nested else [offsets])]
        return Structured(as_part(f"{name}.values", argument.values), tuple(levels))
    return argument if isinstance(argument, Rulebook) else as_part(name, argument)


def _parse_list(name: str, argument: Any) -> list[Operand]:
    if not isinstance(argument, (list, tuple)) or isinstance(argument, (Sparse, Ragged)):
        raise InvalidArgumentError(f"{name} must be a list of tensors, got {type(argument).__name__}")
    for at, member in enumerate(argument):
        if member is None:
            raise InvalidArgumentError(f"{name}[{at}] must be a tensor, got None")
    return [parse(f"{name}[{at}]", member) for at, member in enumerate(argument)]


def _is_torch_sparse(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and argument.layout in SPARSE_LAYOUTS


def _parse_torch_sparse(name: str, matrix: torch.Tensor) -> Structured:
    if matrix.is_sparse:
        merged = matrix.coalesce()
        return _parse_sparse(name, Sparse(merged.indices(), merged.values(), merged.shape))
    if matrix.crow_indices().ndim > 1:
        raise InvalidArgumentError(f"{name} is a batch of CSR matrices; call the op on each of them")
    return Structured(matrix.values(), (matrix.crow_indices(), matrix.col_indices()), tuple(matrix.shape[:2]))


def _parse_sparse(name: str, sparse: Sparse) -> Structured:
    sites = sparse.indices if type(sparse.indices) is FrozenIndex else as_part(f"{name}.indices", sparse.indices)
    values = as_part(f"{name}.values", sparse.values)
    if not isinstance(sparse.shape, (list, tuple)):
        raise InvalidArgumentError(f"{name}.shape must be a tuple of integers, got {sparse.shape!r}")
    shape = tuple(sparse.shape)
    table = (sites._tensor if isinstance(sites, FrozenIndex) else sites).shape
    if len(table) != 2 or shape[table[0] :] != tuple(values.shape[1:]) or table[0] > len(shape):
        raise InvalidArgumentError(
            f"{name} must have indices [sparse dims, nnz] and values [nnz, *the other dims] for its shape {shape}, "
            f"got indices {tuple(sites.shape)} and values {tuple(values.shape)}"
        )
    return Structured(values, (sites,), shape[: table[0]])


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


def with_frozen_structure(operands: Iterable[Operand]) -> list[Operand]:
    """Replace all sites and offsets by what they hold now."""
    frozen: list[Operand] = []
    for operand in operands:
        if type(operand) is Structured:
            parts = []
            for part in operand.structure:
                parts.append(part if type(part) is FrozenIndex and part._frozen is not None else look_up(part))
            operand = Structured(operand.values, tuple(parts), operand.grid)
        frozen.append(with_frozen_structure(operand) if type(operand) is list else operand)
    return frozen


def for_kernel(name: str, operand: Operand, takes_rulebook: bool = True) -> Any:
    """Make Tensors of an operand that has memory. Its structure is looked up in the cache, and checked once."""
    if type(operand) is Structured:
        try:
            return _structured(operand, for_kernel(name, operand.values))
        except InvalidArgumentError as error:
            # No torch function has the argument that the constructors advise.
            error.args = (str(error).replace("pass duplicates='sum' to merge them", MERGE_ADVICE),)
            raise
    if type(operand) is FrozenIndex:
        return frozen_tensor(operand)
    if type(operand) is list:
        return [for_kernel(name, member, takes_rulebook) for member in operand]
    if type(operand) is Rulebook and not takes_rulebook:
        # Its length is unknown until its table is built, so no other argument's shape checks could trust it.
        return as_tensor(operand.data, name)
    return to_phi(operand, name) if isinstance(operand, torch.Tensor) else operand


def _structured(operand: Structured, values: Tensor) -> Tensor:
    _, structure, grid = operand
    if grid is None:
        return construction.ragged(values, offsets=list(map(frozen_tensor, structure)))
    form = values._form
    shape = (*grid, *form.meta.shape[1:])
    if len(structure) == 2:
        return construction.sparse_csr(frozen_tensor(structure[0]), frozen_tensor(structure[1]), values, shape)
    sites = structure[0] if type(structure[0]) is FrozenIndex and structure[0]._grid else look_up(structure[0])
    frozen: Any = sites._frozen
    if sites._grid == grid and frozen._form.place == form.place and frozen._form.meta.shape[1:] == form.meta.shape[:1]:
        sparse = form_of(shape, form.meta.dtype, COO, form.place, form.packed, form.meta.shape[0], len(grid))
        return in_form(values._data, sparse, (frozen,))
    tensor = construction.sparse_coo(frozen, values, shape, check=sites._grid != grid)
    if tensor._structure[0] is frozen:
        sites._grid = grid
    return tensor


def as_phi_tensor(name: str, argument: Sparse | Ragged) -> Tensor:
    operand = parse(name, argument)
    with torch_stream(device_of([operand])):
        tensor: Tensor = for_kernel(name, operand)
    return tensor
