"""Sparse pooling, which is a graph's MAX or MEAN with the rulebook's pairs for edges."""

from typing import Any

import numpy as np

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives import windows
from phikernels_cuda.primitives.common import kernel
from phikernels_cuda.primitives.grouping import write_lengths
from phikernels_cuda.primitives.messages import Extremes, Messages, Upstream, receive, send_back, send_forward
from phikernels_cuda.primitives.pairs import INPUT, OUTPUT
from phikernels_cuda.runtime import Array


@kernel("sparse_maxpool", Layout.SPARSE_COO)
def sparse_maxpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook, pairs = windows.rulebook_for(x, ctx.geometry)
    out = receive(ctx, Messages.of(x.data), pairs.by_row(OUTPUT), pairs.table[INPUT], "MAX")
    return rulebook.on_outputs(out), rulebook


@kernel("sparse_maxpool_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, *, ties: str, **window: Any
) -> Array:
    pairs = windows.pairs_for_gradient(x, rulebook, ctx.geometry, out_grad=out_grad, out=out)
    extremes = Extremes(out.data, pairs.by_row(OUTPUT), pairs.table[INPUT], ties == "split")
    upstream = Upstream(out_grad.data, pairs.table[OUTPUT])
    return send_back(ctx, Messages.of(x.data), upstream, pairs.by_row(INPUT), extremes=extremes)[0]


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
    pairs = windows.pairs_for_gradient(x, rulebook, ctx.geometry, out_grad=out_grad, out=out)
    extremes = Extremes(out.data, pairs.by_row(OUTPUT), pairs.table[INPUT], ties == "split")
    return send_forward(ctx, x.data, extremes, x_grad_grad.data)


@kernel("sparse_avgpool", Layout.SPARSE_COO)
def sparse_avgpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook, pairs = windows.rulebook_for(x, ctx.geometry)
    out = receive(ctx, Messages.of(x.data), pairs.by_row(OUTPUT), pairs.table[INPUT], "MEAN")
    return rulebook.on_outputs(out), rulebook


@kernel("sparse_avgpool_grad", Layout.SPARSE_COO)
def sparse_avgpool_grad(ctx: Context, x: Tensor, out_grad: Tensor, **window: Any) -> Array:
    pairs = windows.pairs_for_gradient(x, None, ctx.geometry, out_grad=out_grad)
    counts = runtime.empty(out_grad.shape[0], np.int32)
    write_lengths(pairs.by_row(OUTPUT).segments, counts)
    upstream = Upstream(out_grad.data, pairs.table[OUTPUT], runtime.cast(counts, np.int64))
    return send_back(ctx, Messages.of(x.data), upstream, pairs.by_row(INPUT))[0]
