"""Multiplies the rows that a rulebook pairs by each tap's weights, and finds the gradient of those weights."""

import itertools
import math
from typing import Any

import numpy as np

from phikernels import Context
from phikernels_cpu import loops
from phikernels_cpu.primitives.elementwise import cast
from phikernels_cpu.primitives.folds import fold
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import LONG_SUM, Array, rounded, zeros
from phikernels_cpu.runtime.pairs import Pairs

# Targets are taken in blocks whose rows stay in the second-level cache while every tap visits them.
BLOCK_ROWS = 512
BLOCK_BYTES = 256 * 1024
# The weight gradient is summed in up to `PARTS` parts, or in more if they would be longer than `PART_ROWS` and lose
# precision. Their number depends on the sizes alone, never on the number of threads.
PARTS = 16
PART_ROWS = 1 << 16
# This many multiply-adds take about as long as streaming one element.
PRODUCTS_PER_ELEMENT = 8


def _channels(weights: Array) -> tuple[Any, Any]:
    _, groups, inputs, outputs = weights.shape
    strip = loops.strips.for_products(weights.dtype, outputs)
    return loops.conv.Channels(groups, inputs, outputs, -(-outputs // strip.lanes) * strip.lanes), strip


def _block_rows(row_bytes: int) -> int:
    return min(max(BLOCK_BYTES // max(row_bytes, 1), BLOCK_ROWS // 4), BLOCK_ROWS)


def _work(pairs: Pairs, channels: Any) -> int:
    return int(pairs.size * channels.groups * channels.padded * (1 + channels.inputs // PRODUCTS_PER_ELEMENT))


def _panels(ctx: Context, weights: Array, lanes: int) -> Array:
    """Rearrange the weights to `[taps, groups, strips, inputs, lanes]`, so that the loop reads them in order."""
    taps, groups, inputs, outputs = weights.shape
    starts = range(0, outputs, lanes)
    panels: Array = ctx.empty((taps, groups, len(starts), inputs, lanes), weights.dtype)

    def job(first: int, last: int) -> None:
        for number, start in enumerate(starts):
            used = min(lanes, outputs - start)
            panels[first:last, :, number, :, :used] = weights[first:last, ..., start : start + used]
            panels[first:last, :, number, :, used:] = 0

    threads.run_range(ctx, job, taps, 2 * panels.size)
    return panels


def convolve(ctx: Context, x: Array, weights: Array, pairs: Pairs, dtype: Any) -> Array:
    """Give each target the sum of `x[source] @ weights[tap]`. `weights` is `[taps, groups, inputs, outputs]`."""
    if max(pairs.taps, weights.shape[2]) > LONG_SUM and x.dtype != np.float64:
        return rounded(convolve(ctx, x.astype(np.float64), weights.astype(np.float64), pairs, np.float64), dtype)
    if weights.shape[2:] == (1, 1):
        return cast(ctx, fold(ctx, "WEIGHTED", pairs, x, by_tap=np.ascontiguousarray(weights)), dtype)
    (channels, strip), count = _channels(weights), len(pairs.order)
    out, panels = ctx.empty((count, channels.groups * channels.outputs), x.dtype), _panels(ctx, weights, strip.lanes)
    sums_width = channels.groups * channels.padded
    block = _block_rows(sums_width * x.itemsize)

    def job(first: int, last: int) -> None:
        sums = zeros(ctx, (min(block, last - first), sums_width), x.dtype)
        loops.conv.convolve(x, panels, out, pairs, pairs.new_cursors(), channels, sums, block, strip, first, last)

    threads.run_range(ctx, job, count, _work(pairs, channels))
    return cast(ctx, out, dtype)


def weight_gradient(ctx: Context, x: Array, out_grad: Array, weights: Array, pairs: Pairs) -> Array:
    """Sum `outer(x[source], out_grad[target])` over each tap's pairs, into `[taps, inputs, groups, outputs]`."""
    (channels, strip), count, is_depthwise = _channels(weights), len(pairs.order), weights.shape[2:] == (1, 1)
    thread_count = threads.thread_count(ctx, _work(pairs, channels))
    if is_depthwise:
        channels, strip = channels._replace(padded=1), loops.strips.for_rows(x.dtype, channels.groups)
    shape = (pairs.taps, channels.inputs, channels.groups, channels.padded)
    wanted = max(min(PARTS, count // (4 * BLOCK_ROWS)), count // PART_ROWS)
    # Together the parts take no more memory than the rulebook's table would.
    parts = max(min(wanted, 3 * pairs.size // max(math.prod(shape), 1)), 1)
    sums, cuts = ctx.empty((parts, *shape), x.dtype), threads.even_cuts(count, parts)
    block = _block_rows(out_grad.shape[1] * x.itemsize)

    def job(part: int, taps: tuple[int, int]) -> None:
        sums[part, slice(*taps)] = 0
        operands = (x, out_grad, sums[part], pairs, pairs.new_cursors(), channels, block, strip)
        share = (*taps, cuts[part], cuts[part + 1])
        if is_depthwise:
            loops.conv.sum_products(*operands, *share)
        else:
            run = np.empty(loops.conv.RUN, np.int64), ctx.empty((loops.conv.RUN, strip.lanes), x.dtype)
            loops.conv.sum_outer_products(*operands, *run, *share)

    # Taps have sums of their own, so sharing them out among threads changes no bit.
    tap_ranges = itertools.pairwise(threads.even_cuts(pairs.taps, -(-threads.job_count(thread_count) // parts)))
    threads.run_jobs(ctx, thread_count, job, itertools.product(range(parts), tap_ranges))
    return _sum_of_parts(ctx, sums[..., : channels.outputs])


def _sum_of_parts(ctx: Context, parts: Array) -> Array:
    """Add the parts in order. Threads share the taps, so their number changes no bit."""
    if len(parts) == 1 and parts.flags.c_contiguous:
        return parts.reshape(parts.shape[1:])
    total: Array = ctx.empty(parts.shape[1:], parts.dtype)

    def job(first: int, last: int) -> None:
        share = total[first:last]
        share[...] = parts[0, first:last]
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                share += part[first:last]

    threads.run_range(ctx, job, len(total), parts.size)
    return total
