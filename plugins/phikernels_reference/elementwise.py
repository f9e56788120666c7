"""Ops on the stored values, whatever the layout."""

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_reference.common import Array, kernel, wide

LAYOUTS = (Layout.ANY, Layout.SPARSE_COO, Layout.RAGGED)


@kernel("relu", *LAYOUTS)
def relu(ctx: Context, x: Tensor) -> Tensor:
    return x.with_values(np.maximum(wide(x), 0).astype(x.dtype))


@kernel("relu_grad", *LAYOUTS)
def relu_grad(ctx: Context, out: Tensor, out_grad: Tensor) -> Array:
    return np.where(wide(out) > 0, wide(out_grad), 0).astype(out.dtype)


@kernel("add", *LAYOUTS)
def add(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
    return x.with_values((wide(x) + wide(y)).astype(x.dtype))


@kernel("add_", *LAYOUTS)
def add_(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
    x.data[...] = (wide(x) + wide(y)).astype(x.dtype)
    return x


@kernel("add_grad", *LAYOUTS)
def add_grad(ctx: Context, x: Tensor, out_grad: Tensor) -> tuple[Array, Array]:
    return out_grad.data.copy(), out_grad.data.copy()
