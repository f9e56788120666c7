"""The kernels on NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from phikernels import Context, Tensor

KERNELS: dict[str, Callable[..., Any]] = {}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return KERNELS.setdefault(function.__name__, function)


@kernel
def stack(ctx: Context, x: list[Tensor], *, axis: int) -> Any:
    return np.stack([member.data for member in x], axis)


@kernel
def unbind(ctx: Context, input: Tensor, *, axis: int) -> Any:
    return [np.array(each, order="C") for each in np.unstack(input.data, axis=axis)]


@kernel
def meshgrid(ctx: Context, inputs: list[Tensor]) -> Any:
    return list(np.meshgrid(*(member.data for member in inputs), indexing="ij"))


@kernel
def scale_(ctx: Context, x: Tensor, *, scale: float, bias: float, bias_after_scale: bool) -> Any:
    x.data[...] = scale * x.data + bias if bias_after_scale else scale * (x.data + bias)
    return x


@kernel
def sgd_(
    ctx: Context,
    param: Tensor,
    learning_rate: Tensor,
    grad: Tensor,
    master_param: Tensor | None,
    *,
    multi_precision: bool,
) -> Any:
    stepped = (master_param if multi_precision and master_param is not None else param).data
    stepped -= learning_rate.data.item() * grad.data.astype(stepped.dtype)
    param.data[...] = stepped
    return param, master_param


@kernel
def check_finite_and_unscale_(ctx: Context, x: list[Tensor], scale: Tensor) -> Any:
    found = not all(np.isfinite(member.data).all() for member in x)
    for member in x:
        member.data[...] /= scale.data.item()
    return x, np.array([found])


@kernel
def eye(ctx: Context, *, num_rows: int, num_columns: int, dtype: Any) -> Any:
    return np.eye(num_rows, num_columns, dtype=dtype)


@kernel
def uniform(ctx: Context, *, shape: tuple[int, ...], dtype: Any, min: float, max: float, seed: int) -> Any:
    return min + (max - min) * np.random.default_rng(seed or None).random(shape, dtype)


@kernel
def topk(ctx: Context, x: Tensor, *, k: int, axis: int, largest: bool, sorted: bool) -> Any:
    if largest:
        # Sorting the reversed lane, and reversing the result, keeps equal elements in their own order.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x.data, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x.data, axis, stable=True)
    indices = order.take(range(k), axis).astype(np.int64)
    return np.take_along_axis(x.data, indices, axis), indices


@kernel
def topk_grad(ctx: Context, x: Tensor, indices: Tensor, out_grad: Tensor, *, axis: int) -> Any:
    x_grad = ctx.zeros(x.shape, x.dtype)
    np.put_along_axis(x_grad, indices.data, out_grad.data, axis)
    return x_grad


def _as_rows(x: Tensor, begin_norm_axis: int) -> Any:
    return x.data.reshape(math.prod(x.shape[:begin_norm_axis]), math.prod(x.shape[begin_norm_axis:]))


@kernel
def layer_norm(
    ctx: Context, x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float, begin_norm_axis: int
) -> Any:
    rows, outer = _as_rows(x, begin_norm_axis), x.shape[:begin_norm_axis]
    mean, variance = rows.mean(axis=1, keepdims=True), rows.var(axis=1, keepdims=True)
    factor, shift = 1 if scale is None else scale.data, 0 if bias is None else bias.data
    out = (rows - mean) / np.sqrt(variance + epsilon) * factor + shift
    return out.reshape(x.shape), mean.reshape(outer), variance.reshape(outer)


@kernel
def layer_norm_grad(
    ctx: Context,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    out_grad: Tensor,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Any:
    grad, deviation = _as_rows(out_grad, begin_norm_axis), np.sqrt(variance.data.reshape(-1, 1) + epsilon)
    normalized = (_as_rows(x, begin_norm_axis) - mean.data.reshape(-1, 1)) / deviation
    scaled = grad * scale.data if scale is not None else grad
    through_mean = scaled.mean(axis=1, keepdims=True)
    through_variance = normalized * (scaled * normalized).mean(axis=1, keepdims=True)
    x_grad = (scaled - through_mean - through_variance) / deviation
    scale_grad = None if scale is None else (grad * normalized).sum(axis=0)
    return x_grad.reshape(x.shape), scale_grad, None if bias is None else grad.sum(axis=0)


@kernel
def transpose(ctx: Context, x: Tensor, *, perm: tuple[int, ...]) -> Any:
    return x.data.transpose(perm)


@kernel
def cast(ctx: Context, x: Tensor, *, dtype: Any) -> Any:
    return x.data.astype(dtype)
