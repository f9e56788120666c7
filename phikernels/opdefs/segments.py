"""Reductions over the rows that share an id. They serve the scatter functions of `phikernels.torch`."""

from typing import Any

from phikernels.core import attributes
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.checks import narrowed, require_dense, require_index, require_rows, require_values
from phikernels.opdefs.graph import POOL_TYPES
from phikernels.opdefs.ids import check_ids, id_range, normalize_count
from phikernels.registration import define_op

EXTREMES = ("MIN", "MAX")


def _normalize_grad(*metas: Meta | None, num_segments: Any, pool_type: Any) -> dict[str, Any]:
    pool_type = attributes.choice("pool_type", pool_type, POOL_TYPES)
    return normalize_count(num_segments=num_segments) | {"pool_type": pool_type}


def _normalize(*metas: Meta, skip_masked: Any, **others: Any) -> dict[str, Any]:
    return _normalize_grad(**others) | {"skip_masked": attributes.flag("skip_masked", skip_masked)}


def _saved_ranges(
    out_grad: Meta, segment_ids: Meta, counts: Meta | None, winners: Meta | None, *, num_segments: int, pool_type: str
) -> dict[str, range]:
    return id_range(num_segments=num_segments) | narrowed("counts", counts) | narrowed("winners", winners)


def _reduced(name: str, x: Meta, segment_ids: Meta, num_segments: int, *, takes_ragged: bool = False) -> Meta:
    require_dense(name, x)
    is_ragged = takes_ragged and segment_ids.layout is Layout.RAGGED
    check_ids(name, x, _ids_for(segment_ids, num_segments) if is_ragged else segment_ids)
    return Meta((num_segments, *x.shape[1:]), x.dtype)


def _ids_for(ragged: Meta, num_segments: int) -> Meta:
    """Check a ragged tensor whose sequences are the segments, and describe the ids that it stands for."""
    if ragged.shape[1:] != (0,) or ragged.sequences != (num_segments,):
        raise InvalidArgumentError(
            f"a ragged segment_ids must have no columns, and one level of {num_segments} sequences; got {ragged}"
        )
    return Meta(ragged.shape[:1], "int64")


def _check_saved(reduced: Meta, counts: Meta | None, winners: Meta | None, pool_type: str) -> None:
    if counts is not None:
        require_index("counts", counts, reduced.shape[:1])
    elif pool_type == "MEAN":
        raise InvalidArgumentError("MEAN needs counts, from segment_reduce")
    if winners is not None:
        require_index("winners", winners, reduced.shape)
    elif pool_type in EXTREMES:
        raise InvalidArgumentError(f"{pool_type} needs winners, from segment_reduce")


def _spread(
    out_grad: Meta, segment_ids: Meta, counts: Meta | None, winners: Meta | None, num_segments: int, pool_type: str
) -> Meta:
    require_rows("segment_ids", segment_ids)
    rows = Meta((segment_ids.shape[0], *out_grad.shape[1:]), out_grad.dtype)
    reduced = _reduced("the result", rows, segment_ids, num_segments, takes_ragged=True)
    require_values("out_grad", out_grad, reduced.shape, reduced)
    _check_saved(reduced, counts, winners, pool_type)
    return rows


@define_op(
    "segment_reduce",
    outputs=("out", "counts", "winners"),
    grad="segment_reduce_grad",
    normalize=_normalize,
    bounds=id_range,
    samples="phikernels.testing.samples.segments:segment_reduce",
    workloads="phikernels.testing.samples.segments:segment_reduce_workloads",
    known_as=("segment_pool",),
    columnwise=("x", "out", "winners"),
)
def segment_reduce(
    x: Meta, segment_ids: Meta, *, num_segments: int, pool_type: str = "SUM", skip_masked: bool = False
) -> tuple[Meta, Meta | None, Meta | None]:
    """Reduce each row `x[i]` into `out[segment_ids[i]]`, by SUM, MEAN, MIN or MAX. The ids may come in any order.

    An empty segment is 0, and an integer MEAN truncates toward zero. For MEAN, `counts` is the int32 number of rows in
    each segment. For MIN and MAX, `winners` is the int32 row of `x` that holds each result: the first NaN, else the
    first among ties, and `len(x)` for an empty segment. Otherwise they are None. Only the winner gets the gradient.

    Freeze the ids, and they are sorted only once. If the rows come segment by segment, nothing needs sorting: pass
    `phikernels.ragged(empty, offsets=offsets)` as the ids, where `empty` has the shape `[len(x), 0]`.

    With `skip_masked`, as in torch_scatter, a MAX passes over NaN and -inf, and a MIN over NaN and +inf. A column of a
    segment that holds nothing else counts as empty.
    """
    out = _reduced("x", x, segment_ids, num_segments, takes_ragged=True)
    counts = Meta((num_segments,), "int32") if pool_type == "MEAN" else None
    return out, counts, Meta(out.shape, "int32") if pool_type in EXTREMES else None


