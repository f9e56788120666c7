"""Softmax within groups of rows."""

from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import FLOATS, accumulator, kernel, width_of
from phikernels_cuda.primitives.grouping import Groups, groups_in_use
from phikernels_cuda.primitives.segments import Reducer
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program

PROGRAM = Program("softmax", FLOATS, WIDE=(False,))


def _reduce(name: str, sums: int, groups: Groups, *inputs: Array) -> Array:
    """Run a kernel that finds `sums` numbers for each segment and column."""
    dtype, width, (segments, order) = inputs[0].dtype, width_of(inputs[0]), groups
    found = runtime.empty((segments.size, width, sums), accumulator(dtype))
    Reducer(PROGRAM(dtype, False), width).reduce(name, segments, sums * found.dtype.itemsize, *inputs, order, found)
    return found


def _map(ctx: Context, name: str, outputs: int, first: Array, *others: Array) -> tuple[Array, ...]:
    """Run a kernel with a thread for each element of `first`, whose shape its outputs have."""
    results = tuple(ctx.empty(first.shape, first.dtype) for _ in range(outputs))
    PROGRAM(first.dtype, False)(name, first.size, first, *others, first.size, width_of(first), *results)
    return results


@kernel("segment_softmax")
def segment_softmax(ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int) -> Array:
    groups, ids = groups_in_use(segment_ids, num_segments)
    return _map(ctx, "softmax", 1, x.data, ids, _reduce("normalise", 2, groups, x.data))[0]


@kernel("segment_softmax_grad")
def segment_softmax_grad(
    ctx: Context, out: Tensor, segment_ids: Tensor, out_grad: Tensor, *, num_segments: int
) -> Array:
    (groups, ids), inputs = groups_in_use(segment_ids, num_segments), (out.data, out_grad.data)
    return _map(ctx, "softmax_grad", 1, *inputs, ids, _reduce("dot", 1, groups, *inputs))[0]


@kernel("segment_softmax_grad_grad")
def segment_softmax_grad_grad(
    ctx: Context, out: Tensor, segment_ids: Tensor, out_grad: Tensor, x_grad_grad: Tensor, *, num_segments: int
) -> tuple[Array, ...]:
    (groups, ids), given = groups_in_use(segment_ids, num_segments), (out_grad.data, x_grad_grad.data)
    means = [_reduce("dot", 1, groups, out.data, each) for each in given]
    return _map(ctx, "softmax_grad_grad", 2, out.data, *given, ids, *means)
