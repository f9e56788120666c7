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
    out, max_index = (meta and ctx.empty(meta.shape, meta.dtype) for meta in ctx.outputs)
    with np.errstate(over="ignore"):
        pad = x.dtype.type(pad_value)
    PROGRAM.launch(ctx, "pool_sequences", out.shape[0], x, pooltype, pad, x.offsets, x, out, max_index)
    return out, max_index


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
