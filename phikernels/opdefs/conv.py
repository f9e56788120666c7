"""Sparse 3-D convolution: regular, submanifold and inverse."""

from functools import partial
from typing import Any

import numpy as np

from phikernels.core import attributes
from phikernels.core.geometry import Geometry
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.dispatcher.calls import dispatch
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs import weights, windows
from phikernels.opdefs.checks import narrowed, require_values
from phikernels.opdefs.windows import PerAxis
from phikernels.registration import define_op
from phikernels.tensors.base import Tensor
from phikernels.tensors.conversion import tensor


def _normalize(
    x: Meta, kernel: Meta, *others: Meta | None, paddings: Any, dilations: Any, strides: Any, groups: Any, **flags: Any
) -> dict[str, Any]:
    weights.require_kernel(kernel)
    attrs = windows.normalize_window(paddings, dilations, strides)
    attrs["groups"] = attributes.integer("groups", groups, 1)
    for name, value in flags.items():
        attrs[name] = attributes.flag(name, value)
    if attrs.get("subm"):
        attrs["paddings"] = windows.centred_paddings(kernel.shape[:3], attrs)
    return attrs


def _geometry(x: Meta, kernel: Meta, *others: Any, groups: int, **window: Any) -> Geometry:
    return Geometry(x.shape[:4], kernel.shape[:3], **window)


def _inverse_geometry(x: Meta, kernel: Meta, target: Meta, *others: Meta, **attrs: Any) -> Geometry:
    """Return the geometry of the convolution that is undone."""
    return _geometry(target, kernel, **attrs)


def _pair_count(x: Tensor, kernel: Tensor, *, groups: int, **window: Any) -> int:
    """Count the pairs with a convolution of no channels, which finds the rulebook that the real call uses."""
    sites = x.with_values(tensor(np.empty((x.data.shape[0], 0), x.dtype), place=x.place))
    no_weights = tensor(np.empty((*kernel.shape[:3], 0, 0), x.dtype), place=x.place)
    return int(dispatch("sparse_conv3d", sites, no_weights, **window)[1].shape[1])


def _flops(products: int, x: Tensor, kernel: Tensor, *others: Tensor | None, **attrs: Any) -> int:
    return weights.flops(products, kernel, _pair_count(x, kernel, **attrs))


def _inverse_flops(products: int, x: Tensor, kernel: Tensor, target: Tensor, *others: Tensor, **attrs: Any) -> int:
    return _flops(products, target, kernel, **attrs)


@define_op(
    "sparse_conv3d",
    outputs=("out", "rulebook"),
    grad="sparse_conv3d_grad",
    normalize=_normalize,
    geometry=_geometry,
    flops=partial(_flops, 1),
    samples="phikernels.testing.samples.conv:sparse_conv3d",
    workloads="phikernels.testing.samples.conv:sparse_conv3d_workloads",
    known_as=("conv3d", "conv3d_coo"),
    rulebooks=("rulebook",),
    autocast="lower",
)
def sparse_conv3d(
    x: Meta,
    kernel: Meta,
    *,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis = 1,
    groups: int = 1,
    subm: bool = False,
) -> tuple[Meta, Meta]:
    """Cross-correlate a sparse `[N, D, H, W, C]` with a `[kd, kh, kw, C / groups, OC]` kernel, without bias.

    An output site exists where its window holds a stored site, and the sites are sorted by (batch, z, y, x).
    With `subm` they are the input's own, in its order: `paddings` is then ignored, the kernel's sizes must be odd
    and `strides` 1. The rulebook is cached on the sites, so layers with one geometry share it.
    """
    grid = windows.output_grid("x", x, kernel.shape[:3], paddings, dilations, strides, subm=subm)
    out = Meta(
        (*grid, weights.out_channels(x, kernel, groups)), x.dtype, Layout.SPARSE_COO, nnz=x.nnz if subm else None
    )
    return out, windows.RULEBOOK


def _fused_geometry(*metas: Any, relu: bool, **attrs: Any) -> Geometry:
    return _geometry(*metas, **attrs)


