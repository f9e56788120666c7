"""The default method: each warp keeps a tile in its registers, and reads its operands from global memory."""

import functools

from phikernels import Context
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import FLOATS, kept
from phikernels_cuda.primitives.convolution.operands import Channels, Layer, Method, Output, Weights, sum_in_runs
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import WARP, Launch, Program, constant, divide_up

TILE_COLUMNS = (16, 32, 64)
PRODUCT = Program("primitives/convolution/warp_product", FLOATS, block=128, COLUMNS=TILE_COLUMNS)
GRADIENT = Program("primitives/convolution/warp_gradient", FLOATS, block=128, COLUMNS=TILE_COLUMNS)
HALF_TYPE_STEP = constant(f"{PRODUCT.name}.cu", "HALF_TYPE_STEP")

# The kernel's gradient is cut into about this many warps' work, which fills a large GPU. No device is asked, so that
# the order of the sums is the same on all of them.
WARPS_WANTED = 4096


def _suits_tiles(channels: Channels) -> bool:
    return channels.groups == 1 or channels.depth * channels.width >= 64


@functools.lru_cache(maxsize=1024)
def _tiling(channels: Channels) -> tuple[int, int]:
    """Return the columns of a tile, and how many tiles cover the columns of all groups."""
    columns = next((each for each in TILE_COLUMNS if each >= channels.width), TILE_COLUMNS[-1])
    return columns, channels.groups * divide_up(channels.width, columns)


def _arranged(layer: Layer, channels: Channels, weights: Weights, launch: Launch) -> Array:
    """Lay out the weights for the warps. Only a frozen kernel keeps the result, since any other may change unseen."""

    def arrange() -> Array:
        (columns, tiles), dtype = _tiling(channels), weights.data.dtype
        step = HALF_TYPE_STEP if dtype.itemsize == 2 else 16 // dtype.itemsize
        arranged = runtime.empty(layer.pairs.taps * tiles * columns * divide_up(channels.depth, step) * step, dtype)
        launch("arrange_weights", arranged.nbytes // 16, channels, weights, arranged.nbytes // 16, arranged)
        return arranged

    # A gradient is not worth the memory: the weights are about to change.
    return arrange() if layer.transposed else kept(layer.kernel, ("arranged", layer.groups), arrange)


class WarpTiles(Method):
    def write_product(self, ctx: Context, layer: Layer, x: Array, out: Output) -> None:
        channels, kernel, lists = layer.channels, layer.kernel.data, layer.pairs.row_lists(layer.side)
        columns, tiles = _tiling(channels)
        launch, neighbours = PRODUCT(x.dtype, columns), lists or layer.pairs.neighbours(layer.side)
        if lists or not _suits_tiles(channels):
            # Adjacent threads read the weights of adjacent output channels, for every row.
            weights = layer.weights_in(kernel if kernel.flags.c_contiguous else runtime.copy(kernel))
            name = "convolve_listed" if lists else "convolve_directly"
            launch(name, out.data.size, channels, neighbours, weights, x, out)
            return
        weights, warps = layer.weights_in(kernel), divide_up(neighbours.rows, WARP) * tiles
        arranged = _arranged(layer, channels, weights, launch)
        launch("convolve", warps * WARP, channels, neighbours, weights, arranged, x, out)

    def write_kernel_grad(self, ctx: Context, layer: Layer, x: Array, out_grad: Array, grad: Array) -> None:
        columns, tiles = _tiling(layer.channels)
        if _suits_tiles(layer.channels):
            name, threads = "sum_runs", tiles * divide_up(layer.channels.depth, WARP) * GRADIENT.block
        else:
            name, threads = "sum_runs_directly", grad.size // layer.pairs.taps
        wanted = divide_up(WARPS_WANTED * WARP, threads)
        sum_in_runs(GRADIENT(x.dtype, columns), name, threads, wanted, layer, x, out_grad, grad)
