"""Ops on the stored values, whatever the layout."""

from typing import Any

from phikernels import Context, Layout, Tensor
from phikernels_cpu import loops
from phikernels_cpu.common import Array, F, accumulator, kernel, row_width
from phikernels_cpu.threads import run_range


def combine(ctx: Context, rule: str, x: Array, y: Array, dtype: Any, y_rows: Array | None = None) -> Array:
    """`rule(x, y)` as a new array of `dtype`. With `y_rows`, row `r` of `x` meets row `y_rows[r]` of `y`."""
    out: Array = ctx.empty(x.shape, dtype)
    # Jobs are cut at any element, so a flat loop always needs masks.
    width, count = (1, x.size) if y_rows is None else (row_width(x), len(x))
    strip = loops.strips.for_elements(accumulator(x.dtype), width)
    job = loops.elementwise.combine.over_range(loops.elementwise.Rule[rule], x, y, y_rows, out, width, strip)
    run_range(ctx, job, count, 2 * x.size)
    return out


def cast(ctx: Context, x: Array, dtype: Any) -> Array:
    """Between a half type and float32, several times as fast as NumPy."""
    return x if x.dtype == dtype else combine(ctx, "COPY", x, x, dtype)


def _for_every_layout(function: F) -> F:
    for layout in (Layout.ANY, Layout.SPARSE_COO, Layout.RAGGED):
        kernel(function.__name__, layout)(function)
    return function


@_for_every_layout
def relu(ctx: Context, x: Tensor) -> Tensor:
    return x.with_values(combine(ctx, "RELU", x.data, x.data, x.dtype))


@_for_every_layout
def relu_grad(ctx: Context, out: Tensor, out_grad: Tensor) -> Array:
    return combine(ctx, "RELU_GRAD", out.data, out_grad.data, out.dtype)


@_for_every_layout
def add(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
    return x.with_values(combine(ctx, "ADD", x.data, y.data, x.dtype))


@_for_every_layout
def add_grad(ctx: Context, x: Tensor, out_grad: Tensor) -> tuple[Array, Array]:
    return out_grad.data.copy(), out_grad.data.copy()
