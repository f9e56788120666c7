"""Sends rows along edges and reduces them at each destination, for graphs, pooling and voxel means."""

from typing import NamedTuple

import numpy as np

from phikernels import Context
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import NUMBERS, accumulator, width_of
from phikernels_cuda.primitives.grouping import Groups, write_lengths
from phikernels_cuda.primitives.segments import Reducer, reducer_for
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import WARP, Program, power_of_two_from

UNWEIGHTED, BY_HEAD, BY_COLUMN = WEIGHTINGS = range(3)
PROGRAM = Program(
    "primitives/messages",
    NUMBERS,
    is_used=lambda dtype, wide, weighting: dtype.kind != "i" or weighting == UNWEIGHTED,
    WIDE=(False, True),
    WEIGHTING=WEIGHTINGS,
)
# For each pool type, its kernel and that kernel's flag.
RECEIVERS = {
    "SUM": ("receive_sum", False),
    "MEAN": ("receive_sum", True),
    "MAX": ("receive_extreme", False),
    "MIN": ("receive_extreme", True),
}


class Messages(NamedTuple):
    x: Array
    weight: Array | None
    width: int
    heads: int
    head_width: int
    by_column: bool
    adds: bool

    @classmethod
    def of(cls, x: Array, weight: Array | None = None, message_op: str = "MUL", weight_axis: int = 1) -> "Messages":
        width, per_edge = width_of(x), 1 if weight is None else width_of(weight)
        others, by_column = width // max(per_edge, 1), per_edge > 1 and (weight_axis > 1 or per_edge == width)
        heads, head_width = (others, per_edge) if by_column else (per_edge, others)
        return cls(x, weight, width, heads, head_width, by_column, message_op == "ADD")

    def reducer(self, *others: Array | None) -> Reducer:
        weighting = UNWEIGHTED if self.weight is None else BY_COLUMN if self.by_column else BY_HEAD
        arrays = (self.x, self.weight if self.by_column else None, *others)
        return reducer_for(PROGRAM, self.x.dtype, self.width, self.head_width, *arrays, constants=[weighting])

    @property
    def sum_bytes(self) -> int:
        return accumulator(self.x.dtype).itemsize


class Inbox(NamedTuple):
    order: Array
    sources: Array | None
    out: Array
    lengths: Array | None = None


class Upstream(NamedTuple):
    out_grad: Array
    destinations: Array
    counts: Array | None = None
    shares: Array | None = None
    wins: Array | None = None


class Extremes(NamedTuple):
    """The result of a MIN or MAX, the edges that led to it, and whether those that tie split its gradient."""

    out: Array
    by_destination: Groups
    sources: Array
    split: bool

    @property
    def inbox(self) -> Inbox:
        return Inbox(self.by_destination.order, self.sources, self.out)


def receive(
    ctx: Context,
    messages: Messages,
    by_destination: Groups,
    sources: Array | None,
    pool_type: str,
    lengths: Array | None = None,
) -> Array:
    """Reduce the messages into each destination, and write how many it has to `lengths`."""
    x, (segments, order) = messages.x, by_destination
    out = ctx.empty((segments.size, *x.shape[1:]), x.dtype)
    name, flag = RECEIVERS[pool_type]
    partial_bytes = messages.sum_bytes * (2 if pool_type == "MEAN" and x.dtype == np.int64 else 1)
    messages.reducer(out).reduce(name, segments, partial_bytes, messages, Inbox(order, sources, out, lengths), flag)
    if lengths is not None and not messages.width:
        write_lengths(segments, lengths)
    return out


def send_back(
    ctx: Context,
    messages: Messages,
    upstream: Upstream,
    by_source: Groups | None,
    sources: Array | None = None,
    extremes: Extremes | None = None,
) -> tuple[Array | None, Array | None]:
    """Return the gradient of `x` if `by_source` is given, and that of the weights if `sources` is."""
    x, weight, width = messages.x, messages.weight, messages.width
    x_grad = None if by_source is None else ctx.empty(x.shape, x.dtype)
    weight_grad = None if sources is None or weight is None else ctx.empty(weight.shape, x.dtype)
    # Every launch has the same pack, on which the layout of `wins` depends.
    reducer = messages.reducer(upstream.out_grad, x_grad, weight_grad, extremes.out if extremes else None)
    if extremes:
        shares = runtime.empty(extremes.out.shape, accumulator(x.dtype))
        wins = runtime.empty(extremes.sources.size * width // reducer.pack, np.uint8)
        arguments = messages, extremes.inbox, upstream.out_grad, extremes.split, shares, wins
        reducer.reduce("share_among_winners", extremes.by_destination.segments, np.int32().itemsize, *arguments)
        upstream = upstream._replace(shares=shares, wins=wins)
    if by_source:
        to_sources = (
            reducer._replace(launch=PROGRAM(x.dtype, reducer.pack > 1, UNWEIGHTED)) if messages.adds else reducer
        )
        to_sources.reduce(
            "send_back", by_source.segments, messages.sum_bytes, messages, upstream, by_source.order, x_grad
        )
    if weight_grad is not None:
        team = min(power_of_two_from(messages.head_width // reducer.pack), WARP)
        threads = weight_grad.size // reducer.pack if messages.by_column else weight_grad.size * team
        reducer.launch("weight_grad", threads, messages, upstream, sources, weight_grad.shape[0], team, weight_grad)
    return x_grad, weight_grad


def send_forward(ctx: Context, x: Array, extremes: Extremes, values: Array) -> Array:
    """Give each result the sum of `values` at the rows of `x` that won it, or if they split it, the mean."""
    messages, result = Messages.of(x), ctx.empty(extremes.out.shape, x.dtype)
    arguments = messages, extremes.inbox, values, extremes.split, result
    reducer = messages.reducer(extremes.out, values, result)
    reducer.reduce("collect_winners", extremes.by_destination.segments, 2 * messages.sum_bytes, *arguments)
    return result