@define_op(
    "segment_reduce_grad",
    outputs=("x_grad",),
    grad="segment_reduce_double_grad",
    normalize=_normalize_grad,
    bounds=_saved_ranges,
    columnwise=("out_grad", "winners", "x_grad"),
)
def segment_reduce_grad(
    out_grad: Meta,
    segment_ids: Meta,
    counts: Meta | None = None,
    winners: Meta | None = None,
    *,
    num_segments: int,
    pool_type: str,
) -> Meta:
    """Give row `i` the row `out_grad[segment_ids[i]]`. For SUM this is a plain gather.

    For MEAN it is divided by `max(counts, 1)`, and for MIN and MAX it is 0 wherever `winners` names another row.
    """
    return _spread(out_grad, segment_ids, counts, winners, num_segments, pool_type)


@define_op(
    "segment_reduce_double_grad",
    outputs=("out_grad_grad",),
    grad="segment_reduce_triple_grad",
    normalize=_normalize_grad,
    bounds=_saved_ranges,
    columnwise=("out_grad", "winners", "out_grad_grad"),
)
def segment_reduce_double_grad(
    out_grad: Meta,
    segment_ids: Meta,
    counts: Meta | None = None,
    winners: Meta | None = None,
    *,
    num_segments: int,
    pool_type: str,
) -> Meta:
    """Sum the rows of each segment, take their MEAN, or for MIN and MAX take the elements that `winners` names.

    A winner that is no row of its own segment gives 0. A MEAN counts the rows itself, and only passes `counts` on to
    its own gradient.
    """
    reduced = _reduced("out_grad", out_grad, segment_ids, num_segments, takes_ragged=True)
    _check_saved(reduced, counts, winners, pool_type)
    return reduced


@define_op(
    "segment_reduce_triple_grad",
    outputs=("out_grad_grad",),
    grad="segment_reduce_double_grad",
    normalize=_normalize_grad,
    bounds=_saved_ranges,
    columnwise=("out_grad", "winners", "out_grad_grad"),
)
def segment_reduce_triple_grad(
    out_grad: Meta,
    segment_ids: Meta,
    counts: Meta | None = None,
    winners: Meta | None = None,
    *,
    num_segments: int,
    pool_type: str,
) -> Meta:
    """Compute what `segment_reduce_grad` does.

    This op and `segment_reduce_double_grad` are each other's gradient, so there is a derivative of every order.
    """
    return _spread(out_grad, segment_ids, counts, winners, num_segments, pool_type)


@define_op(
    "segment_prod",
    grad="segment_prod_grad",
    normalize=normalize_count,
    bounds=id_range,
    samples="phikernels.testing.samples.segments:segment_prod",
    workloads="phikernels.testing.samples.segments:segment_prod_workloads",
    columnwise=("x", "out"),
)
def segment_prod(x: Meta, segment_ids: Meta, *, num_segments: int) -> Meta:
    """Multiply the rows of `x` that share an id. The ids may come in any order, and an empty segment is 1."""
    return _reduced("x", x, segment_ids, num_segments)


@define_op(
    "segment_prod_grad",
    outputs=("x_grad",),
    grad="segment_prod_double_grad",
    normalize=normalize_count,
    bounds=id_range,
    columnwise=("x", "out_grad", "x_grad"),
)
def segment_prod_grad(x: Meta, segment_ids: Meta, out_grad: Meta, *, num_segments: int) -> Meta:
    """Multiply each segment's gradient by the product of its other rows. It does not divide, so `x` may hold zeros."""
    require_values("out_grad", out_grad, _reduced("x", x, segment_ids, num_segments).shape, x)
    return x


@define_op(
    "segment_prod_double_grad",
    outputs=("x_grad", "out_grad_grad"),
    normalize=normalize_count,
    bounds=id_range,
    columnwise=("x", "out_grad", "x_grad_grad", "x_grad", "out_grad_grad"),
)
def segment_prod_double_grad(
    x: Meta, segment_ids: Meta, out_grad: Meta, x_grad_grad: Meta, *, num_segments: int
) -> tuple[Meta, Meta]:
    """Differentiate `segment_prod_grad` and `segment_prod`, in that order, as `x` moves along `x_grad_grad`."""
    require_values("out_grad", out_grad, _reduced("x", x, segment_ids, num_segments).shape, x)
    require_values("x_grad_grad", x_grad_grad, x.shape, x)
    return x, out_grad
