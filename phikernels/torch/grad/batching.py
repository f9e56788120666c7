"""Serves `torch.vmap`: in one call if only `columnwise` inputs are batched, and otherwise in a loop."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.registry.schema import Op
from phikernels.tensors.rulebooks import Rulebook
from phikernels.torch.grad import mutation
from phikernels.torch.grad.steps import Step, by_leaf
from phikernels.torch.memory.indexes import FrozenIndex
from phikernels.torch.memory.results import as_torch_leaf

# Takes the leaves of a step's inputs, and returns those of its results.
Apply: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


def vmap(apply: Apply, step: Step, size: int, axes: Sequence[int | None], leaves: Sequence[Any]) -> tuple[Any, Any]:
    """Return the leaves of the results, and the batch axis of each."""
    op = step.op
    inputs = list(zip(leaves, axes, by_leaf(step.inputs, [name in op.columnwise for name in op.inputs]), strict=True))
    if all(axis is None or (has_columns and leaf.ndim > 1) for leaf, axis, has_columns in inputs):
        found = apply([_as_columns(leaf, axis, size) if has_columns else leaf for leaf, axis, has_columns in inputs])
        named = by_leaf(step.results, [name in op.columnwise for name in mutation.result_names(op)])
        out_axes = tuple(
            1 if has_columns and leaf is not None else None for leaf, has_columns in zip(found, named, strict=True)
        )
        return tuple(
            as_torch_leaf(leaf) if axis else leaf for leaf, axis in zip(found, out_axes, strict=True)
        ), out_axes
    if not size:
        raise InvalidArgumentError(f"{op.name}: vmap needs a batch of at least one")
    batches = [[leaf] * size if axis is None else leaf.unbind(axis) for leaf, axis, _ in inputs]
    samples = [apply(sample) for sample in zip(*batches, strict=True)]
    stacked = tuple(_stacked(op, results) for results in zip(*samples, strict=True))
    return stacked, tuple(0 if isinstance(leaf, torch.Tensor) else None for leaf in stacked)


def _as_columns(leaf: Any, axis: int | None, size: int) -> torch.Tensor | None:
    """Put the batch after the rows."""
    tensor = as_torch_leaf(leaf)
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape).movedim(0, 1) if axis is None else tensor.movedim(axis, 1)


def _stacked(op: Op, leaves: Sequence[Any]) -> Any:
    """Join one leaf of every sample's results. A structure that they all share stays as it is."""
    first = leaves[0]
    if type(first) is FrozenIndex and all(leaf._frozen is first._frozen for leaf in leaves):
        return first
    if type(first) is Rulebook:
        return first if all(leaf.sites is first.sites for leaf in leaves) else None
    if first is None:
        return None
    tensors: list[Any] = list(map(as_torch_leaf, leaves))
    if any(tensor.shape != tensors[0].shape for tensor in tensors):
        raise InvalidArgumentError(f"{op.name}: under vmap its outputs must have the same shapes for every sample")
    return torch.stack(tensors)
