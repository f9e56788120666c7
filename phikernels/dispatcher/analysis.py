"""The second step of a call: makes the attributes canonical, infers the outputs, and finds the key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phikernels.core import lists
from phikernels.core.devices import CPU, Place
from phikernels.core.limits import MAX_OUTPUT_ELEMENTS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.registry.schema import Attrs, Metas, Op
from phikernels.tensors.forms import Form


@dataclass(frozen=True, slots=True)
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


class MissingArgumentError(InvalidArgumentError, AttributeError, TypeError):
    """Also the errors that using None as a tensor raises, since it takes their place."""


def analyse(op: Op, tensors: Sequence[Any], given: Attrs) -> Analysis:
    forms = tuple([lists.mapped(_form, value) for value in tensors])
    metas = tuple([lists.mapped(_meta, form) for form in forms])
    try:
        key = _key_among_inputs(op, metas)
        attrs = op.canonical(metas, given)
        outputs = op.infer(metas, attrs)
        for _, label, meta in lists.labelled(op.outputs, outputs):
            size = math.prod(extent for extent in meta.values.shape if extent is not None)
            if not size <= MAX_OUTPUT_ELEMENTS:
                require_within(f"the size of the output {label}, of shape {meta.shape},", size, MAX_OUTPUT_ELEMENTS)
            key = key or (label, meta)
        if key is None:
            raise InvalidArgumentError("the call has no tensor and no output, so nothing can choose its kernel")
        # A Meta of unknown size gives no range, and stands for a tensor only where no index is read.
        stand_ins = (each for value in tensors for each in lists.members(value) if isinstance(each, Meta))
        is_known = not any(None in meta.shape for meta in stand_ins)
        return Analysis(op, forms, metas, attrs, outputs, op.ranges(metas, attrs) if is_known else {}, *key)
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    except (AttributeError, TypeError) as error:
        blame_missing(op, metas, error)
        raise


def _form(value: Any) -> Form:
    return Form(value, CPU, True) if isinstance(value, Meta) else value._form


def _meta(form: Form) -> Meta:
    return form.meta


def _key_among_inputs(op: Op, metas: Metas) -> tuple[str, Meta] | None:
    """Check that the required inputs are present. A key argument that is declared optional passes its role on."""
    for position, (name, meta) in enumerate(zip(op.inputs, metas, strict=True)):
        is_key = position == op.key_position
        if is_key and name in op.annotations.optional_inputs:
            continue
        if meta is None and (is_key or name not in op.optional_inputs):
            raise InvalidArgumentError(f"{name} must be a tensor, got None")
        if is_key and isinstance(meta, list) and not meta:
            raise InvalidArgumentError(f"{name} must hold at least one tensor")
    at = op.key_position
    key_first = lists.labelled((*op.inputs[at : at + 1], *op.inputs), (*metas[at : at + 1], *metas))
    return next(((label, meta) for _, label, meta in key_first), None)


def blame_missing(op: Op, arguments: Sequence[Any], error: Exception) -> None:
    """If `error` came from using None as a tensor, raise one that names the inputs that may be meant."""
    absent = [name for name, value in zip(op.inputs, arguments, strict=True) if value is None]
    undeclared = [name for name in absent if name not in op.annotations.optional_inputs]
    if absent and isinstance(error, AttributeError | TypeError) and "NoneType" in str(error):
        raise MissingArgumentError(
            f"{op.name}: {' or '.join(undeclared or absent)} must be a tensor, got None ({error})"
        ) from error
