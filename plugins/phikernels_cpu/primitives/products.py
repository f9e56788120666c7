"""Multiplies the rows that a rulebook pairs by each tap's weights, and finds the gradient of those weights."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives import tilings, weights
from phikernels_cpu.primitives.elementwise import cast, widened
from phikernels_cpu.primitives.folds import fold
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array, rounded, zeros
from phikernels_cpu.runtime.pairs import Pairs

# A job reads all the weights, so it gets at least this many targets, unless a thread would be left idle.
JOB_ROWS = 256
# The weight gradient is summed in up to `PARTS` parts, or in more if they would be longer than `PART_ROWS` and lose
# precision. Their number depends on the sizes alone, never on the number of threads.
PARTS = 16
PART_ROWS = 1 << 16


class Epilogue(NamedTuple):
    """What follows the sum: a bias, a residual with the output's rows, and ReLU."""

    bias: Array
    residual: Array | None
    relu: bool

    def for_loop(self, ctx: Context, out: Array) -> Any:
        residual = out if self.residual is None else widened(ctx, self.residual, out.dtype)
        flags = 1, int(self.residual is not None), int(self.relu)
        return loops.conv.Epilogue(widened(ctx, self.bias, out.dtype), residual, *flags)

    def apply(self, out: Array) -> None:
        with np.errstate(all="ignore"):
            for term in (self.bias, self.residual):
                if term is not None:
                    out += term.astype(out.dtype, copy=False)
            if self.relu:
                np.maximum(out, 0, out=out)


def convolve(
    ctx: Context,
    x: Array,
    kernel: Tensor,
    groups: int,
    pairs: Pairs,
    epilogue: Epilogue | None = None,
    *,
    transposed: bool = False,
) -> Array:
    """Give each target the sum of `x[source] @ kernel[tap]`, or of its transpose, and then apply any epilogue."""
    tiling = tilings.for_product(kernel.shape, groups, x.dtype, transposed)
    rows = x if x.dtype == tiling.dtype else widened(ctx, x, tiling.dtype)
    if tiling.is_depthwise:
        by_tap = np.ascontiguousarray(weights.matrices(ctx, kernel.data, tiling))
        out = fold(ctx, "WEIGHTED", pairs, rows, by_tap=by_tap)
        if epilogue:
            epilogue.apply(out)
    else:
        out = _multiply(ctx, rows, weights.panels(ctx, kernel, tiling), tiling, pairs, epilogue)
    if rows is x:
        return out
    return rounded(out, x.dtype) if out.dtype == np.float64 else cast(ctx, out, x.dtype)


def _multiply(
    ctx: Context, x: Array, panels: Array, tiling: tilings.Tiling, pairs: Pairs, epilogue: Epilogue | None
) -> Array:
    channels, block, strip, count = tiling.channels, tiling.block, tiling.strip, len(pairs.order)
    out: Array = ctx.empty((count, channels.groups * channels.outputs), x.dtype)
    # An array that is not read still needs a type to compile.
    after = epilogue.for_loop(ctx, out) if epilogue else loops.conv.Epilogue(out, out, 0, 0, 0)

    def job(first: int, last: int) -> None:
        sums = zeros(ctx, (min(block, last - first), channels.groups * channels.padded), tiling.sum_dtype)
        factors = (None, _staging(ctx, x, panels, channels)) if tiling.by_matrices else (panels, None)
        listed = block + (loops.conv.TILES_AHEAD + 1) * strip.rows
        offsets = loops.conv.Offsets(np.empty(listed, np.int64), np.empty(listed, np.int64))
        walk = pairs, np.empty(pairs.taps, np.int64), offsets
        loops.conv.convolve(x, *factors, after, out, *walk, channels, sums, block, strip, first, last)

    if (thread_count := threads.thread_count(ctx, pairs.size * tiling.work_per_pair)) == 1:
        job(0, count)
    else:
        threads.run_jobs(ctx, thread_count, job, itertools.pairwise(_job_cuts(count, thread_count)))
    return out


def _job_cuts(count: int, thread_count: int) -> list[int]:
    jobs = threads.job_count(thread_count)
    # The last of the tapering jobs has `count / jobs**2` targets.
    if count >= JOB_ROWS * jobs**2:
        return threads.tapering_cuts(count, jobs)
    return threads.even_cuts(count, min(jobs, thread_count * max(count // (thread_count * JOB_ROWS), 1)))


def _staging(ctx: Context, x: Array, panels: Array, channels: Any) -> Any:
    depth, side = 2 * panels.shape[3], panels.shape[4]
    rows, products = zeros(ctx, (side, depth), x.dtype), ctx.empty((side, channels.padded), panels.dtype)
    return loops.conv.Staging(panels, rows, depth, products)


def weight_gradient(
    ctx: Context, x: Array, out_grad: Array, shape: tuple[int, ...], groups: int, pairs: Pairs
) -> Array:
    """Sum `outer(x[source], out_grad[target])` over each tap's pairs, for a kernel of this shape."""
    tiling, dtype, count = tilings.for_weight_gradient(shape, groups, x.dtype), x.dtype, len(pairs.order)
    channels, block, strip = tiling.channels, tiling.block, tiling.strip
    if dtype != tiling.dtype:
        x, out_grad = cast(ctx, x, tiling.dtype), cast(ctx, out_grad, tiling.dtype)
    part_shape = pairs.taps, channels.inputs, groups, channels.padded
    wanted = max(min(PARTS, count // (2 * tilings.BLOCK_ROWS)), count // PART_ROWS)
    # Together the parts take no more memory than the rulebook's table would.
    parts = max(min(wanted, 3 * pairs.size // max(math.prod(part_shape), 1)), 1)
    sums = ctx.empty((parts, *part_shape), x.dtype)
    # Taps have sums of their own, so sharing them out among threads changes no bit.
    thread_count = threads.thread_count(ctx, pairs.size * tiling.work_per_pair)
    shares = min(-(-threads.job_count(thread_count) // parts), pairs.taps)

    def job(part: int, share: int) -> None:
        taps = pairs.taps * share // shares, pairs.taps * (share + 1) // shares
        sums[part, slice(*taps)] = 0
        operands = x, out_grad, sums[part], pairs, np.empty(pairs.taps, np.int64), channels, block, strip
        bounds = *taps, count * part // parts, count * (part + 1) // parts
        if tiling.is_depthwise:
            loops.conv_weights.sum_products(*operands, *bounds)
        else:
            offsets = loops.conv.Offsets(np.empty(block, np.int64), np.empty(block, np.int64))
            run_grads = ctx.empty((loops.conv_weights.RUN, strip.lanes), x.dtype)
            loops.conv_weights.sum_outer_products(*operands, offsets, run_grads, *bounds)

    threads.run_jobs(ctx, thread_count, job, itertools.product(range(parts), range(shares)))
    sums = sums[..., : channels.outputs]
    total: Array = (sums if parts == 1 and sums.flags.c_contiguous else _sum_of_parts(ctx, sums)).reshape(shape)
    return total if dtype == tiling.dtype else cast(ctx, total, dtype)


def _sum_of_parts(ctx: Context, parts: Array) -> Array:
    """Add the parts in order. Threads share the taps, so their number changes no bit."""
    total: Array = ctx.empty(parts.shape[1:], parts.dtype)

    def job(first: int, last: int) -> None:
        share = total[first:last]
        share[...] = parts[0, first:last]
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                share += part[first:last]

    threads.run_range(ctx, job, len(total), parts.size)
    return total
