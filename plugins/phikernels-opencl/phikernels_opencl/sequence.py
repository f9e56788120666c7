"""Pooling over the sequences of a ragged tensor."""

from typing import Any

import numpy as np

import phikernels as phi
from phikernels import Arg, Context, Layout, Tensor
from phikernels_opencl.programs import Program

PROGRAM = Program("sequence", ("SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"))
FLOATS = ("float32", "float64")


@phi.register_kernel("sequence_pool", backend="opencl", layout=Layout.RAGGED, dtypes=FLOATS)
def sequence_pool(ctx: Context, x: Tensor, *, pooltype: str, pad_value: float, is_test: bool) -> tuple[Any, Any]:
    shape, outer_levels = (x.offsets.shape[0] - 1, *x.shape[1:]), x.levels[:-1]
    out = ctx.empty(shape, x.dtype)
    max_index = ctx.empty(shape, np.int32) if pooltype == "MAX" and not is_test else None
    with np.errstate(over="ignore"):
        pad = x.dtype.type(pad_value)
    PROGRAM.launch(ctx, "pool_sequences", shape[0], x, pooltype, pad, x.offsets, x, out, max_index)
    return phi.ragged(out, offsets=outer_levels) if outer_levels else out, max_index


@phi.register_kernel(
    "sequence_pool_grad",
    backend="opencl",
    layout=Layout.RAGGED,
    dtypes=FLOATS,
    inputs={"max_index": Arg(dtype="int32")},
)
def sequence_pool_grad(ctx: Context, x: Tensor, out_grad: Tensor, max_index: Tensor | None, *, pooltype: str) -> Any:
    x_grad = ctx.empty(x.shape, x.dtype)
    PROGRAM.launch(ctx, "pool_sequences_grad", out_grad.shape[0], x, pooltype, x.offsets, max_index, out_grad, x_grad)
    return x_grad
