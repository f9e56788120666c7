"""Second derivatives of message passing, from its forward and gradient ops."""

from typing import Any

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor, dispatch
from phikernels_reference.common import FLOATS


def _each_edge(ctx: Context, index: Tensor) -> Tensor:
    return phi.tensor(np.arange(index.shape[0], dtype=np.int32), place=ctx.place).freeze()


@phi.register_kernel("phi.graph_send_recv_grad_grad", backend="composite", dtypes=FLOATS)
def graph_send_recv_grad_grad(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    out: Tensor | None,
    src_index: Tensor,
    dst_index: Tensor,
    dst_count: Tensor | None,
    x_grad_grad: Tensor,
    *,
    pool_type: str,
    ties: str,
) -> Any:
    size = out_grad.shape[0]
    if pool_type in ("SUM", "MEAN"):
        return dispatch("graph_send_recv", x_grad_grad, src_index, dst_index, pool_type=pool_type, out_size=size)[0]

    def back(grad: Any, values: Any, result: Any, sources: Tensor, targets: Tensor, ties: str) -> Any:
        return dispatch(
            "graph_send_recv_grad", grad, values, result, sources, targets, None, pool_type=pool_type, ties=ties
        )

    # An edge counts where its two ends are equal, which is the same test along the reversed edges.
    if ties == "all":
        return back(x_grad_grad, out, x, dst_index, src_index, "all")
    # No op divides, so each edge gets a row of its own, and its share of a gradient of ones becomes its weight.
    edges, each_edge = src_index.shape[0], _each_edge(ctx, src_index)
    sent, best = (
        dispatch("graph_send_recv", *end, each_edge, out_size=edges)[0] for end in ((x, src_index), (out, dst_index))
    )
    ones = dispatch("phi.full", shape=out_grad.shape, value=1, dtype=x.dtype, place=ctx.place)
    shares, terms = (
        back(ones, sent, out, each_edge, dst_index, "split"),
        back(x_grad_grad, best, x, each_edge, src_index, "all"),
    )
    return dispatch("graph_send_ue_recv", terms, shares, each_edge, dst_index, out_size=size)[0]


@phi.register_kernel("phi.graph_send_ue_recv_grad_grad", backend="composite", dtypes=FLOATS)
def graph_send_ue_recv_grad_grad(
    ctx: Context,
    out_grad: Tensor,
    x: Tensor,
    weight: Tensor,
    out: Tensor | None,
    src_index: Tensor,
    dst_index: Tensor,
    dst_count: Tensor | None,
    x_grad_grad: Tensor | None,
    weight_grad_grad: Tensor | None,
    *,
    pool_type: str,
    ties: str,
    message_op: str,
    weight_axis: int,
) -> tuple[Any, Any, Any]:
    x_change = ctx.zeros(x.shape, x.dtype) if x_grad_grad is None else x_grad_grad
    weight_change = ctx.zeros(weight.shape, x.dtype) if weight_grad_grad is None else weight_grad_grad

    def send(values: Any, weights: Any, ends: Tensor, count: int, pool_type: str = "SUM") -> Any:
        attrs = {"pool_type": pool_type, "out_size": count, "message_op": message_op}
        return dispatch("graph_send_ue_recv", values, weights, src_index, ends, **attrs)[0]

    def of_sum(grad: Tensor, ends: Tensor, counts: Tensor | None, pool_type: str) -> tuple[Any, Any, Any]:
        rest = ends, grad.shape[0], pool_type
        if message_op == "ADD":
            zeros = [ctx.zeros(each.shape, x.dtype) for each in (x, weight)]
            return send(x_change, weight_change, *rest), zeros[0], zeros[1]
        # A product's `x_grad` depends on `weight` alone, and its `weight_grad` on `x` alone.
        arguments = grad, x_change, weight_change, None, src_index, ends, counts
        x_grad, weight_grad = dispatch("graph_send_ue_recv_grad", *arguments, pool_type=pool_type)
        return dispatch("add", send(x_change, weight, *rest), send(x, weight_change, *rest)), x_grad, weight_grad

    if pool_type in ("SUM", "MEAN"):
        return of_sum(out_grad, dst_index, dst_count, pool_type)
    # A MIN or MAX is a sum that gives each message a row of its own, and then a MIN or MAX of those rows.
    edges, rule = src_index.shape[0], {"pool_type": pool_type, "ties": ties}
    each_edge = _each_edge(ctx, src_index)
    choice = out_grad, send(x, weight, each_edge, edges), out, each_edge, dst_index, None
    change, x_grad, weight_grad = of_sum(dispatch("graph_send_recv_grad", *choice, **rule), each_edge, None, "SUM")
    return dispatch("phi.graph_send_recv_grad_grad", *choice, change, **rule), x_grad, weight_grad
