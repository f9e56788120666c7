"""The windows of a layer in 1 to 4 dimensions, and the record of them that an inverse convolution follows."""

from typing import Any, NamedTuple

import torch

from phikernels.errors import InvalidArgumentError
from phikernels.torch.memory.indexes import Index, freeze, unwrap
from phikernels.torch.nn.sites import Grid, is_certain

# The lengths that a spatial shape can have.
DIMENSIONS = (1, 2, 3, 4)


class Windows(NamedTuple):
    """On each axis, tap `t` of output `o` reads the input at `o * stride - padding + t * dilation`.

    Transposed windows have the output's spatial shape. In them, input and output exchange those roles.
    """

    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]
    subm: bool = False
    transposed_shape: tuple[int, ...] | None = None

    @staticmethod
    def submanifold(kernel_size: tuple[int, ...], dilations: tuple[int, ...]) -> "Windows":
        paddings = []
        for size, gap in zip(kernel_size, dilations, strict=True):
            if size % 2 == 0:
                raise InvalidArgumentError(
                    f"a submanifold layer needs an odd kernel_size, to have a centre; got {list(kernel_size)}"
                )
            paddings.append(gap * (size // 2))
        return Windows(kernel_size, (1,) * len(kernel_size), tuple(paddings), dilations, True)

    def out_grid(self, grid: Grid) -> Grid:
        if self.subm:
            return grid
        shape = self.transposed_shape
        if shape is None:
            axes = zip(grid[1:], self.kernel_size, self.strides, self.paddings, self.dilations, strict=True)
            shape = tuple([(n + 2 * pad - gap * (size - 1) - 1) // stride + 1 for n, size, stride, pad, gap in axes])
        for extent in shape:
            if is_certain(extent < 1):
                raise InvalidArgumentError(
                    f"kernel_size {list(self.kernel_size)} with padding {list(self.paddings)} and dilation "
                    f"{list(self.dilations)} leaves no output of the spatial_shape {list(grid[1:])}"
                )
        return (grid[0], *shape)


class Step(NamedTuple):
    """What a layer with an `indice_key` did. Its sites are plain tensors once they have been the leaves of a pytree."""

    sites: Index
    grid: Grid
    windows: Windows
    # None in a tensor that release 0.1 stored.
    out_sites: Index | None
    may_repeat: bool = True

    def to(self, device: torch.device) -> "Step":
        out_sites = None if self.out_sites is None else freeze(unwrap(self.out_sites).to(device))
        return self._replace(sites=freeze(unwrap(self.sites).to(device)), out_sites=out_sites)


def step_of(entry: Any) -> Step | None:
    """Return the Step in an entry of `indice_dict`, if one of our layers made that entry."""
    return entry if isinstance(entry, Step) else getattr(entry, "_step", None)
