"""Sparse convolution. The inverse is the same product with the rulebook's two sides exchanged."""

from typing import Any, NamedTuple

from phikernels import Context, Geometry, Layout, Rulebook, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives import common, windows
from phikernels_cuda.primitives.common import FLOATS, accumulator
from phikernels_cuda.primitives.pairs import INPUT, OUTPUT, Neighbours, Pairs, opposite
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import WARP, Program, divide_up

TILE_COLUMNS = (16, 32, 64)
PRODUCT = Program("conv", FLOATS, block=128, COLUMNS=TILE_COLUMNS)
WEIGHT_GRADIENT = Program("conv_weights", FLOATS, block=128, COLUMNS=TILE_COLUMNS)

# The weight gradient is cut into about this many warps' work, which fills a large GPU. No device is asked, so that
# the order of the sums is the same on all of them.
WARPS_WANTED = 4096
MOST_RUNS = 2048
# A run's length is a multiple of this.
RUN_UNIT = 64


class Channels(NamedTuple):
    """The struct of that name in tiles.cuh."""

    groups: int
    depth: int
    width: int

    @classmethod
    def of(cls, kernel: Tensor, groups: int) -> "Channels":
        return cls(groups, kernel.shape[3], kernel.shape[4] // groups)

    @property
    def suits_tiles(self) -> bool:
        return self.groups == 1 or self.depth * self.width >= 64

    @property
    def tile_columns(self) -> int:
        return next((columns for columns in TILE_COLUMNS if columns >= self.width), TILE_COLUMNS[-1])

    @property
    def column_tiles(self) -> int:
        """In all groups."""
        return self.groups * divide_up(self.width, self.tile_columns)


def _product(ctx: Context, x: Array, weights: tuple[Any, ...], channels: Channels, neighbours: Neighbours) -> Array:
    out = ctx.empty((neighbours.rows, channels.groups * channels.width), x.dtype)
    launch = PRODUCT(x.dtype, channels.tile_columns)
    if not channels.suits_tiles:
        launch("convolve_directly", out.size, channels, neighbours, weights, x, out)
        return out
    # STEP in conv.cu.
    step = 32 if x.dtype.itemsize == 2 else 16 // x.dtype.itemsize
    size = neighbours.taps * channels.column_tiles * channels.tile_columns * divide_up(channels.depth, step) * step
    arranged, warps = runtime.empty(size, x.dtype), divide_up(neighbours.rows, WARP) * channels.column_tiles
    launch("arrange_weights", size, channels, weights, size, arranged)
    launch("convolve", warps * WARP, channels, neighbours, weights, arranged, x, out)
    return out


def _convolve(ctx: Context, x: Tensor, kernel: Tensor, groups: int, pairs: Pairs, side: int) -> Array:
    """The result has the rows of `side`, and `x` those of the other."""
    channels = Channels.of(kernel, groups)
    weights = (kernel.data, channels.width, kernel.shape[4], 1)
    return _product(ctx, x.data, weights, channels, pairs.neighbours(side))


def _gradients(
    ctx: Context, x: Tensor, kernel: Tensor, out_grad: Tensor, groups: int, pairs: Pairs, side: int
) -> tuple[Array, Array]:
    channels = Channels.of(kernel, groups)
    transposed = (kernel.data, channels.width, 1, kernel.shape[4])
    backward = Channels(groups, channels.width, channels.depth)
    x_grad = _product(ctx, out_grad.data, transposed, backward, pairs.neighbours(opposite(side)))
    kernel_grad = ctx.empty(kernel.shape, x.dtype)
    if kernel_grad.size:
        _write_kernel_grad(x.data, out_grad.data, channels, pairs, side, kernel_grad)
    return x_grad, kernel_grad


def _write_kernel_grad(x: Array, out_grad: Array, channels: Channels, pairs: Pairs, side: int, grad: Array) -> None:
    launch, per_tap = WEIGHT_GRADIENT(x.dtype, channels.tile_columns), grad.size // pairs.taps
    if channels.suits_tiles:
        name, threads_per_run = "sum_runs", channels.column_tiles * divide_up(channels.depth, WARP) * WARP
    else:
        name, threads_per_run = "sum_runs_directly", per_tap
    wanted = min(divide_up(WARPS_WANTED * WARP, threads_per_run), MOST_RUNS)
    length = (pairs.count // (wanted * RUN_UNIT) + 1) * RUN_UNIT
    count = pairs.count // length + pairs.taps
    runs = (pairs.table[opposite(side)], pairs.table[side], pairs.tap_starts(), pairs.taps, length, count)
    partials = runtime.empty((count, per_tap), accumulator(x.dtype))
    launch(name, count * threads_per_run, channels, runs, x, out_grad, partials)
    launch("add_runs", grad.size, runs, partials, per_tap, grad)


@common.kernel("sparse_conv3d", Layout.SPARSE_COO)
def sparse_conv3d(ctx: Context, x: Tensor, kernel: Tensor, *, groups: int, **window: Any) -> tuple[Tensor, Rulebook]:
    rulebook, pairs = windows.rulebook_for(x, Geometry(x.shape[:4], kernel.shape[:3], **window))
    return windows.on_output_sites(rulebook, _convolve(ctx, x, kernel, groups, pairs, OUTPUT)), rulebook


@common.kernel("sparse_conv3d_grad", Layout.SPARSE_COO)
def sparse_conv3d_grad(
    ctx: Context, x: Tensor, kernel: Tensor, rulebook: Tensor | None, out_grad: Tensor, *, groups: int, **window: Any
) -> tuple[Array, Array]:
    geometry = Geometry(x.shape[:4], kernel.shape[:3], **window)
    pairs = windows.pairs_for_gradient(x, rulebook, geometry, out_grad=out_grad)
    return _gradients(ctx, x, kernel, out_grad, groups, pairs, OUTPUT)


def _pairs_from(target: Tensor, x: Tensor, kernel: Tensor, window: dict[str, Any]) -> Pairs:
    rulebook, pairs = windows.rulebook_for(target, Geometry(target.shape[:4], kernel.shape[:3], **window))
    rulebook.check_outputs(x=x)
    return pairs


@common.kernel("sparse_conv3d_inverse", Layout.SPARSE_COO)
def sparse_conv3d_inverse(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, *, groups: int, **window: Any
) -> Tensor:
    return target.with_values(_convolve(ctx, x, kernel, groups, _pairs_from(target, x, kernel, window), INPUT))


@common.kernel("sparse_conv3d_inverse_grad", Layout.SPARSE_COO)
def sparse_conv3d_inverse_grad(
    ctx: Context, x: Tensor, kernel: Tensor, target: Tensor, out_grad: Tensor, *, groups: int, **window: Any
) -> tuple[Array, Array]:
    return _gradients(ctx, x, kernel, out_grad, groups, _pairs_from(target, x, kernel, window), INPUT)
