"""Sparse convolution. The input gradient is the same product along the reversed pairs, with transposed weights."""

import math
from typing import Any

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_cpu.primitives import products, tables, windows
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.runtime import registration
from phikernels_cpu.runtime.arrays import Array, accumulator
from phikernels_cpu.runtime.pairs import Pairs, Routes


def _widened(ctx: Context, value: Tensor) -> Array:
    """Widen the half types once, since each element is then used for every tap and output."""
    return cast(ctx, value.data, accumulator(value.dtype))


def _by_group(ctx: Context, kernel: Tensor, groups: int) -> Array:
    """View the kernel as `[taps, groups, inputs, outputs]`."""
    *sizes, inputs, outputs = kernel.shape
    return _widened(ctx, kernel).reshape(math.prod(sizes), inputs, groups, outputs // groups).swapaxes(1, 2)


def _forward(ctx: Context, x: Tensor, kernel: Tensor, groups: int, pairs: Pairs) -> Array:
    return products.convolve(ctx, _widened(ctx, x), _by_group(ctx, kernel, groups), pairs, x.dtype)


def _gradients(
    ctx: Context, x: Tensor, kernel: Tensor, out_grad: Tensor, groups: int, routes: Routes
) -> tuple[Array, Array]:
    weights, grad = _by_group(ctx, kernel, groups), _widened(ctx, out_grad)
    kernel_grad = products.weight_gradient(ctx, _widened(ctx, x), grad, weights, routes.forward).reshape(kernel.shape)
    return products.convolve(ctx, grad, weights.mT, routes.backward, x.dtype), cast(ctx, kernel_grad, x.dtype)


@registration.kernel("sparse_conv3d", Layout.SPARSE_COO)
def sparse_conv3d(ctx: Context, x: Tensor, kernel: Tensor, *, groups: int, **window: Any) -> tuple[Tensor, Rulebook]:
    routes, rulebook = windows.find(ctx, x)
    return rulebook.on_outputs(_forward(ctx, x, kernel, groups, routes.forward)), rulebook


@registration.kernel("sparse_conv3d_grad", Layout.SPARSE_COO)
def sparse_conv3d_grad(
    ctx: Context, x: Tensor, kernel: Tensor, rulebook: Tensor | None, out_grad: Tensor, *, groups: int, **window: Any
) -> tuple[Array, Array]:
    return _gradients(ctx, x, kernel, out_grad, groups, windows.for_gradient(ctx, x, rulebook, out_grad=out_grad))


def _inverse_routes(ctx: Context, x: Tensor, target: Tensor) -> Routes:
    routes, rulebook = windows.find(ctx, target)
    rulebook.check_outputs(x=x)
    return Routes(routes.backward, routes.forward)


@registration.kernel("sparse_conv3d_inverse", Layout.SPARSE_COO)
def sparse_conv3d_inverse(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, *, groups: int, **window: Any
) -> Array:
    return _forward(ctx, x, kernel, groups, _inverse_routes(ctx, x, target).forward)


@registration.kernel("sparse_conv3d_inverse_grad", Layout.SPARSE_COO)
def sparse_conv3d_inverse_grad(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, out_grad: Tensor, *, groups: int, **window: Any
) -> tuple[Array, Array]:
    return _gradients(ctx, x, kernel, out_grad, groups, _inverse_routes(ctx, x, target))


def _routes_in(table: Tensor, x: Tensor, kernel: Tensor, out_rows: int) -> Routes:
    sizes = math.prod(kernel.shape[:3]), x.shape[0], out_rows
    return table.cached((_routes_in, sizes), lambda: tables.routes_of(table.data, *sizes), evictable=True)


@registration.kernel("table_conv")
def table_conv(ctx: Context, x: Tensor, kernel: Tensor, table: Tensor, *, out_size: int, groups: int) -> Array:
    return _forward(ctx, x, kernel, groups, _routes_in(table, x, kernel, out_size).forward)


@registration.kernel("table_conv_grad")
def table_conv_grad(
    ctx: Context, x: Tensor, kernel: Tensor, table: Tensor, out_grad: Tensor, *, groups: int
) -> tuple[Array, Array]:
    return _gradients(ctx, x, kernel, out_grad, groups, _routes_in(table, x, kernel, out_grad.shape[0]))
