"""Fills the Metas of a call with seeded random values, so that it can be timed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from phikernels.core import lists
from phikernels.core.layouts import SPARSE, Layout
from phikernels.core.limits import MAX_CELLS, require_within
from phikernels.core.metas import Meta
from phikernels.dispatcher.analysis import analyse
from phikernels.registry.schema import Attrs, Op
from phikernels.tensors.base import Tensor
from phikernels.tensors.construction import ragged, sparse_coo
from phikernels.tensors.conversion import tensor
from phikernels.tensors.matrices import in_sparse_layout
from phikernels.testing.cases import Case
from phikernels.testing.samples.draws import Draws

# The check before the timing holds several copies of each tensor, some in float64.
MAX_ELEMENTS = 2**27


def random_case(op: Op, metas: Sequence[Any], attrs: Attrs) -> Case:
    """Draw each index uniformly from its valid range, and scatter sites and offsets uniformly."""
    analysis = analyse(op, metas, attrs)
    for _, label, meta in lists.labelled((*op.inputs, *op.outputs), (*metas, *analysis.outputs)):
        size = max(math.prod(extent or 0 for extent in meta.values.shape), *(each or 0 for each in meta.sequences), 0)
        require_within(f"the number of elements of {label}", size, MAX_ELEMENTS)
    rng = np.random.default_rng(0)

    def filled(name: str, value: Any) -> Any:
        return lists.mapped(lambda meta: _tensor(meta, analysis.ranges.get(name), rng), value)

    case = Case(op, tuple(map(filled, op.inputs, metas)), attrs)
    case.call.validate()
    return case


def _tensor(meta: Meta, valid: range | None, rng: np.random.Generator) -> Tensor:
    shape = meta.values.shape
    if valid:
        values = rng.integers(valid.start, valid.stop, shape).astype(meta.dtype)
    else:
        values = Draws(meta.dtype, int(rng.integers(2**32))).values(*shape)
    if meta.layout is Layout.RAGGED:
        cuts = np.sort(rng.integers(0, shape[0] + 1, max(meta.sequences[0] - 1, 0)))
        return ragged(values, offsets=np.concatenate([[0], cuts, [shape[0]]]))
    if meta.layout not in SPARSE:
        return tensor(values, layout=meta.layout)
    grid = meta.shape[: meta.sparse_dims]
    require_within(f"the number of cells in shape {meta.shape}", math.prod(grid), MAX_CELLS)
    cells = np.sort(rng.choice(math.prod(grid), shape[0], replace=False))
    sparse = sparse_coo(np.array(np.unravel_index(cells, grid)), values, meta.shape)
    return sparse if meta.layout is Layout.SPARSE_COO else in_sparse_layout(sparse, meta.layout)
