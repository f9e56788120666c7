"""The kernels on PyTorch. Arguments cross by DLPack with no copy, and a kernel may return torch tensors as they are."""

import importlib
import math
from collections.abc import Callable
from typing import Any

from phikernels import Context, Tensor

KERNELS: dict[str, Callable[..., Any]] = {}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    return KERNELS.setdefault(function.__name__, function)


def torch() -> Any:
    """Import torch when a kernel first runs. This module is loaded by the first call of any op on the host."""
    return importlib.import_module("torch")


def _shared(x: Tensor | None) -> Any:
    return None if x is None else torch().from_dlpack(x)


def _dtype(dtype: Any) -> Any:
    return getattr(torch(), dtype.name)


@kernel
def stack(ctx: Context, x: list[Tensor], *, axis: int) -> Any:
    return torch().stack([_shared(member) for member in x], axis)


@kernel
def unbind(ctx: Context, input: Tensor, *, axis: int) -> Any:
    return [each.clone() for each in _shared(input).unbind(axis)]


@kernel
def meshgrid(ctx: Context, inputs: list[Tensor]) -> Any:
    return [each.clone() for each in torch().meshgrid(*map(_shared, inputs), indexing="ij")]


@kernel
def scale_(ctx: Context, x: Tensor, *, scale: float, bias: float, bias_after_scale: bool) -> Any:
    return _shared(x).mul_(scale).add_(bias) if bias_after_scale else _shared(x).add_(bias).mul_(scale)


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
    stepped = _shared(master_param if multi_precision else param)
    _shared(param).copy_(stepped.sub_(_shared(grad), alpha=_shared(learning_rate).item()))
    return param, master_param


@kernel
def check_finite_and_unscale_(ctx: Context, x: list[Tensor], scale: Tensor) -> Any:
    members = [_shared(member) for member in x]
    found = torch().tensor([not all(member.isfinite().all() for member in members)])
    return [member.div_(_shared(scale).item()) for member in members], found


@kernel
def eye(ctx: Context, *, num_rows: int, num_columns: int, dtype: Any) -> Any:
    return torch().eye(num_rows, num_columns, dtype=_dtype(dtype))


@kernel
def uniform(ctx: Context, *, shape: tuple[int, ...], dtype: Any, min: float, max: float, seed: int) -> Any:
    generator = torch().Generator().manual_seed(seed) if seed else None
    return min + (max - min) * torch().rand(shape, dtype=_dtype(dtype), generator=generator)


@kernel
def topk(ctx: Context, x: Tensor, *, k: int, axis: int, largest: bool, sorted: bool) -> Any:
    # torch.topk may return equal elements in any order.
    return [each.narrow(axis, 0, k) for each in _shared(x).sort(dim=axis, descending=largest, stable=True)]


@kernel
def topk_grad(ctx: Context, x: Tensor, indices: Tensor, out_grad: Tensor, *, axis: int) -> Any:
    return torch().zeros(x.shape, dtype=_dtype(x.dtype)).scatter_(axis, _shared(indices).long(), _shared(out_grad))


@kernel
def layer_norm(
    ctx: Context, x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float, begin_norm_axis: int
) -> Any:
    rows = _shared(x).flatten(begin_norm_axis)
    out = torch().nn.functional.layer_norm(rows, rows.shape[-1:], _shared(scale), _shared(bias), epsilon)
    return out.reshape(x.shape), rows.mean(-1), rows.var(-1, correction=0)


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
    grad, rows = (_shared(each).flatten(begin_norm_axis) for each in (out_grad, x))
    statistics = _shared(mean), (_shared(variance) + epsilon).rsqrt()
    wanted = [True, scale is not None, bias is not None]
    # Only the shape of `bias` is read, but torch wants a tensor for it.
    x_grad, *others = torch().ops.aten.native_layer_norm_backward(
        grad, rows, [math.prod(x.shape[begin_norm_axis:])], *statistics, _shared(scale), _shared(bias), wanted
    )
    return x_grad.reshape(x.shape), *others


@kernel
def transpose(ctx: Context, x: Tensor, *, perm: tuple[int, ...]) -> Any:
    # torch has no negative strides, and ends the process if DLPack brings one.
    return torch().from_dlpack(x.data.copy() if min(x.data.strides, default=0) < 0 else x).permute(perm)


@kernel
def cast(ctx: Context, x: Tensor, *, dtype: Any) -> Any:
    return _shared(x).to(_dtype(dtype), copy=True)
