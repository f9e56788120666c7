"""Softmax within groups of rows, from segment reductions and elementwise passes."""

from collections.abc import Callable

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor
from phikernels_cpu.primitives import scatter, segments
from phikernels_cpu.primitives.elementwise import combine
from phikernels_cpu.runtime.arrays import Array, accumulator
from phikernels_cpu.runtime.registration import kernel


def _groups(ctx: Context, x: Tensor, ids: Tensor, count: int) -> tuple[Array, Callable[[str, Array], Array]]:
    """Return each row's group, and a function that reduces the rows of each group."""
    if count > 2 * len(ids.data):
        # Most groups are empty, so the others are numbered afresh. Time and memory then follow the rows.
        ids, count = ids.cached(_renumbered, lambda: _renumbered(ctx, ids)), len(ids.data)
    if scatter.needs_no_sort(x.data, ids, count):
        return ids.data, lambda reduction, values: scatter.scatter(ctx, reduction, values, ids, count)[0]
    index = segments.group(ctx, ids, count)
    return ids.data, lambda reduction, values: segments.reduce(ctx, reduction, values, index)


def _renumbered(ctx: Context, ids: Tensor) -> Tensor:
    numbers = np.unique(ids.data, return_inverse=True)[1].astype(ids.dtype)
    return ctx.frozen(numbers) if ids.frozen else phi.tensor(numbers)


@kernel("segment_softmax")
def segment_softmax(ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int) -> Array:
    ids, reduce = _groups(ctx, x, segment_ids, num_segments)
    weights = combine(ctx, "SUBTRACT", x.data, reduce("MAX", x.data), accumulator(x.dtype), ids)
    with np.errstate(all="ignore"):
        np.exp(weights, out=weights)
    return combine(ctx, "DIVIDE", weights, reduce("SUM", weights), x.dtype, ids)


@kernel("segment_softmax_grad")
def segment_softmax_grad(
    ctx: Context, out: Tensor, segment_ids: Tensor, out_grad: Tensor, *, num_segments: int
) -> Array:
    (ids, reduce), wide = _groups(ctx, out, segment_ids, num_segments), accumulator(out.dtype)
    totals = reduce("SUM", combine(ctx, "MULTIPLY", out.data, out_grad.data, wide))
    centred = combine(ctx, "SUBTRACT", out_grad.data, totals, wide, ids)
    return combine(ctx, "MULTIPLY", centred, out.data, out.dtype)


@kernel("segment_softmax_grad_grad")
def segment_softmax_grad_grad(
    ctx: Context, out: Tensor, segment_ids: Tensor, out_grad: Tensor, x_grad_grad: Tensor, *, num_segments: int
) -> tuple[Array, Array]:
    (ids, reduce), wide = _groups(ctx, out, segment_ids, num_segments), accumulator(out.dtype)
    grad, change = out_grad.data, x_grad_grad.data
    mean_grad, mean_change = (reduce("SUM", combine(ctx, "MULTIPLY", out.data, each, wide)) for each in (grad, change))
    direct = combine(ctx, "MULTIPLY", combine(ctx, "SUBTRACT", grad, mean_grad, wide, ids), change, wide)
    of_out = combine(ctx, "SUBTRACT", direct, combine(ctx, "MULTIPLY", grad, mean_change, wide, ids), out.dtype)
    return of_out, combine(
        ctx, "MULTIPLY", combine(ctx, "SUBTRACT", change, mean_change, wide, ids), out.data, out.dtype
    )
