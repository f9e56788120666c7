"""Reduces the rows that a rulebook pairs with each target, channel by channel."""

import numpy as np

from phikernels import Context
from phikernels_cpu import loops
from phikernels_cpu.runtime.arrays import LONG_SUM, Array, accumulator, rounded
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.runtime.threads import run_range

# The results for one block of targets fill about this much of the cache.
BLOCK_BYTES = 64 * 1024


def fold(ctx: Context, rule: str, pairs: Pairs, x: Array, by_tap: Array | None = None) -> Array:
    """Reduce each target's sources by a rule. `loops.pool.Fold` describes each rule."""
    if by_tap is not None and pairs.taps > LONG_SUM and x.dtype != np.float64:
        return rounded(fold(ctx, rule, pairs, x.astype(np.float64), by_tap.astype(np.float64)), x.dtype)
    width, wide, count = x.shape[1], accumulator(x.dtype), len(pairs.order)
    out: Array = ctx.empty((count, width), x.dtype)
    strip = loops.strips.for_rows(x.dtype, width)
    padded = -(-width // strip.lanes) * strip.lanes
    block = min(max(BLOCK_BYTES // max(padded * wide.itemsize, 1), 32), max(count, 1))
    # An operand that the rule does not read still needs a type to compile.
    arrays = (x, x if by_tap is None else by_tap, out)

    def job(first: int, last: int) -> None:
        partial, walk = ctx.empty((block, padded), wide), (pairs, np.empty(pairs.taps, np.int64))
        loops.pool.fold_pairs(loops.pool.Fold[rule], *arrays, *walk, width, padded, partial, block, strip, first, last)

    run_range(ctx, job, count, pairs.size * padded)
    return out
