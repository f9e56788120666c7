"""Finds the tensors of a call that follow a sparse matrix: those with a row for each of its entries, in its order.

The answer comes from the op's definition alone, since a length may equal the number of entries by chance.
"""

import contextlib
from dataclasses import replace
from typing import Any

from phikernels.core import lists
from phikernels.core.layouts import SPARSE
from phikernels.core.metas import Meta
from phikernels.registry.links import Role, link_of
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry


def followers(op: Op, metas: dict[str, Any], attrs: Attrs, matrix: str) -> dict[str, bool]:
    """Say, by label, whether each input and output follows the input labelled `matrix`. Leave out what is not known."""
    inputs = _labelled(op.inputs, [metas.get(name) for name in op.inputs])
    known = {label: label == matrix for label, meta in inputs.items() if meta.layout in SPARSE}
    if forward := next((each for each in list(registry.ops.values()) if each.grad == op.name), None):
        known = _inherited(forward, op, metas, attrs, matrix) | known
    outputs = _infer(op, metas, attrs)
    if op.per_entry is not None:
        dense = [label for label, meta in (inputs | outputs).items() if meta.layout not in SPARSE]
        known |= {label: op.per_entry.get(label.partition("[")[0]) == matrix for label in dense}
    return _inferred(op, metas, attrs, matrix, known, outputs) | known


def _inherited(forward: Op, op: Op, metas: dict[str, Any], attrs: Attrs, matrix: str) -> dict[str, bool]:
    """A gradient follows whatever the tensor that it belongs to follows."""
    sources = dict(zip(op.inputs, link_of(forward).sources, strict=True))
    passed = {source.name: metas.get(name) for name, source in sources.items() if source.role is Role.INPUT}
    shared = {name: attrs.get(name, default) for name, default in forward.defaults.items()}
    known = followers(forward, passed, shared, matrix)
    # A sparse output that is passed on is converted by itself, and its gradient must be in the same order.
    for name, label, meta in lists.labelled(op.inputs, map(metas.get, op.inputs)):
        if sources[name].role is Role.OUTPUT and meta.layout in SPARSE:
            known[label] = label == matrix
    origins = {name: source.name for name, source in sources.items()} | {f"{n}_grad": n for n in forward.inputs}
    return {
        name + label.removeprefix(origin): follows
        for name, origin in origins.items()
        for label, follows in known.items()
        if label.partition("[")[0] == origin
    }


def _inferred(
    op: Op, metas: dict[str, Any], attrs: Attrs, matrix: str, known: dict[str, bool], outputs: dict[str, Meta]
) -> dict[str, bool]:
    """Find the outputs that follow the matrix, by giving it one more entry and seeing which gain one row."""

    def grown(label: str, meta: Any) -> Any:
        if isinstance(meta, list):
            return [grown(f"{label}[{at}]", member) for at, member in enumerate(meta)]
        return _longer(meta) if known.get(label) else meta

    longer, found = _infer(op, {name: grown(name, meta) for name, meta in metas.items()}, attrs), {}
    for label, meta in outputs.items():
        if (source := op.structure.get(label.partition("[")[0])) and meta.layout in SPARSE:
            found[label] = source == matrix
        # A sparse output with an unknown count of entries may turn out to have the matrix's.
        elif label in longer and (meta.layout not in SPARSE or meta.nnz is not None):
            if longer[label].values.shape == meta.values.shape:
                found[label] = False
            elif meta.values.shape[:1] not in [(), (None,)] and longer[label] == _longer(meta):
                found[label] = True
    return found


def _longer(meta: Meta) -> Meta:
    if meta.layout in SPARSE:
        return replace(meta, nnz=(meta.nnz or 0) + 1)
    return replace(meta, shape=(sum(meta.shape[:1]) + 1, *meta.shape[1:]))


def _infer(op: Op, metas: dict[str, Any], attrs: Attrs) -> dict[str, Meta]:
    """Return each output's Meta by label, or nothing if the op refuses the inputs, some of which may be missing."""
    with contextlib.suppress(Exception):
        return _labelled(op.outputs, op.infer(tuple(map(metas.get, op.inputs)), attrs))
    return {}


def _labelled(names: tuple[str, ...], values: Any) -> dict[str, Meta]:
    return {label: meta for _, label, meta in lists.labelled(names, values)}
