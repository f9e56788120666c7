"""The most frequent value along an axis."""

import math

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.registration import NUMBERS, kernel
from phikernels_cpu.runtime.threads import run_range

# Counting one element takes about as long as streaming this many.
COUNT_COST = 8
# Lanes that are read together hold at most about this many elements, to stay in the second-level cache.
BATCH_ELEMENTS = 1 << 16
# A collision is a mispredicted branch, so a table is kept very sparse while it fits near the core.
SPARSE_SLOT_BITS = 14
CACHE_LINE = 64


def _as_bits(array: Array) -> Array:
    return array.view(f"i{array.itemsize}")


def _lane_shape(x: Tensor, axis: int) -> tuple[int, int]:
    """Return the length of a lane, and the distance between its elements."""
    return x.shape[axis] if x.ndim else 1, math.prod(x.shape[axis + 1 :])


@kernel("mode", dtypes=NUMBERS)
def mode(ctx: Context, x: Tensor, *, axis: int, keepdim: bool) -> tuple[Array, Array]:
    values, indices = (ctx.empty(meta.shape, meta.dtype) for meta in ctx.outputs)
    bits, (length, inner) = _as_bits(x.data), _lane_shape(x, axis)
    infinity = 0 if x.dtype.kind == "i" else int(_as_bits(np.array(np.inf, x.dtype)))
    lanes = loops.mode.Lanes(bits, length, inner, (1 << 8 * bits.itemsize - 1) - 1, infinity)
    batch = max(min(inner, BATCH_ELEMENTS // length, 64), 1)
    # Lanes an odd number of cache lines apart do not compete for one set of the cache.
    per_line = CACHE_LINE // bits.itemsize
    pitch = (length // per_line + 1 | 1) * per_line
    length_bits = (length - 1).bit_length()
    slot_bits = max(min(length_bits + 3, SPARSE_SLOT_BITS), length_bits + 1)

    def job(first: int, last: int) -> None:
        keys, counts = np.empty((batch, pitch), bits.dtype), np.empty(length + 1, np.int32)
        slots = np.empty(1 << slot_bits, np.int32)
        scratch = loops.mode.Scratch(keys, batch, pitch, counts, slots, slot_bits)
        loops.mode.find_modes(lanes, scratch, _as_bits(values), indices, first, last)

    if indices.size:
        run_range(ctx, job, indices.size, COUNT_COST * bits.size)
    return values, indices


@kernel("mode_grad", dtypes=NUMBERS)
def mode_grad(ctx: Context, x: Tensor, indices: Tensor, out_grad: Tensor, *, axis: int, keepdim: bool) -> Array:
    x_grad: Array = ctx.empty(x.shape, x.dtype)
    flat = x_grad.reshape(-1).view(np.uint8)
    run_range(ctx, lambda first, last: flat[first:last].fill(0), flat.size, x_grad.size)
    job = loops.mode.place_gradients.over_range(
        _as_bits(out_grad.data), indices.data, _as_bits(x_grad), *_lane_shape(x, axis)
    )
    run_range(ctx, job, indices.data.size, COUNT_COST * indices.data.size)
    return x_grad
