"""Sparse convolution. The inverse is the same product with the rulebook's two sides exchanged.

Each method of computing the products is a variant of the kernels that find their own rulebook.
"""

import math
from typing import Any

from phikernels import Context, Rulebook, Tensor
from phikernels_cuda.primitives import common, convolution, windows
from phikernels_cuda.primitives.convolution import ANY_KERNEL, METHODS, Method, convolve, gradients
from phikernels_cuda.primitives.pairs import INPUT, OUTPUT, Pairs
from phikernels_cuda.runtime import Array


def _pairs_from(ctx: Context, target: Tensor, x: Tensor) -> Pairs:
    rulebook, pairs = windows.rulebook_for(target, ctx.geometry)
    rulebook.check_outputs(x=x)
    return pairs


def _register(method: Method) -> None:
    @convolution.kernel("sparse_conv3d", method)
    def sparse_conv3d(
        ctx: Context, x: Tensor, kernel: Tensor, *, groups: int, **window: Any
    ) -> tuple[Tensor, Rulebook]:
        rulebook, pairs = windows.rulebook_for(x, ctx.geometry)
        return rulebook.on_outputs(convolve(ctx, x, kernel, groups, pairs, OUTPUT, method)), rulebook

    @convolution.kernel("sparse_conv3d_fused", method)
    def sparse_conv3d_fused(
        ctx: Context,
        x: Tensor,
        kernel: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        *,
        groups: int,
        relu: bool,
        **_: Any,
    ) -> Tensor:
        rulebook, pairs = windows.rulebook_for(x, ctx.geometry)
        finish = bias.data, None if residual is None else residual.data, relu
        return rulebook.on_outputs(convolve(ctx, x, kernel, groups, pairs, OUTPUT, method, *finish))

    @convolution.kernel("sparse_conv3d_grad", method)
    def sparse_conv3d_grad(
        ctx: Context,
        x: Tensor,
        kernel: Tensor,
        rulebook: Tensor | None,
        out_grad: Tensor,
        *,
        groups: int,
        **window: Any,
    ) -> tuple[Array, Array]:
        pairs = windows.pairs_for_gradient(x, rulebook, ctx.geometry, out_grad=out_grad)
        return gradients(ctx, x, kernel, out_grad, groups, pairs, OUTPUT, method)

    @convolution.kernel("sparse_conv3d_inverse", method)
    def sparse_conv3d_inverse(
        ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, *, groups: int, **window: Any
    ) -> Array:
        return convolve(ctx, x, kernel, groups, _pairs_from(ctx, target, x), INPUT, method)

    @convolution.kernel("sparse_conv3d_inverse_grad", method)
    def sparse_conv3d_inverse_grad(
        ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, out_grad: Tensor, *, groups: int, **window: Any
    ) -> tuple[Array, Array]:
        return gradients(ctx, x, kernel, out_grad, groups, _pairs_from(ctx, target, x), INPUT, method)


for _method in METHODS:
    _register(_method)


def _pairs_in(table: Tensor, x: Tensor, kernel: Tensor, out_rows: int) -> Pairs:
    sizes = math.prod(kernel.shape[:3]), x.shape[0], out_rows
    by_tap = common.kept(table, "by tap", lambda: Pairs.from_any_order(table.data, *sizes).table)
    return Pairs(by_tap, *sizes, keep=lambda key, build: common.kept(table, (sizes, key), build))


@common.kernel("table_conv", inputs=ANY_KERNEL)
def table_conv(ctx: Context, x: Tensor, kernel: Tensor, table: Tensor, *, out_size: int, groups: int) -> Array:
    return convolve(ctx, x, kernel, groups, _pairs_in(table, x, kernel, out_size), OUTPUT)


@common.kernel("table_conv_grad", inputs=ANY_KERNEL)
def table_conv_grad(
    ctx: Context, x: Tensor, kernel: Tensor, table: Tensor, out_grad: Tensor, *, groups: int
) -> tuple[Array, Array]:
    return gradients(ctx, x, kernel, out_grad, groups, _pairs_in(table, x, kernel, out_grad.shape[0]), OUTPUT)
