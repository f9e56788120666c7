"""Joins tensors along an axis, and splits one into parts. Each op is the other's gradient."""

from typing import Any

from phikernels.core import attributes
from phikernels.core.layouts import Layout
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.opdefs.checks import require_dense, require_rows, require_values
from phikernels.registration import define_op

# Each part is a Python object, so a count that is far too large must be refused before they are made.
MAX_SECTIONS = 2**20

Sections = int | tuple[int, ...]


def _axis_of(name: str, x: Meta, given: Any) -> int:
    require_dense(name, x)
    require_rows(name, x)
    axis = attributes.integer("axis", given)
    if not -x.ndim <= axis < x.ndim:
        raise OutOfRangeError(f"axis {axis} is out of range for {name} of shape {x.shape}")
    return axis % x.ndim


def _with_length(x: Meta, axis: int, length: int | None) -> Meta:
    return Meta((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype, x.layout)


def _require_one_each(name: str, grads: list[Meta], parts: list[Meta], source: str) -> None:
    if len(grads) != len(parts):
        raise InvalidArgumentError(f"{name} must hold {len(parts)} tensors, got {len(grads)}")
    for at, (grad, part) in enumerate(zip(grads, parts, strict=True)):
        require_values(f"{name}[{at}]", grad, part.shape, part, source)


def _normalize_concat(xs: list[Meta], *others: Any, axis: Any) -> dict[str, Any]:
    return {"axis": _axis_of("xs[0]", xs[0], axis)}


def _joined(xs: list[Meta], axis: int) -> Meta:
    first = xs[0]
    shape = _with_length(first, axis, None).shape
    for at, x in enumerate(xs):
        require_values(f"xs[{at}]", x, shape, first, "xs[0]")
    if len(labels := {str(x.layout) for x in xs if x.layout is not Layout.DENSE}) > 1:
        raise InvalidArgumentError(f"xs must have one layout, got {' and '.join(sorted(labels))}")
    lengths = [x.shape[axis] for x in xs]
    return _with_length(first, axis, None if any(length is None for length in lengths) else sum(lengths))


@define_op(
    "concat",
    grad="concat_grad",
    normalize=_normalize_concat,
    samples="phikernels.testing.samples.arrays:concat",
    workloads="phikernels.testing.samples.arrays:concat_workloads",
)
def concat(xs: list[Meta], *, axis: int = 0) -> Meta:
    """Join a list of dense tensors along `axis`. They have one dtype, and the same extent on every other axis."""
    return _joined(xs, axis)


@define_op("concat_grad", outputs=("xs_grad",), grad="concat_grad_grad", normalize=_normalize_concat, shape_only="xs")
def concat_grad(xs: list[Meta], out_grad: Meta, *, axis: int = 0) -> list[Meta]:
    """Split `out_grad` into a list of parts with the shapes of `xs`."""
    require_values("out_grad", out_grad, _joined(xs, axis).shape, xs[0], "xs[0]")
    return xs


@define_op("concat_grad_grad", outputs=("out_grad_grad",), normalize=_normalize_concat, shape_only="xs")
def concat_grad_grad(xs: list[Meta], xs_grad_grad: list[Meta], *, axis: int = 0) -> Meta:
    """Join the gradients of the parts that `concat_grad` returned."""
    _require_one_each("xs_grad_grad", xs_grad_grad, xs, "xs")
    return _joined(xs, axis)


def _normalize_split(x: Meta, *others: Any, sections: Any, axis: Any) -> dict[str, Any]:
    numbers = attributes.int_array("sections", sections)
    if isinstance(sections, list | tuple | range) or getattr(sections, "ndim", 0) > 0:
        if not numbers or min(numbers) < -1 or numbers.count(-1) > 1:
            raise InvalidArgumentError(f"sections must list at least one size, and at most one -1; got {sections!r}")
        return {"sections": numbers, "axis": _axis_of("x", x, axis)}
    return {"sections": attributes.integer("sections", numbers[0], 1, MAX_SECTIONS), "axis": _axis_of("x", x, axis)}


def _lengths(sections: Sections, length: int | None, whole: str) -> list[int | None]:
    if isinstance(sections, int):
        if length is not None and length % sections:
            raise InvalidArgumentError(f"sections is {sections}, which does not divide {whole}; give a list of sizes")
        return [None if length is None else length // sections] * sections
    stated = sum(size for size in sections if size != -1)
    if length is not None and (length < stated if -1 in sections else length != stated):
        raise InvalidArgumentError(f"sections {list(sections)} must add up to {whole}")
    rest = None if length is None else length - stated
    return [rest if size == -1 else size for size in sections]


def _parts(x: Meta, sections: Sections, axis: int) -> list[Meta]:
    lengths = _lengths(sections, x.shape[axis], f"the length of axis {axis} of x, {x}")
    return [_with_length(x, axis, length) for length in lengths]


@define_op(
    "split",
    outputs=("outs",),
    grad="split_grad",
    normalize=_normalize_split,
    samples="phikernels.testing.samples.arrays:split",
    workloads="phikernels.testing.samples.arrays:split_workloads",
    known_as="split_with_num",
)
def split(x: Meta, *, sections: Sections, axis: int = 0) -> list[Meta]:
    """Split a dense tensor along `axis`, into a list of copies.

    `sections` is a number of equal parts (at most 2^20), or a list of their sizes, in which one -1 takes what is left.
    """
    return _parts(x, sections, axis)


@define_op("split_grad", outputs=("x_grad",), grad="split_grad_grad", normalize=_normalize_split, shape_only="x")
def split_grad(x: Meta, outs_grad: list[Meta], *, sections: Sections, axis: int = 0) -> Meta:
    """Join the gradients of the parts."""
    _require_one_each("outs_grad", outs_grad, _parts(x, sections, axis), "x")
    return x


@define_op("split_grad_grad", outputs=("outs_grad_grad",), normalize=_normalize_split, shape_only="x")
def split_grad_grad(x: Meta, x_grad_grad: Meta, *, sections: Sections, axis: int = 0) -> list[Meta]:
    """Split the gradient of what `split_grad` returned."""
    require_values("x_grad_grad", x_grad_grad, x.shape, x)
    return _parts(x, sections, axis)