def _fused_flops(*tensors: Any, relu: bool, **attrs: Any) -> int:
    return _flops(1, *tensors, **attrs)


@define_op(
    "sparse_conv3d_fused",
    normalize=_normalize,
    geometry=_fused_geometry,
    flops=_fused_flops,
    samples="phikernels.testing.samples.conv:sparse_conv3d_fused",
    workloads="phikernels.testing.samples.conv:sparse_conv3d_fused_workloads",
    autocast="lower",
)
def sparse_conv3d_fused(
    x: Meta,
    kernel: Meta,
    bias: Meta,
    residual: Meta | None = None,
    *,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis = 1,
    groups: int = 1,
    subm: bool = False,
    relu: bool = False,
) -> Meta:
    """Convolve as `sparse_conv3d` does, add an `[OC]` bias and any `residual`, and then apply ReLU if `relu` is set.

    `residual` is a dense `[nnz, OC]` with a row for each site of `x`, and needs `subm`. The op is for inference, and
    has no gradient. Freeze the kernel, and a backend rearranges it only once.
    """
    grid = windows.output_grid("x", x, kernel.shape[:3], paddings, dilations, strides, subm=subm)
    channels = weights.out_channels(x, kernel, groups)
    require_values("bias", bias, (channels,), x)
    if residual is not None:
        if not subm:
            raise InvalidArgumentError("residual needs subm=True, since otherwise the output has new sites")
        require_values("residual", residual, (x.nnz, channels), x)
    return Meta((*grid, channels), x.dtype, Layout.SPARSE_COO, nnz=x.nnz if subm else None)


def _table_range(x: Meta, kernel: Meta, rulebook: Meta | None, *others: Meta, **attrs: Any) -> dict[str, range]:
    return narrowed("rulebook", rulebook)


def _validate_grad(
    x: Tensor, kernel: Tensor, rulebook: Tensor | None, out_grad: Tensor, *others: Tensor, **attrs: Any
) -> None:
    if rulebook is not None:
        windows.validate_rulebook(x, rulebook, _geometry(x.meta, kernel.meta, **attrs), out_grad=out_grad)


@define_op(
    "sparse_conv3d_grad",
    outputs=("x_grad", "kernel_grad"),
    grad="sparse_conv3d_grad_grad",
    flops=partial(weights.gradient_flops, _flops),
    shape_only=weights.READERS,
    normalize=_normalize,
    geometry=_geometry,
    bounds=_table_range,
    validate=_validate_grad,
    rulebooks=("rulebook",),
    autocast="lower",
)
def sparse_conv3d_grad(
    x: Meta,
    kernel: Meta,
    rulebook: Meta | None,
    out_grad: Meta,
    *,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis = 1,
    groups: int = 1,
    subm: bool = False,
) -> tuple[Meta, Meta]:
    """The gradients of the values of `x` and of `kernel`.

    `rulebook` is the one that the forward op returned, a plain `[3, n]` table, or None to look it up by geometry.
    """
    _check_grad(x, kernel, rulebook, out_grad, groups, subm, paddings, dilations, strides)
    return x.values, kernel


def _check_grad(
    x: Meta, kernel: Meta, rulebook: Meta | None, out_grad: Meta, groups: int, subm: bool, *window: PerAxis
) -> None:
    windows.output_grid("x", x, kernel.shape[:3], *window, subm=subm)
    require_values("out_grad", out_grad, (x.nnz if subm else None, weights.out_channels(x, kernel, groups)), x)
    windows.require_rulebook(rulebook, out_grad)


