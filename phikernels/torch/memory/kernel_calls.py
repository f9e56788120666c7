"""Runs an op on operands that have memory. Every call, eager or compiled, ends here."""

from collections.abc import Sequence
from typing import Any

import torch

from phikernels.core import lists
from phikernels.core.caches import cache
from phikernels.core.layouts import Layout
from phikernels.dispatcher import calls
from phikernels.dispatcher.settings import Settings, changed, chosen
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry.schema import REQUIRED, Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor, in_form, packed
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch import internals
from phikernels.torch.memory import crossing, devices
from phikernels.torch.memory.indexes import FrozenIndex, frozen_tensor, is_worth_caching, wrap
from phikernels.torch.memory.operands import (
    Operand,
    Sparse,
    Structured,
    as_phi_tensor,
    device_of,
    for_kernel,
    sites_dtype,
    values_of,
)
from phikernels.torch.modes import ORDINARY, uncompiled


def run(
    op: Op,
    operands: Sequence[Operand],
    attrs: Attrs,
    options: Settings,
    held: list[Any] | None = None,
    is_on_stream: bool = False,
) -> tuple[list[Operand], Attrs]:
    """Return the op's outputs, whose sites and offsets are frozen, and the call's canonical attributes.

    held: a copy of `operands`. Each index in it is replaced by what the kernel read, which the caller cannot edit.
    """
    if not is_on_stream:
        device = device_for(op, operands, attrs) if op.annotations.place_attribute else device_of(operands)
        if device is not devices.HOST:
            with devices.torch_stream(device):
                return run(op, operands, attrs, devices.on_device(options, device), held, True)
    if internals.is_deterministic():
        options = changed(options, deterministic=True)
    outer = chosen.set(options)
    try:
        tensors: list[Any] = []
        operand: Any
        for operand in operands:
            if type(operand) in ORDINARY:
                operand = crossing.to_phi(operand, op.inputs[len(tensors)])
            elif operand is not None and type(operand) is not Tensor:
                name = op.inputs[len(tensors)]
                operand = for_kernel(name, operand, name in op.rulebooks)
            tensors.append(operand)
        plan = calls.plan_for(op, tensors, attrs, options)
        if plan.analysis.ranges and _freeze_indexes(op, plan.analysis.ranges, operands, tensors, held):
            plan = calls.plan_for(op, tensors, attrs, options)
        returned = calls.run(plan, tensors)
        if type(returned) is not tuple:
            returned = (returned,)
        if op.mutates or op.views:
            return _sharing_outputs(op, operands, tensors, returned), plan.analysis.attrs
        outputs: list[Operand] = []
        for output in returned:
            if type(output) is Tensor and output._cache is None and not output._structure:
                output = crossing.to_torch(output)
            elif output is not None and type(output) is not Rulebook:
                output = _as_operand(output, operands)
            outputs.append(output)
        return outputs, plan.analysis.attrs
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    finally:
        chosen.reset(outer)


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


def _freeze_indexes(
    op: Op, ranges: Any, operands: Sequence[Operand], tensors: list[Any], held: list[Any] | None
) -> bool:
    """Put each large index's frozen copy among `tensors`, and say whether that has changed a form."""
    has_changed = False
    for at in _index_positions(registry.revision, op, *ranges):
        index, tensor = operands[at], tensors[at]
        if not isinstance(index, torch.Tensor) or tensor._form.meta.dtype.kind not in "iu":
            continue
        if is_worth_caching(index):
            tensors[at] = frozen_tensor(index)
        elif held is not None:
            tensors[at] = in_form(tensor._data.copy(), tensor._form) if tensor._form.packed else packed(tensor)
        if held is not None:
            held[at] = tensors[at]
        has_changed = has_changed or tensors[at]._form is not tensor._form
    return has_changed


@cache(1024, typed=False)
def _index_positions(revision: int, op: Op, *bounded: str) -> list[int]:
    """Find the inputs on which a backend may keep a sorted index. A forward op's outputs are new on every step."""
    computed = {name for each in registry.ops.copy().values() if each.grad == op.name for name in each.outputs}
    return [op.inputs.index(name) for name in bounded if name not in computed and name not in op.mutates]


def _as_operand(output: Tensor | list[Any] | None, inputs: Sequence[Operand], base: Any = None) -> Operand:
    """`base` is the torch tensor of which the output may be a view."""
    if isinstance(output, list):
        bases = base if type(base) is list and len(base) == len(output) else [base] * len(output)
        return [_as_operand(member, inputs, each) for member, each in zip(output, bases, strict=True)]
    if output is None or type(output) is Rulebook:
        return output
    meta, is_view = output._form.meta, base is not None and isinstance(base, torch.Tensor)
    if not output._structure and output._cache is not None and meta.dtype.kind in "iu":
        # It may know its own bounds, which saves the gradient op from reading it, and on a device from waiting.
        return output
    values = crossing.to_view(output.values, base) if is_view else crossing.to_torch(output)
    if not output._structure:
        return values
    if meta.layout is Layout.RAGGED:
        return Structured(values, tuple([wrap(level, torch.int64) for level in output._structure]))
    grid, first = meta.shape[: meta.sparse_dims], inputs[0] if inputs else None
    sites = first.structure[0] if type(first) is Structured and len(output._structure) == 1 else None
    if type(sites) is FrozenIndex and sites._frozen is output._structure[0] and sites._grid == grid:
        return Structured(values, (sites,), grid)
    dtype = sites_dtype(inputs)
    return Structured(values, tuple([wrap(part, dtype, grid) for part in output._structure]), grid)


def _sharing_outputs(
    op: Op, operands: Sequence[Operand], tensors: Sequence[Any], outputs: Sequence[Any]
) -> list[Operand]:
    """Tell torch of the writes of an in-place op, and return outputs that share the memory of inputs."""
    given = dict(zip(op.inputs, operands, strict=True))
    for name in op.mutates:
        written = lists.members(tensors[op.inputs.index(name)])
        for target, tensor in zip(lists.members(values_of(given[name])), written, strict=True):
            _note_write(target, tensor)
    bases = {name: values_of(given[source]) for name, source in op.views.items()}
    return [
        given[name] if name in op.mutates and output is not None else _as_operand(output, operands, bases.get(name))
        for name, output in zip(op.outputs, outputs, strict=True)
    ]


def _note_write(target: torch.Tensor, written: Tensor) -> None:
    if target.is_neg() or target.is_conj() or target.device in devices.EXTRA:
        # The kernel got a copy, or may have.
        target.detach().copy_(crossing.to_torch(written))
    else:
        torch.autograd.graph.increment_version(target)


@uncompiled
def check_sites(sparse: Sparse) -> None:
    """Raise unless the sites are distinct and within the grid. They are read only once."""
    as_phi_tensor("features", sparse)
