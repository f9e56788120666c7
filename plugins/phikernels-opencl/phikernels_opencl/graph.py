"""Message passing. The edges are grouped by row, so that each result has one writer and one order of summation."""

from typing import Any, NamedTuple

import numpy as np

import phikernels as phi
from phikernels import Arg, Context, Tensor
from phikernels_opencl.programs import C_TYPES, Program

PROGRAM = Program("graph", ("SUM", "MEAN", "MIN", "MAX"))
ON_HOST, INT32 = Arg(place="cpu"), Arg(dtype="int32")


class Groups(NamedTuple):
    """The edges of row `r` are `edges[starts[r]:starts[r + 1]]`, in their own order."""

    starts: Tensor
    edges: Tensor
    # On the host.
    counts: Tensor


def _groups(ctx: Context, index: Tensor, rows: int) -> Groups:
    def build() -> Groups:
        counts = np.bincount(index.data, minlength=rows)
        arrays = np.cumulative_sum(counts, include_initial=True), np.argsort(index.data, kind="stable")
        starts, edges = (phi.tensor(array, dtype="int32", place=ctx.place) for array in arrays)
        return Groups(starts, edges, phi.tensor(counts, dtype="int32"))

    return index.cached((Groups, ctx.place, rows), build)


@phi.register_kernel(
    "graph_send_recv", backend="opencl", dtypes=C_TYPES, inputs={"src_index": INT32, "dst_index": ON_HOST}
)
def graph_send_recv(
    ctx: Context, x: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Any, Tensor]:
    starts, edges, counts = _groups(ctx, dst_index, out_size)
    out = ctx.empty((out_size, *x.shape[1:]), x.dtype)
    PROGRAM.launch(ctx, "send_recv", out_size, x, pool_type, starts, edges, src_index, x, out)
    return out, counts.to(ctx.place)


@phi.register_kernel(
    "graph_send_recv_grad",
    backend="opencl",
    dtypes=C_TYPES,
    inputs={"src_index": ON_HOST, "dst_index": INT32, "dst_count": INT32},
)
def graph_send_recv_grad(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    out: Tensor | None,
    src_index: Tensor,
    dst_index: Tensor,
    dst_count: Tensor | None,
    *,
    pool_type: str,
) -> Any:
    starts, edges, _ = _groups(ctx, src_index, x.shape[0])
    x_grad = ctx.empty(x.shape, x.dtype)
    arguments = starts, edges, dst_index, dst_count, x, out, out_grad, x_grad
    PROGRAM.launch(ctx, "send_recv_grad", x.shape[0], x, pool_type, *arguments)
    return x_grad
