"""Pooling over the sequences of a ragged tensor."""

from typing import Any

from phikernels.core import attributes
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.checks import require_index, require_values
from phikernels.registration import define_op

POOL_TYPES = ("SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST")


def _normalize_grad(*metas: Meta | None, pooltype: Any) -> dict[str, Any]:
    return {"pooltype": attributes.choice("pooltype", pooltype, POOL_TYPES)}


def _normalize(x: Meta, *, pooltype: Any, pad_value: Any, is_test: Any) -> dict[str, Any]:
    return _normalize_grad(pooltype=pooltype) | {
        "pad_value": attributes.real("pad_value", pad_value),
        "is_test": attributes.flag("is_test", is_test),
    }


def _pooled_shape(x: Meta) -> tuple[int, ...]:
    if x.layout is not Layout.RAGGED or not x.sequences:
        raise InvalidArgumentError(f"x must be ragged, got {x}; build it with phikernels.ragged")
    return (x.sequences[-1], *x.shape[1:])


@define_op(
    "sequence_pool",
    outputs=("out", "max_index"),
    grad="sequence_pool_grad",
    normalize=_normalize,
    structure={"out": "x"},
    samples="phikernels.testing.samples.sequence:sequence_pool",
    workloads="phikernels.testing.samples.sequence:sequence_pool_workloads",
)
def sequence_pool(
    x: Meta, *, pooltype: str = "AVERAGE", pad_value: float = 0.0, is_test: bool = False
) -> tuple[Meta, Meta | None]:
    """Reduce each sequence of the last level to its SUM, AVERAGE, SQRT (sum / sqrt(n)), MAX, FIRST or LAST.

    An empty sequence gives `pad_value`. Any outer levels stay on the output. For MAX, unless `is_test`, `max_index`
    is the int32 row of `x` that holds each maximum: the first NaN, else the first among ties, and -1 for an empty
    sequence. Otherwise it is None.
    """
    shape, outer = _pooled_shape(x), x.sequences[:-1]
    out = Meta(shape, x.dtype, Layout.RAGGED if outer else Layout.DENSE, sequences=outer)
    return out, Meta(shape, "int32") if pooltype == "MAX" and not is_test else None


def _row_range(x: Meta, *others: Meta | None, pooltype: str) -> dict[str, range]:
    return {"max_index": range(-1, x.shape[0])}


@define_op("sequence_pool_grad", outputs=("x_grad",), normalize=_normalize_grad, bounds=_row_range, shape_only=("x",))
def sequence_pool_grad(x: Meta, out_grad: Meta, max_index: Meta | None = None, *, pooltype: str) -> Meta:
    """Spread each sequence's gradient over its rows with the forward's scale, or give it to the one chosen row.

    Empty sequences pass on nothing, and neither does a `max_index` that points outside its own sequence.
    """
    shape = _pooled_shape(x)
    require_values("out_grad", out_grad, shape, x)
    if max_index is not None:
        require_index("max_index", max_index, shape)
    elif pooltype == "MAX":
        raise InvalidArgumentError("MAX needs max_index, which sequence_pool returns unless is_test is set")
    return x.values
