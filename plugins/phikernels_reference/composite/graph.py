"""Second derivatives of message passing, from its forward and gradient ops."""

from typing import Any

import numpy as np

import phikernels as phi
from phikernels import Context, Tensor, dispatch
from phikernels_reference.common import FLOATS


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
) -> Any:
    """Serve a device that has only the first gradient. It takes no `ties`, as no op can divide by their number."""
    if pool_type in ("SUM", "MEAN"):
        size = out_grad.shape[0]
        return dispatch("graph_send_recv", x_grad_grad, src_index, dst_index, pool_type=pool_type, out_size=size)[0]
    # An edge counts where its two ends are equal, which is the same test along the reversed edges.
    return dispatch(
        "graph_send_recv_grad", x_grad_grad, out, x, dst_index, src_index, None, pool_type=pool_type, ties="all"
    )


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
    each_edge = phi.tensor(np.arange(edges, dtype=np.int32), place=ctx.place).freeze()
    choice = out_grad, send(x, weight, each_edge, edges), out, each_edge, dst_index, None
    change, x_grad, weight_grad = of_sum(dispatch("graph_send_recv_grad", *choice, **rule), each_edge, None, "SUM")
    return dispatch("phi.graph_send_recv_grad_grad", *choice, change, **rule), x_grad, weight_grad
