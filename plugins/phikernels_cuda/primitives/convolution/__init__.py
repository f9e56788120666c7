"""Computes a sparse convolution and its gradients along a rulebook's pairs, by one of several methods.

Each method is a `.py` file with its `.cu` files, and imports `operands`, other primitives and `runtime`.
"""

from phikernels import Context, Tensor
from phikernels_cuda.primitives.convolution.operands import Layer, Method
from phikernels_cuda.primitives.convolution.warps import WarpTiles
from phikernels_cuda.primitives.pairs import Pairs
from phikernels_cuda.runtime import Array

DEFAULT = WarpTiles()


def convolve(
    ctx: Context, x: Tensor, kernel: Tensor, groups: int, pairs: Pairs, side: int, method: Method = DEFAULT
) -> Array:
    """Return values for the rows of `side`. `x` has the rows of the other side."""
    return _apply(ctx, Layer(kernel.data, groups, pairs, side), x.data, method)


def gradients(
    ctx: Context,
    x: Tensor,
    kernel: Tensor,
    out_grad: Tensor,
    groups: int,
    pairs: Pairs,
    side: int,
    method: Method = DEFAULT,
) -> tuple[Array, Array]:
    """Return the gradients of `convolve` for the values of `x` and for `kernel`."""
    layer = Layer(kernel.data, groups, pairs, side)
    x_grad, kernel_grad = _apply(ctx, layer.backward(), out_grad.data, method), ctx.empty(kernel.shape, x.dtype)
    if kernel_grad.size:
        method.write_kernel_grad(ctx, layer, x.data, out_grad.data, kernel_grad)
    return x_grad, kernel_grad


def _apply(ctx: Context, layer: Layer, x: Array, method: Method) -> Array:
    out = ctx.empty((layer.pairs.rows[layer.side], layer.groups * layer.channels.width), x.dtype)
    if out.size:
        method.write_product(ctx, layer, x, out)
    return out
