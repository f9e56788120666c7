"""Softmax within groups of rows."""

from phikernels.core.metas import Meta
from phikernels.opdefs.checks import require_values
from phikernels.opdefs.ids import check_ids, id_range, normalize_count
from phikernels.registration import define_op


@define_op(
    "segment_softmax",
    grad="segment_softmax_grad",
    normalize=normalize_count,
    bounds=id_range,
    samples="phikernels.testing.samples.softmax:segment_softmax",
    workloads="phikernels.testing.samples.softmax:segment_softmax_workloads",
    columnwise=("x", "out"),
)
def segment_softmax(x: Meta, segment_ids: Meta, *, num_segments: int) -> Meta:
    """Take the softmax over the rows of `x` that share an id, column by column. The ids may come in any order.

    Graph attention passes each edge's destination, and the number of nodes. A score of -inf gets weight 0. A segment's
    column is NaN if it holds a NaN or +inf, or nothing but -inf.
    """
    check_ids("x", x, segment_ids)
    return x


@define_op(
    "segment_softmax_grad",
    outputs=("x_grad",),
    grad="segment_softmax_grad_grad",
    normalize=normalize_count,
    bounds=id_range,
    columnwise=("out", "out_grad", "x_grad"),
)
def segment_softmax_grad(out: Meta, segment_ids: Meta, out_grad: Meta, *, num_segments: int) -> Meta:
    """Compute `out * (out_grad - total)`, where `total` is the sum of `out * out_grad` over the row's segment."""
    check_ids("out", out, segment_ids)
    require_values("out_grad", out_grad, out.shape, out, "out")
    return out


@define_op(
    "segment_softmax_grad_grad",
    outputs=("out_grad", "out_grad_grad"),
    normalize=normalize_count,
    bounds=id_range,
    columnwise=("out", "out_grad", "x_grad_grad", "out_grad_grad"),
)
def segment_softmax_grad_grad(
    out: Meta, segment_ids: Meta, out_grad: Meta, x_grad_grad: Meta, *, num_segments: int
) -> tuple[Meta, Meta]:
    """Compute the gradients of the inputs `out` and `out_grad` of `segment_softmax_grad`, for second derivatives."""
    check_ids("out", out, segment_ids)
    require_values("out_grad", out_grad, out.shape, out, "out")
    require_values("x_grad_grad", x_grad_grad, out.shape, out, "out")
    return out, out