@define_op(
    "sparse_conv3d_grad_grad",
    outputs=weights.SECOND_GRADIENTS,
    flops=partial(_flops, 4),
    normalize=_normalize,
    geometry=_geometry,
    bounds=_table_range,
    validate=_validate_grad,
    rulebooks=("rulebook",),
    autocast="lower",
)
def sparse_conv3d_grad_grad(
    x: Meta,
    kernel: Meta,
    rulebook: Meta | None,
    out_grad: Meta,
    x_grad_grad: Meta,
    kernel_grad_grad: Meta,
    *,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis = 1,
    groups: int = 1,
    subm: bool = False,
) -> tuple[Meta, Meta, Meta]:
    """Compute the gradients of the inputs of `sparse_conv3d_grad`, for second derivatives."""
    _check_grad(x, kernel, rulebook, out_grad, groups, subm, paddings, dilations, strides)
    return weights.second_gradients(x, kernel, out_grad, x_grad_grad, kernel_grad_grad)


def _inverse_output(x: Meta, kernel: Meta, target: Meta, groups: int, *window: PerAxis) -> Meta:
    windows.require_voxels("x", x)
    grid = windows.output_grid("target", target, kernel.shape[:3], *window)
    if grid != x.shape[:4]:
        raise InvalidArgumentError(f"x has the grid {x.shape[:4]}, but this kernel and geometry take target to {grid}")
    return Meta(
        (*target.shape[:4], weights.out_channels(x, kernel, groups)), x.dtype, Layout.SPARSE_COO, nnz=target.nnz
    )


@define_op(
    "sparse_conv3d_inverse",
    grad="sparse_conv3d_inverse_grad",
    normalize=_normalize,
    geometry=_inverse_geometry,
    structure={"out": "target"},
    flops=partial(_inverse_flops, 1),
    samples="phikernels.testing.samples.conv:sparse_conv3d_inverse",
    workloads="phikernels.testing.samples.conv:sparse_conv3d_inverse_workloads",
    autocast="lower",
)
def sparse_conv3d_inverse(
    x: Meta,
    kernel: Meta,
    target: Meta,
    *,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis = 1,
    groups: int = 1,
) -> Meta:
    """Return to the sites of `target`, from those of a convolution or pooling of it with this geometry.

    Each pair (tap, i, o) of that rulebook adds `x[o] @ kernel[tap]` to `out[i]`. The values of `target` are not read.
    """
    return _inverse_output(x, kernel, target, groups, paddings, dilations, strides)


@define_op(
    "sparse_conv3d_inverse_grad",
    outputs=("x_grad", "kernel_grad"),
    grad="sparse_conv3d_inverse_grad_grad",
    flops=partial(weights.gradient_flops, _inverse_flops),
    normalize=_normalize,
    geometry=_inverse_geometry,
    shape_only=weights.READERS | {"target": []},
    autocast="lower",
)
def sparse_conv3d_inverse_grad(
    x: Meta,
    kernel: Meta,
    target: Meta,
    out_grad: Meta,
    *,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis = 1,
    groups: int = 1,
) -> tuple[Meta, Meta]:
    """The gradients of the values of `x` and of `kernel`."""
    out = _inverse_output(x, kernel, target, groups, paddings, dilations, strides)
    require_values("out_grad", out_grad, out.values.shape, x)
    return x.values, kernel


@define_op(
    "sparse_conv3d_inverse_grad_grad",
    outputs=weights.SECOND_GRADIENTS,
    flops=partial(_inverse_flops, 4),
    normalize=_normalize,
    geometry=_inverse_geometry,
    shape_only=("target",),
    autocast="lower",
)
def sparse_conv3d_inverse_grad_grad(
    x: Meta,
    kernel: Meta,
    target: Meta,
    out_grad: Meta,
    x_grad_grad: Meta,
    kernel_grad_grad: Meta,
    *,
    paddings: PerAxis = 0,
    dilations: PerAxis = 1,
    strides: PerAxis = 1,
    groups: int = 1,
) -> tuple[Meta, Meta, Meta]:
    """Compute the gradients of the inputs of `sparse_conv3d_inverse_grad`, for second derivatives."""
    out = _inverse_output(x, kernel, target, groups, paddings, dilations, strides)
    require_values("out_grad", out_grad, out.values.shape, x)
    return weights.second_gradients(x, kernel, out_grad, x_grad_grad, kernel_grad_grad)
