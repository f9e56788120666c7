"""Kernels for torch's own operators: enough for the forward pass of GPT-2. `phikernels show OP` gives a signature.

They serve the in-place and `out=` forms too, and torch builds others from them, such as `aten.mul.Scalar`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import phikernels as phi
from phikernels import Arg, Context, Meta, Tensor
from phikernels_opencl import programs
from phikernels_opencl.strided import MAX_AXES, fill, start_of, strides_of

FLOAT, NUMBERS, EVERY = ["float32"], ["float32", "int64"], ["float32", "int64", "bool"]


def kernel(op: str, dtypes: list[str], strided: str = "", **more: Any) -> Callable[..., Any]:
    """Register a kernel that takes the inputs named in `strided` as any views, with no copy."""
    inputs = dict.fromkeys(strided.split(), Arg(strided=True)) | more.pop("inputs", {})
    more.setdefault("supports", few_axes)
    return phi.register_kernel(f"aten.{op}", backend="opencl", dtypes=dtypes, inputs=inputs, **more)


def few_axes(*metas: Any, **attrs: Any) -> str | None:
    tensors = [each for meta in metas for each in (meta if isinstance(meta, list) else [meta]) if each]
    return f"it takes at most {MAX_AXES} axes" if any(each.ndim > MAX_AXES for each in tensors) else None


def last_axis(self: Meta, *, dim: int | None, dtype: Any = None) -> str | None:
    is_last = self.ndim and dim in (-1, self.ndim - 1)
    return None if is_last and dtype in (None, self.dtype) else "it works along the last axis, and casts nothing"


def result(ctx: Context, at: int = 0) -> Any:
    return ctx.empty(ctx.outputs[at].shape, ctx.outputs[at].dtype)


def launch(ctx: Context, name: str, items: int, *arguments: Any) -> None:
    programs.launch(ctx.stream, programs.source("aten", "float32"), name, items, *arguments)


@kernel("add.Tensor", NUMBERS, "self other")
def add(ctx: Context, self: Tensor, other: Tensor, *, alpha: float) -> Any:
    out = result(ctx)
    return fill(out, "x + alpha * y", x=self.data, y=other.data, alpha=out.dtype.type(alpha))


@kernel("mul.Tensor", NUMBERS, "self other")
def mul(ctx: Context, self: Tensor, other: Tensor) -> Any:
    return fill(result(ctx), "x * y", x=self.data, y=other.data)


@kernel("pow.Tensor_Scalar", FLOAT, "self")
def power(ctx: Context, self: Tensor, *, exponent: float) -> Any:
    # torch takes a root for these two, which differs from `pow` at minus infinity.
    expression = {0.5: "sqrt(x)", -0.5: "rsqrt(x)"}.get(exponent, "pow(x, y)")
    return fill(result(ctx), expression, x=self.data, y=np.float32(exponent))


@kernel("tanh", FLOAT, "self")
def tanh(ctx: Context, self: Tensor) -> Any:
    return fill(result(ctx), "tanh(x)", x=self.data)


@kernel("eq.Scalar", ["int64"], "self")
def equal(ctx: Context, self: Tensor, *, other: float) -> Any:
    return fill(result(ctx), "x == y", x=self.data, y=np.int64(other) if isinstance(other, int) else np.float32(other))


@kernel("where.self", EVERY, "condition self other")
def where(ctx: Context, condition: Tensor, self: Tensor, other: Tensor) -> Any:
    return fill(result(ctx), "chosen ? x : y", chosen=condition.data, x=self.data, y=other.data)


@kernel("tril", EVERY, "self")
def tril(ctx: Context, self: Tensor, *, diagonal: int) -> Any:
    sizes = dict(zip(("rows", "columns", "diagonal"), np.array([*self.shape[-2:], diagonal], np.int64), strict=True))
    return fill(result(ctx), "item % columns - item / columns % rows <= diagonal ? x : 0", x=self.data, **sizes)


@kernel("cat", EVERY, "tensors")
def cat(ctx: Context, tensors: list[Tensor], *, dim: int) -> Any:
    out, start = result(ctx), 0
    for each in (each for each in tensors if math.prod(each.shape)):
        fill(out[(*[slice(None)] * (dim % out.ndim), slice(start, start + each.shape[dim]))], "x", x=each.data)
        start += each.shape[dim]
    return out


@kernel("embedding", FLOAT, inputs={"indices": Arg(dtype="int64")})
def embedding(ctx: Context, weight: Tensor, indices: Tensor, **for_the_gradient: Any) -> Any:
    out = result(ctx)
    launch(ctx, "pick_rows", out.size, np.int64(weight.shape[1]), weight, indices, out)
    return out


@kernel("mm", FLOAT, "self mat2")
@kernel("bmm", FLOAT, "self mat2")
def multiply(ctx: Context, self: Tensor, mat2: Tensor) -> Any:
    out = result(ctx)
    matrices = [part for each in (self.data, mat2.data) for part in (*start_of(each), *strides_of(each, 3))]
    launch(ctx, "multiply", out.size, *np.array([*out.shape[-2:], self.shape[-1]], np.int64), out, *matrices)
    return out


@kernel("addmm", FLOAT, "self mat1 mat2")
def addmm(ctx: Context, self: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float, alpha: float) -> Any:
    out, factors = multiply(ctx, mat1, mat2), {"beta": np.float32(beta), "alpha": np.float32(alpha)}
    # A term whose factor is 0 is ignored, even if it is NaN.
    return fill(out, "(beta != 0 ? beta * y : 0) + (alpha != 0 ? alpha * x : 0)", y=self.data, x=out, **factors)


@kernel("native_layer_norm", FLOAT)
def layer_norm(
    ctx: Context, input: Tensor, weight: Tensor | None, bias: Tensor | None, *, normalized_shape: Any, eps: float
) -> tuple[Any, Any, Any]:
    out, mean, rstd = (result(ctx, at) for at in range(3))
    launch(ctx, "moments", mean.size, np.int64(math.prod(normalized_shape)), np.float32(eps), input, mean, rstd)
    scale, shift = np.float32(1) if weight is None else weight.data, np.float32(0) if bias is None else bias.data
    fill(out, "(x - mean) * rstd * scale + shift", x=input.data, mean=mean, rstd=rstd, scale=scale, shift=shift)
    return out, mean, rstd


@kernel("sum", ["bool", "int64"], inputs={"self": Arg(dtype="int64")})
def count(ctx: Context, self: Tensor) -> Any:
    launch(ctx, "count", 1, np.int64(self.data.size), self, out := result(ctx))
    return out


@kernel("_safe_softmax", FLOAT, supports=last_axis)
def safe_softmax(ctx: Context, self: Tensor, *, dim: int, dtype: Any) -> Any:
    out, width = result(ctx), self.shape[-1]
    launch(ctx, "safe_softmax", width and out.size // width, np.int64(width), self, out)
    return out


@kernel("argmax", FLOAT, supports=last_axis)
def argmax(ctx: Context, self: Tensor, *, dim: int, keepdim: bool) -> Any:
    out = result(ctx)
    launch(ctx, "argmax", out.size, np.int64(self.shape[-1]), self, out)
    return out
