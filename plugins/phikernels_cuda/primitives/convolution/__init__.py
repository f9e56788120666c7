"""Computes a sparse convolution and its gradients along a rulebook's pairs, by one of several methods.

Each method is a `.py` file with its `.cu` files, and imports `operands`, other primitives and `runtime`.
"""

from collections.abc import Callable
from typing import Any

from phikernels import Arg, Context, Layout, Meta, Tensor
from phikernels_cuda.primitives import common
from phikernels_cuda.primitives.convolution.blocks import TILE_ROWS, BlockTiles
from phikernels_cuda.primitives.convolution.gathered import Gathered
from phikernels_cuda.primitives.convolution.operands import (
    TENSOR_CAPABILITY,
    TENSOR_DTYPES,
    Layer,
    Method,
    Output,
    Variant,
)
from phikernels_cuda.primitives.convolution.warps import WarpTiles
from phikernels_cuda.primitives.pairs import Pairs
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.devices import least_usable_capability

__all__ = ["ANY_KERNEL", "METHODS", "Method", "convolve", "gradients", "kernel"]

DEFAULT = WarpTiles()
METHODS = (DEFAULT, *map(BlockTiles, TILE_ROWS), Gathered())
# The default method lays the weights out anyway, so it takes them as a layer holds them, in another order of axes.
ANY_KERNEL = {"kernel": Arg(strided=True)}


def kernel(op: str, method: Method) -> Callable[[common.F], common.F]:
    """Register a kernel of an op whose second input is the weights. A variant runs only if it is preferred or tuned."""
    if not isinstance(method, Variant):
        return common.kernel(op, Layout.SPARSE_COO, inputs=ANY_KERNEL)

    def supports(x: Meta, weights: Meta, *others: Meta | None, groups: int, **window: Any) -> str | None:
        if groups != 1:
            return "it takes only groups=1"
        if least_usable_capability() < TENSOR_CAPABILITY:
            return f"it needs every visible GPU to have compute capability {TENSOR_CAPABILITY / 10}"
        return method.refusal(weights)

    return common.kernel(op, Layout.SPARSE_COO, TENSOR_DTYPES, variant=method.name, priority=-1, supports=supports)


def convolve(
    ctx: Context,
    x: Tensor,
    kernel: Tensor,
    groups: int,
    pairs: Pairs,
    side: int,
    method: Method = DEFAULT,
    *finish: Any,
) -> Array:
    """Return values for the rows of `side`. `x` has the rows of the other side. `finish` is as in `Output`."""
    return _apply(ctx, Layer(kernel, groups, pairs, side), x.data, method, *finish)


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
    """Return the gradients of `convolve` for the values of `x` and for `kernel`, or None for one that is not needed."""
    layer, x_grad, kernel_grad = Layer(kernel, groups, pairs, side), None, None
    if ctx.needs("x_grad"):
        x_grad = _apply(ctx, layer.backward(), out_grad.data, method)
    if ctx.needs("kernel_grad"):
        kernel_grad = ctx.empty(kernel.shape, x.dtype)
        if kernel_grad.size:
            method.write_kernel_grad(ctx, layer, x.data, out_grad.data, kernel_grad)
    return x_grad, kernel_grad


def _apply(ctx: Context, layer: Layer, x: Array, method: Method, *finish: Any) -> Array:
    out = ctx.empty((layer.pairs.rows[layer.side], layer.groups * layer.channels.width), x.dtype)
    if out.size:
        method.write_product(ctx, layer, x, Output(out, *finish))
    return out
