"""A sparse matrix times a dense one, as message passing: each entry is a weighted edge from its column to its row."""

from phikernels import Context, Layout, Tensor
from phikernels_cuda.primitives.common import kept, kernel
from phikernels_cuda.primitives.grouping import group, measured, owners_of, rows_named_by
from phikernels_cuda.primitives.messages import Messages, Upstream, receive, send_back
from phikernels_cuda.primitives.segments import Segments
from phikernels_cuda.runtime import Array


def _structure(x: Tensor) -> tuple[Tensor, object]:
    """Return the frozen index that caches what is derived from `x`, and what else that depends on."""
    return (x.indices, x.shape) if x.layout is Layout.SPARSE_COO else (x.cols, (x.shape, x.crows))


def _ends(x: Tensor) -> tuple[Array, Array]:
    """Return the int32 row and column of each entry."""
    index, key = _structure(x)
    if x.layout is Layout.SPARSE_COO:
        sites = rows_named_by(index)
        return sites[0], sites[1]
    rows = kept(index, ("matrix", key), lambda: owners_of(Segments(x.crows.data, index.shape[0], x.shape[1])))
    return rows, rows_named_by(index)


def _product(ctx: Context, x: Tensor, dense: Array, axis: int) -> Array:
    """Multiply by `x` if `axis` is 0, and by its transpose if it is 1."""
    count, longest = x.shape[axis], min(x.data.size, x.shape[1 - axis])
    # A product with no columns needs no sorted index, which takes memory for each of its rows.
    if not dense.size:
        return ctx.zeros((count, *dense.shape[1:]), dense.dtype)
    ends, (index, key) = _ends(x), _structure(x)
    groups = kept(index, ("matrix", key), lambda: measured(group(ends[axis], count, longest), index), part=axis)
    return receive(ctx, Messages.of(dense, x.data), groups, ends[1 - axis], "SUM")


@kernel("sparse_matmul", Layout.SPARSE_COO)
@kernel("sparse_matmul", Layout.SPARSE_CSR)
def sparse_matmul(ctx: Context, x: Tensor, y: Tensor) -> Array:
    return _product(ctx, x, y.data, 0)


@kernel("sparse_matmul_grad", Layout.SPARSE_COO)
@kernel("sparse_matmul_grad", Layout.SPARSE_CSR)
def sparse_matmul_grad(
    ctx: Context, x: Tensor, y: Tensor, out_grad: Tensor, *, with_x_grad: bool
) -> tuple[Array | None, Array | None]:
    y_grad = _product(ctx, x, out_grad.data, 1) if ctx.needs("y_grad") else None
    if not (with_x_grad and ctx.needs("x_grad")):
        return None, y_grad
    rows, cols = _ends(x)
    return send_back(ctx, Messages.of(y.data, x.data), Upstream(out_grad.data, rows), None, cols)[1], y_grad
