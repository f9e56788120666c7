"""Softmax within groups of rows."""

from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import FLOATS, accumulator, kernel, width_of
from phikernels_cuda.primitives.grouping import groups_in_use
from phikernels_cuda.primitives.segments import Reducer
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program

PROGRAM = Program("softmax", FLOATS, WIDE=(False,))


def _reduce_then_map(
    ctx: Context, kernels: tuple[str, str], sums: int, segment_ids: Tensor, num_segments: int, *inputs: Array
) -> Array:
    """The first kernel finds `sums` numbers for each segment and column, and the second uses them on each element."""
    dtype, width, result = inputs[0].dtype, width_of(inputs[0]), ctx.empty(inputs[0].shape, inputs[0].dtype)
    ((segments, order), ids), launch = groups_in_use(segment_ids, num_segments), PROGRAM(dtype, False)
    found = runtime.empty((segments.size, width, sums), accumulator(dtype))
    Reducer(launch, width).reduce(kernels[0], segments, sums * found.dtype.itemsize, *inputs, order, found)
    launch(kernels[1], result.size, *inputs, ids, found, result.size, width, result)
    return result


@kernel("segment_softmax")
def segment_softmax(ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int) -> Array:
    return _reduce_then_map(ctx, ("normalise", "softmax"), 2, segment_ids, num_segments, x.data)


@kernel("segment_softmax_grad")
def segment_softmax_grad(
    ctx: Context, out: Tensor, segment_ids: Tensor, out_grad: Tensor, *, num_segments: int
) -> Array:
    return _reduce_then_map(ctx, ("dot", "softmax_grad"), 1, segment_ids, num_segments, out.data, out_grad.data)
