"""Message passing: the edges are sorted by one end, and then reduced as segments."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import NUMBERS, kernel
from phikernels_cuda.primitives.grouping import groups_of, rows_named_by, write_lengths
from phikernels_cuda.primitives.messages import Messages, Upstream, receive, send_back, weight_gradient
from phikernels_cuda.runtime import Array


def _receive_and_count(
    ctx: Context, messages: Messages, src_index: Tensor, dst_index: Tensor, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    by_destination, counts = groups_of(dst_index, out_size), ctx.empty(out_size, np.int32)
    write_lengths(by_destination.segments, counts)
    return receive(ctx, messages, by_destination, rows_named_by(src_index), pool_type), counts


def _upstream(
    out_grad: Tensor, out: Tensor | None, dst_index: Tensor, dst_count: Tensor | None, pool_type: str
) -> Upstream:
    counts = runtime.cast(dst_count.data, np.int64) if dst_count is not None and pool_type == "MEAN" else None
    winners = out.data if out is not None and pool_type in ("MIN", "MAX") else None
    return Upstream(out_grad.data, rows_named_by(dst_index), counts, winners)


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
) -> Array:
    upstream = _upstream(out_grad, out, dst_index, dst_count, pool_type)
    return send_back(ctx, Messages.of(x.data), upstream, groups_of(src_index, x.shape[0]))


@kernel("graph_send_ue_recv")
def graph_send_ue_recv(
    ctx: Context, x: Tensor, weight: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    return _receive_and_count(ctx, Messages.of(x.data, weight.data), src_index, dst_index, pool_type, out_size)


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
) -> tuple[Array, Array]:
    messages, upstream = Messages.of(x.data, weight.data), _upstream(out_grad, out, dst_index, dst_count, pool_type)
    grad = weight_gradient(ctx, messages, upstream, rows_named_by(src_index))
    return send_back(ctx, messages, upstream, groups_of(src_index, x.shape[0])), grad
