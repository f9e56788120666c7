"""Serves in-place ops: checks that their arguments can be written, and writes the results back to the caller."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from phikernels.core import foreign, lists
from phikernels.core.devices import CPU
from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.registry.schema import Op
from phikernels.tensors.base import Tensor


def prepared(op: Op, given: Sequence[Any]) -> Sequence[Any]:
    """Check the mutated arguments, and copy any other argument that the kernel would overwrite while it reads it."""
    written = [(label, each) for name, label, each in lists.labelled(op.inputs, given) if name in op.mutates]
    for label, tensor in written:
        if reason := _why_unwritable(tensor):
            raise InvalidArgumentError(f"{label} is written in place, but it is {reason}; pass a writable copy")
    for (first, a), (second, b) in itertools.combinations(written, 2):
        if _overlap(a, b):
            raise InvalidArgumentError(f"{first} and {second} are both written in place, but they share memory")
    return separated(op, given)


def separated(op: Op, given: Sequence[Any]) -> Sequence[Any]:
    """Replace each argument that overlaps a mutated one, and is not mutated itself, by a copy."""
    written = [each for name, _, each in lists.labelled(op.inputs, given) if name in op.mutates]

    def apart(tensor: Tensor) -> Tensor:
        return tensor._copied(tensor.dtype) if any(_overlap(tensor, each) for each in written) else tensor

    named = zip(op.inputs, given, strict=True)
    return [value if name in op.mutates else lists.mapped(apart, value) for name, value in named]


def _why_unwritable(tensor: Tensor) -> str | None:
    data = tensor.data
    if tensor.frozen:
        return "frozen"
    if tensor.place is CPU and not data.flags.writeable:
        return "read-only"
    if owner := foreign.unknown_owner(data):
        return f"the memory of a {owner}, whose library would not know of the write"
    return "a sliding or broadcast view, whose elements share memory" if _overlaps_itself(data) else None


def _overlaps_itself(array: Any) -> bool:
    """Say whether some axis steps by less than the span of the axes with smaller steps. No slice or transpose does."""
    axes = sorted(zip(map(abs, getattr(array, "strides", ())), array.shape, strict=False))
    span = array.dtype.itemsize
    for step, extent in axes if 0 not in array.shape else ():
        if extent > 1 and step < span:
            return True
        span += step * (extent - 1)
    return False


def _overlap(first: Tensor, second: Tensor) -> bool:
    if first.place != second.place or first.frozen or second.frozen:
        return False
    return kind_of(first.place).shares_memory(first.data, second.data)


def write_back(given: Tensor, result: Tensor) -> None:
    """Give the caller's tensor the values of `result`, which has its layout, unless the kernel wrote there itself."""
    if result.data is not given.data:
        with np.errstate(all="ignore"):
            values = result.values.astype(given.dtype).to(given.place)
        kind = kind_of(given.place)
        with kind.activate(given.place.device):
            kind.assign(given.data, values.data)
    foreign.report_write(given.data)
