"""The ops, with the parameters and defaults that they have in Paddle 3.3's `phi/api/include/api.h`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import phikernels as phi
from phikernels import DataType, IntArray, InvalidArgumentError, Meta, Place, Scalar


def _op(name: str, **rules: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    samples = None if name.endswith("_grad") else f"phikernels_paddle.samples:{name}"
    return phi.define_op(f"paddle.{name}", samples=samples, **rules)


def _integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        raise InvalidArgumentError(f"{name} must be an integer from {least} to {most}, got {value!r}")
    return operator.index(value)


def _axis(axis: Any, rank: int) -> int:
    return _integer("axis", axis, -rank, rank - 1) % rank


def _require_like(name: str, meta: Meta | None, shape: Sequence[int], dtype: Any) -> None:
    if meta is not None and meta != (wanted := Meta(shape, dtype)):
        raise InvalidArgumentError(f"{name} must be {wanted}, got {meta}")


def _require_one_element(name: str, meta: Meta) -> None:
    if math.prod(meta.shape) != 1:
        raise InvalidArgumentError(f"{name} must have one element, got {meta}")


# Lists.


@_op("stack", grad="paddle.stack_grad")
def stack(x: list[Meta], *, axis: int = 0) -> Meta:
    """Join tensors of one shape along a new axis."""
    shape, at = x[0].shape, _axis(axis, x[0].ndim + 1)
    for number, member in enumerate(x):
        _require_like(f"x[{number}]", member, shape, x[0].dtype)
    return Meta((*shape[:at], len(x), *shape[at:]), x[0].dtype)


@_op("stack_grad", outputs=("x_grad",), shape_only=("x",))
def stack_grad(x: list[Meta], out_grad: Meta, *, axis: int = 0) -> list[Meta]:
    """Take `out_grad` apart again."""
    return x


@_op("unbind", grad="paddle.unbind_grad")
def unbind(input: Meta, *, axis: int = 0) -> list[Meta]:
    """Remove an axis, and return a copy of each slice along it."""
    shape, at = input.shape, _axis(axis, input.ndim)
    return [Meta((*shape[:at], *shape[at + 1 :]), input.dtype)] * int(shape[at])


@_op("unbind_grad", outputs=("input_grad",), shape_only=("input",))
def unbind_grad(input: Meta, out_grad: list[Meta], *, axis: int = 0) -> Meta:
    """Stack the gradients of the slices."""
    return input


@_op("meshgrid")
def meshgrid(inputs: list[Meta]) -> list[Meta]:
    """Repeat each vector over a grid that has one axis for each of them."""
    for number, member in enumerate(inputs):
        _require_like(f"inputs[{number}]", member, [math.prod(member.shape)], inputs[0].dtype)
    return [Meta([member.shape[0] for member in inputs], inputs[0].dtype)] * len(inputs)


# In place.


@_op("scale_", outputs=("x",), mutates=("x",))
def scale_(x: Meta, *, scale: Scalar = 1.0, bias: Scalar = 0.0, bias_after_scale: bool = True) -> Meta:
    """Replace `x` with `scale * x + bias`, or with `scale * (x + bias)`."""
    return x


@_op("sgd_", outputs=("param", "master_param"), mutates=("param", "master_param"))
def sgd_(
    param: Meta, learning_rate: Meta, grad: Meta, master_param: Meta | None = None, *, multi_precision: bool = False
) -> tuple[Meta, Meta | None]:
    """Take one step of gradient descent. With `multi_precision`, step `master_param` and round it into `param`."""
    _require_one_element("learning_rate", learning_rate)
    _require_like("grad", grad, param.shape, param.dtype)
    if master_param is not None:
        _require_like("master_param", master_param, param.shape, master_param.dtype)
    elif multi_precision:
        raise InvalidArgumentError("multi_precision needs a master_param")
    return param, master_param


@_op("check_finite_and_unscale_", outputs=("x", "found_infinite"), mutates=("x",))
def check_finite_and_unscale_(x: list[Meta], scale: Meta) -> tuple[list[Meta], Meta]:
    """Divide each tensor by `scale`, and say whether any of them held a NaN or an infinity."""
    _require_one_element("scale", scale)
    return x, Meta((1,), "bool")


# No inputs.


def _square_by_default(*, num_rows: Any, num_columns: Any, **others: Any) -> dict[str, int]:
    return {"num_columns": num_rows if num_columns == -1 else num_columns}


@_op("eye", normalize=_square_by_default)
def eye(*, num_rows: Scalar, num_columns: Scalar, dtype: DataType = "float32", place: Place | None = None) -> Meta:
    """Make a matrix with ones on its diagonal. A `num_columns` of -1 makes it square."""
    return Meta((_integer("num_rows", num_rows, 0), _integer("num_columns", num_columns, 0)), dtype)


@_op("uniform", random=True)
def uniform(
    *, shape: IntArray, dtype: DataType, min: Scalar, max: Scalar, seed: int, place: Place | None = None
) -> Meta:
    """Draw numbers between `min` and `max`. A `seed` of 0 gives new ones on each call."""
    _integer("seed", seed, 0, 2**31 - 1)
    return Meta([_integer("each extent of shape", extent, 0) for extent in shape], dtype)


# Several outputs.


@_op("topk", outputs=("out", "indices"), grad="paddle.topk_grad")
def topk(x: Meta, *, k: Scalar = 1, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Meta, Meta]:
    """Return the `k` largest or smallest elements along an axis, in order, and their indices. NaN is the largest."""
    shape, at = list(x.shape), _axis(axis, x.ndim)
    shape[at] = _integer("k", k, 1, shape[at])
    return Meta(shape, x.dtype), Meta(shape, "int64")


def _index_range(x: Meta, *others: Meta, axis: int) -> dict[str, range]:
    return {"indices": range(x.shape[axis])}


@_op("topk_grad", outputs=("x_grad",), shape_only=("x",), bounds=_index_range)
def topk_grad(x: Meta, indices: Meta, out_grad: Meta, *, axis: int = -1) -> Meta:
    """Put each gradient at the element that was picked, and zeros elsewhere."""
    _require_like("out_grad", out_grad, indices.shape, x.dtype)
    return x


@_op("layer_norm", outputs=("out", "mean", "variance"), grad="paddle.layer_norm_grad")
def layer_norm(
    x: Meta, scale: Meta | None, bias: Meta | None, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> tuple[Meta, Meta, Meta]:
    """Normalize over the axes from `begin_norm_axis` on. `scale` and `bias` are flat. Only `out` has a gradient."""
    at = _integer("begin_norm_axis", begin_norm_axis, 1, x.ndim - 1)
    _require_like("scale", scale, [math.prod(x.shape[at:])], x.dtype)
    _require_like("bias", bias, [math.prod(x.shape[at:])], x.dtype)
    return x, Meta(x.shape[:at], x.dtype), Meta(x.shape[:at], x.dtype)


@_op("layer_norm_grad", outputs=("x_grad", "scale_grad", "bias_grad"), shape_only=("bias",))
def layer_norm_grad(
    x: Meta,
    scale: Meta | None,
    bias: Meta | None,
    mean: Meta,
    variance: Meta,
    out_grad: Meta,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> tuple[Meta, Meta | None, Meta | None]:
    """Return the gradients of `x`, and of `scale` and `bias` where they were given."""
    _require_like("out_grad", out_grad, x.shape, x.dtype)
    return x, scale, bias


# A view, and a dtype as an attribute.


def _counted_from_zero(x: Meta, *, perm: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    axes = tuple(axis + x.ndim if axis < 0 else axis for axis in perm)
    if sorted(axes) != list(range(x.ndim)):
        raise InvalidArgumentError(f"perm must name each of the {x.ndim} axes once, got {perm}")
    return {"perm": axes}


@_op("transpose", grad="paddle.transpose_grad", normalize=_counted_from_zero, views={"out": "x"})
def transpose(x: Meta, *, perm: IntArray) -> Meta:
    """Return a view of `x` whose axis `i` is its axis `perm[i]`."""
    return Meta([x.shape[axis] for axis in perm], x.dtype)


@_op("transpose_grad", outputs=("x_grad",), normalize=_counted_from_zero, views={"x_grad": "out_grad"})
def transpose_grad(out_grad: Meta, *, perm: IntArray) -> Meta:
    """Undo the permutation."""
    return Meta([out_grad.shape[perm.index(axis)] for axis in range(len(perm))], out_grad.dtype)


@_op("cast")
def cast(x: Meta, *, dtype: DataType) -> Meta:
    """Copy `x` into another dtype."""
    return Meta(x.shape, dtype)
