"""Computes forward mode's tangents from gradient ops alone.

Each function takes and returns values by operand: a tensor, a list of them, or None. `pull` is the op's backward pass.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from phikernels.core import lists
from phikernels.registry.links import Role, Source
from phikernels.torch.grad.steps import Blank, arrangement_of, blanks_of, by_leaf, zeros
from phikernels.torch.memory.operands import Operand, leaves_of, map_leaves, values_of

Function: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


def by_transposing(pull: Function, tangents: Sequence[Any], blanks: Sequence[Any]) -> list[Any]:
    """Differentiate the backward pass. It is linear in the outputs' gradients, and its transpose is forward mode."""

    def arranged(leaves: dict[int, torch.Tensor]) -> list[Any]:
        positions = itertools.count()
        return map_leaves(lambda _: leaves.get(next(positions)), blanks)

    def pulled(out_grads: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        pairs = enumerate(zip(by_leaf(arrangement_of(tangents), pull(arranged(out_grads))), given, strict=True))
        return {at: gradient for at, (gradient, tangent) in pairs if gradient is not None and tangent is not None}

    given = leaves_of(tangents)
    seeds = {
        at: blank.zeros()
        for at, blank in enumerate(leaves_of(blanks))
        if type(blank) is Blank and (blank.dtype.is_floating_point or blank.dtype.is_complex)
    }
    gradients, transposed = torch.func.vjp(pulled, seeds)[:2]
    return arranged(transposed({at: given[at] for at in gradients})[0] if gradients else seeds)


def is_symmetric(sources: Sequence[Source], outputs: Sequence[str], tangents: Sequence[Any]) -> bool:
    """Say whether `by_symmetry` applies to a call of a gradient op: it reads no forward output that has a tangent."""
    moving = [source for source, each in zip(sources, tangents, strict=True) if lists.members(each)]
    return all(role is Role.GRADIENT or (role is Role.INPUT and f"{name}_grad" in outputs) for role, name in moving)


def by_symmetry(
    pull: Function,
    rerun: Function,
    sources: Sequence[Source],
    outputs: Sequence[str],
    inputs: Sequence[Operand],
    tangents: Sequence[Any],
) -> list[Any]:
    """Find the tangents of a gradient op, with one order of gradient fewer than `by_transposing` needs.

    The op is linear in the outputs' gradients. Its derivative by the forward's inputs is a Hessian, which equals its
    own transpose, so `pull` applies it.
    """
    positions = {f"{name}_grad": at for at, (role, name) in enumerate(sources) if role is Role.INPUT}
    curvature = pull([tangents[positions[name]] if name in positions else None for name in outputs])
    arguments = [
        _or_zeros(tangent, operand) if source.role is Role.GRADIENT else operand
        for source, operand, tangent in zip(sources, inputs, tangents, strict=True)
    ]
    linear = zip(outputs, map(values_of, rerun(arguments)), strict=True)
    return [_sum(each, curvature[positions[name]] if name in positions else None) for name, each in linear]


def _or_zeros(tangent: Any, operand: Operand) -> Any:
    if type(operand) is list:
        return list(map(_or_zeros, tangent or [None] * len(operand), operand))
    return zeros(blanks_of(operand)) if tangent is None else tangent


def _sum(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return first
    return list(map(_sum, first, second)) if type(first) is list else first + second
