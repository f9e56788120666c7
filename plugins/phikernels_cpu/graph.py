"""Message passing. Edges are sorted by destination, and for the gradient by source, so no two jobs share a row."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu.primitives.means import exact_means
from phikernels_cpu.primitives.scatter import scatter, weight_gradient
from phikernels_cpu.primitives.ties import of_graph, send_back, send_forward
from phikernels_cpu.runtime.arrays import Array, zeros
from phikernels_cpu.runtime.registration import NUMBERS, kernel
from phikernels_cpu.runtime.weighting import Weighting

EXTREMES = ("MIN", "MAX")


def _divisors(dst_count: Tensor | None, pool_type: str) -> Array | None:
    return dst_count.data if dst_count is not None and pool_type == "MEAN" else None


def _sum_back(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    weights: Weighting | None,
    src_index: Tensor,
    dst_index: Tensor,
    divisors: Array | None,
) -> Array:
    if not x.data.size:
        return zeros(ctx, x.shape, x.dtype)
    return scatter(ctx, "SUM", out_grad.data, src_index, len(x.data), dst_index, weights, divisors)[0]


@kernel("graph_send_recv", dtypes=NUMBERS)
def graph_send_recv(
    ctx: Context, x: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    if pool_type == "MEAN" and x.dtype == np.int64:
        return exact_means(x.data, lambda rows: scatter(ctx, "SUM", rows, dst_index, out_size, src_index))
    return scatter(ctx, pool_type, x.data, dst_index, out_size, src_index)


@kernel("graph_send_recv_grad", dtypes=NUMBERS)
def graph_send_recv_grad(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    out: Tensor | None,
    src_index: Tensor,
    dst_index: Tensor,
    dst_count: Tensor | None,
    *,
    pool_type: str,
    ties: str,
) -> Array:
    if out is not None and pool_type in EXTREMES:
        edges = of_graph(ctx, x.data, src_index, dst_index)
        return send_back(ctx, x.data, out.data, out_grad.data, edges, split=ties == "split")[0]
    return _sum_back(ctx, out_grad, x, None, src_index, dst_index, _divisors(dst_count, pool_type))


@kernel("graph_send_recv_grad_grad")
def graph_send_recv_grad_grad(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    out: Tensor | None,
    src_index: Tensor,
    dst_index: Tensor,
    dst_count: Tensor | None,
    x_grad_grad: Tensor,
    *,
    pool_type: str,
    ties: str,
) -> Array:
    if out is not None and pool_type in EXTREMES:
        reverse = of_graph(ctx, out.data, dst_index, src_index)
        return send_forward(ctx, x.data, out.data, reverse, x_grad_grad.data, split=ties == "split")
    return scatter(ctx, pool_type, x_grad_grad.data, dst_index, out_grad.shape[0], src_index)[0]


@kernel("graph_send_ue_recv")
def graph_send_ue_recv(
    ctx: Context,
    x: Tensor,
    weight: Tensor,
    src_index: Tensor,
    dst_index: Tensor,
    *,
    pool_type: str,
    out_size: int,
    message_op: str,
    weight_axis: int,
) -> tuple[Array, Array]:
    weights = Weighting.of(x.data, weight.data, message_op, weight_axis)
    return scatter(ctx, pool_type, x.data, dst_index, out_size, src_index, weights)


@kernel("graph_send_ue_recv_grad")
def graph_send_ue_recv_grad(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor,
    out: Tensor | None,
    src_index: Tensor,
    dst_index: Tensor,
    dst_count: Tensor | None,
    *,
    pool_type: str,
    ties: str,
    message_op: str,
    weight_axis: int,
) -> tuple[Array | None, Array | None]:
    weights, divisors = Weighting.of(x.data, weight.data, message_op, weight_axis), _divisors(dst_count, pool_type)
    x_grad = weight_grad = extremes = tied = None
    if out is not None and pool_type in EXTREMES:
        extremes, edges = out.data, of_graph(ctx, x.data, src_index, dst_index, has_weights=True)
        x_grad, tied = send_back(ctx, x.data, extremes, out_grad.data, edges, weights, split=ties == "split")
    elif ctx.needs("x_grad"):
        x_grad = _sum_back(ctx, out_grad, x, None if weights.adds else weights, src_index, dst_index, divisors)
    if ctx.needs("weight_grad"):
        weight_grad = weight_gradient(
            ctx, x.data, weights, out_grad.data, src_index, dst_index, extremes, tied, divisors
        )
    return x_grad, weight_grad
