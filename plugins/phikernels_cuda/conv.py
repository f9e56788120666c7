"""Sparse convolution. The inverse is the same product with the rulebook's two sides exchanged."""

from typing import Any

from phikernels import Context, Geometry, Layout, Rulebook, Tensor
from phikernels_cuda.primitives import common, windows
from phikernels_cuda.primitives.convolution import convolve, gradients
from phikernels_cuda.primitives.pairs import INPUT, OUTPUT, Pairs
from phikernels_cuda.runtime import Array


@common.kernel("sparse_conv3d", Layout.SPARSE_COO)
def sparse_conv3d(ctx: Context, x: Tensor, kernel: Tensor, *, groups: int, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook, pairs = windows.rulebook_for(x, Geometry(x.shape[:4], kernel.shape[:3], **window))
    return windows.on_output_sites(rulebook, convolve(ctx, x, kernel, groups, pairs, OUTPUT)), rulebook


@common.kernel("sparse_conv3d_grad", Layout.SPARSE_COO)
def sparse_conv3d_grad(
    ctx: Context, x: Tensor, kernel: Tensor, rulebook: Tensor | None, out_grad: Tensor, *, groups: int, **window: Any
) -> tuple[Array, Array]:
    geometry = Geometry(x.shape[:4], kernel.shape[:3], **window)
    pairs = windows.pairs_for_gradient(x, rulebook, geometry, out_grad=out_grad)
    return gradients(ctx, x, kernel, out_grad, groups, pairs, OUTPUT)


def _pairs_from(target: Tensor, x: Tensor, kernel: Tensor, window: dict[str, Any]) -> Pairs:
    rulebook, pairs = windows.rulebook_for(target, Geometry(target.shape[:4], kernel.shape[:3], **window))
    rulebook.check_outputs(x=x)
    return pairs


@common.kernel("sparse_conv3d_inverse", Layout.SPARSE_COO)
def sparse_conv3d_inverse(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, *, groups: int, **window: Any
) -> Tensor:
    return target.with_values(convolve(ctx, x, kernel, groups, _pairs_from(target, x, kernel, window), INPUT))


@common.kernel("sparse_conv3d_inverse_grad", Layout.SPARSE_COO)
def sparse_conv3d_inverse_grad(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, out_grad: Tensor, *, groups: int, **window: Any
) -> tuple[Array, Array]:
    return gradients(ctx, x, kernel, out_grad, groups, _pairs_from(target, x, kernel, window), INPUT)
