"""Sparse max pooling."""

from typing import Any

import numpy as np

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_reference import windows
from phikernels_reference.common import Array, kernel, wide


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
