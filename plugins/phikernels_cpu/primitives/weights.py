"""Rearranges a convolution's weights into panels, which the product's loop reads in order."""

import math
from typing import Any

import numpy as np

from phikernels import Context, Tensor
from phikernels_cpu import loops
from phikernels_cpu.primitives.elementwise import widened
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array


class Weights:
    """A kernel seen as `[taps, groups, inputs, outputs]`, or for the input gradient with the last two swapped."""

    def __init__(self, kernel: Tensor, groups: int, transposed: bool = False) -> None:
        *sizes, inputs, outputs = kernel.shape
        self._kernel, self._transposed = kernel, transposed
        taps, outputs = math.prod(sizes), outputs // groups
        self._stored_shape = taps, inputs, groups, outputs
        self.shape = (taps, groups, outputs, inputs) if transposed else (taps, groups, inputs, outputs)

    def _viewed(self, array: Array) -> Array:
        by_group = array.reshape(self._stored_shape).swapaxes(1, 2)
        return by_group.mT if self._transposed else by_group

    def array(self, ctx: Context, dtype: Any) -> Array:
        """Return a view of memory that has no gaps. A layer's `[OC, *sizes, C]` weight is used as it lies."""
        data = self._kernel.data
        if not data.flags.c_contiguous and (stored := np.moveaxis(data, -1, 0)).flags.carray:
            return self._viewed(np.moveaxis(widened(ctx, stored, dtype), 0, -1))
        return self._viewed(widened(ctx, np.require(data, requirements=["C", "A"]), dtype))

    def panels(self, ctx: Context, dtype: Any, lanes: int, multiple: int) -> Array:
        """Return `[taps, groups, strips, inputs, lanes]`, with the inputs padded to a `multiple`.

        In bfloat16, two inputs share an element. A frozen kernel keeps its panels.
        """
        inputs = -(-self.shape[2] // multiple) * multiple

        def build() -> Array:
            weights = self.array(ctx, dtype)
            if weights.itemsize > 2:
                return _panels(ctx, weights, inputs, lanes)
            return _panels(ctx, _in_twos(weights), inputs // 2, lanes)

        key = Weights, self.shape, self._transposed, dtype, lanes, inputs
        return self._kernel.cached(key, build, evictable=True)


def _in_twos(weights: Array) -> Array:
    bits = weights.view(np.uint16)
    twos = bits[:, :, ::2].astype(np.uint32)
    twos[:, :, : bits.shape[2] // 2] |= np.left_shift(bits[:, :, 1::2], 16, dtype=np.uint32)
    return twos.view(np.float32)


def _panels(ctx: Context, weights: Array, depth: int, lanes: int) -> Array:
    taps, groups, inputs, outputs = weights.shape
    strips = -(-outputs // lanes)
    panels: Array = ctx.empty((taps, groups, strips, depth, lanes), weights.dtype)
    channels = loops.conv.Channels(groups, inputs, outputs, strips * lanes)
    steps, strip = tuple(each // weights.itemsize for each in weights.strides), loops.strips.for_panels(weights.dtype)
    job = loops.conv.fill_panels.over_range(weights.ravel("K"), steps, panels, channels, depth, lanes, strip)
    threads.run_range(ctx, job, taps, 2 * panels.size)
    return panels
