"""Message passing: the edges are sorted by one end, and then reduced as segments."""

from typing import NamedTuple

import numpy as np

from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.common import NUMBERS, accumulator, kernel, width_of
from phikernels_cuda.grouping import Groups, groups_of, rows_named_by, write_lengths
from phikernels_cuda.programs import WARP, Program, power_of_two_from
from phikernels_cuda.runtime import Array
from phikernels_cuda.segments import Reducer, reducer_for

PROGRAM = Program("graph", NUMBERS, WIDE=(False, True), WEIGHTED=(False, True))
# For each pool type, its kernel and that kernel's flag.
RECEIVERS = {
    "SUM": ("receive_sum", False),
    "MEAN": ("receive_sum", True),
    "MAX": ("receive_extreme", False),
    "MIN": ("receive_extreme", True),
}


class Messages(NamedTuple):
    """The struct of that name in graph.cu."""

    x: Array
    weight: Array | None
    width: int
    heads: int
    head_width: int

    @classmethod
    def of(cls, x: Array, weight: Array | None = None) -> "Messages":
        width, heads = width_of(x), 1 if weight is None else width_of(weight)
        return cls(x, weight, width, heads, width // max(heads, 1))

    def reducer(self, *others: Array | None) -> Reducer:
        constants = [self.weight is not None]
        return reducer_for(PROGRAM, self.x.dtype, self.width, self.head_width, self.x, *others, constants=constants)


class Upstream(NamedTuple):
    """The struct of that name in graph.cu."""

    out_grad: Array
    destinations: Array
    counts: Array | None
    out: Array | None


def receive(ctx: Context, messages: Messages, by_destination: Groups, sources: Array | None, pool_type: str) -> Array:
    x, (segments, order) = messages.x, by_destination
    out = ctx.empty((segments.size, *x.shape[1:]), x.dtype)
    name, flag = RECEIVERS[pool_type]
    messages.reducer(out).reduce(name, segments, accumulator(x.dtype).itemsize, messages, order, sources, flag, out)
    return out


def send_back(ctx: Context, messages: Messages, upstream: Upstream, by_source: Groups) -> Array:
    x, (segments, order) = messages.x, by_source
    x_grad = ctx.empty(x.shape, x.dtype)
    reducer = messages.reducer(upstream.out_grad, upstream.out, x_grad)
    reducer.reduce("send_back", segments, accumulator(x.dtype).itemsize, messages, upstream, order, x_grad)
    return x_grad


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
    launch, _, pack = messages.reducer(upstream.out_grad, upstream.out)
    team, grad = min(power_of_two_from(messages.head_width // pack), WARP), ctx.empty(weight.shape, x.dtype)
    launch("weight_grad", grad.size * team, messages, upstream, rows_named_by(src_index), weight.shape[0], team, grad)
    return send_back(ctx, messages, upstream, groups_of(src_index, x.shape[0])), grad
