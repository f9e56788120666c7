"""Works out everything about a call that does not depend on its data."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phikernels.context import Context
from phikernels.devices import CPU, Place
from phikernels.entries import Kernel
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.explanations import Explanation
from phikernels.forms import Form, form_of
from phikernels.layouts import STRUCTURED
from phikernels.limits import MAX_OUTPUT_ELEMENTS, require_within
from phikernels.metas import Meta
from phikernels.places import kind_of
from phikernels.resolution import Arguments, resolve
from phikernels.rulebooks import Rulebook
from phikernels.schema import Attrs, Metas, Op
from phikernels.settings import Settings
from phikernels.signatures import accepted_by
from phikernels.tensors import as_tensor


@dataclass(frozen=True, slots=True)
class Analysis:
    """A call after normalising and inferring."""

    op: Op
    forms: tuple[Form | None, ...]
    attrs: Attrs
    outputs: Metas
    ranges: Mapping[str, range]


@dataclass(frozen=True, slots=True)
class Plan:
    analysis: Analysis
    settings: Settings
    decision: Explanation
    kernel: Kernel
    # The kernel, with its context and attributes bound.
    call: Callable[..., Any]
    # False if the tensors go to the kernel as they are, with nothing to check, convert or announce.
    needs_preparing: bool
    # The form of each output that is expected to be a bare host array, with nothing to convert.
    simple_outputs: tuple[Form | None, ...]


def bind(op: Op, arguments: Sequence[Any], keywords: Attrs) -> tuple[tuple[Any, ...], Attrs]:
    """A Tensor or None for each of the op's inputs, and the attributes that were given. Metas pass through."""
    try:
        values, attrs = op.bind(arguments, keywords)
        tensors = tuple(map(_argument, op.inputs, values))
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    return tensors, attrs


def _argument(name: str, value: Any) -> Any:
    if value is None or isinstance(value, Meta):
        return value
    # A Rulebook's length is unknown until its table is built, so no other argument's shape checks could trust it.
    is_misplaced = isinstance(value, Rulebook) and "rulebook" not in name
    return as_tensor(value.data if is_misplaced else value, name)


def analyse(op: Op, tensors: Sequence[Any], given: Attrs) -> Analysis:
    forms = tuple(Form(t, CPU, True) if isinstance(t, Meta) else t and t._form for t in tensors)
    metas = tuple(form.meta if form else None for form in forms)
    try:
        for position, (name, meta) in enumerate(zip(op.inputs, metas, strict=True)):
            if meta is None and (position == op.key_position or name not in op.optional_inputs):
                raise InvalidArgumentError(f"{name} must be a tensor, got None")
        attrs = op.canonical(metas, given)
        outputs = op.infer(metas, attrs)
        for name, meta in zip(op.outputs, outputs, strict=True):
            if meta is not None:
                size = math.prod(extent for extent in meta.values.shape if extent is not None)
                require_within(f"the size of the output {name}, of shape {meta.shape},", size, MAX_OUTPUT_ELEMENTS)
        # A Meta of unknown size gives no range, and stands for a tensor only where no index is read.
        is_known = not any(isinstance(t, Meta) and None in t.shape for t in tensors)
        return Analysis(op, forms, attrs, outputs, op.ranges(metas, attrs) if is_known else {})
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise


def decide(analysis: Analysis, settings: Settings) -> Explanation:
    op, key = analysis.op, analysis.forms[analysis.op.key_position]
    assert key is not None
    arguments = Arguments(analysis.forms, analysis.attrs, analysis.ranges)
    return resolve(op, _place_of(analysis), key.meta.layout, key.meta.dtype, settings, arguments)


def _place_of(analysis: Analysis) -> Place:
    named = zip(analysis.op.inputs, analysis.forms, strict=True)
    devices = {form.place: name for name, form in named if form and form.place is not CPU}
    if len(devices) > 1:
        where = " and ".join(f"{name} is on {place}" for place, name in devices.items())
        raise InvalidArgumentError(f"{analysis.op.name}: {where}; move them to one device")
    return next(iter(devices), CPU)


def make_plan(
    analysis: Analysis, settings: Settings, new_context: Callable[[Place, int | None], Context] = Context
) -> Plan:
    decision = decide(analysis, settings)
    if (kernel := decision.kernel) is None:
        raise decision.error()
    context = new_context(decision.runs_on, settings.threads)
    attrs = accepted_by(kernel, analysis.op, analysis.attrs)
    call: Callable[..., Any] = functools.partial(kernel.function, context, **attrs)
    if decision.runs_on is not CPU:
        call = functools.partial(_on_device, decision.runs_on, call)
    needs_preparing = bool(analysis.ranges or analysis.op.validate or decision.transforms)
    simple_outputs = tuple(_simple_form(meta, decision) for meta in analysis.outputs)
    return Plan(analysis, settings, decision, kernel, call, needs_preparing, simple_outputs)


def _on_device(place: Place, call: Callable[..., Any], *tensors: Any) -> Any:
    with kind_of(place).activate(place.device):
        return call(*tensors)


def _simple_form(meta: Meta | None, decision: Explanation) -> Form | None:
    if meta is None or meta.layout in STRUCTURED or decision.transforms or decision.runs_on is not CPU:
        return None
    return form_of(meta.shape, meta.dtype, meta.layout, CPU, True)
