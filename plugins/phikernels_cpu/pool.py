"""Sparse max pooling."""

from typing import Any

from phikernels import Context, Layout, Rulebook, Tensor
from phikernels_cpu.primitives import windows
from phikernels_cpu.primitives.folds import fold
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.registration import kernel


@kernel("sparse_maxpool", Layout.SPARSE_COO)
def sparse_maxpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    routes, rulebook = windows.find(ctx, x)
    return rulebook.on_outputs(fold(ctx, "MAX", routes.forward, x.data)), rulebook


@kernel("sparse_maxpool_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, **window: Any
) -> Array:
    routes = windows.for_gradient(ctx, x, rulebook, out_grad=out_grad, out=out)
    return fold(ctx, "WHERE_EQUAL", routes.backward, out_grad.data, by_source=out.data, by_target=x.data)
