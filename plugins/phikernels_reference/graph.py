"""Message passing along the edges of a graph."""

import math

import numpy as np

from phikernels import Context, Tensor
from phikernels_reference.common import NUMBERS, REDUCTIONS, Array, divide_rows, kernel, reduce_rows, rows_of, wide


def _receive(messages: Array, x: Tensor, dst_index: Tensor, pool_type: str, out_size: int) -> tuple[Array, Array]:
    counts = np.bincount(dst_index.data, minlength=out_size)
    out = reduce_rows(REDUCTIONS[pool_type], messages, dst_index.data, out_size)
    if pool_type == "MEAN":
        out = divide_rows(out, counts)
    return out.astype(x.dtype).reshape(out_size, *x.shape[1:]), counts.astype(np.int32)


def _message_grads(
    messages: Array, out_grad: Tensor, out: Tensor | None, dst: Array, dst_count: Tensor | None, pool_type: str
) -> tuple[Array, Array]:
    """Each message's gradient, and a mask of the elements that have one."""
    grad, wins = rows_of(wide(out_grad)), np.ones(messages.shape, bool)
    if dst_count is not None and pool_type == "MEAN":
        grad = divide_rows(grad, dst_count.data)
    if out is not None and pool_type in ("MIN", "MAX"):
        wins = messages.astype(out.dtype) == rows_of(out.data)[dst]
    return grad[dst], wins


def _to_sources(edge_grads: Array, x: Tensor, src_index: Tensor) -> Array:
    return reduce_rows(np.add, edge_grads, src_index.data, x.shape[0]).astype(x.dtype).reshape(x.shape)


@kernel("graph_send_recv", dtypes=NUMBERS)
def graph_send_recv(
    ctx: Context, x: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    return _receive(rows_of(wide(x, src_index.data)), x, dst_index, pool_type, out_size)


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
    grads, wins = _message_grads(rows_of(x.data)[src_index.data], out_grad, out, dst_index.data, dst_count, pool_type)
    # Selected, not multiplied by the mask, so that an infinite gradient leaves the losers at 0.
    return _to_sources(np.where(wins, grads, 0), x, src_index)


def _factors(x: Tensor, weight: Tensor, src_index: Tensor) -> tuple[Array, Array, Array]:
    """Each edge's source row, its weights repeated across their heads' columns, and their product."""
    sources, weights = rows_of(wide(x, src_index.data)), rows_of(wide(weight))
    weights = np.repeat(weights, sources.shape[1] // max(weights.shape[1], 1), axis=1)
    return sources, weights, sources * weights


@kernel("graph_send_ue_recv")
def graph_send_ue_recv(
    ctx: Context, x: Tensor, weight: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    return _receive(_factors(x, weight, src_index)[2], x, dst_index, pool_type, out_size)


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
    sources, weights, messages = _factors(x, weight, src_index)
    grads, wins = _message_grads(messages, out_grad, out, dst_index.data, dst_count, pool_type)
    heads = math.prod(weight.shape[1:])
    by_head = np.where(wins, grads * sources, 0).reshape(len(sources), heads, sources.shape[1] // max(heads, 1))
    weight_grad = by_head.sum(axis=2).astype(x.dtype).reshape(weight.shape)
    return _to_sources(np.where(wins, grads * weights, 0), x, src_index), weight_grad
