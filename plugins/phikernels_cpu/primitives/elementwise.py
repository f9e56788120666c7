"""Combines and casts arrays, element by element."""

from typing import Any

from phikernels import Context
from phikernels_cpu import loops
from phikernels_cpu.runtime.arrays import Array, accumulator, row_width
from phikernels_cpu.runtime.threads import run_range


def combine(
    ctx: Context, rule: str, x: Array, y: Array, dtype: Any, y_rows: Array | None = None, out: Array | None = None
) -> Array:
    """Write `rule(x, y)` to `out`, or to a new array of `dtype`. With `y_rows`, row `r` meets `y[y_rows[r]]`."""
    if out is None:
        out = ctx.empty(x.shape, dtype)
    # Jobs are cut at any element, so a flat loop always needs masks.
    width, count = (1, x.size) if y_rows is None else (row_width(x), len(x))
    strip = loops.strips.for_elements(accumulator(x.dtype), width)
    job = loops.elementwise.combine.over_range(int(loops.elementwise.Rule[rule]), x, y, y_rows, out, width, strip)
    run_range(ctx, job, count, 2 * x.size)
    return out


def cast(ctx: Context, x: Array, dtype: Any) -> Array:
    """Convert between a half type and float32, several times as fast as NumPy."""
    return x if x.dtype == dtype else combine(ctx, "COPY", x, x, dtype)


def widened(ctx: Context, x: Array, dtype: Any) -> Array:
    """Convert to a floating dtype that is at least as wide."""
    return x if x.dtype == dtype else cast(ctx, x, accumulator(x.dtype)).astype(dtype, copy=False)
