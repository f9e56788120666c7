"""Runs an op on operands that have memory. Both the eager route and the compiled one end here."""

import functools
from collections.abc import Sequence

import torch

from phikernels.core.layouts import Layout
from phikernels.dispatcher.calls import as_tuple, dispatch
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors import construction
from phikernels.tensors.base import Tensor
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch import crossing
from phikernels.torch.indexes import FrozenIndex, look_up, wrap
from phikernels.torch.operands import RULEBOOK, Operand, Sparse, device_of, sites_dtype


@functools.cache
def _planned_inputs(op: Op) -> frozenset[str]:
    """The arguments on which a backend may keep a plan, if they turn out to be integers.

    What a forward op computed for its gradient op is new on every step, so it is not worth freezing.
    """
    computed = {name for forward in registry.ops.copy().values() if forward.grad == op.name for name in forward.outputs}
    return frozenset(op.inputs if op.bounds else ()) - computed - {op.inputs[op.key_position]}


def freeze_indexes(op: Op, operands: Sequence[Operand]) -> list[Operand]:
    """The operands with a FrozenIndex for each index argument, and for all sites and offsets."""
    frozen = []
    for name, operand in zip(op.inputs, operands, strict=True):
        if len(operand.parts) > 1:
            operand = Operand((operand.values, *map(look_up, operand.parts[1:])), operand.grid)
        values = operand.values
        is_index = isinstance(values, torch.Tensor) and crossing.is_integral(values) and name in _planned_inputs(op)
        frozen.append(operand.with_values(look_up(values)) if is_index or isinstance(values, FrozenIndex) else operand)
    return frozen


def run(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[Operand]:
    """The op's outputs, from the result of `freeze_indexes`. Their sites and offsets are frozen too."""
    with crossing.torch_stream(device_of(operands)):
        try:
            tensors = [_to_phi(name, operand) for name, operand in zip(op.inputs, operands, strict=True)]
        except InvalidArgumentError as error:
            open_with(op.name, error)
            raise
        outputs = as_tuple(dispatch(op.name, *tensors, **attrs))
        return [_to_operand(name, output, operands) for name, output in zip(op.outputs, outputs, strict=True)]


@crossing.uncompiled
def check_sites(sparse: Sparse) -> None:
    """Raise unless the sites are distinct and within the grid. They are read only once."""
    operand = Operand((sparse.values, look_up(sparse.indices)), sparse.shape[: sparse.indices.shape[0]])
    with crossing.torch_stream(device_of([operand])):
        _to_phi("features", operand)


def _to_phi(name: str, operand: Operand) -> Tensor | None:
    values = operand.values
    if values is None or isinstance(values, Rulebook):
        return values
    stored = values._frozen if isinstance(values, FrozenIndex) else crossing.to_phi(values, name)
    if len(operand.parts) == 1:
        return stored
    if operand.grid is None:
        return construction.ragged(stored, offsets=[level._frozen for level in operand.parts[1:]])
    sites = operand.parts[1]
    shape = (*operand.grid, *values.shape[1:])
    return construction.sparse_coo(sites._frozen, stored, shape, check=sites._grid != operand.grid)


def _to_operand(name: str, output: Tensor | None, inputs: Sequence[Operand]) -> Operand:
    if output is None:
        return Operand()
    if name == RULEBOOK and isinstance(output, Rulebook):
        return Operand((output,))
    values = crossing.to_torch(output.values)
    if output.layout is Layout.SPARSE_COO:
        grid = output.shape[: output.meta.sparse_dims]
        return Operand((values, wrap(output.indices, sites_dtype(inputs), grid)), grid)
    levels = output.levels if output.layout is Layout.RAGGED else ()
    return Operand((values, *(wrap(level, torch.int64) for level in levels)))
