"""Sparse max and average pooling."""

from typing import Any

import numpy as np

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_reference import windows
from phikernels_reference.common import Array, kernel, reduce_rows, wide


@kernel("sparse_maxpool", Layout.SPARSE_COO)
def sparse_maxpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook, features = windows.rulebook_for(x, ctx.geometry), wide(x)
    # Every output site has at least one input, so the starting value never survives on its own.
    out = np.full((rulebook.out_sites.shape[1], x.shape[4]), -np.inf)
    for _, sources, targets in windows.by_tap(rulebook.data):
        out[targets] = np.maximum(out[targets], features[sources])
    return rulebook.on_outputs(out.astype(x.dtype)), rulebook


@kernel("sparse_maxpool_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, **window: Any
) -> Array:
    table = windows.table_for_gradient(x, rulebook, ctx.geometry, out_grad=out_grad, out=out)
    features, maxima, grad = wide(x), wide(out), wide(out_grad)
    x_grad = np.zeros_like(features)
    for _, sources, targets in windows.by_tap(table):
        x_grad[sources] += np.where(features[sources] == maxima[targets], grad[targets], 0)
    return x_grad.astype(x.dtype)


@kernel("sparse_maxpool_grad_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad_grad(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, x_grad_grad: Tensor, **window: Any
) -> Array:
    _, sources, targets = windows.table_for_gradient(x, rulebook, ctx.geometry, out_grad=out_grad, out=out)
    terms = np.where(wide(x)[sources] == wide(out)[targets], wide(x_grad_grad)[sources], 0)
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
