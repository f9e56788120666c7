"""Message passing along the edges of a graph."""

from typing import Any

from phikernels.core import attributes
from phikernels.core.limits import MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.checks import (
    narrowed,
    require_dense,
    require_index,
    require_rows,
    require_same_dtype,
    require_values,
)
from phikernels.registration import define_op

POOL_TYPES = ("SUM", "MEAN", "MIN", "MAX")


def _normalize_grad(*metas: Meta | None, pool_type: Any) -> dict[str, Any]:
    return {"pool_type": attributes.choice("pool_type", pool_type, POOL_TYPES)}


def _normalize(x: Meta, *others: Meta, pool_type: Any, out_size: Any) -> dict[str, Any]:
    require_rows("x", x)
    rows = x.shape[0] if out_size is None else attributes.integer("out_size", out_size, 0, MAX_ROWS)
    return _normalize_grad(pool_type=pool_type) | {"out_size": rows}


def _check_edges(x: Meta, src_index: Meta, dst_index: Meta) -> None:
    require_index("src_index", src_index, (None,))
    require_index("dst_index", dst_index, (None,))
    if src_index.shape != dst_index.shape:
        raise InvalidArgumentError(
            f"src_index and dst_index must be equally long, got {src_index.shape[0]} and {dst_index.shape[0]}"
        )
    require_within("the number of rows in x", x.shape[0], MAX_ROWS)
    require_within("the length of src_index", src_index.shape[0], MAX_ROWS)


def _check_weight(x: Meta, weight: Meta, edges: int) -> None:
    require_dense("weight", weight)
    require_same_dtype("weight", weight, "x", x)
    heads = list(weight.shape[1:])
    while heads and heads[-1] == 1:
        heads.pop()
    if weight.shape[:1] != (edges,) or tuple(heads) != x.shape[1 : len(heads) + 1]:
        per_head = f" or [{edges}, {x.shape[1]}]" if x.ndim > 1 else ""
        raise InvalidArgumentError(f"weight must have shape [{edges}]{per_head} to go with x, {x}; got {weight}")


def _require_a_row_each(out_grad: Meta, name: str, saved: Meta) -> None:
    if out_grad.shape[0] != saved.shape[0]:
        raise InvalidArgumentError(f"out_grad must have one row for each row of {name}, {saved}; got {out_grad}")


def _check_saved(out_grad: Meta, x: Meta, out: Meta | None, dst_count: Meta | None, pool_type: str) -> None:
    require_dense("x", x)
    require_rows("x", x)
    require_values("out_grad", out_grad, (None, *x.shape[1:]), x)
    require_within("the number of rows in out_grad", out_grad.shape[0], MAX_ROWS)
    if out is not None:
        require_values("out", out, (None, *x.shape[1:]), x)
        _require_a_row_each(out_grad, "out", out)
    elif pool_type in ("MIN", "MAX"):
        raise InvalidArgumentError(f"{pool_type} needs out, the result of the forward op")
    if dst_count is not None:
        require_index("dst_count", dst_count, (None,))
        _require_a_row_each(out_grad, "dst_count", dst_count)
    elif pool_type == "MEAN":
        raise InvalidArgumentError("MEAN needs dst_count, from the forward op")


def _ranges(x: Meta, *others: Meta, out_size: int, pool_type: str) -> dict[str, range]:
    return {"src_index": range(x.shape[0]), "dst_index": range(out_size)}


def _grad_ranges(out_grad: Meta, x: Meta, *others: Meta | None, pool_type: str) -> dict[str, range]:
    return _ranges(x, out_size=out_grad.shape[0], pool_type=pool_type) | narrowed("dst_count", others[-1])


def _unread(*, pool_type: str) -> tuple[str, ...]:
    return ("x",) if pool_type in ("SUM", "MEAN") else ()


