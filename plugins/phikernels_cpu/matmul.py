"""A sparse matrix times a dense one, as message passing: each entry is a weighted edge from its column to its row."""

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_cpu.primitives import scatter, segments
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.registration import kernel
from phikernels_cpu.runtime.weighting import Weighting


def _ends(ctx: Context, x: Tensor) -> tuple[Tensor, ...]:
    """Return the row and the column of each entry, as frozen tensors that keep their sorted indices."""
    if x.layout is Layout.SPARSE_COO:
        return x.indices.cached(_ends, lambda: tuple(map(ctx.frozen, x.indices.data)))

    def rows() -> Tensor:
        return ctx.frozen(np.repeat(np.arange(x.shape[0], dtype=x.cols.dtype), np.diff(x.crows.data)))

    return x.cols.cached((_ends, x.crows), rows, evictable=True), x.cols


def _product(ctx: Context, values: Array, rows: Tensor, cols: Tensor, dense: Array, count: int) -> Array:
    # A product with no columns needs no sorted index, which takes memory for each of its rows.
    if not dense.size:
        zeros: Array = ctx.zeros((count, *dense.shape[1:]), dense.dtype)
        return zeros
    return scatter.scatter(ctx, "SUM", dense, rows, count, cols, Weighting(values))[0]


@kernel("sparse_matmul", Layout.SPARSE_COO)
def sparse_matmul_coo(ctx: Context, x: Tensor, y: Tensor) -> Array:
    rows, cols = _ends(ctx, x)
    return _product(ctx, x.data, rows, cols, y.data, x.shape[0])


def _as_members(cols: Array) -> tuple[Array, Array]:
    """Return each entry's column and its position, in the form of a sorted index."""
    members, entries = segments.new_members(len(cols)), segments.new_members(len(cols))
    members[: len(cols)], entries[: len(cols)] = cols, np.arange(len(cols))
    return members, entries


@kernel("sparse_matmul", Layout.SPARSE_CSR)
def sparse_matmul_csr(ctx: Context, x: Tensor, y: Tensor) -> Array:
    """Reduce each row's entries, which are grouped already, so that even a matrix that is used once needs no sort."""
    members, entries = x.cols.cached(_as_members, lambda: _as_members(x.cols.data))
    by_row, weights = segments.Segments(x.crows.data, members), segments.Weights(Weighting(x.data), entries)
    return segments.reduce(ctx, "SUM", y.data, by_row, weights)


@kernel("sparse_matmul_grad", Layout.SPARSE_COO)
@kernel("sparse_matmul_grad", Layout.SPARSE_CSR)
def sparse_matmul_grad(
    ctx: Context, x: Tensor, y: Tensor, out_grad: Tensor, *, with_x_grad: bool
) -> tuple[Array | None, Array | None]:
    (rows, cols), x_grad = _ends(ctx, x), None
    if with_x_grad and ctx.needs("x_grad"):
        x_grad = scatter.weight_gradient(ctx, y.data, Weighting(x.data), out_grad.data, cols, rows)
    return x_grad, _product(ctx, x.data, cols, rows, out_grad.data, x.shape[1]) if ctx.needs("y_grad") else None
