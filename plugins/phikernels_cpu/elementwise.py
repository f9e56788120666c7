"""Ops on the stored values, whatever the layout."""

from phikernels import Context, Layout, Tensor
from phikernels_cpu.primitives.elementwise import combine
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.registration import F, kernel


def _for_every_layout(function: F) -> F:
    for layout in (Layout.ANY, Layout.SPARSE_COO, Layout.RAGGED):
        kernel(function.__name__, layout)(function)
    return function


@_for_every_layout
def relu(ctx: Context, x: Tensor) -> Array:
    return combine(ctx, "RELU", x.data, x.data, x.dtype)


@_for_every_layout
def relu_grad(ctx: Context, out: Tensor, out_grad: Tensor) -> Array:
    return combine(ctx, "RELU_GRAD", out.data, out_grad.data, out.dtype)


@_for_every_layout
def add(ctx: Context, x: Tensor, y: Tensor) -> Array:
    return combine(ctx, "ADD", x.data, y.data, x.dtype)


@_for_every_layout
def add_(ctx: Context, x: Tensor, y: Tensor) -> Array:
    return combine(ctx, "ADD", x.data, y.data, x.dtype, out=x.data)


@_for_every_layout
def add_grad(ctx: Context, x: Tensor, out_grad: Tensor) -> tuple[Array, Array]:
    return out_grad.data.copy(), out_grad.data.copy()