@define_op(
    "graph_send_recv",
    outputs=("out", "dst_count"),
    grad="graph_send_recv_grad",
    normalize=_normalize,
    bounds=_ranges,
    samples="phikernels.testing.samples.graph:graph_send_recv",
)
def graph_send_recv(
    x: Meta, src_index: Meta, dst_index: Meta, *, pool_type: str = "SUM", out_size: int | None = None
) -> tuple[Meta, Meta]:
    """For each edge `e`, reduce the row `x[src_index[e]]` into `out[dst_index[e]]` by SUM, MEAN, MIN or MAX.

    `out` has `out_size` rows, or as many as `x`; a row that receives nothing is 0. `dst_count` is the int32 number
    of edges into each row. MIN and MAX propagate NaN, and an integer MEAN truncates toward zero.
    Freeze both index tensors, and the edges are sorted only once.

    Warning: as in PHI, every edge that ties for a MIN or MAX gets the whole gradient, so with many ties the gradient is
    many times too large. `segment_reduce` gives it to one winner, as torch_scatter does.
    """
    _check_edges(x, src_index, dst_index)
    return Meta((out_size, *x.shape[1:]), x.dtype), Meta((out_size,), "int32")


@define_op(
    "graph_send_recv_grad",
    outputs=("x_grad",),
    grad="graph_send_recv_grad_grad",
    normalize=_normalize_grad,
    bounds=_grad_ranges,
    shape_only=_unread,
)
def graph_send_recv_grad(
    out_grad: Meta,
    x: Meta,
    out: Meta | None,
    src_index: Meta,
    dst_index: Meta,
    dst_count: Meta | None,
    *,
    pool_type: str,
) -> Meta:
    """Each edge adds its destination's gradient to its source: whole, or for MEAN divided by `max(dst_count, 1)`.

    For MIN and MAX only edges that equal `out` do, and every tied edge gets the whole gradient.
    `out` may be None for SUM and MEAN, and `dst_count` for all but MEAN.
    """
    _check_saved(out_grad, x, out, dst_count, pool_type)
    _check_edges(x, src_index, dst_index)
    return x


@define_op(
    "graph_send_recv_grad_grad",
    outputs=("out_grad_grad",),
    normalize=_normalize_grad,
    bounds=lambda *metas, pool_type: _grad_ranges(*metas[:-1], pool_type=pool_type),
    shape_only=lambda pool_type: ("out_grad", *_unread(pool_type=pool_type)),
)
def graph_send_recv_grad_grad(
    out_grad: Meta,
    x: Meta,
    out: Meta | None,
    src_index: Meta,
    dst_index: Meta,
    dst_count: Meta | None,
    x_grad_grad: Meta,
    *,
    pool_type: str,
) -> Meta:
    """Send `x_grad_grad` along the edges that `graph_send_recv_grad` used, for second derivatives.

    A MEAN counts the edges itself.
    """
    _check_saved(out_grad, x, out, dst_count, pool_type)
    _check_edges(x, src_index, dst_index)
    require_values("x_grad_grad", x_grad_grad, x.shape, x)
    return out_grad


@define_op(
    "graph_send_ue_recv",
    outputs=("out", "dst_count"),
    grad="graph_send_ue_recv_grad",
    normalize=_normalize,
    bounds=_ranges,
    samples="phikernels.testing.samples.graph:graph_send_ue_recv",
)
def graph_send_ue_recv(
    x: Meta, weight: Meta, src_index: Meta, dst_index: Meta, *, pool_type: str = "SUM", out_size: int | None = None
) -> tuple[Meta, Meta]:
    """`graph_send_recv` of the messages `x[src_index[e]] * weight[e]`.

    `weight` is `[edges]`, or `[edges, heads]` for an `x` of `[nodes, heads, ...]`. Trailing axes of 1 are ignored.
    """
    _check_edges(x, src_index, dst_index)
    _check_weight(x, weight, src_index.shape[0])
    return Meta((out_size, *x.shape[1:]), x.dtype), Meta((out_size,), "int32")


@define_op("graph_send_ue_recv_grad", outputs=("x_grad", "weight_grad"), normalize=_normalize_grad, bounds=_grad_ranges)
def graph_send_ue_recv_grad(
    out_grad: Meta,
    x: Meta,
    weight: Meta,
    out: Meta | None,
    src_index: Meta,
    dst_index: Meta,
    dst_count: Meta | None,
    *,
    pool_type: str,
) -> tuple[Meta, Meta]:
    """The gradients of `x` and `weight`, by the rules of `graph_send_recv_grad`.

    For MIN and MAX a message wins where it equals `out` once it is rounded to the dtype.
    """
    _check_saved(out_grad, x, out, dst_count, pool_type)
    _check_edges(x, src_index, dst_index)
    _check_weight(x, weight, src_index.shape[0])
    return x, weight
