"""The second step of a call: makes the attributes canonical, infers the outputs, and finds the key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phikernels.core import lists
from phikernels.core.devices import CPU, Place
from phikernels.core.layouts import SPARSE
from phikernels.core.limits import MAX_OUTPUT_ELEMENTS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry.schema import UNNEEDED, Attrs, Metas, Op
from phikernels.tensors.forms import Form


@dataclass(slots=True)
class Analysis:
    """Everything that the op's definition says about a call. It depends on neither the data nor the kernels."""

    op: Op
    # For each input: a Form, a list of Forms, or None.
    forms: tuple[Any, ...]
    metas: Metas
    attrs: Attrs
    outputs: Metas
    ranges: Mapping[str, range]
    # The input, or else the output, whose layout and dtype choose the kernel, and its Meta.
    key_argument: str
    key: Meta
    # The outputs that the caller does without. The call returns None for them.
    unneeded: tuple[str, ...] = ()

    @property
    def place(self) -> Place:
        """The op's Place attribute, else the device among the inputs, else the CPU."""
        named = lists.labelled(self.op.inputs, self.forms)
        devices: dict[Place, str] = {form.place: label for _, label, form in named if form.place is not CPU}
        if len(devices) > 1:
            where = " and ".join(f"{label} is on {place}" for place, label in devices.items())
            raise InvalidArgumentError(f"{self.op.name}: {where}; move them to one device")
        asked: Place | None = self.attrs.get(self.op.annotations.place_attribute or "")
        return asked or next(iter(devices), CPU)


def analyse(op: Op, tensors: Sequence[Any], given: Attrs) -> Analysis:
    """Analyse a call on Tensors, or on Metas that stand for tensors on the host."""
    # A Meta of unknown size gives no range, and stands for a tensor only where no index is read.
    stand_ins = (each for value in tensors for each in lists.members(value) if isinstance(each, Meta))
    is_known = not any(None in meta.shape for meta in stand_ins)
    return analyse_forms(op, tuple([lists.mapped(_form, value) for value in tensors]), given, has_ranges=is_known)


def _form(value: Any) -> Form:
    return Form(value, CPU, True) if isinstance(value, Meta) else value._form


def analyse_forms(op: Op, forms: tuple[Any, ...], given: Attrs, *, has_ranges: bool = True) -> Analysis:
    metas: Metas = ()
    for form in forms:
        metas += ([each.meta for each in form] if type(form) is list else form and form.meta,)
    try:
        for position in op.required_positions:
            if metas[position] is None:
                raise InvalidArgumentError(f"{op.inputs[position]} must be a tensor, got None")
        key = metas[op.key_position] if metas else None
        if type(key) is list and not key and op.key_position in op.required_positions:
            raise InvalidArgumentError(f"{op.inputs[op.key_position]} must hold at least one tensor")
        attrs = op.canonical(metas, given)
        outputs = op.infer(metas, attrs)
        for meta in outputs:
            if meta and (type(meta) is list or None in meta.shape or math.prod(meta.shape) > MAX_OUTPUT_ELEMENTS):
                _check_sizes(op, outputs)
                break
        label, key = (op.inputs[op.key_position], key) if type(key) is Meta else _next_key(op, metas, outputs)
        ranges = op.ranges(metas, attrs) if op.bounds and has_ranges else {}
        return Analysis(op, forms, metas, attrs, outputs, ranges, label, key, given.get(UNNEEDED, ()))
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise


def _check_sizes(op: Op, outputs: Metas) -> None:
    for _, label, meta in lists.labelled(op.outputs, outputs):
        stored = (meta.nnz, *meta.shape[meta.sparse_dims :]) if meta.layout in SPARSE else meta.shape
        size = math.prod([extent for extent in stored if extent is not None])
        if not size <= MAX_OUTPUT_ELEMENTS:
            require_within(f"the size of the output {label}, of shape {meta.shape},", size, MAX_OUTPUT_ELEMENTS)


def _next_key(op: Op, metas: Metas, outputs: Metas) -> tuple[str, Meta]:
    """A list passes the role of the key to its first member, and an absent argument to the first tensor that exists."""
    at = op.key_position
    names, values = (*op.inputs[at : at + 1], *op.inputs, *op.outputs), (*metas[at : at + 1], *metas, *outputs)
    for _, label, meta in lists.labelled(names, values):
        return label, meta
    raise InvalidArgumentError("the call has no tensor and no output, so nothing can choose its kernel")
