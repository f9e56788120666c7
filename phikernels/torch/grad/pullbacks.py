"""Decides what autograd saves from a call, and turns that and the outputs' gradients into a gradient op's arguments."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from phikernels.core import lists
from phikernels.core.host import untouched_zeros
from phikernels.dispatcher import settings
from phikernels.dispatcher.candidates import Key
from phikernels.errors import InvalidArgumentError
from phikernels.gradients import Recipe, recipe_for, shortcut_for
from phikernels.registry.links import Role
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry
from phikernels.torch.memory import crossing, devices
from phikernels.torch.memory.operands import Operand, Structured, device_of, map_leaves, map_values, values_of
from phikernels.torch.operators import symbolic

MAX_REMEMBERED = 1024


class Blank(NamedTuple):
    """All of a torch tensor but its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Blank":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def stand_in(self) -> torch.Tensor:
        """Return a tensor for a kernel that reads only its shape. Memory that is never touched costs nothing."""
        if self.device.type == "cpu" and self.dtype in crossing.TORCH_DTYPES and not crossing.is_recorded(()):
            return torch.from_numpy(untouched_zeros(tuple(self.shape), crossing.phi_dtype(self.dtype)))
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


def canonical(op: Op, inputs: Sequence[Operand], attrs: Attrs) -> Attrs:
    if not op.defaults:
        return attrs
    return symbolic.canonical(op, *(map(symbolic.meta_of, inputs) if op.normalize else ()), **attrs)


def sources_of(op: Op, recipe: Recipe, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> list[Operand]:
    """Return the forward's operand behind each argument. An output's values stand for its gradient."""
    found = []
    for role, name in recipe.sources:
        operand = inputs[op.inputs.index(name)] if role is Role.INPUT else outputs[op.outputs.index(name)]
        found.append(values_of(operand) if role is Role.GRADIENT else operand)
    return found


def shortcut(
    op: Op, wanted: frozenset[str], inputs: Sequence[Operand], attrs: Attrs, backward: Op, arguments: Sequence[Operand]
) -> Recipe | None:
    """Return the op's shortcut, unless the kernel that would get the gradient op's `arguments` must be called."""
    key_first = [*arguments[backward.key_position :][:1], *arguments]
    meta = next(meta for operand in key_first for meta in lists.members(symbolic.meta_of(operand)))
    key = Key(backward, devices.place_of(device_of(arguments)), meta.layout, meta.dtype)
    return shortcut_for(op, wanted, tuple(map(symbolic.meta_of, inputs)), attrs, key)


def choose_recipe(
    op: Op,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    attrs: Attrs,
    wanted: frozenset[str] | None,
    options: Any,
) -> tuple[Recipe, list[Operand]]:
    """Return how to compute the gradients, and what to keep for each argument. `wanted` permits a shortcut."""
    recipe = recipe_for(op, attrs)
    kept = sources_of(op, recipe, inputs, outputs)
    if wanted is not None:
        with settings.using(options):
            cheaper = shortcut(op, wanted, inputs, attrs, recipe.op, kept)
        if cheaper:
            recipe, kept = cheaper, sources_of(op, cheaper, inputs, outputs)
    unneeded = _unneeded_outputs(op, recipe, kept)
    for position, name in enumerate(recipe.op.inputs):
        if name in unneeded:
            kept[position] = None
        elif name in recipe.shape_only or recipe.sources[position].role is Role.GRADIENT:
            kept[position] = map_values(Blank.of, kept[position])
    return recipe, kept


def _unneeded_outputs(op: Op, recipe: Recipe, arguments: Sequence[Operand]) -> frozenset[str]:
    """Find the outputs that the gradient op declares optional and does without. Unsaved, they may be edited."""
    known: dict[Any, frozenset[str]] = registry.derived.setdefault(_unneeded_outputs, {})
    key = op, recipe.op, repr(recipe.attrs)
    if (unneeded := known.get(key)) is None:
        if len(known) >= MAX_REMEMBERED:
            known.clear()
        unneeded = known[key] = _try_without_outputs(op, recipe, list(map(symbolic.meta_of, arguments)))
    return unneeded


def _try_without_outputs(op: Op, recipe: Recipe, metas: Sequence[Any]) -> frozenset[str]:
    backward, unneeded = recipe.op, set[str]()
    for name, (role, source) in zip(backward.inputs, recipe.sources, strict=True):
        if role is not Role.OUTPUT or name not in backward.optional_inputs:
            continue
        meta = metas[backward.inputs.index(name)]
        if source in op.rulebooks and (meta is None or op.is_rulebook(source, meta)):
            unneeded.add(name)
        elif name in backward.annotations.optional_inputs and meta is not None:
            absent = {name, *unneeded}
            without = tuple(None if each in absent else m for each, m in zip(backward.inputs, metas, strict=True))
            with contextlib.suppress(InvalidArgumentError):
                backward.infer(without, backward.defaults | recipe.attrs)
                unneeded.add(name)
    return frozenset(unneeded)


def arguments_for(op: Op, recipe: Recipe, kept: Sequence[Operand], out_grads: Sequence[Any]) -> list[Operand]:
    """Fill in what was not saved. `out_grads` has an entry for each output, with None for no gradient."""
    arguments = list(kept)
    for position, (role, source) in enumerate(recipe.sources):
        name = recipe.op.inputs[position]
        if role is Role.GRADIENT:
            grad = out_grads[op.outputs.index(source)]
            if grad is None and name in recipe.op.annotations.optional_inputs:
                arguments[position] = None
            else:
                arguments[position] = or_zeros(grad, kept[position])
        elif name in recipe.shape_only:
            (arguments[position],) = map_leaves(_allocated, [kept[position]])
    return arguments


def or_zeros(grad: Any, blank: Any) -> Any:
    """Replace a missing gradient, or a missing member of a list of them, by zeros."""
    if type(blank) is list:
        return [or_zeros(*pair) for pair in zip(grad or [None] * len(blank), blank, strict=True)]
    if grad is not None or blank is None:
        return grad
    # The short route passes zeros that are already Tensors.
    return blank.zeros() if type(blank) is Blank else blank


def _allocated(leaf: Any) -> Any:
    return leaf.stand_in() if type(leaf) is Blank else leaf


def by_leaf(arrangement: Sequence[Operand], values: Sequence[Any] | None) -> list[Any]:
    """Return an entry for each leaf of the arranged operands: their `values`, and None for a structure."""
    leaves = []
    for operand, each in zip(arrangement, values or [None] * len(arrangement), strict=True):
        if type(operand) is list:
            leaves += by_leaf(operand, each)
        else:
            leaves += [each, *[None] * len(operand.structure)] if type(operand) is Structured else [each]
    return leaves
