"""Reduces the rows that a rulebook pairs with each target, channel by channel."""

from phikernels import Context
from phikernels_cpu import loops
from phikernels_cpu.runtime.arrays import Array, accumulator
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.runtime.threads import run_range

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
