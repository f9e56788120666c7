"""Chooses how a convolution's products are computed. The choice depends on no number of sites, and so is made once."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from phikernels_cpu import loops
from phikernels_cpu.runtime.arrays import LONG_SUM, accumulator

# Targets are taken in blocks whose rows stay in the second-level cache while every tap visits them.
# Each block reads all the weights once, so even wide rows come in large blocks.
BLOCK_ROWS = 1024
BLOCK_BYTES = 1 << 20
# This many multiply-adds take about as long as streaming one element.
PRODUCTS_PER_ELEMENT = 8
# With fewer inputs or outputs than this, bfloat16 is widened: AMX would multiply mostly padding.
MATRIX_CHANNELS = 32


class Tiling(NamedTuple):
    """A kernel seen as `[taps, groups, inputs, outputs]`, and how the loops multiply by it."""

    taps: int
    # A `loops.conv.Channels`.
    channels: Any
    # For the input gradient, the kernel's inputs and outputs change places.
    transposed: bool
    # The dtypes in which the factors are read, and in which their products are added.
    dtype: np.dtype[Any]
    sum_dtype: np.dtype[Any]
    strip: Any
    block: int
    work_per_pair: int
    is_depthwise: bool
    by_matrices: bool


@functools.lru_cache(maxsize=1024)
def for_product(shape: tuple[int, ...], groups: int, dtype: np.dtype[Any], transposed: bool) -> Tiling:
    """Choose for the output, or with `transposed` for the input gradient, of a kernel of this shape."""
    taps, inputs, outputs = math.prod(shape[:3]), shape[3], shape[4] // groups
    if transposed:
        inputs, outputs = outputs, inputs
    if max(taps, inputs) > LONG_SUM:
        dtype = np.dtype(np.float64)
    has_many_channels = min(inputs, outputs) >= MATRIX_CHANNELS
    matrix_strip = loops.strips.for_matrix_unit(dtype) if has_many_channels else None
    if not matrix_strip and not (has_many_channels and inputs % 2 == 0 and loops.strips.multiplies_in_twos(dtype)):
        # A half type is widened once, since each element is then used for every tap and output.
        dtype = accumulator(dtype)
    strip, sum_dtype = matrix_strip or loops.strips.for_products(dtype, outputs), accumulator(dtype)
    channels = loops.conv.Channels(groups, inputs, outputs, -(-outputs // strip.lanes) * strip.lanes)
    block = _block_rows(groups * channels.padded * sum_dtype.itemsize)
    work, is_depthwise = _work_per_pair(channels), inputs == outputs == 1
    return Tiling(taps, channels, transposed, dtype, sum_dtype, strip, block, work, is_depthwise, bool(matrix_strip))


@functools.lru_cache(maxsize=1024)
def for_weight_gradient(shape: tuple[int, ...], groups: int, dtype: np.dtype[Any]) -> Tiling:
    inputs, outputs, dtype = shape[3], shape[4] // groups, accumulator(dtype)
    strip = loops.strips.for_products(dtype, outputs)
    channels = loops.conv.Channels(groups, inputs, outputs, -(-outputs // strip.lanes) * strip.lanes)
    block, work, is_depthwise = _block_rows(shape[4] * dtype.itemsize), _work_per_pair(channels), inputs == outputs == 1
    if is_depthwise:
        channels, strip = channels._replace(padded=1), loops.strips.for_rows(dtype, groups)
    return Tiling(math.prod(shape[:3]), channels, False, dtype, dtype, strip, block, work, is_depthwise, False)


def _block_rows(row_bytes: int) -> int:
    return min(max(BLOCK_BYTES // max(row_bytes, 1), BLOCK_ROWS // 8), BLOCK_ROWS)


def _work_per_pair(channels: Any) -> int:
    return int(channels.groups * channels.padded * (1 + channels.inputs // PRODUCTS_PER_ELEMENT))
