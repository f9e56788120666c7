"""Sparse max and average pooling."""

from typing import Any

import numpy as np

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_cpu.primitives import windows
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.primitives.folds import fold
from phikernels_cpu.primitives.ties import against, send_back, send_forward
from phikernels_cpu.runtime.arrays import Array, accumulator
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.runtime.registration import kernel


@kernel("sparse_maxpool", Layout.SPARSE_COO)
def sparse_maxpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    routes, rulebook = windows.find(ctx, x)
    return rulebook.on_outputs(fold(ctx, "MAX", routes.forward, x.data)), rulebook


@kernel("sparse_maxpool_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, *, ties: str, **window: Any
) -> Array:
    edges = against(ctx, windows.for_gradient(ctx, x, rulebook, out_grad=out_grad, out=out).backward)
    return send_back(ctx, x.data, out.data, out_grad.data, edges, split=ties == "split")[0]


@kernel("sparse_maxpool_grad_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad_grad(
    ctx: Context,
    x: Tensor,
    rulebook: Tensor | None,
    out: Tensor,
    out_grad: Tensor,
    x_grad_grad: Tensor,
    *,
    ties: str,
    **window: Any,
) -> Array:
    reverse = against(ctx, windows.for_gradient(ctx, x, rulebook, out_grad=out_grad, out=out).forward)
    return send_forward(ctx, x.data, out.data, reverse, x_grad_grad.data, split=ties == "split")


def _sums(ctx: Context, pairs: Pairs, rows: Array) -> Array:
    """Add up each target's rows, as a depthwise convolution whose weights are 1."""
    return fold(ctx, "WEIGHTED", pairs, rows, by_tap=np.ones((pairs.taps, rows.shape[1]), rows.dtype))


def _window_sizes(ctx: Context, forward: Pairs, x: Tensor) -> Array:
    return _sums(ctx, forward, np.ones((len(x.data), 1), accumulator(x.dtype)))


@kernel("sparse_avgpool", Layout.SPARSE_COO)
def sparse_avgpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    routes, rulebook = windows.find(ctx, x)
    means = _sums(ctx, routes.forward, cast(ctx, x.data, accumulator(x.dtype)))
    with np.errstate(all="ignore"):
        means /= _window_sizes(ctx, routes.forward, x)
    return rulebook.on_outputs(cast(ctx, means, x.dtype)), rulebook


@kernel("sparse_avgpool_grad", Layout.SPARSE_COO)
def sparse_avgpool_grad(ctx: Context, x: Tensor, out_grad: Tensor, **window: Any) -> Array:
    routes = windows.for_gradient(ctx, x, None, out_grad=out_grad)
    with np.errstate(all="ignore"):
        shares = cast(ctx, out_grad.data, accumulator(x.dtype)) / _window_sizes(ctx, routes.forward, x)
    return cast(ctx, _sums(ctx, routes.backward, shares), x.dtype)
