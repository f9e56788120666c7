"""Checks on metadata that several families share."""

from typing import Any

from phikernels.core.dtypes import can_index
from phikernels.core.layouts import STRUCTURED
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError


def require_dense(name: str, meta: Meta) -> None:
    if meta.layout in STRUCTURED:
        raise InvalidArgumentError(f"{name} must be dense, got {meta}; pass its .values")


def require_rows(name: str, meta: Meta) -> None:
    if not meta.ndim:
        raise InvalidArgumentError(f"{name} must have at least one axis, got a scalar")


def require_same_dtype(name: str, meta: Meta, other_name: str, other: Meta) -> None:
    if meta.dtype != other.dtype:
        raise InvalidArgumentError(
            f"{name} is {meta.dtype} but {other_name} is {other.dtype}; values are never cast silently, so cast one"
        )


def require_shape(name: str, meta: Meta, shape: tuple[Any, ...]) -> None:
    """`meta` is dense and has `shape`, in which None stands for any extent."""
    if meta.layout in STRUCTURED:
        require_dense(name, meta)
    if meta.shape == shape:
        return
    is_right = meta.ndim == len(shape)
    for found, wanted in zip(meta.shape, shape, strict=False):
        is_right = is_right and (wanted is None or found == wanted)
    if not is_right:
        extents = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise InvalidArgumentError(f"{name} must have shape [{extents}], got {meta}")


def require_values(name: str, meta: Meta, shape: tuple[Any, ...], x: Meta, x_name: str = "x") -> None:
    """`meta` is dense, has `shape`, and has the dtype of `x`."""
    require_shape(name, meta, shape)
    if meta.dtype != x.dtype:
        require_same_dtype(name, meta, x_name, x)


def narrowed(name: str, meta: Meta | None) -> dict[str, range]:
    """The bounds of an argument that is int32 when an op returns it, and so need not be read in that case.

    In any other integer type it counts as an index: it reaches the kernel as int32 or int64, and fits in int32.
    """
    return {} if meta is None or meta.dtype == "int32" else {name: range(-(2**31), 2**31)}


def require_index(name: str, meta: Meta, shape: tuple[Any, ...]) -> None:
    require_shape(name, meta, shape)
    if meta.dtype.kind != "i" and not can_index(meta.dtype, meta.shape):
        raise InvalidArgumentError(f"{name} must be integers, got {meta.dtype}")
