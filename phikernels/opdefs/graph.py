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
from phikernels.opdefs.ties import IMPLIED_TIES, normalize_ties
from phikernels.registration import define_op

POOL_TYPES = ("SUM", "MEAN", "MIN", "MAX")
MESSAGE_OPS = ("MUL", "ADD")
# A kernel that does not name `weight_axis` would take a weight for the last axes as one for the first.
IMPLIED_WEIGHTS = IMPLIED_TIES | {"message_op": "MUL", "weight_axis": 1}


def _normalize_grad(values: Meta, *others: Meta | None, pool_type: Any, ties: Any) -> dict[str, Any]:
    pool_type = attributes.choice("pool_type", pool_type, POOL_TYPES)
    return {"pool_type": pool_type} | normalize_ties(ties, values, can_tie=pool_type in ("MIN", "MAX"))


def _normalize(x: Meta, *others: Meta, out_size: Any, **attrs: Any) -> dict[str, Any]:
    require_rows("x", x)
    rows = x.shape[0] if out_size is None else attributes.integer("out_size", out_size, 0, MAX_ROWS)
    return _normalize_grad(x, **attrs) | {"out_size": rows}


def _normalize_weight(x: Meta, weight: Meta, message_op: Any, weight_axis: Any) -> dict[str, Any]:
    require_dense("weight", weight)
    axis = _first_weighted_axis(x, weight)
    if weight_axis is not None and attributes.integer("weight_axis", weight_axis) != axis:
        raise InvalidArgumentError(f"weight_axis must be {axis} or None for x, {x}, and weight, {weight}")
    return {"message_op": attributes.choice("message_op", message_op, MESSAGE_OPS), "weight_axis": axis}


def _normalize_weighted(
    x: Meta, weight: Meta, *others: Meta, message_op: Any, weight_axis: Any, **attrs: Any
) -> dict[str, Any]:
    return _normalize(x, **attrs) | _normalize_weight(x, weight, message_op, weight_axis)


def _normalize_weighted_grad(
    out_grad: Meta, x: Meta, weight: Meta, *others: Meta | None, message_op: Any, weight_axis: Any, **attrs: Any
) -> dict[str, Any]:
    return _normalize_grad(out_grad, **attrs) | _normalize_weight(x, weight, message_op, weight_axis)


def _first_weighted_axis(x: Meta, weight: Meta) -> int:
    heads = list(weight.shape[1:])
    while heads and heads[-1] == 1:
        heads.pop()
    if tuple(heads) == x.shape[1 : len(heads) + 1]:
        return 1
    axis = next(axis for axis, extent in enumerate(heads, 1) if extent != 1)
    if weight.shape[axis:] == x.shape[axis:]:
        return axis
    raise InvalidArgumentError(
        f"weight must have shape [edges], then the first axes of a row of x, or 1 for those and then all the rest; "
        f"got {weight} for x, {x}"
    )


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
    require_same_dtype("weight", weight, "x", x)
    if weight.shape[:1] != (edges,):
        raise InvalidArgumentError(f"weight must have shape [{edges}, ...], with one row for each edge; got {weight}")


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


def _ranges(x: Meta, *others: Meta, out_size: int, **attrs: Any) -> dict[str, range]:
    return {"src_index": range(x.shape[0]), "dst_index": range(out_size)}


def _grad_ranges(out_grad: Meta, x: Meta, *others: Meta | None, **attrs: Any) -> dict[str, range]:
    return _ranges(x, out_size=out_grad.shape[0]) | narrowed("dst_count", others[-1])


def _unread(*, pool_type: str, **attrs: Any) -> tuple[str, ...]:
    return {"SUM": ("x", "out", "dst_count"), "MEAN": ("x", "out")}.get(pool_type, ("dst_count",))


def _unread_weighted(*, pool_type: str, message_op: str, **attrs: Any) -> dict[str, tuple[str, ...]]:
    unread: dict[str, tuple[str, ...]] = dict.fromkeys(_unread(pool_type=pool_type), ())
    if "x" not in unread:
        return unread
    return unread | ({"x": ("weight_grad",), "weight": ("x_grad",)} if message_op == "MUL" else {"weight": ()})


@define_op(
    "graph_send_recv",
    outputs=("out", "dst_count"),
    grad="graph_send_recv_grad",
    normalize=_normalize,
    bounds=_ranges,
    implied=IMPLIED_TIES,
    grad_only=("ties",),
    samples="phikernels.testing.samples.graph:graph_send_recv",
    workloads="phikernels.testing.samples.graph:graph_send_recv_workloads",
    known_as=("send_u_recv",),
    columnwise=("x", "out"),
)
def graph_send_recv(
    x: Meta,
    src_index: Meta,
    dst_index: Meta,
    *,
    pool_type: str = "SUM",
    out_size: int | None = None,
    ties: str = "split",
) -> tuple[Meta, Meta]:
    """Reduce the row `x[src_index[e]]` of each edge `e` into `out[dst_index[e]]`, by SUM, MEAN, MIN or MAX.

    `out` has `out_size` rows, or as many as `x`; a row that receives nothing is 0. `dst_count` is the int32 number
    of edges into each row. MIN and MAX propagate NaN, and an integer MEAN truncates toward zero.
    Freeze both index tensors, and the edges are sorted only once.

    The edges that tie for a MIN or MAX share its gradient equally. With `ties="all"` each gets the whole gradient, as
    in PHI. Integers always follow that rule.
    """
    _check_edges(x, src_index, dst_index)
    return Meta((out_size, *x.shape[1:]), x.dtype), Meta((out_size,), "int32")


