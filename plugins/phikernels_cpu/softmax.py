"""Softmax within groups of rows, from segment reductions and elementwise passes."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu.primitives import segments
from phikernels_cpu.primitives.elementwise import combine
from phikernels_cpu.runtime.arrays import Array, accumulator
from phikernels_cpu.runtime.registration import kernel


@kernel("segment_softmax")
def segment_softmax(ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int) -> Array:
    groups, ids = segments.group(ctx, segment_ids, num_segments), segment_ids.data
    weights = combine(ctx, "SUBTRACT", x.data, segments.reduce(ctx, "MAX", x.data, groups), accumulator(x.dtype), ids)
    with np.errstate(all="ignore"):
        np.exp(weights, out=weights)
    return combine(ctx, "DIVIDE", weights, segments.reduce(ctx, "SUM", weights, groups), x.dtype, ids)


@kernel("segment_softmax_grad")
def segment_softmax_grad(
    ctx: Context, out: Tensor, segment_ids: Tensor, out_grad: Tensor, *, num_segments: int
) -> Array:
    groups, wide = segments.group(ctx, segment_ids, num_segments), accumulator(out.dtype)
    totals = segments.reduce(ctx, "SUM", combine(ctx, "MULTIPLY", out.data, out_grad.data, wide), groups)
    centred = combine(ctx, "SUBTRACT", out_grad.data, totals, wide, segment_ids.data)
    return combine(ctx, "MULTIPLY", centred, out.data, out.dtype)
