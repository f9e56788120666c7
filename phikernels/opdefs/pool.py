"""Sparse 3-D max pooling."""

from typing import Any

from phikernels.core.geometry import Geometry
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs import windows
from phikernels.opdefs.checks import narrowed, require_values
from phikernels.opdefs.windows import PerAxis
from phikernels.registration import define_op
from phikernels.tensors.base import Tensor


def _normalize(*metas: Meta | None, kernel_sizes: Any, paddings: Any, dilations: Any, strides: Any) -> dict[str, Any]:
    sizes = windows.per_axis("kernel_sizes", kernel_sizes, 1)
    return {"kernel_sizes": sizes} | windows.normalize_window(
        paddings, dilations, sizes if strides is None else strides
    )


def _geometry(x: Meta, *others: Any, **window: Any) -> Geometry:
    return Geometry(x.shape[:4], **window)


@define_op(
    "sparse_maxpool",
    outputs=("out", "rulebook"),
    grad="sparse_maxpool_grad",
    normalize=_normalize,
    geometry=_geometry,
    samples="phikernels.testing.samples.pool:sparse_maxpool",
)
def sparse_maxpool(
    x: Meta, *, kernel_sizes: PerAxis, paddings: PerAxis = 0, dilations: PerAxis = 1, strides: PerAxis | None = None
) -> tuple[Meta, Meta]:
    """The maximum over the stored sites in each window: absent sites are not zeros, and NaN propagates.

    The output sites are those of `sparse_conv3d` with the same geometry. `strides` defaults to `kernel_sizes`.
    """
    grid = windows.output_grid("x", x, kernel_sizes, paddings, dilations, strides)
    return Meta((*grid, x.shape[4]), x.dtype, Layout.SPARSE_COO), windows.RULEBOOK


def _table_range(x: Meta, rulebook: Meta | None, *others: Meta, **window: Any) -> dict[str, range]:
    return narrowed("rulebook", rulebook)


def _validate_grad(x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, **window: Any) -> None:
    windows.validate_rulebook(x, rulebook, _geometry(x.meta, **window), out_grad=out_grad, out=out)


@define_op(
    "sparse_maxpool_grad",
    outputs=("x_grad",),
    normalize=_normalize,
    geometry=_geometry,
    bounds=_table_range,
    validate=_validate_grad,
)
def sparse_maxpool_grad(
    x: Meta,
    rulebook: Meta | None,
    out: Meta,
    out_grad: Meta,
    *,
    kernel_sizes: PerAxis,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis | None = None,
) -> Meta:
    """Every input that equals its window's maximum gets that output's whole gradient.

    `out` is the forward's result or its values, and `rulebook` is as for `sparse_conv3d_grad`.
    """
    windows.output_grid("x", x, kernel_sizes, paddings, dilations, strides)
    if out.layout is Layout.RAGGED:
        raise InvalidArgumentError(f"out must be the forward's result or its values, got {out}")
    require_values("out", out.values, (None, x.shape[4]), x)
    require_values("out_grad", out_grad, out.values.shape, x)
    windows.require_rulebook(rulebook, out_grad)
    return x.values
