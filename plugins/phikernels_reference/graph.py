"""Message passing along the edges of a graph."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_reference.common import (
    NUMBERS,
    REDUCTIONS,
    Array,
    divide_rows,
    kernel,
    mean_rows,
    reduce_rows,
    rows_of,
    tie_counts,
    wide,
)


def _receive(messages: Array, x: Tensor, dst_index: Tensor, pool_type: str, out_size: int) -> tuple[Array, Array]:
    counts = np.bincount(dst_index.data, minlength=out_size)
    if pool_type == "MEAN":
        out = mean_rows(messages, dst_index.data, out_size)
    else:
        out = reduce_rows(REDUCTIONS[pool_type], messages, dst_index.data, out_size)
    return out.astype(x.dtype).reshape(out_size, *x.shape[1:]), counts.astype(np.int32)


def _message_grads(
    messages: Array,
    out_grad: Tensor,
    out: Tensor | None,
    dst: Array,
    dst_count: Tensor | None,
    pool_type: str,
    ties: str,
) -> tuple[Array, Array]:
    """Each message's gradient, and a mask of the elements that have one."""
    grad, wins = rows_of(wide(out_grad)), np.ones(messages.shape, bool)
    if dst_count is not None and pool_type == "MEAN":
        grad = divide_rows(grad, dst_count.data)
    if out is not None and pool_type in ("MIN", "MAX"):
        wins = messages.astype(out.dtype) == rows_of(out.data)[dst]
        grad = grad / tie_counts(wins, dst, len(grad), ties) if ties == "split" else grad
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
    ties: str,
) -> Array:
    grads, wins = _message_grads(
        rows_of(x.data)[src_index.data], out_grad, out, dst_index.data, dst_count, pool_type, ties
    )
    # Selected, not multiplied by the mask, so that an infinite gradient leaves the losers at 0.
    return _to_sources(np.where(wins, grads, 0), x, src_index)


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
    terms, dst, count = rows_of(wide(x_grad_grad, src_index.data)), dst_index.data, out_grad.shape[0]
    if out is not None and pool_type in ("MIN", "MAX"):
        wins = rows_of(x.data)[src_index.data] == rows_of(out.data)[dst]
        terms, pool_type = np.where(wins, terms / tie_counts(wins, dst, count, ties)[dst], 0), "SUM"
    return _receive(terms, x, dst_index, pool_type, count)[0]


def _operands(x: Tensor, weight: Tensor, src_index: Tensor, message_op: str) -> tuple[Array, Array, Array]:
    """Return each edge's source row, its weights with as many axes, and its message."""
    sources = wide(x, src_index.data)
    weights = wide(weight).reshape((weight.shape + (1,) * x.ndim)[: x.ndim])
    return sources, weights, sources * weights if message_op == "MUL" else sources + weights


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
    return _receive(rows_of(_operands(x, weight, src_index, message_op)[2]), x, dst_index, pool_type, out_size)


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
) -> tuple[Array, Array]:
    sources, weights, messages = _operands(x, weight, src_index, message_op)
    found = _message_grads(rows_of(messages), out_grad, out, dst_index.data, dst_count, pool_type, ties)
    grads, wins = (each.reshape(sources.shape) for each in found)
    to_sources, to_weights = (grads * weights, grads * sources) if message_op == "MUL" else (grads, grads)
    repeated = tuple(axis for axis in range(1, x.ndim) if weights.shape[axis] == 1)
    weight_grad = np.where(wins, to_weights, 0).sum(axis=repeated).astype(x.dtype).reshape(weight.shape)
    return _to_sources(rows_of(np.where(wins, to_sources, 0)), x, src_index), weight_grad
