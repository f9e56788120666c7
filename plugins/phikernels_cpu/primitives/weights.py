"""Rearranges a convolution's weights into panels, which the product's loop reads in order."""

import functools

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives.elementwise import widened
from phikernels_cpu.primitives.tilings import Tiling
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array


def matrices(ctx: Context, kernel: Array, tiling: Tiling) -> Array:
    """Return `[taps, groups, inputs, outputs]`, over memory that has no gaps."""
    # A layer's `[OC, *sizes, C]` weight is used as it lies.
    stored, axes = kernel.transpose(4, 0, 1, 2, 3), (1, 2, 3, 4, 0)
    if kernel.flags.c_contiguous or not stored.flags.carray:
        stored, axes = kernel if kernel.flags.c_contiguous and kernel.flags.aligned else kernel.copy(), (0, 1, 2, 3, 4)
    if stored.dtype != tiling.dtype:
        stored = widened(ctx, stored, tiling.dtype)
    groups = tiling.channels.groups
    by_group = stored.transpose(axes).reshape(tiling.taps, kernel.shape[3], groups, kernel.shape[4] // groups)
    return by_group.transpose(0, 2, 3, 1) if tiling.transposed else by_group.transpose(0, 2, 1, 3)


def panels(ctx: Context, kernel: Tensor, tiling: Tiling) -> Array:
    """Return `[taps, groups, strips, inputs, lanes]`. A frozen kernel keeps its panels.

    In bfloat16, two inputs share an element. For AMX, the inputs are padded as the outputs are.
    """
    return kernel.cached(tiling, functools.partial(_rearranged, ctx, kernel.data, tiling), evictable=True)


def _rearranged(ctx: Context, kernel: Array, tiling: Tiling) -> Array:
    weights, channels, lanes = matrices(ctx, kernel, tiling), tiling.channels, tiling.strip.lanes
    depth = -(-channels.inputs // lanes) * lanes if tiling.by_matrices else channels.inputs
    if weights.itemsize == 2:
        weights, depth = _in_twos(weights), depth // 2
        channels = channels._replace(inputs=weights.shape[2])
    made: Array = ctx.empty((tiling.taps, channels.groups, channels.padded // lanes, depth, lanes), weights.dtype)
    steps, strip = np.array(weights.strides, np.int64) // weights.itemsize, loops.strips.for_panels(weights.dtype)
    job = loops.conv.fill_panels.over_range(weights.ravel("K"), steps, made, channels, depth, lanes, strip)
    threads.run_range(ctx, job, tiling.taps, 2 * made.size)
    return made


def _in_twos(weights: Array) -> Array:
    bits = weights.view(np.uint16)
    twos = bits[:, :, ::2].astype(np.uint32)
    twos[:, :, : bits.shape[2] // 2] |= np.left_shift(bits[:, :, 1::2], 16, dtype=np.uint32)
    return twos.view(np.float32)
