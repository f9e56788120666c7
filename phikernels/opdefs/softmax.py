"""Softmax within groups of rows."""

from typing import Any

from phikernels.core import attributes
from phikernels.core.limits import MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.opdefs.checks import require_index, require_rows, require_values
from phikernels.registration import define_op


def _normalize(*metas: Meta, num_segments: Any) -> dict[str, Any]:
    return {"num_segments": attributes.integer("num_segments", num_segments, 0, MAX_ROWS)}


def _id_range(*metas: Meta, num_segments: int) -> dict[str, range]:
    return {"segment_ids": range(num_segments)}


def _check_ids(name: str, values: Meta, segment_ids: Meta) -> None:
    require_rows(name, values)
    require_within(f"the number of rows in {name}", values.shape[0], MAX_ROWS)
    require_index("segment_ids", segment_ids, values.shape[:1])


@define_op(
    "segment_softmax",
    grad="segment_softmax_grad",
    normalize=_normalize,
    bounds=_id_range,
    samples="phikernels.testing.samples.softmax:segment_softmax",
)
def segment_softmax(x: Meta, segment_ids: Meta, *, num_segments: int) -> Meta:
    """Softmax over the rows of `x` that share an id, column by column. The ids may come in any order.

    Graph attention passes each edge's destination, and the number of nodes. A score of -inf gets weight 0. A segment's
    column is NaN if it holds a NaN or +inf, or nothing but -inf.
    """
    _check_ids("x", x, segment_ids)
    return x


@define_op("segment_softmax_grad", outputs=("x_grad",), normalize=_normalize, bounds=_id_range)
def segment_softmax_grad(out: Meta, segment_ids: Meta, out_grad: Meta, *, num_segments: int) -> Meta:
    """`out * (out_grad - total)`, where `total` is the sum of `out * out_grad` over the row's segment."""
    _check_ids("out", out, segment_ids)
    require_values("out_grad", out_grad, out.shape, out, "out")
    return out
