"""Reductions over the rows that share an id: the ids are sorted, and then the rows are reduced as segments."""

from typing import Any, NamedTuple

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import NUMBERS, accumulator, kept, kernel, width_of
from phikernels_cuda.primitives.grouping import Groups, groups_of, owners_of, rows_named_by
from phikernels_cuda.primitives.messages import Messages, receive
from phikernels_cuda.primitives.segments import Segments, reducer_for
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program

PROGRAM = Program("segments", NUMBERS, WIDE=(False, True))


def _sequences(ragged: Tensor) -> Segments:
    return Segments(ragged.offsets.data, ragged.shape[0], ragged.shape[0])


def _ids_of(segment_ids: Tensor) -> Array:
    if segment_ids.layout is not Layout.RAGGED:
        return rows_named_by(segment_ids)
    return kept(segment_ids.offsets, "owners", lambda: owners_of(_sequences(segment_ids)))


def _groups_of(segment_ids: Tensor, count: int, dtype: np.dtype[Any]) -> Groups:
    """`dtype` only chooses an instance of the program that the call may need anyway."""
    if segment_ids.layout is not Layout.RAGGED:
        return groups_of(segment_ids, count)
    order = runtime.empty(segment_ids.shape[0], np.int32)
    PROGRAM(dtype, False)("count_up", order.size, order.size, order)
    return Groups(_sequences(segment_ids), order)


@kernel("segment_reduce", dtypes=NUMBERS)
def segment_reduce(
    ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int, pool_type: str, skip_masked: bool
) -> tuple[Array, Array | None, Array | None]:
    groups = _groups_of(segment_ids, num_segments, x.dtype)
    if pool_type in ("SUM", "MEAN"):
        counts = ctx.empty(num_segments, np.int32) if pool_type == "MEAN" else None
        return receive(ctx, Messages.of(x.data), groups, None, pool_type, counts), counts, None
    shape, width = (num_segments, *x.shape[1:]), width_of(x.data)
    out, winners = ctx.empty(shape, x.dtype), ctx.empty(shape, np.int32)
    reducer = reducer_for(PROGRAM, x.dtype, width, width, x.data, out, winners)
    partial_bytes, rule = 2 * accumulator(x.dtype).itemsize, (pool_type == "MIN", skip_masked and x.dtype.kind != "i")
    reducer.reduce("find_winners", groups.segments, partial_bytes, x.data, groups.order, *rule, out, winners)
    return out, None, winners


@kernel("segment_reduce_grad", dtypes=NUMBERS)
@kernel("segment_reduce_triple_grad", dtypes=NUMBERS)
def segment_reduce_grad(
    ctx: Context,
    out_grad: Tensor,
    segment_ids: Tensor,
    counts: Tensor | None,
    winners: Tensor | None,
    *,
    num_segments: int,
    pool_type: str,
) -> Array:
    grad, ids, width = out_grad.data, _ids_of(segment_ids), width_of(out_grad.data)
    x_grad = ctx.empty((ids.size, *grad.shape[1:]), grad.dtype)
    divisors = runtime.cast(counts.data, np.int32) if counts is not None and pool_type == "MEAN" else None
    chosen = runtime.cast(winners.data, np.int32) if winners is not None and pool_type in ("MIN", "MAX") else None
    launch, _, pack = reducer_for(PROGRAM, grad.dtype, width, width, grad, chosen, x_grad)
    launch("gather_shares", x_grad.size // pack, grad, ids, divisors, chosen, ids.size, width, x_grad)
    return x_grad


@kernel("segment_reduce_double_grad", dtypes=NUMBERS)
def segment_reduce_double_grad(
    ctx: Context,
    out_grad: Tensor,
    segment_ids: Tensor,
    counts: Tensor | None,
    winners: Tensor | None,
    *,
    num_segments: int,
    pool_type: str,
) -> Array:
    grad = out_grad.data
    if winners is None or pool_type in ("SUM", "MEAN"):
        return receive(ctx, Messages.of(grad), _groups_of(segment_ids, num_segments, grad.dtype), None, pool_type)
    out, ids = ctx.empty(winners.shape, grad.dtype), _ids_of(segment_ids)
    chosen = runtime.cast(winners.data, np.int32)
    PROGRAM(grad.dtype, False)("take_winners", out.size, grad, ids, chosen, ids.size, width_of(grad), out.size, out)
    return out


class Factors(NamedTuple):
    x: Array
    direction: Array | None = None
    out_grad: Array | None = None
    out: Array | None = None
    x_grad: Array | None = None
    earlier: Array | None = None
    earlier_slopes: Array | None = None

    def multiply(self, segment_ids: Tensor, count: int) -> None:
        (segments, order), width = groups_of(segment_ids, count), width_of(self.x)
        launch = PROGRAM(self.x.dtype, False)
        launch(
            "multiply_segments", count * width, self, segments.offsets, order, count, width, self.direction is not None
        )


def _scratch(x: Tensor) -> Array:
    return runtime.empty(x.data.size, accumulator(x.dtype))


@kernel("segment_prod", dtypes=NUMBERS)
def segment_prod(ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int) -> Array:
    out = ctx.empty((num_segments, *x.shape[1:]), x.dtype)
    Factors(x.data, out=out).multiply(segment_ids, num_segments)
    return out


@kernel("segment_prod_grad")
def segment_prod_grad(ctx: Context, x: Tensor, segment_ids: Tensor, out_grad: Tensor, *, num_segments: int) -> Array:
    x_grad = ctx.empty(x.shape, x.dtype)
    Factors(x.data, out_grad=out_grad.data, x_grad=x_grad, earlier=_scratch(x)).multiply(segment_ids, num_segments)
    return x_grad


@kernel("segment_prod_double_grad")
def segment_prod_double_grad(
    ctx: Context, x: Tensor, segment_ids: Tensor, out_grad: Tensor, x_grad_grad: Tensor, *, num_segments: int
) -> tuple[Array, Array]:
    x_grad, out = ctx.empty(x.shape, x.dtype), ctx.empty(out_grad.shape, x.dtype)
    factors = Factors(x.data, x_grad_grad.data, out_grad.data, out, x_grad, _scratch(x), _scratch(x))
    factors.multiply(segment_ids, num_segments)
    return x_grad, out
