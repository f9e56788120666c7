"""Sparse convolution. The input gradient is the same product along the reversed pairs, with transposed weights."""

import math
from typing import Any, TypeAlias

from phikernels import Arg, Context, Layout, Rulebook, Tensor
from phikernels_cpu.primitives import products, tables, windows
from phikernels_cpu.runtime import registration
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.pairs import Routes

Gradients: TypeAlias = tuple[Array | None, Array | None]

# A layer passes a view of its weight, which is read once to make the panels.
ANY_KERNEL = {"kernel": Arg(strided=True)}


def _gradients(ctx: Context, x: Tensor, kernel: Tensor, out_grad: Tensor, groups: int, routes: Routes) -> Gradients:
    x_grad, kernel_grad, grad = None, None, out_grad.data
    if ctx.needs("kernel_grad"):
        kernel_grad = products.weight_gradient(ctx, x.data, grad, kernel.shape, groups, routes.forward)
    if ctx.needs("x_grad"):
        x_grad = products.convolve(ctx, grad, kernel, groups, routes.backward, transposed=True)
    return x_grad, kernel_grad


@registration.kernel("sparse_conv3d", Layout.SPARSE_COO, inputs=ANY_KERNEL)
def sparse_conv3d(ctx: Context, x: Tensor, kernel: Tensor, *, groups: int, **window: Any) -> tuple[Tensor, Rulebook]:
    routes, rulebook = windows.find(ctx, x)
    return rulebook.on_outputs(products.convolve(ctx, x.data, kernel, groups, routes.forward)), rulebook


@registration.kernel("sparse_conv3d_fused", Layout.SPARSE_COO, inputs=ANY_KERNEL)
def sparse_conv3d_fused(
    ctx: Context, x: Tensor, kernel: Tensor, bias: Tensor, residual: Tensor | None, *, groups: int, relu: bool, **_: Any
) -> Tensor:
    routes, rulebook = windows.find(ctx, x)
    epilogue = products.Epilogue(bias.data, None if residual is None else residual.data, relu)
    return rulebook.on_outputs(products.convolve(ctx, x.data, kernel, groups, routes.forward, epilogue))


@registration.kernel("sparse_conv3d_grad", Layout.SPARSE_COO, inputs=ANY_KERNEL)
def sparse_conv3d_grad(
    ctx: Context, x: Tensor, kernel: Tensor, rulebook: Tensor | None, out_grad: Tensor, *, groups: int, **window: Any
) -> Gradients:
    return _gradients(ctx, x, kernel, out_grad, groups, windows.for_gradient(ctx, x, rulebook, out_grad=out_grad))


def _inverse_routes(ctx: Context, x: Tensor, target: Tensor) -> Routes:
    routes, rulebook = windows.find(ctx, target)
    rulebook.check_outputs(x=x)
    return Routes(routes.backward, routes.forward)


@registration.kernel("sparse_conv3d_inverse", Layout.SPARSE_COO, inputs=ANY_KERNEL)
def sparse_conv3d_inverse(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, *, groups: int, **window: Any
) -> Array:
    return products.convolve(ctx, x.data, kernel, groups, _inverse_routes(ctx, x, target).forward)


@registration.kernel("sparse_conv3d_inverse_grad", Layout.SPARSE_COO, inputs=ANY_KERNEL)
def sparse_conv3d_inverse_grad(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, out_grad: Tensor, *, groups: int, **window: Any
) -> Gradients:
    return _gradients(ctx, x, kernel, out_grad, groups, _inverse_routes(ctx, x, target))


def _routes_in(table: Tensor, x: Tensor, kernel: Tensor, out_rows: int) -> Routes:
    return tables.routes_in(table, math.prod(kernel.shape[:3]), x.shape[0], out_rows)


@registration.kernel("table_conv", inputs=ANY_KERNEL)
def table_conv(ctx: Context, x: Tensor, kernel: Tensor, table: Tensor, *, out_size: int, groups: int) -> Array:
    return products.convolve(ctx, x.data, kernel, groups, _routes_in(table, x, kernel, out_size).forward)


@registration.kernel("table_conv_grad", inputs=ANY_KERNEL)
def table_conv_grad(
    ctx: Context, x: Tensor, kernel: Tensor, table: Tensor, out_grad: Tensor, *, groups: int
) -> Gradients:
    return _gradients(ctx, x, kernel, out_grad, groups, _routes_in(table, x, kernel, out_grad.shape[0]))
