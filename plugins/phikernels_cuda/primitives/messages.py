"""Sends rows along edges and reduces them at each destination, for graphs, pooling and voxel means."""

from typing import NamedTuple

from phikernels import Context
from phikernels_cuda.primitives.common import NUMBERS, accumulator, width_of
from phikernels_cuda.primitives.grouping import Groups
from phikernels_cuda.primitives.segments import Reducer, reducer_for
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import WARP, Program, power_of_two_from

PROGRAM = Program("primitives/messages", NUMBERS, WIDE=(False, True), WEIGHTED=(False, True))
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

    @classmethod
    def of(cls, x: Array, weight: Array | None = None) -> "Messages":
        width, heads = width_of(x), 1 if weight is None else width_of(weight)
        return cls(x, weight, width, heads, width // max(heads, 1))

    def reducer(self, *others: Array | None) -> Reducer:
        constants = [self.weight is not None]
        return reducer_for(PROGRAM, self.x.dtype, self.width, self.head_width, self.x, *others, constants=constants)


class Upstream(NamedTuple):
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


def weight_gradient(ctx: Context, messages: Messages, upstream: Upstream, sources: Array) -> Array:
    assert messages.weight is not None
    launch, _, pack = messages.reducer(upstream.out_grad, upstream.out)
    team, grad = (
        min(power_of_two_from(messages.head_width // pack), WARP),
        ctx.empty(messages.weight.shape, messages.x.dtype),
    )
    launch("weight_grad", grad.size * team, messages, upstream, sources, grad.shape[0], team, grad)
    return grad
