"""Brings each argument to the form that its kernel asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from phikernels.core import lists
from phikernels.core.devices import Place
from phikernels.core.dtypes import INDEX_DTYPES
from phikernels.core.layouts import SPARSE, STRUCTURED, Layout, can_label
from phikernels.dispatcher.analysis import Analysis
from phikernels.registry.entries import Arg, Kernel
from phikernels.registry.places import as_place
from phikernels.registry.schema import Op
from phikernels.tensors.base import Tensor, in_layout, packed
from phikernels.tensors.forms import Form
from phikernels.tensors.matrices import in_sparse_layout

AS_GIVEN = Arg()


class Transform(NamedTuple):
    """One conversion of one argument. `kind` is "layout", "dtype", "place" or "memory"."""

    argument: str
    kind: str
    source: Any
    target: Any

    def __str__(self) -> str:
        return f"{self.argument}: {self.kind} {self.source} -> {self.target}"


def _wanted(analysis: Analysis, kernel: Kernel) -> Iterator[tuple[str, str, Form, Arg]]:
    """Yield the name, label and form of each tensor argument, and the form that the kernel wants."""
    # A kernel for the other sparse layout gets every sparse matrix in that layout.
    is_converted = analysis.key.layout in SPARSE and kernel.key.layout is not analysis.key.layout
    for name, label, form in lists.labelled(analysis.op.inputs, analysis.forms):
        wanted = kernel.inputs.get(name, AS_GIVEN)
        if is_converted and wanted.layout is None and form.meta.layout is analysis.key.layout:
            wanted = replace(wanted, layout=kernel.key.layout)
        yield name, label, form, wanted


def impossible(analysis: Analysis, kernel: Kernel) -> str | None:
    """Say why some argument cannot be given the layout that the kernel wants."""
    for _, label, form, wanted in _wanted(analysis, kernel):
        meta, layout = form.meta, wanted.layout
        if layout is None or layout is meta.layout or (layout in SPARSE and meta.sparse_dims == 2):
            continue
        if meta.layout in STRUCTURED or not (layout is Layout.ANY or can_label(layout, meta.ndim)):
            return f"wants {label} as {layout}, which {meta} cannot become"
    return None


def needed(analysis: Analysis, kernel: Kernel, place: Place) -> tuple[Transform, ...]:
    """Return the conversions for a kernel that runs on `place`."""
    return tuple(
        transform
        for name, label, form, wanted in _wanted(analysis, kernel)
        for transform in _for_argument(label, form, wanted, name in analysis.ranges, place)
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
    if not (form.packed or wanted.strided) and dtype == meta.dtype and place == form.place:
        yield Transform(name, "memory", "strided", "contiguous")


def apply(op: Op, transforms: Sequence[Transform], tensors: Sequence[Any]) -> Sequence[Any]:
    by_label = {label: tensor for _, label, tensor in lists.labelled(op.inputs, tensors)}
    for transform in transforms:
        by_label[transform.argument] = _convert(by_label[transform.argument], transform)
    return [
        [by_label[f"{name}[{at}]"] for at in range(len(value))] if isinstance(value, list) else by_label.get(name)
        for name, value in zip(op.inputs, tensors, strict=True)
    ]


def _convert(value: Tensor, transform: Transform) -> Tensor:
    match transform.kind:
        case "layout":
            return (in_sparse_layout if value.layout in SPARSE else in_layout)(value, transform.target)
        case "dtype":
            return value.astype(transform.target)
        case "place":
            return value.to(transform.target)
        case _:
            return packed(value)
