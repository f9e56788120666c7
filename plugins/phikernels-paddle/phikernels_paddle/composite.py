"""The gradients that are other ops. Each only dispatches, so it serves both backends and any that is added."""

from typing import Any

import phikernels as phi
from phikernels import Context, Tensor


def stack_grad(ctx: Context, x: list[Tensor], out_grad: Tensor, *, axis: int) -> Any:
    return phi.ops.paddle.unbind(out_grad, axis=axis)


def unbind_grad(ctx: Context, input: Tensor, out_grad: list[Tensor], *, axis: int) -> Any:
    return phi.ops.paddle.stack(out_grad, axis=axis) if out_grad else ctx.zeros(input.shape, input.dtype)


def transpose_grad(ctx: Context, out_grad: Tensor, *, perm: tuple[int, ...]) -> Any:
    return phi.ops.paddle.transpose(out_grad, perm=[perm.index(axis) for axis in range(len(perm))])


KERNELS = {function.__name__: function for function in (stack_grad, unbind_grad, transpose_grad)}
