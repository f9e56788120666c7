"""Second derivatives of convolution and average pooling, from their forward and gradient ops.

A convolution is linear in `x` and in `kernel`. So its `x_grad` depends on `kernel` and not on `x`, and its
`kernel_grad` on `x` and not on `kernel`: one call of the gradient op gives both of their gradients.
"""

from collections.abc import Callable
from typing import Any

import phikernels as phi
from phikernels import Context, Layout, Rulebook, Tensor, dispatch
from phikernels_reference.common import FLOATS, F

Gradients = tuple[Tensor, Tensor, Tensor]


def _kernel(op: str, layout: Layout = Layout.SPARSE_COO) -> Callable[[F], F]:
    return phi.register_kernel(f"phi.{op}", backend="composite", layout=layout, dtypes=FLOATS)


def _product_rule(
    convolve: Callable[[Tensor, Tensor], Tensor], x: Tensor, kernel: Tensor, x_change: Tensor, kernel_change: Tensor
) -> Tensor:
    total: Tensor = dispatch("add", convolve(x_change, kernel).values, convolve(x, kernel_change).values)
    return total


@_kernel("sparse_conv3d_grad_grad")
def sparse_conv3d_grad_grad(
    ctx: Context,
    x: Tensor,
    kernel: Tensor,
    rulebook: Tensor | None,
    out_grad: Tensor,
    x_grad_grad: Tensor,
    kernel_grad_grad: Tensor,
    **attrs: Any,
) -> Gradients:
    def convolve(values: Tensor, weights: Tensor) -> Any:
        if rulebook is None or isinstance(rulebook, Rulebook):
            return dispatch("sparse_conv3d", values, weights, **attrs)[0]
        sizes = {"out_size": out_grad.shape[0], "groups": attrs["groups"]}
        return dispatch("phi.table_conv", values.values, weights, rulebook, **sizes)

    change = x.with_values(x_grad_grad)
    x_grad, kernel_grad = dispatch("sparse_conv3d_grad", change, kernel_grad_grad, rulebook, out_grad, **attrs)
    return x_grad, kernel_grad, _product_rule(convolve, x, kernel, change, kernel_grad_grad)


@_kernel("sparse_conv3d_inverse_grad_grad")
def sparse_conv3d_inverse_grad_grad(
    ctx: Context,
    x: Tensor,
    kernel: Tensor,
    target: Tensor,
    out_grad: Tensor,
    x_grad_grad: Tensor,
    kernel_grad_grad: Tensor,
    **attrs: Any,
) -> Gradients:
    def convolve(values: Tensor, weights: Tensor) -> Any:
        return dispatch("sparse_conv3d_inverse", values, weights, target, **attrs)

    change = x.with_values(x_grad_grad)
    x_grad, kernel_grad = dispatch("sparse_conv3d_inverse_grad", change, kernel_grad_grad, target, out_grad, **attrs)
    return x_grad, kernel_grad, _product_rule(convolve, x, kernel, change, kernel_grad_grad)


@_kernel("table_conv_grad_grad", Layout.ANY)
def table_conv_grad_grad(
    ctx: Context,
    x: Tensor,
    kernel: Tensor,
    table: Tensor,
    out_grad: Tensor,
    x_grad_grad: Tensor,
    kernel_grad_grad: Tensor,
    *,
    groups: int,
) -> Gradients:
    def convolve(values: Tensor, weights: Tensor) -> Any:
        return dispatch("phi.table_conv", values, weights, table, out_size=out_grad.shape[0], groups=groups)

    x_grad, kernel_grad = dispatch("phi.table_conv_grad", x_grad_grad, kernel_grad_grad, table, out_grad, groups=groups)
    return x_grad, kernel_grad, _product_rule(convolve, x, kernel, x_grad_grad, kernel_grad_grad)


@_kernel("sparse_avgpool_grad_grad")
def sparse_avgpool_grad_grad(ctx: Context, x: Tensor, out_grad: Tensor, x_grad_grad: Tensor, **window: Any) -> Tensor:
    pooled, rulebook = dispatch("phi.sparse_avgpool", x.with_values(x_grad_grad), **window)
    rulebook.check_outputs(out_grad=out_grad)
    values: Tensor = pooled.values
    return values
