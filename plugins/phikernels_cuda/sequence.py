"""Pooling over the sequences of a ragged tensor, whose offsets are segments already."""

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import FLOATS, accumulator, kept, kernel, width_of
from phikernels_cuda.primitives.grouping import owners_of
from phikernels_cuda.primitives.segments import Segments, reducer_for
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, enumerators

PROGRAM = Program("sequence", FLOATS, WIDE=(False, True))
POOL_TYPES = enumerators("sequence.cu", "PoolType")


def _sequences(x: Tensor) -> Segments:
    return Segments(x.offsets.data, x.shape[0], x.shape[0])


@kernel("sequence_pool", Layout.RAGGED)
def sequence_pool(
    ctx: Context, x: Tensor, *, pooltype: str, pad_value: float, is_test: bool
) -> tuple[Array, Tensor | None]:
    sequences, width, code = _sequences(x), width_of(x.data), POOL_TYPES.index(pooltype)
    out = ctx.empty(ctx.outputs[0].shape, x.dtype)
    max_index = ctx.empty(out.shape, np.int32) if pooltype == "MAX" and not is_test else None
    reducer = reducer_for(PROGRAM, x.dtype, width, width, x.data, out, max_index)
    sum_bytes = accumulator(x.dtype).itemsize
    with np.errstate(over="ignore"):
        pad = np.array([pad_value]).astype(x.dtype)

    if pooltype == "MAX":
        reducer.reduce("pool_max", sequences, 2 * sum_bytes, x.data, pad, out, max_index)
    elif pooltype in ("FIRST", "LAST"):
        threads = out.size // reducer.pack
        reducer.launch("pool_end", threads, x.data, sequences.offsets, sequences.size, width, code, pad, out)
    else:
        reducer.reduce("pool_sum", sequences, sum_bytes, x.data, code, pad, out)
    rows = None if max_index is None else ctx.frozen(max_index, within=range(-1, x.shape[0]))
    return out, rows


@kernel("sequence_pool_grad", Layout.RAGGED)
def sequence_pool_grad(ctx: Context, x: Tensor, out_grad: Tensor, max_index: Tensor | None, *, pooltype: str) -> Array:
    sequences, width, x_grad = _sequences(x), width_of(x.data), ctx.empty(x.shape, x.dtype)
    chosen = runtime.cast(max_index.data, np.int32) if max_index is not None and pooltype == "MAX" else None
    owners = kept(x.offsets, "owners", lambda: owners_of(sequences))
    launch, _, pack = reducer_for(PROGRAM, x.dtype, width, width, out_grad.data, chosen, x_grad)
    layout = (sequences.offsets, owners, sequences.rows, width)
    launch("pool_grad", x_grad.size // pack, out_grad.data, chosen, *layout, POOL_TYPES.index(pooltype), x_grad)
    return x_grad
