"""Message passing. The edges are grouped by row, so that each result has one writer and one order of summation."""

from typing import Any, NamedTuple

import numpy as np

import phikernels as phi
from phikernels import Arg, Context, Tensor
from phikernels_opencl.programs import C_TYPES, Program

PROGRAM = Program("graph", ("SUM", "MEAN", "MIN", "MAX"))
ON_HOST, INT32 = Arg(place="cpu"), Arg(dtype="int32")


class SortedIndex(NamedTuple):
    """The edges of row `r` are `edges[starts[r]:starts[r + 1]]`, in their own order."""

    starts: Tensor
    edges: Tensor
    # On the host.
    counts: Tensor


def _sorted_index(ctx: Context, index: Tensor, rows: int) -> SortedIndex:
    def build() -> SortedIndex:
        counts = np.bincount(index.data, minlength=rows)
        arrays = np.cumulative_sum(counts, include_initial=True), np.argsort(index.data, kind="stable")
        starts, edges = (phi.tensor(array, dtype="int32", place=ctx.place) for array in arrays)
        return SortedIndex(starts, edges, phi.tensor(counts, dtype="int32"))

    return index.cached((SortedIndex, ctx.place, rows), build, evictable=True)


def _on_device(ctx: Context, index: Tensor) -> Tensor:
    return index.cached((_on_device, ctx.place), lambda: index.astype("int32").to(ctx.place), evictable=True)


@phi.register_kernel(
    "graph_send_recv", backend="opencl", dtypes=C_TYPES, inputs={"src_index": INT32, "dst_index": ON_HOST}
)
def graph_send_recv(
    ctx: Context, x: Tensor, src_index: Tensor, dst_index: Tensor, *, pool_type: str, out_size: int
) -> tuple[Any, Tensor]:
    starts, edges, counts = _sorted_index(ctx, dst_index, out_size)
    out = ctx.empty(ctx.outputs[0].shape, x.dtype)
    PROGRAM.launch(ctx, "send_recv", out_size, x, pool_type, starts, edges, src_index, x, out)
    return out, counts.to(ctx.place)


@phi.register_kernel(
    "graph_send_recv_grad",
    backend="opencl",
    dtypes=C_TYPES,
    inputs={"src_index": ON_HOST, "dst_index": ON_HOST, "dst_count": INT32},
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
    ties: str,
) -> Any:
    if ties == "split":
        starts, edges, _ = _sorted_index(ctx, dst_index, out_grad.shape[0])
        shares = phi.tensor(ctx.empty(out_grad.shape, x.dtype))
        arguments = starts, edges, _on_device(ctx, src_index), x, out, out_grad, shares
        PROGRAM.launch(ctx, "split_ties", out_grad.shape[0], x, pool_type, *arguments)
        out_grad = shares
    starts, edges, _ = _sorted_index(ctx, src_index, x.shape[0])
    x_grad = ctx.empty(x.shape, x.dtype)
    saved = _on_device(ctx, dst_index), dst_count, x, out
    PROGRAM.launch(ctx, "send_recv_grad", x.shape[0], x, pool_type, starts, edges, *saved, out_grad, x_grad)
    return x_grad
