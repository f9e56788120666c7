"""Message passing. Edges are grouped by destination, and for the gradient by source, so no two jobs share a row."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import segments
from phikernels_cpu.primitives.segments import Weights
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.registration import NUMBERS, kernel
from phikernels_cpu.runtime.threads import run_range


def _weights_by(ctx: Context, weight: Tensor | None, keys: Tensor, count: int) -> Weights | None:
    return None if weight is None else Weights(weight.data, segments.group(ctx, keys, count).members)


def _send(
    ctx: Context, x: Tensor, weight: Tensor | None, src_index: Tensor, dst_index: Tensor, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    incoming = segments.group(ctx, dst_index, out_size, src_index)
    counts = ctx.empty(out_size, np.int32)
    loops.segments.measure(incoming.offsets, out_size, counts)
    return segments.reduce(ctx, pool_type, x.data, incoming, _weights_by(ctx, weight, dst_index, out_size)), counts


def _saved(out: Tensor | None, dst_count: Tensor | None, pool_type: str) -> tuple[Array | None, Array | None]:
    """The forward's results, each only if this pool type's gradient reads it."""
    winners = out.data if out and pool_type in ("MIN", "MAX") else None
    return winners, dst_count.data if dst_count and pool_type == "MEAN" else None


def _x_grad(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    src_index: Tensor,
    dst_index: Tensor,
    winners: Array | None,
    divisors: Array | None,
) -> Array:
    outgoing = segments.group(ctx, src_index, x.shape[0], dst_index)
    weights = _weights_by(ctx, weight, src_index, x.shape[0])
    if winners is None:
        return segments.reduce(ctx, "SUM", out_grad.data, outgoing, weights, divisors)
    x_grad: Array = ctx.empty(x.shape, x.dtype)
    values, edges = weights or (None, None)
    heads, head_width = segments.split_heads(x.data, values)
    strip = loops.strips.for_rows(x.dtype, head_width)
    job = loops.graph.gather_wins.over_range(
        x.data, winners, out_grad.data, x_grad, *outgoing, values, edges, heads, head_width, strip
    )
    segments.run_segments(ctx, job, outgoing.offsets, 2 * heads * head_width)
    return x_grad


@kernel("graph_send_recv", dtypes=NUMBERS)
def graph_send_recv(
    ctx: Context, x: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    return _send(ctx, x, None, src_index, dst_index, pool_type, out_size)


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
    return _x_grad(ctx, out_grad, x, None, src_index, dst_index, *_saved(out, dst_count, pool_type))


@kernel("graph_send_ue_recv")
def graph_send_ue_recv(
    ctx: Context, x: Tensor, weight: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    return _send(ctx, x, weight, src_index, dst_index, pool_type, out_size)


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
    winners, divisors = _saved(out, dst_count, pool_type)
    weight_grad = ctx.empty(weight.shape, x.dtype)
    heads, head_width = segments.split_heads(x.data, weight.data)
    strip = loops.strips.for_elements(x.dtype, head_width)
    arrays = (x.data, weight.data, winners, out_grad.data, weight_grad, src_index.data, dst_index.data, divisors)
    job = loops.graph.weight_gradients.over_range(*arrays, heads, head_width, strip, loops.strips.with_masks(strip))
    run_range(ctx, job, weight.shape[0], 2 * weight.data.size * max(head_width, strip.lanes))
    return _x_grad(ctx, out_grad, x, weight, src_index, dst_index, winners, divisors), weight_grad
