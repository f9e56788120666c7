"""A method in which each block copies its operands into shared memory, and its warps share them."""

import math
from dataclasses import dataclass

import numpy as np

from phikernels import Context, Meta
from phikernels_cuda import runtime
from phikernels_cuda.primitives.convolution.operands import (
    TENSOR_CAPABILITY,
    TENSOR_DTYPES,
    Layer,
    Output,
    Variant,
    sum_in_runs,
)
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Launch, Program, constant, divide_up

# A tile's rows, by its columns.
TILE_ROWS = {32: 64, 64: 128, 128: 128}
PROGRAM = Program(
    "primitives/convolution/blocks",
    TENSOR_DTYPES,
    block=128,
    least_capability=TENSOR_CAPABILITY,
    is_used=lambda dtype, rows, columns, tf32: rows == TILE_ROWS[columns] and (dtype == np.float32 or not tf32),
    ROWS=sorted(set(TILE_ROWS.values())),
    COLUMNS=list(TILE_ROWS),
    TF32=(False, True),
)
MOST_TAPS = constant(f"{PROGRAM.name}.cu", "MOST_TAPS")
# The kernel's gradient is cut into about this many blocks' work. No device is asked, so that the order of the sums is
# the same on all of them.
BLOCKS_WANTED = 512


@dataclass(frozen=True)
class BlockTiles(Variant):
    columns: int

    @property
    def name(self) -> str:
        return f"tiles_{TILE_ROWS[self.columns]}x{self.columns}"

    def refusal(self, kernel: Meta) -> str | None:
        chunk = 16 // kernel.dtype.itemsize
        if any(not channels or channels % chunk for channels in kernel.shape[3:]):
            return f"it needs channel counts that are multiples of {chunk}"
        if math.prod(kernel.shape[:3]) > MOST_TAPS:
            return f"it takes at most {MOST_TAPS} taps"
        return None

    def _launcher(self, ctx: Context, x: Array) -> Launch:
        return PROGRAM(x.dtype, TILE_ROWS[self.columns], self.columns, ctx.tf32 and x.dtype == np.float32)

    def write_product(self, ctx: Context, layer: Layer, x: Array, out: Output) -> None:
        channels, neighbours = layer.channels, layer.pairs.neighbours(layer.side)
        weights = layer.weights_in(_aligned(layer.kernel.data))
        blocks = divide_up(neighbours.rows, TILE_ROWS[self.columns]) * divide_up(channels.width, self.columns)
        name = "convolve_blocks_transposed" if layer.transposed else "convolve_blocks"
        self._launcher(ctx, x)(name, blocks * PROGRAM.block, channels, neighbours, weights, _aligned(x), out)

    def write_kernel_grad(self, ctx: Context, layer: Layer, x: Array, out_grad: Array, grad: Array) -> None:
        tiles = divide_up(layer.channels.depth, self.columns) * divide_up(layer.channels.width, self.columns)
        sizes = (tiles * PROGRAM.block, divide_up(BLOCKS_WANTED, tiles))
        sum_in_runs(self._launcher(ctx, x), "sum_runs_in_blocks", *sizes, layer, _aligned(x), _aligned(out_grad), grad)


def _aligned(array: Array) -> Array:
    """Copy a view that starts between two multiples of 16 bytes, where an asynchronous copy cannot read."""
    return runtime.copy(array) if runtime.address(array) % 16 else array
