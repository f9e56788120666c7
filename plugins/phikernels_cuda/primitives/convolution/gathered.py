"""A method for wide layers: for each tap, gather its rows, multiply them with cuBLAS, and add the products."""

import itertools
from collections.abc import Iterator

import numpy as np

from phikernels import Context, Meta
from phikernels_cuda import runtime
from phikernels_cuda.primitives.convolution.operands import TENSOR_CAPABILITY, TENSOR_DTYPES, Layer, Output, Variant
from phikernels_cuda.primitives.pairs import opposite
from phikernels_cuda.runtime import Array, blas, streams
from phikernels_cuda.runtime.programs import Program, divide_up

PROGRAM = Program("primitives/convolution/gathered", TENSOR_DTYPES, least_capability=TENSOR_CAPABILITY)
# In a narrower layer, moving the rows costs far more than multiplying them.
LEAST_CHANNELS = 32


class Gathered(Variant):
    name = "cublas"

    def refusal(self, kernel: Meta) -> str | None:
        if min(kernel.shape[3:]) < LEAST_CHANNELS:
            return f"it needs at least {LEAST_CHANNELS} channels"
        return None if blas.is_installed() else "cuBLAS is not installed"

    def write_product(self, ctx: Context, layer: Layer, x: Array, out: Output) -> None:
        launch, width, totals = PROGRAM(x.dtype), out.data.shape[1], runtime.zeros(out.data.shape, np.float32)
        weights = layer.kernel.data.reshape(layer.pairs.taps, *layer.kernel.shape[3:])
        for tap, sources, targets in _taps_of(layer):
            products = runtime.empty((targets.size, width), np.float32)
            blas.multiply(_rows(x, sources), weights[tap], products, transpose_b=layer.transposed, tf32=ctx.tf32)
            launch("add_rows", targets.size * divide_up(width, 4), products, targets, targets.size, width, totals)
        _write_totals(totals, width, out)

    def write_kernel_grad(self, ctx: Context, layer: Layer, x: Array, out_grad: Array, grad: Array) -> None:
        totals = runtime.zeros((layer.pairs.taps, *grad.shape[3:]), np.float32)
        for tap, sources, targets in _taps_of(layer):
            blas.multiply(_rows(x, sources), _rows(out_grad, targets), totals[tap], transpose_a=True, tf32=ctx.tf32)
        _write_totals(totals, grad.shape[4], Output(grad))


def _write_totals(totals: Array, width: int, out: Output) -> None:
    rows = totals.size // width
    PROGRAM(out.data.dtype)("write_totals", rows * divide_up(width, 4), totals, rows, width, out)


def _taps_of(layer: Layer) -> Iterator[tuple[int, Array, Array]]:
    """Yield each tap that has pairs, with the rows that they read and write."""
    streams.refuse_capture("uses cuBLAS through CuPy")
    lists = layer.pairs.by_tap()
    for tap, (begin, end) in enumerate(itertools.pairwise(layer.pairs.tap_starts_on_host())):
        if begin < end:
            yield tap, lists.rows_of(opposite(layer.side))[begin:end], lists.rows_of(layer.side)[begin:end]


def _rows(x: Array, rows: Array) -> Array:
    gathered = runtime.empty((rows.size, x.shape[1]), x.dtype)
    threads = rows.size * divide_up(x.shape[1] * x.dtype.itemsize, 16)
    PROGRAM(x.dtype)("gather_rows", threads, x, rows, rows.size, x.shape[1], gathered)
    return gathered
