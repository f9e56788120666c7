"""The windows of a sparse convolution or pooling."""

import math
from typing import NamedTuple


class Geometry(NamedTuple):
    """On each axis, tap `t` of output `o` reads the input at `o * stride - padding + t * dilation`.

    `grid` is the input's (batch, depth, height, width); the other tuples are (z, y, x), as kernels receive them.
    It is hashable, and is the key under which a backend caches what it derives from the sites.
    """

    grid: tuple[int, ...]
    kernel_sizes: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]
    strides: tuple[int, ...]
    subm: bool = False

    @property
    def volume(self) -> int:
        """The number of taps. Tap (kz, ky, kx) is number `(kz * kh + ky) * kw + kx`."""
        return math.prod(self.kernel_sizes)

    @property
    def out_grid(self) -> tuple[int, ...]:
        axes = zip(self.grid[1:], self.kernel_sizes, self.paddings, self.dilations, self.strides, strict=True)
        return (self.grid[0], *((n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, pad, gap, stride in axes))
