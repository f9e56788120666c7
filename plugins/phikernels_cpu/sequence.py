"""Pooling over the sequences of a ragged tensor."""

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import segments
from phikernels_cpu.runtime.arrays import Array, row_width
from phikernels_cpu.runtime.registration import kernel

REDUCTIONS = {"SUM": "SUM", "AVERAGE": "MEAN", "SQRT": "SQRT", "MAX": "MAX"}


def _empty_sequences(offsets: Tensor) -> Array:
    return offsets.cached(_empty_sequences, lambda: np.flatnonzero(offsets.data[1:] == offsets.data[:-1]))


def _end_rows(offsets: Array, pooltype: str) -> tuple[Array, Array]:
    """Return the sequences that have rows, and the FIRST or LAST row of each."""
    filled = np.flatnonzero(offsets[1:] > offsets[:-1])
    return filled, offsets[filled] if pooltype == "FIRST" else offsets[filled + 1] - 1


@kernel("sequence_pool", Layout.RAGGED)
def sequence_pool(
    ctx: Context, x: Tensor, *, pooltype: str, pad_value: float, is_test: bool
) -> tuple[Array, Array | None]:
    offsets, width, max_index = x.offsets.data, row_width(x.data), None
    shape = ctx.outputs[0].shape
    if pooltype == "MAX" and not is_test:
        out, max_index = ctx.empty(shape, x.dtype), ctx.empty(shape, np.int32)
        strip = loops.strips.for_rows(x.dtype, width)
        job = loops.sequence.find_maxima.over_range(x.data, out, max_index, offsets, width, strip)
        segments.run_segments(ctx, job, offsets, width)
    elif pooltype in REDUCTIONS:
        out = segments.reduce(ctx, REDUCTIONS[pooltype], x.data, segments.Segments(offsets))
    else:
        out, (filled, rows) = ctx.empty(shape, x.dtype), _end_rows(offsets, pooltype)
        out[filled] = x.data[rows]
    if len(empty := _empty_sequences(x.offsets)):
        with np.errstate(over="ignore"):
            out[empty] = np.float64(pad_value).astype(x.dtype)
    return out, max_index


@kernel("sequence_pool_grad", Layout.RAGGED)
def sequence_pool_grad(ctx: Context, x: Tensor, out_grad: Tensor, max_index: Tensor | None, *, pooltype: str) -> Array:
    offsets, width = x.offsets.data, row_width(x.data)
    x_grad: Array = (ctx.empty if pooltype in REDUCTIONS else ctx.zeros)(x.shape, x.dtype)
    if pooltype not in REDUCTIONS:
        filled, rows = _end_rows(offsets, pooltype)
        x_grad[rows] = out_grad.data[filled]
        return x_grad
    chosen = max_index.astype(np.int32).data if max_index is not None and pooltype == "MAX" else None
    reduction, strip = int(loops.segments.Reduction[REDUCTIONS[pooltype]]), loops.strips.for_rows(x.dtype, width)
    job = loops.sequence.spread_gradients.over_range(reduction, out_grad.data, chosen, x_grad, offsets, width, strip)
    segments.run_segments(ctx, job, offsets, width)
    return x_grad
