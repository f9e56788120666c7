"""Runs an op on operands that have memory. Every call, eager or compiled, ends here."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.core import lists
from phikernels.core.layouts import Layout
from phikernels.dispatcher.analysis import analyse
from phikernels.dispatcher.calls import dispatch
from phikernels.dispatcher.settings import Settings, chosen
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry.schema import REQUIRED, Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch.memory import crossing, devices
from phikernels.torch.memory.indexes import is_worth_caching, look_up, wrap
from phikernels.torch.memory.operands import (
    Operand,
    Sparse,
    Structured,
    as_phi_tensor,
    device_of,
    for_kernel,
    map_values,
    sites_dtype,
    values_of,
)
from phikernels.torch.operators.symbolic import meta_of


def run(op: Op, operands: Sequence[Operand], attrs: Attrs, options: Settings) -> list[Operand]:
    """Return the op's outputs. Their sites and offsets are frozen."""
    device = device_for(op, operands, attrs)
    if device is devices.HOST:
        return _run(op, operands, attrs, options)
    with devices.torch_stream(device):
        return _run(op, operands, attrs, devices.on_device(options, device))


def device_for(op: Op, operands: Sequence[Operand], attrs: Attrs) -> torch.device:
    """Return the device of the op's Place attribute, else that of its operands."""
    name = op.annotations.place_attribute
    if name is None or (asked := attrs.get(name, op.defaults[name])) is None or asked is REQUIRED:
        return device_of(operands)
    try:
        return devices.device_at(op.annotations.converters[name](name, asked))
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise


def _run(op: Op, operands: Sequence[Operand], attrs: Attrs, options: Settings) -> list[Operand]:
    if op.bounds:
        operands = _with_cached_indexes(op, operands, attrs)
    outer = chosen.set(options)
    try:
        tensors = list(map(for_kernel, op.inputs, operands))
        returned = dispatch(op.name, *tensors, **attrs)
        outputs = returned if type(returned) is tuple else (returned,)
        if op.mutates or op.views:
            return _sharing_outputs(op, operands, tensors, outputs)
        return [as_operand(output, operands) for output in outputs]
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    finally:
        chosen.reset(outer)


def _with_cached_indexes(op: Op, operands: Sequence[Operand], attrs: Attrs, *, keep: bool = False) -> list[Operand]:
    def cached(index: torch.Tensor) -> Any:
        if not crossing.is_integral(index):
            return index
        return look_up(index) if is_worth_caching(index) else index.clone() if keep else index

    changed = list(operands)
    for position in index_positions(op, operands, attrs):
        changed[position] = map_values(cached, changed[position])
    return changed


def with_indexes_kept(op: Op, operands: Sequence[Operand], attrs: Attrs) -> Sequence[Operand]:
    """Replace every index by a copy that the caller cannot edit, so that the backward sees what the forward saw."""
    if op.bounds:
        operands = _with_cached_indexes(op, operands, attrs, keep=True)
    return list(map(_with_frozen_structure, operands))


def _with_frozen_structure(operand: Operand) -> Operand:
    if type(operand) is Structured:
        return Structured(operand.values, tuple(map(look_up, operand.structure)), operand.grid)
    return list(map(_with_frozen_structure, operand)) if type(operand) is list else operand


def index_positions(op: Op, operands: Sequence[Operand], attrs: Attrs) -> list[int]:
    """Find the inputs on which a backend may keep a sorted index: those that `bounds` names in the op's first call.

    What a forward op computed for its gradient op is new on every step, so it is left out.
    """
    positions: list[int] | None = registry.derived.get((index_positions, op))
    if positions is None:
        bounded = analyse(op, list(map(meta_of, operands)), attrs).ranges
        computed = {name for each in registry.ops.copy().values() if each.grad == op.name for name in each.outputs}
        positions = [op.inputs.index(name) for name in bounded if name not in computed and name not in op.mutates]
        registry.derived[index_positions, op] = positions
    return positions


def as_operand(output: Any, inputs: Sequence[Operand], base: Any = None) -> Operand:
    """`base` is the torch tensor of which the output may be a view."""
    if type(output) is list:
        bases = base if type(base) is list and len(base) == len(output) else [base] * len(output)
        return [as_operand(member, inputs, each) for member, each in zip(output, bases, strict=True)]
    if output is None or type(output) is Rulebook:
        return output
    if not output._structure:
        if output._cache is not None and output.dtype.kind in "iu":
            # It may know its own bounds, which saves the gradient op from reading it, and on a device from waiting.
            return output
        return crossing.to_view(output, base) if isinstance(base, torch.Tensor) else crossing.to_torch(output)
    values = output.values
    stored = crossing.to_view(values, base) if isinstance(base, torch.Tensor) else crossing.to_torch(values)
    if output.layout is Layout.RAGGED:
        return Structured(stored, tuple(wrap(level, torch.int64) for level in output.levels))
    grid, dtype = output.shape[: output.meta.sparse_dims], sites_dtype(inputs)
    return Structured(stored, tuple(wrap(part, dtype, grid) for part in output._structure), grid)


def _sharing_outputs(
    op: Op, operands: Sequence[Operand], tensors: Sequence[Any], outputs: Sequence[Any]
) -> list[Operand]:
    """Tell torch of the writes of an in-place op, and return outputs that share the memory of inputs."""
    given = dict(zip(op.inputs, operands, strict=True))
    for name in op.mutates:
        written = lists.members(tensors[op.inputs.index(name)])
        for target, tensor in zip(lists.members(values_of(given[name])), written, strict=True):
            _note_write(target, tensor)
    return [
        given[name]
        if name in op.mutates and output is not None
        else as_operand(output, operands, values_of(given.get(op.views.get(name, ""))))
        for name, output in zip(op.outputs, outputs, strict=True)
    ]


def _note_write(target: torch.Tensor, written: Tensor) -> None:
    if target.is_neg() or target.is_conj():
        # The kernel got a copy.
        target.detach().copy_(crossing.to_torch(written.values))
    else:
        torch.autograd.graph.increment_version(target)


@crossing.uncompiled
def check_sites(sparse: Sparse) -> None:
    """Raise unless the sites are distinct and within the grid. They are read only once."""
    as_phi_tensor("features", sparse)
