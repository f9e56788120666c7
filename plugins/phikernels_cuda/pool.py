"""Sparse max pooling, which is a graph's MAX with the rulebook's pairs for edges."""

from typing import Any

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_cuda.primitives import windows
from phikernels_cuda.primitives.common import kernel
from phikernels_cuda.primitives.messages import Messages, Upstream, receive, send_back
from phikernels_cuda.primitives.pairs import INPUT, OUTPUT
from phikernels_cuda.runtime import Array


@kernel("sparse_maxpool", Layout.SPARSE_COO)
def sparse_maxpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook, pairs = windows.rulebook_for(x, ctx.geometry)
    out = receive(ctx, Messages.of(x.data), pairs.by_row(OUTPUT), pairs.table[INPUT], "MAX")
    return rulebook.on_outputs(out), rulebook


@kernel("sparse_maxpool_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, **window: Any
) -> Array:
    pairs = windows.pairs_for_gradient(x, rulebook, ctx.geometry, out_grad=out_grad, out=out)
    upstream = Upstream(out_grad.data, pairs.table[OUTPUT], None, out.data)
    return send_back(ctx, Messages.of(x.data), upstream, pairs.by_row(INPUT))
