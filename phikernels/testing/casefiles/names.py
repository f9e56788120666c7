"""The names of the arrays in a case file."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from phikernels.core.layouts import Layout
from phikernels.registry.links import FIRST_GRADIENT, link_of
from phikernels.registry.schema import Op

VERSION = 2
# The key of `meta` for what the kit itself notes about a case.
NOTES = "phikernels"
COO_PARTS = ("indices", "values", "shape")
CSR_PARTS = ("crows", "cols", "values", "shape")
RULEBOOK_PARTS = ("sites", "out_sites")

Arrays = dict[str, NDArray[Any]]


class Entry(NamedTuple):
    """Where one tensor is stored: the name of its array, and how the names of its COO or ragged parts start."""

    whole: str
    stem: str

    @classmethod
    def named(cls, whole: str) -> "Entry":
        return cls(whole, f"{whole}.")

    def member(self, at: int) -> "Entry":
        return Entry.named(f"{self.whole}[{at}]")

    def parts(self, names: Sequence[str]) -> list[str]:
        stem = self.stem if names is COO_PARTS else f"{self.whole}."
        return [stem + name for name in names]

    def levels(self) -> Iterator[str]:
        """Name the offsets from the last level outward."""
        first = f"{self.stem}offsets"
        return itertools.chain([first], (f"{first}.{outward}" for outward in itertools.count(1)))


def _entries(prefix: str, names: Sequence[str]) -> dict[str, Entry]:
    """The first tensor's parts go by their own names alone (`in_indices`), unless a tensor is named like one."""
    entries = {name: Entry.named(f"{prefix}_{name}") for name in names}
    if names and {*COO_PARTS, "offsets"}.isdisjoint(names):
        entries[names[0]] = Entry(f"{prefix}_{names[0]}", f"{prefix}_")
    return entries


def input_entries(op: Op) -> dict[str, Entry]:
    return _entries("in", op.inputs)


def result_entries(op: Op) -> dict[str, Entry]:
    return _entries("out", [*op.outputs, *(name for name in op.mutates if name not in op.outputs)])


def upstream_entries(op: Op) -> dict[str, Entry]:
    """The first output's gradient is `in_out_grad`, unless the op has an input of that name."""
    if op.grad is None:
        return {}
    entries = {name: Entry.named(f"upstream_{name}") for name in link_of(op).differentiable}
    if op.outputs[0] in entries and FIRST_GRADIENT not in op.inputs:
        entries[op.outputs[0]] = Entry.named(f"in_{FIRST_GRADIENT}")
    return entries


def gradient_entries(op: Op, inputs: Sequence[Any]) -> dict[str, Entry]:
    """The name of a gradient's array follows that of the array that holds the input's values."""
    entries, given = {}, link_of(op).backward.outputs if op.grad else ()
    for (name, entry), value in zip(_entries("grad", op.inputs).items(), inputs, strict=True):
        if f"{name}_grad" in given:
            is_coo = getattr(value, "layout", None) is Layout.SPARSE_COO
            entries[f"{name}_grad"] = Entry.named(f"{entry.stem}values" if is_coo else entry.whole)
    return entries