@define_op(
    "graph_send_recv_grad",
    outputs=("x_grad",),
    grad="graph_send_recv_grad_grad",
    normalize=_normalize_grad,
    bounds=_grad_ranges,
    implied=IMPLIED_TIES,
    shape_only=_unread,
    columnwise=("out_grad", "x", "out", "x_grad"),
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
    ties: str = "split",
) -> Meta:
    """Add the gradient of each edge's destination to its source: whole, or for MEAN divided by `max(dst_count, 1)`.

    For MIN and MAX only the edges that equal `out` take part, and unless `ties` is "all" it is divided by their number.
    `out` may be None for SUM and MEAN, and `dst_count` for all but MEAN.
    """
    _check_saved(out_grad, x, out, dst_count, pool_type)
    _check_edges(x, src_index, dst_index)
    return x


@define_op(
    "graph_send_recv_grad_grad",
    outputs=("out_grad_grad",),
    normalize=_normalize_grad,
    bounds=lambda *metas, **attrs: _grad_ranges(*metas[:-1]),
    implied=IMPLIED_TIES,
    shape_only=lambda **attrs: ("out_grad", *_unread(**attrs)),
    columnwise=("out_grad", "x", "out", "x_grad_grad", "out_grad_grad"),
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
    ties: str = "split",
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
    normalize=_normalize_weighted,
    bounds=_ranges,
    implied=IMPLIED_WEIGHTS,
    grad_only=("ties",),
    samples="phikernels.testing.samples.graph:graph_send_ue_recv",
    workloads="phikernels.testing.samples.graph:graph_send_ue_recv_workloads",
    known_as=("send_ue_recv",),
)
def graph_send_ue_recv(
    x: Meta,
    weight: Meta,
    src_index: Meta,
    dst_index: Meta,
    *,
    pool_type: str = "SUM",
    out_size: int | None = None,
    ties: str = "split",
    message_op: str = "MUL",
    weight_axis: int | None = None,
) -> tuple[Meta, Meta]:
    """Reduce the messages `x[src_index[e]] * weight[e]` as `graph_send_recv` does. With `message_op="ADD"`, add.

    For an `x` of `[nodes, H, C]`, `weight` is `[edges]`, `[edges, H]`, `[edges, H, C]` or `[edges, 1, C]`. That is, it
    has the first axes of a row, with or without trailing axes of 1, or it has the last ones after axes of 1.
    `weight_axis` tells a kernel the first axis that the weights have. Leave it as None, since the shapes decide it.
    """
    _check_edges(x, src_index, dst_index)
    _check_weight(x, weight, src_index.shape[0])
    return Meta((out_size, *x.shape[1:]), x.dtype), Meta((out_size,), "int32")


@define_op(
    "graph_send_ue_recv_grad",
    outputs=("x_grad", "weight_grad"),
    grad="graph_send_ue_recv_grad_grad",
    normalize=_normalize_weighted_grad,
    bounds=_grad_ranges,
    implied=IMPLIED_WEIGHTS,
    shape_only=_unread_weighted,
)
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
    ties: str = "split",
    message_op: str = "MUL",
    weight_axis: int | None = None,
) -> tuple[Meta, Meta]:
    """Compute the gradients of `x` and `weight`, by the rules of `graph_send_recv_grad`.

    For MIN and MAX a message wins where it equals `out` once it is rounded to the dtype.
    """
    _check_saved(out_grad, x, out, dst_count, pool_type)
    _check_edges(x, src_index, dst_index)
    _check_weight(x, weight, src_index.shape[0])
    return x, weight


@define_op(
    "graph_send_ue_recv_grad_grad",
    outputs=("out_grad_grad", "x_grad", "weight_grad"),
    normalize=_normalize_weighted_grad,
    bounds=lambda *metas, **attrs: _grad_ranges(*metas[:-2]),
)
def graph_send_ue_recv_grad_grad(
    out_grad: Meta,
    x: Meta,
    weight: Meta,
    out: Meta | None,
    src_index: Meta,
    dst_index: Meta,
    dst_count: Meta | None,
    x_grad_grad: Meta | None,
    weight_grad_grad: Meta | None,
    *,
    pool_type: str,
    ties: str = "split",
    message_op: str = "MUL",
    weight_axis: int | None = None,
) -> tuple[Meta, Meta, Meta]:
    """Compute the gradients of the first three inputs of `graph_send_ue_recv_grad`. A gradient of None is zeros."""
    _check_saved(out_grad, x, out, dst_count, pool_type)
    _check_edges(x, src_index, dst_index)
    _check_weight(x, weight, src_index.shape[0])
    for name, given, like in (("x_grad_grad", x_grad_grad, x), ("weight_grad_grad", weight_grad_grad, weight)):
        if given is not None:
            require_values(name, given, like.shape, x)
    return out_grad, x, weight
