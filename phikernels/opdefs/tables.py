"""Convolution along a table of pairs that the caller supplies."""

import math
from functools import partial
from typing import Any

from phikernels.core import attributes
from phikernels.core.limits import MAX_KERNEL_VOLUME, MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.opdefs import weights, windows
from phikernels.opdefs.checks import narrowed, require_shape, require_values
from phikernels.registration import define_op
from phikernels.tensors.base import Tensor


def _normalize_grad(*metas: Meta, groups: Any) -> dict[str, Any]:
    return {"groups": attributes.integer("groups", groups, 1)}


def _normalize(*metas: Meta, out_size: Any, groups: Any) -> dict[str, Any]:
    return _normalize_grad(groups=groups) | {"out_size": attributes.integer("out_size", out_size, 0, MAX_ROWS)}


def _out_channels(x: Meta, kernel: Meta, table: Meta, groups: int) -> int:
    require_shape("x", x, (None, None))
    weights.require_kernel(kernel)
    windows.require_table("table", table)
    require_within("the number of rows in x", x.shape[0], MAX_ROWS)
    require_within("the number of pairs in table", table.shape[1], MAX_ROWS)
    require_within("the number of taps in kernel", math.prod(kernel.shape[:3]), MAX_KERNEL_VOLUME)
    return weights.out_channels(x, kernel, groups)


def _check_grad(x: Meta, kernel: Meta, table: Meta, out_grad: Meta, groups: int) -> None:
    require_values("out_grad", out_grad, (None, _out_channels(x, kernel, table, groups)), x)
    require_within("the number of rows in out_grad", out_grad.shape[0], MAX_ROWS)


def _table_range(x: Meta, kernel: Meta, table: Meta, *others: Meta, **attrs: Any) -> dict[str, range]:
    return narrowed("table", table)


def _validate(x: Tensor, kernel: Tensor, table: Tensor, *, out_size: int, groups: int) -> None:
    windows.check_table("table", table, math.prod(kernel.shape[:3]), x.shape[0], out_size)


def _validate_grad(x: Tensor, kernel: Tensor, table: Tensor, out_grad: Tensor, *others: Tensor, groups: int) -> None:
    _validate(x, kernel, table, out_size=out_grad.shape[0], groups=groups)


def _flops(products: int, x: Tensor, kernel: Tensor, table: Tensor, *others: Tensor, **attrs: Any) -> int:
    return weights.flops(products, kernel, table.shape[1])


@define_op(
    "table_conv",
    grad="table_conv_grad",
    normalize=_normalize,
    bounds=_table_range,
    validate=_validate,
    flops=partial(_flops, 1),
    samples="phikernels.testing.samples.conv:table_conv",
    autocast="lower",
)
def table_conv(x: Meta, kernel: Meta, table: Meta, *, out_size: int, groups: int = 1) -> Meta:
    """Convolve the rows of a dense `[n, C]` along any pairs, such as those of a grid that has four dimensions.

    `table` is `[3, pairs]`, like a rulebook: each column (tap, i, o) adds `x[i] @ kernel[tap]` to `out[o]`, and no row
    may occur twice under one tap. `kernel` is as for `sparse_conv3d`. Freeze the table, and it is sorted only once.
    """
    return Meta((out_size, _out_channels(x, kernel, table, groups)), x.dtype)


@define_op(
    "table_conv_grad",
    outputs=("x_grad", "kernel_grad"),
    grad="table_conv_grad_grad",
    normalize=_normalize_grad,
    bounds=_table_range,
    validate=_validate_grad,
    flops=partial(_flops, 2),
    autocast="lower",
)
def table_conv_grad(x: Meta, kernel: Meta, table: Meta, out_grad: Meta, *, groups: int = 1) -> tuple[Meta, Meta]:
    """Compute the gradients of `x` and of `kernel`."""
    _check_grad(x, kernel, table, out_grad, groups)
    return x, kernel


@define_op(
    "table_conv_grad_grad",
    outputs=weights.SECOND_GRADIENTS,
    normalize=_normalize_grad,
    bounds=_table_range,
    validate=_validate_grad,
    flops=partial(_flops, 4),
    autocast="lower",
)
def table_conv_grad_grad(
    x: Meta, kernel: Meta, table: Meta, out_grad: Meta, x_grad_grad: Meta, kernel_grad_grad: Meta, *, groups: int = 1
) -> tuple[Meta, Meta, Meta]:
    """Compute the gradients of the inputs of `table_conv_grad`, for second derivatives."""
    _check_grad(x, kernel, table, out_grad, groups)
    return weights.second_gradients(x, kernel, out_grad, x_grad_grad, kernel_grad_grad)
