"""Sparse 3-D max and average pooling."""

from typing import Any

from phikernels.core.geometry import Geometry
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs import windows
from phikernels.opdefs.checks import narrowed, require_values
from phikernels.opdefs.ties import IMPLIED_TIES, normalize_ties
from phikernels.opdefs.windows import PerAxis
from phikernels.registration import define_op
from phikernels.tensors.base import Tensor


def _normalize(*metas: Meta | None, kernel_sizes: Any, paddings: Any, dilations: Any, strides: Any) -> dict[str, Any]:
    sizes = windows.per_axis("kernel_sizes", kernel_sizes, 1)
    return {"kernel_sizes": sizes} | windows.normalize_window(
        paddings, dilations, sizes if strides is None else strides
    )


def _normalize_max(x: Meta, *others: Meta | None, ties: Any, **window: Any) -> dict[str, Any]:
    return _normalize(**window) | normalize_ties(ties, x)


def _geometry(x: Meta, *others: Any, ties: str | None = None, **window: Any) -> Geometry:
    return Geometry(x.shape[:4], **window)


@define_op(
    "sparse_maxpool",
    outputs=("out", "rulebook"),
    grad="sparse_maxpool_grad",
    normalize=_normalize_max,
    implied=IMPLIED_TIES,
    geometry=_geometry,
    rulebooks=("rulebook",),
    grad_only=("ties",),
    samples="phikernels.testing.samples.pool:sparse_maxpool",
    workloads="phikernels.testing.samples.pool:sparse_maxpool_workloads",
    known_as=("maxpool", "maxpool_coo"),
)
def sparse_maxpool(
    x: Meta,
    *,
    kernel_sizes: PerAxis,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis | None = None,
    ties: str = "split",
) -> tuple[Meta, Meta]:
    """Take the maximum of the stored sites in each window. Absent sites are not zeros, and NaN propagates.

    The output sites are those of `sparse_conv3d` with the same geometry. `strides` defaults to `kernel_sizes`.
    The sites that tie for a maximum share its gradient equally. With `ties="all"` each gets all of it, as in PHI.
    """
    grid = windows.output_grid("x", x, kernel_sizes, paddings, dilations, strides)
    return Meta((*grid, x.shape[4]), x.dtype, Layout.SPARSE_COO), windows.RULEBOOK


def _table_range(x: Meta, rulebook: Meta | None, *others: Meta, **window: Any) -> dict[str, range]:
    return narrowed("rulebook", rulebook)


def _validate_grad(
    x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, *others: Tensor, **window: Any
) -> None:
    windows.validate_rulebook(x, rulebook, _geometry(x.meta, **window), out_grad=out_grad, out=out)


@define_op(
    "sparse_maxpool_grad",
    outputs=("x_grad",),
    grad="sparse_maxpool_grad_grad",
    normalize=_normalize_max,
    implied=IMPLIED_TIES,
    geometry=_geometry,
    rulebooks=("rulebook",),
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
    ties: str = "split",
) -> Meta:
    """Pass each output's gradient to the inputs in its window that equal it, by the rule `ties`.

    `out` is the forward's result or its values, and `rulebook` is as for `sparse_conv3d_grad`.
    """
    _check_grad(x, rulebook, out, out_grad, kernel_sizes, paddings, dilations, strides)
    return x.values


def _check_grad(x: Meta, rulebook: Meta | None, out: Meta, out_grad: Meta, *window: Any) -> None:
    windows.output_grid("x", x, *window)
    if out.layout is Layout.RAGGED:
        raise InvalidArgumentError(f"out must be the forward's result or its values, got {out}")
    require_values("out", out.values, (None, x.shape[4]), x)
    require_values("out_grad", out_grad, out.values.shape, x)
    windows.require_rulebook(rulebook, out_grad)


@define_op(
    "sparse_maxpool_grad_grad",
    outputs=("out_grad_grad",),
    normalize=_normalize_max,
    implied=IMPLIED_TIES,
    geometry=_geometry,
    rulebooks=("rulebook",),
    bounds=_table_range,
    validate=_validate_grad,
    shape_only=("out_grad",),
)
def sparse_maxpool_grad_grad(
    x: Meta,
    rulebook: Meta | None,
    out: Meta,
    out_grad: Meta,
    x_grad_grad: Meta,
    *,
    kernel_sizes: PerAxis,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis | None = None,
    ties: str = "split",
) -> Meta:
    """Average `x_grad_grad` over the inputs that equal each output, or for "all" add it up, for second derivatives."""
    _check_grad(x, rulebook, out, out_grad, kernel_sizes, paddings, dilations, strides)
    require_values("x_grad_grad", x_grad_grad, x.values.shape, x)
    return out_grad


@define_op(
    "sparse_avgpool",
    outputs=("out", "rulebook"),
    grad="sparse_avgpool_grad",
    normalize=_normalize,
    geometry=_geometry,
    rulebooks=("rulebook",),
    samples="phikernels.testing.samples.pool:sparse_avgpool",
    workloads="phikernels.testing.samples.pool:sparse_avgpool_workloads",
)
def sparse_avgpool(
    x: Meta, *, kernel_sizes: PerAxis, paddings: PerAxis = 0, dilations: PerAxis = 1, strides: PerAxis | None = None
) -> tuple[Meta, Meta]:
    """Take the mean of the stored sites in each window. Absent sites and padding are not counted.

    The output sites and the window are those of `sparse_maxpool`.
    """
    grid = windows.output_grid("x", x, kernel_sizes, paddings, dilations, strides)
    return Meta((*grid, x.shape[4]), x.dtype, Layout.SPARSE_COO), windows.RULEBOOK


def _check_mean_grad(x: Meta, out_grad: Meta, *window: Any) -> None:
    windows.output_grid("x", x, *window)
    require_values("out_grad", out_grad, (None, x.shape[4]), x)


@define_op(
    "sparse_avgpool_grad",
    outputs=("x_grad",),
    grad="sparse_avgpool_grad_grad",
    normalize=_normalize,
    geometry=_geometry,
    shape_only=("x",),
)
def sparse_avgpool_grad(
    x: Meta,
    out_grad: Meta,
    *,
    kernel_sizes: PerAxis,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis | None = None,
) -> Meta:
    """Share each output's gradient equally among the inputs in its window."""
    _check_mean_grad(x, out_grad, kernel_sizes, paddings, dilations, strides)
    return x.values


@define_op(
    "sparse_avgpool_grad_grad",
    outputs=("out_grad_grad",),
    normalize=_normalize,
    geometry=_geometry,
    shape_only=("x", "out_grad"),
)
def sparse_avgpool_grad_grad(
    x: Meta,
    out_grad: Meta,
    x_grad_grad: Meta,
    *,
    kernel_sizes: PerAxis,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis | None = None,
) -> Meta:
    """Pool `x_grad_grad` on the sites of `x`. This gives second derivatives."""
    _check_mean_grad(x, out_grad, kernel_sizes, paddings, dilations, strides)
    require_values("x_grad_grad", x_grad_grad, x.values.shape, x)
    return out_grad
