"""Keeps values in the caller's order when converting a COO argument to CSR had to sort its entries by row.

Three kinds of tensor follow such an argument: an output with the same structure, the gradient of that output, and the
argument's own gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core import lists
from phikernels.core.layouts import Layout
from phikernels.dispatcher.planning import Plan
from phikernels.errors import InvalidArgumentError
from phikernels.registry.links import Role, link_of
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor
from phikernels.tensors.matrices import reordered, row_order


def _sorted_arguments(plan: Plan, given: Sequence[Any]) -> Iterator[tuple[str, Tensor, NDArray[Any]]]:
    labels = [each.argument for each in plan.decision.transforms if each.target is Layout.SPARSE_CSR]
    for _, label, tensor in lists.labelled(plan.analysis.op.inputs, given) if labels else ():
        if label in labels and (order := row_order(tensor)) is not None:
            yield label, tensor, order


def to_kernel(plan: Plan, given: Sequence[Any], converted: Sequence[Any]) -> Sequence[Any]:
    """Sort the incoming gradients that belong to a sorted argument in the same way."""
    op, tensors = plan.analysis.op, list(converted)
    for label, matrix, order in _sorted_arguments(plan, given):
        for position in _gradients_like(plan, label, matrix):
            tensors[position] = reordered(converted[position], order)
        if label in op.mutates and label not in op.outputs:
            raise InvalidArgumentError(f"{label} is written in place, so its entries must be sorted by row")
    return tensors


def _gradients_like(plan: Plan, label: str, matrix: Tensor) -> Iterator[int]:
    """Find the arguments of a gradient op that are gradients of an output that follows the entries of `matrix`."""
    analysis = plan.analysis
    metas = dict(zip(analysis.op.inputs, analysis.metas, strict=True))
    forward = next((op for op in registry.ops.values() if op.grad == analysis.op.name), None)
    if forward is None:
        return
    inferred = {label: matrix.meta}
    if metas.keys() >= set(forward.inputs) and analysis.attrs.keys() >= forward.defaults.keys():
        attrs = {name: analysis.attrs[name] for name in forward.defaults}
        outputs = forward.infer(tuple(metas[name] for name in forward.inputs), attrs)
        inferred = dict(zip(forward.outputs, outputs, strict=True))
    for position, source in enumerate(link_of(forward).sources):
        if source.role is Role.GRADIENT and analysis.metas[position] == matrix.meta.values:
            if source.name == f"{label}_grad":
                yield position
            elif source.name not in inferred and source.name not in forward.structure:
                raise InvalidArgumentError(
                    f"the kernel takes {label} as CSR, and cannot tell whether {analysis.op.inputs[position]} follows "
                    f"its entries; sort the entries of {label} by row"
                )
            elif inferred.get(source.name) == matrix.meta or forward.structure.get(source.name) == label:
                yield position


def from_kernel(plan: Plan, name: str, result: Tensor, given: Sequence[Any], converted: Sequence[Any]) -> Tensor:
    """Undo the sorting in the output `name`, if it follows a sorted argument."""
    as_seen = {label: tensor for _, label, tensor in lists.labelled(plan.analysis.op.inputs, converted)}
    for label, matrix, order in _sorted_arguments(plan, given):
        if [*map(id, result._structure)] == [*map(id, as_seen[label]._structure)]:
            return matrix.with_values(reordered(result.values, np.argsort(order)))
        if name.replace("_grad", "", 1) == label != name and result.shape[:1] == order.shape:
            return reordered(result, np.argsort(order))
    return result
