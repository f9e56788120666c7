"""Message passing: the edges are sorted by one end, and then reduced as segments."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import NUMBERS, kernel
from phikernels_cuda.primitives.grouping import groups_of, rows_named_by
from phikernels_cuda.primitives.messages import Extremes, Messages, Upstream, receive, send_back, send_forward
from phikernels_cuda.runtime import Array


def _receive_and_count(
    ctx: Context, messages: Messages, src_index: Tensor, dst_index: Tensor, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    counts = ctx.empty(out_size, np.int32)
    return receive(ctx, messages, groups_of(dst_index, out_size), rows_named_by(src_index), pool_type, counts), counts


def _upstream(out_grad: Tensor, dst_index: Tensor, dst_count: Tensor | None, pool_type: str) -> Upstream:
    counts = runtime.cast(dst_count.data, np.int64) if dst_count is not None and pool_type == "MEAN" else None
    return Upstream(out_grad.data, rows_named_by(dst_index), counts)


def _extremes(out: Tensor | None, src_index: Tensor, dst_index: Tensor, pool_type: str, ties: str) -> Extremes | None:
    if out is None or pool_type not in ("MIN", "MAX"):
        return None
    return Extremes(out.data, groups_of(dst_index, out.shape[0]), rows_named_by(src_index), ties == "split")


@kernel("graph_send_recv", dtypes=NUMBERS)
def graph_send_recv(
    ctx: Context, x: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    return _receive_and_count(ctx, Messages.of(x.data), src_index, dst_index, pool_type, out_size)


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
    upstream, by_source = _upstream(out_grad, dst_index, dst_count, pool_type), groups_of(src_index, x.shape[0])
    extremes = _extremes(out, src_index, dst_index, pool_type, ties)
    return send_back(ctx, Messages.of(x.data), upstream, by_source, extremes=extremes)[0]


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
    if extremes := _extremes(out, src_index, dst_index, pool_type, ties):
        return send_forward(ctx, x.data, extremes, x_grad_grad.data)
    by_destination = groups_of(dst_index, out_grad.shape[0])
    return receive(ctx, Messages.of(x_grad_grad.data), by_destination, rows_named_by(src_index), pool_type)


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
    messages = Messages.of(x.data, weight.data, message_op, weight_axis)
    return _receive_and_count(ctx, messages, src_index, dst_index, pool_type, out_size)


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
    return send_back(
        ctx,
        Messages.of(x.data, weight.data, message_op, weight_axis),
        _upstream(out_grad, dst_index, dst_count, pool_type),
        groups_of(src_index, x.shape[0]) if ctx.needs("x_grad") else None,
        rows_named_by(src_index) if ctx.needs("weight_grad") else None,
        _extremes(out, src_index, dst_index, pool_type, ties),
    )
