"""Keeps values in the caller's order when converting a COO argument to CSR had to sort its entries by row.

The inputs that follow such an argument are sorted with it, and the outputs that follow it are put back. If the op's
definition leaves open whether a tensor follows it, and the tensor's shape does not rule that out, the call is refused.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core import lists
from phikernels.core.layouts import SPARSE, Layout
from phikernels.dispatcher.followers import followers
from phikernels.dispatcher.planning import Plan
from phikernels.errors import InvalidArgumentError
from phikernels.tensors.base import Tensor, assemble
from phikernels.tensors.matrices import in_sparse_layout, reordered, row_order


def _sorted_arguments(plan: Plan, given: Sequence[Any]) -> Iterator[tuple[str, Tensor, NDArray[Any], dict[str, bool]]]:
    """Yield the label of each argument that was sorted, the argument, the order, and what is known to follow it."""
    # This is asked for every output, so the usual answer must not take a pass over a long list of arguments.
    if Layout.SPARSE_CSR not in (plan.kernel.key.layout, *(arg.layout for arg in plan.kernel.inputs.values())):
        return
    analysis, op = plan.analysis, plan.analysis.op
    labels = {each.argument for each in plan.decision.transforms if each.target is Layout.SPARSE_CSR}
    for _, label, tensor in lists.labelled(op.inputs, given):
        if label in labels and (order := row_order(tensor)) is not None:
            metas = dict(zip(op.inputs, analysis.metas, strict=True))
            yield label, tensor, order, followers(op, metas, analysis.attrs, label)


def to_kernel(plan: Plan, given: Sequence[Any], converted: Sequence[Any]) -> Sequence[Any]:
    """Sort the arguments that follow a sorted one in the same way."""
    op = plan.analysis.op
    for matrix, _, order, follows in _sorted_arguments(plan, given):
        for name, label, meta in lists.labelled(op.inputs + op.outputs, plan.analysis.metas + plan.analysis.outputs):
            if follows.get(label) and name in op.mutates and name not in op.outputs:
                raise InvalidArgumentError(f"{label} is written in place, so {matrix} must be sorted by row")
            if meta.layout not in SPARSE and label not in follows and len(order) in meta.shape:
                raise InvalidArgumentError(
                    f"the kernel takes {matrix} as CSR, which sorts its entries, and the op does not say whether "
                    f"{label} has a value for each of them; sort the entries of {matrix} by row, or define the op "
                    "with per_entry"
                )
        converted = [_sorted(name, value, order, follows) for name, value in zip(op.inputs, converted, strict=True)]
    return converted


def _sorted(label: str, value: Any, order: NDArray[Any], follows: dict[str, bool]) -> Any:
    if isinstance(value, list):
        return [_sorted(f"{label}[{at}]", member, order, follows) for at, member in enumerate(value)]
    if value is None or value.layout in SPARSE or not follows.get(label):
        return value
    if value.shape[:1] != order.shape:
        raise InvalidArgumentError(f"{label} must have a row for each of {len(order)} entries, got {value.meta}")
    return value.with_values(reordered(value.values, order))


def from_kernel(plan: Plan, label: str, result: Tensor, given: Sequence[Any], converted: Sequence[Any]) -> Tensor:
    """Undo the sorting in the output `label`, if it follows a sorted argument."""
    for source, matrix, order, follows in _sorted_arguments(plan, given):
        seen = next(each for _, at, each in lists.labelled(plan.analysis.op.inputs, converted) if at == source)
        back = np.argsort(order)
        if [*map(id, result._structure)] == [*map(id, seen._structure)]:
            return matrix.with_values(reordered(result.values, back))
        # An output of another length is left for the check against its inferred Meta.
        if follows.get(label) and result.data.shape[:1] == order.shape:
            return _on_own_sites(result, back) if result.layout in SPARSE else _sorted(label, result, back, follows)
    return result


def _on_own_sites(result: Tensor, back: NDArray[Any]) -> Tensor:
    """Reorder an output such as a transpose, so that its gradient can be sorted like any other follower's."""
    coo = in_sparse_layout(result, Layout.SPARSE_COO)
    sites = coo.indices.with_values(coo.indices.numpy()[:, back]).freeze()
    return assemble(reordered(coo.values, back).data, coo.place, coo.layout, (sites,), coo.shape)
