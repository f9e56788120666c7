"""Tables of pairs: finding one for any windows, and convolving along one."""

import math
from functools import partial
from typing import Any

from phikernels.core import attributes
from phikernels.core.geometry import Geometry
from phikernels.core.layouts import Layout
from phikernels.core.limits import MAX_KERNEL_VOLUME, MAX_ROWS, MAX_SPATIAL_AXES, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs import weights, windows
from phikernels.opdefs.checks import narrowed, require_shape, require_values
from phikernels.opdefs.windows import PerAxis
from phikernels.registration import define_op
from phikernels.tensors.base import Tensor


def _normalize_windows(
    x: Meta, *, kernel_sizes: Any, subm: Any, transposed_shape: Any, **window: Any
) -> dict[str, Any]:
    axes = x.sparse_dims - 1
    if x.layout is not Layout.SPARSE_COO or x.ndim != axes + 2 or not 1 <= axes <= MAX_SPATIAL_AXES:
        raise InvalidArgumentError(
            f"x must be a sparse_coo tensor [N, *spatial shape, C] with 1 to {MAX_SPATIAL_AXES} spatial axes, got {x}"
        )
    sizes = windows.per_axis("kernel_sizes", kernel_sizes, 1, axes)
    attrs = windows.normalize_window(**window, axes=axes) | {"subm": attributes.flag("subm", subm)}
    if transposed_shape is not None:
        transposed_shape = windows.per_axis("transposed_shape", transposed_shape, 1, axes)
        if attrs["subm"]:
            raise InvalidArgumentError("subm keeps the input's sites, so transposed_shape must be None")
    if attrs["subm"]:
        attrs["paddings"] = windows.centred_paddings(sizes, attrs)
    return attrs | {"kernel_sizes": sizes, "transposed_shape": transposed_shape}


def _geometry(x: Meta, **window: Any) -> Geometry:
    return Geometry(x.shape[:-1], **window)


@define_op(
    "window_pairs",
    outputs=("out", "table"),
    normalize=_normalize_windows,
    geometry=_geometry,
    samples="phikernels.testing.samples.windows:window_pairs",
    workloads="phikernels.testing.samples.windows:window_pairs_workloads",
    autocast="promote",
)
def window_pairs(
    x: Meta,
    *,
    kernel_sizes: PerAxis,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis = 1,
    subm: bool = False,
    transposed_shape: PerAxis | None = None,
) -> tuple[Meta, Meta]:
    """Find the output sites and the pairs of a window that slides over a sparse `[N, *spatial shape, C]`.

    There may be 1 to 4 spatial axes, and the values of `x` are not read. On each axis, tap `t` of output `o` reads
    the input at `o * stride - padding + t * dilation`. `subm` is as for `sparse_conv3d`. With `transposed_shape`, the
    output has that spatial shape, and tap `t` of input `i` writes it at `i * stride - padding + t * dilation`.

    `out` has the output sites and no channels. The sites are sorted, or with `subm` are those of `x`. `table` is the
    frozen int32 `[3, pairs]` of (tap, input row, output row) that `table_conv` takes, ordered by tap and then input
    row. Taps are numbered in row-major order. There may be 32,768 taps and 2**31 - 1 pairs.
    """
    window = {"kernel_sizes": kernel_sizes, "paddings": paddings, "dilations": dilations, "strides": strides}
    grid = windows.checked_out_grid("x", _geometry(x, **window, subm=subm, transposed_shape=transposed_shape), x.nnz)
    return Meta((*grid, 0), x.dtype, Layout.SPARSE_COO, nnz=x.nnz if subm else None), windows.RULEBOOK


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
    workloads="phikernels.testing.samples.conv:table_conv_workloads",
    autocast="lower",
)
def table_conv(x: Meta, kernel: Meta, table: Meta, *, out_size: int, groups: int = 1) -> Meta:
    """Convolve the rows of a dense `[n, C]` along any pairs, such as those that `window_pairs` finds.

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
    flops=partial(weights.gradient_flops, _flops),
    shape_only=weights.READERS,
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
