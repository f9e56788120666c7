"""A fused convolution as separate steps, for the backends that have only the plain one."""

from typing import Any

import phikernels as phi
from phikernels import Context, Layout, Tensor, dispatch
from phikernels_reference.common import FLOATS


@phi.register_kernel("phi.sparse_conv3d_fused", backend="composite", layout=Layout.SPARSE_COO, dtypes=FLOATS)
def sparse_conv3d_fused(
    ctx: Context, x: Tensor, kernel: Tensor, bias: Tensor, residual: Tensor | None, *, relu: bool, **attrs: Any
) -> Any:
    out, _ = dispatch("sparse_conv3d", x, kernel, **attrs)
    # `add` does not broadcast. A convolution of ones by one tap gives each row the bias.
    ones = dispatch("phi.full", shape=(out.data.shape[0], 1), value=1, dtype=x.dtype, place=ctx.place)
    biases, _ = dispatch("sparse_conv3d", out.with_values(ones), bias.data.reshape(1, 1, 1, 1, *bias.shape), subm=True)
    out = dispatch("add", out, biases)
    if residual is not None:
        out = dispatch("add", out, out.with_values(residual))
    return dispatch("relu", out) if relu else out
