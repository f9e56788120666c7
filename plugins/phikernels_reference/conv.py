"""Sparse convolution: for each tap, gather the input rows, multiply by its weights, and add to the output rows."""

from typing import Any, TypeAlias

import numpy as np

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_reference import common, windows
from phikernels_reference.common import Array, wide

Gradients: TypeAlias = tuple[Array | None, Array | None]

# The order of a table's rows that swaps its inputs and outputs.
INVERSE = [0, 2, 1]


def _grouped(rows: Array, groups: int) -> Array:
    """`[groups, rows, channels of one group]`."""
    return rows.reshape(len(rows), groups, rows.shape[1] // groups).swapaxes(0, 1)


def _joined(grouped: Array) -> Array:
    return np.concatenate(list(grouped), axis=1)


def _by_tap(kernel: Tensor) -> Array:
    depth, height, width, *channels = kernel.shape
    return wide(kernel).reshape(depth * height * width, *channels)


def _convolve(x: Tensor, kernel: Tensor, table: Array, rows: int, groups: int) -> Array:
    features, weights = wide(x), _by_tap(kernel)
    out = np.zeros((rows, kernel.shape[4]))
    for tap, sources, targets in windows.by_tap(table):
        out[targets] += _joined(_grouped(features[sources], groups) @ _grouped(weights[tap], groups))
    return out.astype(x.dtype)


def _gradients(ctx: Context, x: Tensor, kernel: Tensor, table: Array, out_grad: Tensor, groups: int) -> Gradients:
    features, weights, grad = wide(x), _by_tap(kernel), wide(out_grad)
    x_grad, kernel_grad = np.zeros_like(features), np.zeros_like(weights)
    for tap, sources, targets in windows.by_tap(table):
        arriving = _grouped(grad[targets], groups)
        if ctx.needs("x_grad"):
            x_grad[sources] += _joined(arriving @ _grouped(weights[tap], groups).mT)
        if ctx.needs("kernel_grad"):
            kernel_grad[tap] = _joined(_grouped(features[sources], groups).mT @ arriving)
    return (
        x_grad.astype(x.dtype) if ctx.needs("x_grad") else None,
        kernel_grad.astype(x.dtype).reshape(kernel.shape) if ctx.needs("kernel_grad") else None,
    )


@common.kernel("sparse_conv3d", Layout.SPARSE_COO)
def sparse_conv3d(ctx: Context, x: Tensor, kernel: Tensor, *, groups: int, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook = windows.rulebook_for(x, ctx.geometry)
    out = _convolve(x, kernel, rulebook.data, rulebook.out_sites.shape[1], groups)
    return rulebook.on_outputs(out), rulebook


@common.kernel("sparse_conv3d_grad", Layout.SPARSE_COO)
def sparse_conv3d_grad(
    ctx: Context, x: Tensor, kernel: Tensor, rulebook: Tensor | None, out_grad: Tensor, *, groups: int, **window: Any
) -> Gradients:
    table = windows.table_for_gradient(x, rulebook, ctx.geometry, out_grad=out_grad)
    return _gradients(ctx, x, kernel, table, out_grad, groups)


def _inverse_table(ctx: Context, x: Tensor, target: Tensor) -> Array:
    rulebook = windows.rulebook_for(target, ctx.geometry)
    rulebook.check_outputs(x=x)
    return rulebook.numpy()[INVERSE]


@common.kernel("sparse_conv3d_inverse", Layout.SPARSE_COO)
def sparse_conv3d_inverse(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, *, groups: int, **window: Any
) -> Array:
    table = _inverse_table(ctx, x, target)
    return _convolve(x, kernel, table, len(target.data), groups)


@common.kernel("sparse_conv3d_inverse_grad", Layout.SPARSE_COO)
def sparse_conv3d_inverse_grad(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, out_grad: Tensor, *, groups: int, **window: Any
) -> Gradients:
    return _gradients(ctx, x, kernel, _inverse_table(ctx, x, target), out_grad, groups)


@common.kernel("table_conv")
def table_conv(ctx: Context, x: Tensor, kernel: Tensor, table: Tensor, *, out_size: int, groups: int) -> Array:
    return _convolve(x, kernel, table.data, out_size, groups)


@common.kernel("table_conv_grad")
def table_conv_grad(
    ctx: Context, x: Tensor, kernel: Tensor, table: Tensor, out_grad: Tensor, *, groups: int
) -> Gradients:
    return _gradients(ctx, x, kernel, table.data, out_grad, groups)
