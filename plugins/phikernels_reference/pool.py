"""Sparse max and average pooling."""

from typing import Any

import numpy as np

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_reference import windows
from phikernels_reference.common import Array, kernel, reduce_rows, tie_counts, wide


@kernel("sparse_maxpool", Layout.SPARSE_COO)
def sparse_maxpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook, features = windows.rulebook_for(x, ctx.geometry), wide(x)
    # Every output site has at least one input, so the starting value never survives on its own.
    out = np.full((rulebook.out_sites.shape[1], x.shape[4]), -np.inf)
    for _, sources, targets in windows.by_tap(rulebook.data):
        out[targets] = np.maximum(out[targets], features[sources])
    return rulebook.on_outputs(out.astype(x.dtype)), rulebook


def _winners(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, ties: str
) -> tuple[Array, Array, Array, Array]:
    """Return each pair's input row and output row, where the two are equal, and what its gradient is divided by."""
    table = windows.table_for_gradient(x, rulebook, ctx.geometry, out_grad=out_grad, out=out)
    # A plain table may come in any order, and the order of a sum must not depend on that.
    _, sources, targets = table[:, np.argsort(table[0], kind="stable")]
    wins = x.data[sources] == out.data[targets]
    return sources, targets, wins, tie_counts(wins, targets, out_grad.shape[0], ties)[targets]


@kernel("sparse_maxpool_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, *, ties: str, **window: Any
) -> Array:
    sources, targets, wins, counts = _winners(ctx, x, rulebook, out, out_grad, ties)
    terms = np.where(wins, wide(out_grad, targets) / counts, 0)
    return reduce_rows(np.add, terms, sources, len(x.data)).astype(x.dtype)


@kernel("sparse_maxpool_grad_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad_grad(
    ctx: Context,
    x: Tensor,
    rulebook: Tensor | None,
    out: Tensor,
    out_grad: Tensor,
    x_grad_grad: Tensor,
    *,
    ties: str,
    **window: Any,
) -> Array:
    sources, targets, wins, counts = _winners(ctx, x, rulebook, out, out_grad, ties)
    terms = np.where(wins, wide(x_grad_grad, sources) / counts, 0)
    return reduce_rows(np.add, terms, targets, out_grad.shape[0]).astype(x.dtype)


@kernel("sparse_avgpool", Layout.SPARSE_COO)
def sparse_avgpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook = windows.rulebook_for(x, ctx.geometry)
    _, sources, targets = rulebook.data
    counts = np.bincount(targets)
    out = reduce_rows(np.add, wide(x)[sources], targets, len(counts)) / counts[:, None]
    return rulebook.on_outputs(out.astype(x.dtype)), rulebook


@kernel("sparse_avgpool_grad", Layout.SPARSE_COO)
def sparse_avgpool_grad(ctx: Context, x: Tensor, out_grad: Tensor, **window: Any) -> Array:
    _, sources, targets = windows.table_for_gradient(x, None, ctx.geometry, out_grad=out_grad)
    shares = wide(out_grad) / np.bincount(targets)[:, None]
    return reduce_rows(np.add, shares[targets], sources, len(x.data)).astype(x.dtype)
