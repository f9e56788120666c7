"""Message passing. Edges are sorted by destination, and for the gradient by source, so no two jobs share a row."""

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import scatter, segments
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.runtime.arrays import Array, accumulator, zeros
from phikernels_cpu.runtime.registration import NUMBERS, kernel


def _saved(out: Tensor | None, dst_count: Tensor | None, pool_type: str) -> tuple[Array | None, Array | None]:
    """Return the forward's results, each only if this pool type's gradient reads it."""
    winners = out.data if out is not None and pool_type in ("MIN", "MAX") else None
    return winners, dst_count.data if dst_count is not None and pool_type == "MEAN" else None


def _x_grad(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    weights: Array | None,
    src_index: Tensor,
    dst_index: Tensor,
    winners: Array | None,
    divisors: Array | None,
) -> Array:
    count = len(x.data)
    if not x.data.size:
        return zeros(ctx, x.shape, x.dtype)
    if winners is None:
        return scatter.scatter(ctx, "SUM", out_grad.data, src_index, count, dst_index, weights, divisors)[0]
    heads, head_width = segments.split_heads(x.data, weights)
    if scatter.needs_no_sort(x.data, src_index, count, dst_index):
        sums, ends = zeros(ctx, x.shape, accumulator(x.dtype)), map(scatter.as_int64, (src_index, dst_index))
        sizes = (len(src_index.data), heads, head_width, loops.strips.for_elements(x.dtype, head_width))
        loops.graph.scatter_wins(x.data, winners, out_grad.data, sums, *ends, weights, *sizes)
        return cast(ctx, sums, x.dtype)
    x_grad: Array = ctx.empty(x.shape, x.dtype)
    outgoing = segments.group(ctx, src_index, count, dst_index)
    by_edge = scatter.sorted_weights(ctx, weights, src_index, count) or (None, None)
    strip = loops.strips.for_rows(x.dtype, head_width)
    job = loops.graph.gather_wins.over_range(
        x.data, winners, out_grad.data, x_grad, *outgoing, *by_edge, heads, head_width, strip
    )
    segments.run_segments(ctx, job, outgoing.offsets, 2 * heads * head_width)
    return x_grad


@kernel("graph_send_recv", dtypes=NUMBERS)
def graph_send_recv(
    ctx: Context, x: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Array, Array]:
    return scatter.scatter(ctx, pool_type, x.data, dst_index, out_size, src_index)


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
    return scatter.scatter(ctx, pool_type, x.data, dst_index, out_size, src_index, weight.data)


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
    weight_grad = scatter.weight_gradient(
        ctx, x.data, weight.data, out_grad.data, src_index, dst_index, winners, divisors
    )
    return _x_grad(ctx, out_grad, x, weight.data, src_index, dst_index, winners, divisors), weight_grad
