"""Multiplies the rows that a rulebook pairs by each tap's weights, and finds the gradient of those weights."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from phikernels import Context
from phikernels_cpu import loops
from phikernels_cpu.primitives.elementwise import cast, widened
from phikernels_cpu.primitives.folds import fold
from phikernels_cpu.primitives.weights import Weights
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import LONG_SUM, Array, accumulator, rounded, zeros
from phikernels_cpu.runtime.pairs import Pairs

# Targets are taken in blocks whose rows stay in the second-level cache while every tap visits them.
# Each block reads all the weights once, so even wide rows come in large blocks.
BLOCK_ROWS = 1024
BLOCK_BYTES = 1 << 20
# A job reads all the weights too, so it gets at least this many targets, unless a thread would be left idle.
JOB_ROWS = 256
# The weight gradient is summed in up to `PARTS` parts, or in more if they would be longer than `PART_ROWS` and lose
# precision. Their number depends on the sizes alone, never on the number of threads.
PARTS = 16
PART_ROWS = 1 << 16
# This many multiply-adds take about as long as streaming one element.
PRODUCTS_PER_ELEMENT = 8
# With fewer inputs or outputs than this, bfloat16 is widened: the matrix unit would multiply mostly padding.
MATRIX_CHANNELS = 32


def _channels(weights: Weights, strip: Any) -> Any:
    _, groups, inputs, outputs = weights.shape
    return loops.conv.Channels(groups, inputs, outputs, -(-outputs // strip.lanes) * strip.lanes)


def _block_rows(row_bytes: int) -> int:
    return min(max(BLOCK_BYTES // max(row_bytes, 1), BLOCK_ROWS // 8), BLOCK_ROWS)


def _new_offsets(count: int) -> Any:
    return loops.conv.Offsets(np.empty(count, np.int64), np.empty(count, np.int64))


def _work(pairs: Pairs, channels: Any) -> int:
    return int(pairs.size * channels.groups * channels.padded * (1 + channels.inputs // PRODUCTS_PER_ELEMENT))


class Epilogue(NamedTuple):
    """What follows the sum: a bias, a residual with the output's rows, and ReLU."""

    bias: Array | None = None
    residual: Array | None = None
    relu: bool = False

    def for_loop(self, ctx: Context, out: Array) -> Any:
        # An array that is not read still needs a type to compile.
        arrays = [out if each is None else widened(ctx, each, out.dtype) for each in (self.bias, self.residual)]
        return loops.conv.Epilogue(*arrays, int(self.bias is not None), int(self.residual is not None), int(self.relu))

    def applied(self, out: Array) -> Array:
        with np.errstate(all="ignore"):
            for term in (self.bias, self.residual):
                if term is not None:
                    out += term.astype(out.dtype, copy=False)
            return np.maximum(out, 0, out=out) if self.relu else out


NO_EPILOGUE = Epilogue()


def convolve(ctx: Context, x: Array, weights: Weights, pairs: Pairs, epilogue: Epilogue = NO_EPILOGUE) -> Array:
    """Give each target the sum of `x[source] @ weights[tap]`, and then apply the epilogue."""
    if max(pairs.taps, weights.shape[2]) > LONG_SUM and x.dtype != np.float64:
        return rounded(convolve(ctx, x.astype(np.float64), weights, pairs, epilogue), x.dtype)
    has_many_channels = min(weights.shape[2:]) >= MATRIX_CHANNELS
    if has_many_channels and (strip := loops.strips.for_matrix_unit(x.dtype)):
        return _multiply(ctx, x, weights, pairs, epilogue, strip, by_matrices=True)
    in_twos = has_many_channels and weights.shape[2] % 2 == 0 and loops.strips.multiplies_in_twos(x.dtype)
    # Otherwise a half type is widened once, since each element is then used for every tap and output.
    rows = x if in_twos else cast(ctx, x, accumulator(x.dtype))
    if weights.shape[2:] == (1, 1):
        by_tap = np.ascontiguousarray(weights.array(ctx, rows.dtype))
        return cast(ctx, epilogue.applied(fold(ctx, "WEIGHTED", pairs, rows, by_tap=by_tap)), x.dtype)
    strip = loops.strips.for_products(rows.dtype, weights.shape[3])
    return cast(ctx, _multiply(ctx, rows, weights, pairs, epilogue, strip), x.dtype)


def _multiply(
    ctx: Context, x: Array, weights: Weights, pairs: Pairs, epilogue: Epilogue, strip: Any, by_matrices: bool = False
) -> Array:
    channels, count, wide = _channels(weights, strip), len(pairs.order), accumulator(x.dtype)
    out: Array = ctx.empty((count, channels.groups * channels.outputs), x.dtype)
    panels = weights.panels(ctx, x.dtype, strip.lanes, strip.lanes if by_matrices else 1)
    after, sums_width = epilogue.for_loop(ctx, out), channels.groups * channels.padded
    block = _block_rows(sums_width * wide.itemsize)

    def job(first: int, last: int) -> None:
        sums = zeros(ctx, (min(block, last - first), sums_width), wide)
        factors = (None, _staging(ctx, x, panels, channels)) if by_matrices else (panels, None)
        walk = pairs, pairs.new_cursors(), _new_offsets(block + (loops.conv.TILES_AHEAD + 1) * strip.rows)
        loops.conv.convolve(x, *factors, after, out, *walk, channels, sums, block, strip, first, last)

    thread_count = threads.thread_count(ctx, _work(pairs, channels))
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


def weight_gradient(ctx: Context, x: Array, out_grad: Array, weights: Weights, pairs: Pairs) -> Array:
    """Sum `outer(x[source], out_grad[target])` over each tap's pairs, into `[taps, inputs, groups, outputs]`."""
    x, out_grad = (cast(ctx, each, accumulator(each.dtype)) for each in (x, out_grad))
    strip = loops.strips.for_products(x.dtype, weights.shape[3])
    channels, count, is_depthwise = _channels(weights, strip), len(pairs.order), weights.shape[2:] == (1, 1)
    thread_count = threads.thread_count(ctx, _work(pairs, channels))
    if is_depthwise:
        channels, strip = channels._replace(padded=1), loops.strips.for_rows(x.dtype, channels.groups)
    shape = (pairs.taps, channels.inputs, channels.groups, channels.padded)
    wanted = max(min(PARTS, count // (2 * BLOCK_ROWS)), count // PART_ROWS)
    # Together the parts take no more memory than the rulebook's table would.
    parts = max(min(wanted, 3 * pairs.size // max(math.prod(shape), 1)), 1)
    sums, cuts = ctx.empty((parts, *shape), x.dtype), threads.even_cuts(count, parts)
    block = _block_rows(out_grad.shape[1] * x.itemsize)

    def job(part: int, taps: tuple[int, int]) -> None:
        sums[part, slice(*taps)] = 0
        operands = (x, out_grad, sums[part], pairs, pairs.new_cursors(), channels, block, strip)
        share = (*taps, cuts[part], cuts[part + 1])
        if is_depthwise:
            loops.conv_weights.sum_products(*operands, *share)
        else:
            run_grads = ctx.empty((loops.conv_weights.RUN, strip.lanes), x.dtype)
            loops.conv_weights.sum_outer_products(*operands, _new_offsets(block), run_grads, *share)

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
