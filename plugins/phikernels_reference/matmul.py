"""The product of a sparse matrix and a dense one."""

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_reference.common import Array, kernel, reduce_rows, rows_of, wide


def _sites(x: Tensor) -> tuple[Array, Array]:
    if x.layout is Layout.SPARSE_COO:
        return x.indices.data[0], x.indices.data[1]
    return np.repeat(np.arange(x.shape[0]), np.diff(x.crows.data)), x.cols.data


def _product(values: Array, rows: Array, cols: Array, dense: Tensor, count: int) -> Array:
    terms = values[:, None] * rows_of(wide(dense, cols))
    return reduce_rows(np.add, terms, rows, count).astype(dense.dtype).reshape(count, *dense.shape[1:])


@kernel("sparse_matmul", Layout.SPARSE_COO, Layout.SPARSE_CSR)
def sparse_matmul(ctx: Context, x: Tensor, y: Tensor) -> Array:
    rows, cols = _sites(x)
    return _product(wide(x), rows, cols, y, x.shape[0])


@kernel("sparse_matmul_grad", Layout.SPARSE_COO, Layout.SPARSE_CSR)
def sparse_matmul_grad(
    ctx: Context, x: Tensor, y: Tensor, out_grad: Tensor, *, with_x_grad: bool
) -> tuple[Array | None, Array]:
    (rows, cols), x_grad = _sites(x), None
    if with_x_grad and ctx.needs("x_grad"):
        x_grad = (rows_of(wide(out_grad, rows)) * rows_of(wide(y, cols))).sum(axis=1).astype(x.dtype)
    return x_grad, _product(wide(x), cols, rows, out_grad, x.shape[1])
