"""The windows of a sparse convolution or pooling."""

import math
from typing import NamedTuple


class Geometry(NamedTuple):
    """On each axis, tap `t` of output `o` reads the input at `o * stride - padding + t * dilation`.

    `grid` is the input's batch size and spatial shape. The other tuples have a number for each spatial axis: (z, y, x)
    in three dimensions. Transposed windows have the output's spatial shape in `transposed_shape`, and in them the
    input and the output exchange roles. A Geometry is hashable, so a backend can cache a rulebook under it.
    """

    grid: tuple[int, ...]
    kernel_sizes: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]
    strides: tuple[int, ...]
    subm: bool = False
    transposed_shape: tuple[int, ...] | None = None

    @property
    def volume(self) -> int:
        """Count the taps. They are numbered in row-major order: (kz, ky, kx) is `(kz * kh + ky) * kw + kx`."""
        return math.prod(self.kernel_sizes)

    @property
    def out_grid(self) -> tuple[int, ...]:
        """Return the output's batch size and spatial shape."""
        if self.subm:
            return self.grid
        if self.transposed_shape is not None:
            return (self.grid[0], *self.transposed_shape)
        axes = zip(self.grid[1:], self.kernel_sizes, self.paddings, self.dilations, self.strides, strict=True)
        return (self.grid[0], *[(n + 2 * pad - gap * (k - 1) - 1) // stride + 1 for n, k, pad, gap, stride in axes])

    @property
    def most_outputs_per_site(self) -> int:
        """Return an upper bound on the number of taps that take one input site to an output."""
        if self.transposed_shape is not None:
            return self.volume
        # On each axis, only one tap in every `stride / gcd(stride, dilation)` lands on an output.
        axes = zip(self.kernel_sizes, self.strides, self.dilations, strict=True)
        return math.prod([-(-size // (stride // math.gcd(stride, gap))) for size, stride, gap in axes])
