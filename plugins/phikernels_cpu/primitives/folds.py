"""Reduces the rows that a rulebook pairs with each target, channel by channel."""

import numpy as np

from phikernels import Context
from phikernels_cpu import loops
from phikernels_cpu.runtime.arrays import LONG_SUM, Array, accumulator, rounded
from phikernels_cpu.runtime.pairs import Pairs
from phikernels_cpu.runtime.threads import run_range

# The results for one block of targets fill about this much of the cache.
BLOCK_BYTES = 64 * 1024


def fold(ctx: Context, rule: str, pairs: Pairs, x: Array, **operands: Array) -> Array:
    """Reduce each target's sources by a rule. `loops.pool.Fold` describes each rule and its operands."""
    if rule != "MAX" and pairs.taps > LONG_SUM and x.dtype != np.float64:
        exact = {name: operand.astype(np.float64) for name, operand in operands.items()}
        return rounded(fold(ctx, rule, pairs, x.astype(np.float64), **exact), x.dtype)
    width, wide, count = x.shape[1], accumulator(x.dtype), len(pairs.order)
    out: Array = ctx.empty((count, width), x.dtype)
    strip = loops.strips.for_rows(x.dtype, width)
    padded = -(-width // strip.lanes) * strip.lanes
    block = min(max(BLOCK_BYTES // max(padded * wide.itemsize, 1), 32), max(count, 1))
    # An operand that the rule does not read still needs a type to compile.
    arrays = (x, *(operands.get(name, x) for name in ("by_tap", "by_source", "by_target")), out)

    def job(first: int, last: int) -> None:
        partial, walk = ctx.empty((block, padded), wide), (pairs, np.empty(pairs.taps, np.int64))
        loops.pool.fold_pairs(loops.pool.Fold[rule], *arrays, *walk, width, padded, partial, block, strip, first, last)

    run_range(ctx, job, count, pairs.size * padded)
    return out
