"""Brings each argument to the form that its kernel asked for."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from phikernels.devices import Place
from phikernels.dtypes import INDEX_DTYPES
from phikernels.entries import Arg, Kernel
from phikernels.forms import Form
from phikernels.layouts import STRUCTURED, Layout, can_label
from phikernels.places import as_place
from phikernels.schema import Op
from phikernels.tensors import Tensor, in_layout, packed

AS_GIVEN = Arg()


class Transform(NamedTuple):
    """One conversion of one argument. `kind` is "layout", "dtype", "place" or "memory"."""

    argument: str
    kind: str
    source: Any
    target: Any

    def __str__(self) -> str:
        return f"{self.argument}: {self.kind} {self.source} -> {self.target}"


def impossible(op: Op, kernel: Kernel, forms: Sequence[Form | None]) -> str | None:
    """Why some argument cannot be given the layout that the kernel wants."""
    for name, form in zip(op.inputs, forms, strict=True):
        wanted = kernel.inputs.get(name, AS_GIVEN).layout
        if form is None or wanted in (None, form.meta.layout):
            continue
        if form.meta.layout in STRUCTURED or not (wanted is Layout.ANY or can_label(wanted, form.meta.ndim)):
            return f"wants {name} as {wanted}, which {form.meta} cannot become"
    return None


def needed(
    op: Op, kernel: Kernel, forms: Sequence[Form | None], indices: Collection[str], place: Place
) -> tuple[Transform, ...]:
    """The conversions for a kernel that runs on `place`. `indices` names the op's index arguments."""
    return tuple(
        transform
        for name, form in zip(op.inputs, forms, strict=True)
        if form is not None
        for transform in _for_argument(name, form, kernel.inputs.get(name, AS_GIVEN), name in indices, place)
    )


def _for_argument(name: str, form: Form, wanted: Arg, is_index: bool, place: Place) -> Iterator[Transform]:
    meta = form.meta
    if wanted.layout not in (None, Layout.ANY, meta.layout):
        yield Transform(name, "layout", meta.layout, wanted.layout)
    dtype = wanted.dtype
    if dtype is None:
        dtype = np.dtype(np.int64) if is_index and meta.dtype not in INDEX_DTYPES else meta.dtype
    if dtype != meta.dtype:
        yield Transform(name, "dtype", meta.dtype, dtype)
    if wanted.place is not None and as_place(wanted.place).kind != place.kind:
        place = as_place(wanted.place)
    if place != form.place:
        yield Transform(name, "place", form.place, place)
    if not form.packed and dtype == meta.dtype and place == form.place:
        yield Transform(name, "memory", "strided", "contiguous")


def apply(op: Op, transforms: Sequence[Transform], tensors: Sequence[Any]) -> Sequence[Any]:
    arguments = dict(zip(op.inputs, tensors, strict=True))
    for transform in transforms:
        arguments[transform.argument] = _convert(arguments[transform.argument], transform)
    return tuple(arguments.values())


def _convert(value: Tensor, transform: Transform) -> Tensor:
    match transform.kind:
        case "layout":
            return in_layout(value, transform.target)
        case "dtype":
            return value.astype(transform.target)
        case "place":
            return value.to(transform.target)
        case _:
            return packed(value)
