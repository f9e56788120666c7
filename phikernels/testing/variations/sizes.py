"""The numbers in a call that may be sizes, and the call that has other numbers in their place."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from phikernels.core.layouts import SPARSE
from phikernels.core.metas import Meta
from phikernels.registry.schema import Attrs
from phikernels.tensors.base import Tensor
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.calls import Invocation

# An array among the attributes may be a shape if it is no longer than this.
MAX_RANK = 8


class Part(enum.Enum):
    # An axis of the stored values. The first axis of a sparse tensor's values counts its sites.
    AXIS = enum.auto()
    # A sparse axis.
    GRID = enum.auto()
    # The number of sequences in a ragged tensor's last level.
    SEQUENCES = enum.auto()
    # The length of a list of tensors.
    MEMBERS = enum.auto()
    # An integer attribute, or with `at` one integer of it.
    ATTRIBUTE = enum.auto()


class Slot(NamedTuple):
    """Where one number is. `owner` is the label of a tensor, or the name of a list or of an attribute."""

    owner: str
    part: Part
    at: int | None = None


Sizes: TypeAlias = Mapping[Slot, int]


def sizes_of(call: Invocation) -> dict[Slot, int]:
    return dict(_numbers(call))


def _numbers(call: Invocation) -> Iterator[tuple[Slot, int]]:
    for _, label, value in call.arguments():
        if not isinstance(value, Rulebook):
            meta = value.meta
            yield from ((Slot(label, Part.AXIS, at), each) for at, each in enumerate(meta.values.shape))
            yield from ((Slot(label, Part.GRID, at), meta.shape[at]) for at in range(meta.sparse_dims))
            yield from ((Slot(label, Part.SEQUENCES), each) for each in meta.sequences[-1:])
    yield from ((Slot(name, Part.MEMBERS), len(each)) for name, each in call.named.items() if isinstance(each, list))
    for name, given in call.attrs.items():
        plain = given.tolist() if isinstance(given, np.integer) or _is_short_array(given) else given
        items = enumerate(plain) if isinstance(plain, list | tuple) else [(None, plain)]
        yield from ((Slot(name, Part.ATTRIBUTE, at), each) for at, each in items if type(each) is int)


def _is_short_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and len(value) <= MAX_RANK


def meta_with(label: str, value: Tensor, sizes: Sizes) -> Meta:
    meta = value.meta
    shape = tuple(sizes[Slot(label, Part.AXIS, at)] for at in range(meta.values.ndim))
    if meta.layout in SPARSE:
        grid = (sizes[Slot(label, Part.GRID, at)] for at in range(meta.sparse_dims))
        return Meta((*grid, *shape[1:]), meta.dtype, meta.layout, nnz=shape[0], sparse_dims=meta.sparse_dims)
    sequences = (*meta.sequences[:-1], sizes[Slot(label, Part.SEQUENCES)]) if meta.sequences else ()
    return Meta(shape, meta.dtype, meta.layout, sequences=sequences)


def attrs_with(attrs: Attrs, sizes: Sizes) -> Attrs:
    def changed(name: str, given: Any) -> Any:
        if isinstance(given, list | tuple) or _is_short_array(given):
            items = tuple(sizes.get(Slot(name, Part.ATTRIBUTE, at), each) for at, each in enumerate(given))
            return np.array(items).astype(given.dtype) if isinstance(given, np.ndarray) else items
        return sizes.get(Slot(name, Part.ATTRIBUTE), given)

    return {name: changed(name, given) for name, given in attrs.items()}


def with_members(call: Invocation, sizes: Sizes) -> Invocation:
    """Cut or repeat each list to its length in `sizes`."""

    def cycled(name: str, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [value[at % len(value)] for at in range(sizes[Slot(name, Part.MEMBERS)])]

    return replace(call, tensors=tuple(map(cycled, call.op.inputs, call.tensors)))


def outline(call: Invocation, sizes: Sizes) -> Invocation | None:
    """Return the call with Metas of these sizes in place of its tensors, or None if the op refuses them."""
    if any(size < 0 for slot, size in sizes.items() if slot.part is not Part.ATTRIBUTE):
        return None
    metas = with_members(call.mapped(lambda name, label, value: meta_with(label, value, sizes)), sizes)
    metas = replace(metas, attrs=attrs_with(call.attrs, sizes))
    # Many of these calls make no sense, and an op may say so with any error.
    try:
        return metas if metas.analysis else None
    except Exception:
        return None
