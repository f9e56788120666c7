"""Ops on the stored values of dense, sparse and ragged tensors."""

from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.opdefs.checks import require_dense, require_same_dtype, require_values
from phikernels.registration import define_op
from phikernels.tensors.base import Tensor, same_content


@define_op(
    "relu",
    grad="relu_grad",
    structure={"out": "x"},
    samples="phikernels.testing.samples.elementwise:relu",
    workloads="phikernels.testing.samples.elementwise:relu_workloads",
)
def relu(x: Meta) -> Meta:
    """Take `max(x, 0)` of each stored value; NaN stays NaN. Sites and offsets are kept."""
    return x


@define_op("relu_grad", outputs=("x_grad",))
def relu_grad(out: Meta, out_grad: Meta) -> Meta:
    """Return `out_grad` where `out` is positive, and 0 elsewhere."""
    require_values("out_grad", out_grad, out.values.shape, out, "out")
    return out.values


def _sum(x: Meta, y: Meta) -> Meta:
    require_same_dtype("y", y, "x", x)
    if x != y:
        raise InvalidArgumentError(f"y must have the shape, layout and structure of x, {x}; got {y}")
    return x


def _same_structure(x: Tensor, y: Tensor) -> None:
    if not all(map(same_content, x._structure, y._structure)):
        raise InvalidArgumentError("y must have the same sites or offsets as x, in the same order")


@define_op(
    "add",
    grad="add_grad",
    structure={"out": "x"},
    validate=_same_structure,
    samples="phikernels.testing.samples.elementwise:add",
    workloads="phikernels.testing.samples.elementwise:add_workloads",
)
def add(x: Meta, y: Meta) -> Meta:
    """Add two tensors that have the same shape, dtype and layout, and the same sites or offsets."""
    return _sum(x, y)


@define_op(
    "add_",
    outputs=("x",),
    mutates=("x",),
    grad="add_grad",
    validate=_same_structure,
    samples="phikernels.testing.samples.elementwise:add_",
    workloads="phikernels.testing.samples.elementwise:add__workloads",
)
def add_(x: Meta, y: Meta) -> Meta:
    """Add `y` to `x` in place, by the rules of `add`, and return `x`."""
    return _sum(x, y)


@define_op("add_grad", outputs=("x_grad", "y_grad"), grad="add_grad_grad", shape_only=("x",))
def add_grad(x: Meta, out_grad: Meta) -> tuple[Meta, Meta]:
    """Return a copy of `out_grad` for each operand."""
    require_values("out_grad", out_grad, x.values.shape, x)
    return x.values, x.values


@define_op("add_grad_grad", outputs=("out_grad_grad",))
def add_grad_grad(x_grad_grad: Meta, y_grad_grad: Meta) -> Meta:
    """Add the gradients of the two copies that `add_grad` returned."""
    require_dense("x_grad_grad", x_grad_grad)
    require_values("y_grad_grad", y_grad_grad, x_grad_grad.shape, x_grad_grad, "x_grad_grad")
    return x_grad_grad
