"""Sparse convolution. The input gradient is the same product along the reversed pairs, with transposed weights."""

import itertools
import math
from typing import Any

import numpy as np

from phikernels import Context, Geometry, Layout, Rulebook, Tensor
from phikernels_cpu import common, loops, pool, threads, windows
from phikernels_cpu.common import Array, accumulator
from phikernels_cpu.elementwise import cast
from phikernels_cpu.pairs import Pairs
from phikernels_cpu.windows import Routes

# Targets are taken in blocks whose rows stay in the second-level cache while every tap visits them.
BLOCK_ROWS = 512
BLOCK_BYTES = 256 * 1024
# The weight gradient is summed in up to this many parts. Their number depends on the sizes alone, never on the
# number of threads, and they are added in order.
MAX_PARTS = 16
# This many multiply-adds take about as long as streaming one element.
PRODUCTS_PER_ELEMENT = 8


def _widened(ctx: Context, value: Tensor) -> Array:
    """The half types are widened once, since each element is then used for every tap and output."""
    return cast(ctx, value.data, accumulator(value.dtype))


def _by_group(ctx: Context, kernel: Tensor, groups: int) -> Array:
    """`[taps, groups, inputs, outputs]`."""
    *sizes, inputs, outputs = kernel.shape
    return _widened(ctx, kernel).reshape(math.prod(sizes), inputs, groups, outputs // groups).swapaxes(1, 2)


def _channels(weights: Array) -> tuple[Any, Any]:
    _, groups, inputs, outputs = weights.shape
    strip = loops.strips.for_products(weights.dtype, outputs)
    return loops.conv.Channels(groups, inputs, outputs, -(-outputs // strip.lanes) * strip.lanes), strip


def _block_rows(row_bytes: int) -> int:
    return min(max(BLOCK_BYTES // max(row_bytes, 1), BLOCK_ROWS // 4), BLOCK_ROWS)


def _work(pairs: Pairs, channels: Any) -> int:
    return int(pairs.size * channels.groups * channels.padded * (1 + channels.inputs // PRODUCTS_PER_ELEMENT))


def _zeros(ctx: Context, shape: tuple[int, ...], dtype: Any) -> Array:
    """Unlike `ctx.zeros`, these start on a cache line."""
    zeros: Array = ctx.empty(shape, dtype)
    zeros.fill(0)
    return zeros


def _panels(ctx: Context, weights: Array, lanes: int) -> Array:
    """`[taps, groups, strips, inputs, lanes]`, the order in which the loop reads them."""
    taps, groups, inputs, outputs = weights.shape
    starts = range(0, outputs, lanes)
    panels: Array = ctx.empty((taps, groups, len(starts), inputs, lanes), weights.dtype)
    for number, start in enumerate(starts):
        used = min(lanes, outputs - start)
        panels[:, :, number, :, :used] = weights[..., start : start + used]
        panels[:, :, number, :, used:] = 0
    return panels


def _convolve(ctx: Context, x: Array, weights: Array, pairs: Pairs, dtype: Any) -> Array:
    if weights.shape[2:] == (1, 1):
        return cast(ctx, pool.fold(ctx, "WEIGHTED", pairs, x, by_tap=np.ascontiguousarray(weights)), dtype)
    (channels, strip), count = _channels(weights), len(pairs.order)
    out, panels = ctx.empty((count, channels.groups * channels.outputs), x.dtype), _panels(ctx, weights, strip.lanes)
    sums_width = channels.groups * channels.padded
    block = _block_rows(sums_width * x.itemsize)

    def job(first: int, last: int) -> None:
        sums = _zeros(ctx, (min(block, last - first), sums_width), x.dtype)
        loops.conv.convolve(x, panels, out, pairs, pairs.new_cursors(), channels, sums, block, strip, first, last)

    threads.run_range(ctx, job, count, _work(pairs, channels))
    return cast(ctx, out, dtype)


def _kernel_gradient(ctx: Context, x: Array, out_grad: Array, weights: Array, pairs: Pairs) -> Array:
    """`[taps, inputs, groups, outputs]`."""
    (channels, strip), count, is_depthwise = _channels(weights), len(pairs.order), weights.shape[2:] == (1, 1)
    thread_count = threads.thread_count(ctx, _work(pairs, channels))
    if is_depthwise:
        channels, strip = channels._replace(padded=1), loops.strips.for_rows(x.dtype, channels.groups)
    shape = (pairs.taps, channels.inputs, channels.groups, channels.padded)
    # Together the parts take no more memory than the rulebook's table would.
    parts = max(min(MAX_PARTS, count // (4 * BLOCK_ROWS), 3 * pairs.size // max(math.prod(shape), 1)), 1)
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
    total: Array = ctx.empty(shape[:3] + weights.shape[3:], x.dtype)
    with np.errstate(all="ignore"):
        np.sum(sums[..., : channels.outputs], axis=0, out=total)
    return total


def _forward(ctx: Context, x: Tensor, kernel: Tensor, groups: int, pairs: Pairs) -> Array:
    return _convolve(ctx, _widened(ctx, x), _by_group(ctx, kernel, groups), pairs, x.dtype)


def _gradients(
    ctx: Context, x: Tensor, kernel: Tensor, out_grad: Tensor, groups: int, routes: Routes
) -> tuple[Array, Array]:
    weights, grad = _by_group(ctx, kernel, groups), _widened(ctx, out_grad)
    kernel_grad = _kernel_gradient(ctx, _widened(ctx, x), grad, weights, routes.forward).reshape(kernel.shape)
    return _convolve(ctx, grad, weights.mT, routes.backward, x.dtype), cast(ctx, kernel_grad, x.dtype)


@common.kernel("sparse_conv3d", Layout.SPARSE_COO)
def sparse_conv3d(ctx: Context, x: Tensor, kernel: Tensor, *, groups: int, **window: Any) -> tuple[Tensor, Rulebook]:
    routes, rulebook = windows.find(ctx, x, Geometry(x.shape[:4], kernel.shape[:3], **window))
    return windows.on_output_sites(rulebook, x, _forward(ctx, x, kernel, groups, routes.forward)), rulebook


@common.kernel("sparse_conv3d_grad", Layout.SPARSE_COO)
def sparse_conv3d_grad(
    ctx: Context, x: Tensor, kernel: Tensor, rulebook: Tensor | None, out_grad: Tensor, *, groups: int, **window: Any
) -> tuple[Array, Array]:
    routes = windows.for_gradient(
        ctx, x, rulebook, Geometry(x.shape[:4], kernel.shape[:3], **window), out_grad=out_grad
    )
    return _gradients(ctx, x, kernel, out_grad, groups, routes)


def _inverse_routes(ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, window: dict[str, Any]) -> Routes:
    routes, rulebook = windows.find(ctx, target, Geometry(target.shape[:4], kernel.shape[:3], **window))
    rulebook.check_outputs(x=x)
    return Routes(routes.backward, routes.forward)


@common.kernel("sparse_conv3d_inverse", Layout.SPARSE_COO)
def sparse_conv3d_inverse(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, *, groups: int, **window: Any
) -> Tensor:
    return target.with_values(_forward(ctx, x, kernel, groups, _inverse_routes(ctx, x, kernel, target, window).forward))


@common.kernel("sparse_conv3d_inverse_grad", Layout.SPARSE_COO)
def sparse_conv3d_inverse_grad(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, out_grad: Tensor, *, groups: int, **window: Any
) -> tuple[Array, Array]:
    return _gradients(ctx, x, kernel, out_grad, groups, _inverse_routes(ctx, x, kernel, target, window))
