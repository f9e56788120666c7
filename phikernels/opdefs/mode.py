"""The most frequent value along an axis."""

from typing import Any

from phikernels.core import attributes
from phikernels.core.limits import MAX_ROWS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.opdefs.checks import require_index, require_values
from phikernels.registration import define_op


def _normalize(x: Meta, *others: Meta, axis: Any, keepdim: Any) -> dict[str, Any]:
    axis, rank = attributes.integer("axis", axis), max(x.ndim, 1)
    if not -rank <= axis < rank:
        raise OutOfRangeError(f"axis {axis} is out of range for x of shape {x.shape}")
    return {"axis": axis % rank, "keepdim": attributes.flag("keepdim", keepdim)}


def _reduced_shape(x: Meta, axis: int, keepdim: bool) -> tuple[int, ...]:
    if not x.ndim:
        return ()
    if x.shape[axis] == 0:
        raise InvalidArgumentError(f"axis {axis} of x, shape {x.shape}, is empty, so it has no mode")
    require_within(f"the length of axis {axis} of x", x.shape[axis], MAX_ROWS)
    return (*x.shape[:axis], *([1] if keepdim else []), *x.shape[axis + 1 :])


@define_op(
    "mode",
    outputs=("values", "indices"),
    grad="mode_grad",
    normalize=_normalize,
    samples="phikernels.testing.samples.mode:mode",
    workloads="phikernels.testing.samples.mode:mode_workloads",
)
def mode(x: Meta, *, axis: int = -1, keepdim: bool = False) -> tuple[Meta, Meta]:
    """Find the most frequent value along `axis` (the smallest, on a tie), and the int64 index where it last occurs.

    0.0 and -0.0 are one value. Each NaN counts once and loses ties, so NaN wins only a lane that is all NaN, with
    index 0.
    """
    shape = _reduced_shape(x, axis, keepdim)
    return Meta(shape, x.dtype), Meta(shape, "int64")


def _index_range(x: Meta, *others: Meta, axis: int, keepdim: bool) -> dict[str, range]:
    return {"indices": range(x.shape[axis] if x.ndim else 1)}


@define_op("mode_grad", outputs=("x_grad",), normalize=_normalize, bounds=_index_range, shape_only=("x",))
def mode_grad(x: Meta, indices: Meta, out_grad: Meta, *, axis: int = -1, keepdim: bool = False) -> Meta:
    """Return zeros, with each gradient placed at the index that `mode` returned."""
    shape = _reduced_shape(x, axis, keepdim)
    require_index("indices", indices, shape)
    require_values("out_grad", out_grad, shape, x)
    return x.values
