"""Sparse max pooling."""

from typing import Any

from phikernels import Context, Geometry, Layout, Rulebook, Tensor
from phikernels_cpu import loops, windows
from phikernels_cpu.common import Array, accumulator, kernel
from phikernels_cpu.pairs import Pairs
from phikernels_cpu.threads import run_range

# The results for one block of targets fill about this much of the cache.
BLOCK_BYTES = 64 * 1024


def fold(ctx: Context, rule: str, pairs: Pairs, x: Array, **operands: Array) -> Array:
    """See `loops.pool.Fold` for each rule and its operands."""
    width, wide, count = x.shape[1], accumulator(x.dtype), len(pairs.order)
    out: Array = ctx.empty((count, width), x.dtype)
    strip = loops.strips.for_rows(x.dtype, width)
    padded = -(-width // strip.lanes) * strip.lanes
    block = max(min(BLOCK_BYTES // max(padded * wide.itemsize, 1), count), 32)
    # An operand that the rule does not read still needs a type to compile.
    arrays = (x, *(operands.get(name, x) for name in ("by_tap", "by_source", "by_target")), out)

    def job(first: int, last: int) -> None:
        partial, walk = ctx.empty((block, padded), wide), (pairs, pairs.new_cursors())
        loops.pool.fold_pairs(loops.pool.Fold[rule], *arrays, *walk, width, padded, partial, block, strip, first, last)

    run_range(ctx, job, count, pairs.size * padded)
    return out


@kernel("sparse_maxpool", Layout.SPARSE_COO)
def sparse_maxpool(ctx: Context, x: Tensor, **window: Any) -> tuple[Tensor, Rulebook]:
    routes, rulebook = windows.find(ctx, x, Geometry(x.shape[:4], **window))
    return windows.on_output_sites(rulebook, x, fold(ctx, "MAX", routes.forward, x.data)), rulebook


@kernel("sparse_maxpool_grad", Layout.SPARSE_COO)
def sparse_maxpool_grad(
    ctx: Context, x: Tensor, rulebook: Tensor | None, out: Tensor, out_grad: Tensor, **window: Any
) -> Array:
    routes = windows.for_gradient(ctx, x, rulebook, Geometry(x.shape[:4], **window), out_grad=out_grad, out=out)
    return fold(ctx, "WHERE_EQUAL", routes.backward, out_grad.data, by_source=out.data, by_target=x.data)
