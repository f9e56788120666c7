"""The plan: a decision, prepared so that a repeated call does as little as possible."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from phikernels.core.devices import CPU, Place
from phikernels.core.layouts import STRUCTURED
from phikernels.core.metas import Meta
from phikernels.dispatcher.analysis import Analysis
from phikernels.dispatcher.context import Context
from phikernels.dispatcher.explanations import Explanation
from phikernels.dispatcher.resolution import Answer, Answers, resolve
from phikernels.dispatcher.settings import Settings, changed, using
from phikernels.dispatcher.tracing import watchers
from phikernels.registry.entries import COMPOSITE, Kernel
from phikernels.registry.signatures import attributes_of
from phikernels.registry.tables import registry
from phikernels.tensors.forms import Form, form_of


@dataclass(slots=True)
class Plan:
    analysis: Analysis
    settings: Settings
    decision: Explanation
    kernel: Kernel
    # The kernel, with its context and attributes bound.
    call: Callable[..., Any]
    # The plan holds for as long as these `supports` functions give the same answers.
    answers: tuple[Answer, ...]
    # False if the tensors go to the kernel as they are, with nothing to check or convert.
    needs_preparing: bool
    # Whether the call is verified or watched.
    is_observed: bool
    # The form of each output that is expected to be a bare array, with nothing to convert.
    simple_outputs: list[Form | None]
    # That form, if the op has no other output and runs on the host.
    sole_output: Form | None
    # True until its first call, for which the `supports` functions have just been asked.
    is_new: bool = False
    # The plan that took its place when an answer changed.
    replacement: "Plan | None" = None


def make_plan(
    analysis: Analysis,
    settings: Settings,
    new_context: Callable[[Place, int | None], Context] = Context,
    *,
    answers: Answers | None = None,
    among: Callable[[Kernel], bool] | None = None,
) -> Plan:
    """Resolve a call and bind the winning kernel, or raise. `answers` and `among` are as for `resolve`."""
    op, answers = analysis.op, answers or {}
    decision = resolve(analysis, settings, answers, among)
    if (kernel := decision.kernel) is None:
        raise decision.error()
    place = decision.runs_on
    context = new_context(place, settings.threads)
    context.outputs, context.tf32, context._unneeded = analysis.outputs, settings.tf32, analysis.unneeded
    context.team = settings.team
    if op.geometry:
        context._geometry = op.geometry(*analysis.metas, **analysis.attrs)
    attrs, taken = analysis.attrs, attributes_of(kernel, op)
    if len(taken) < len(attrs):
        attrs = {name: attrs[name] for name in taken}
    if attrs.get(name := op.annotations.place_attribute or ""):
        attrs = attrs | {name: place}
    call: Callable[..., Any] = functools.partial(kernel.function, context, **attrs)
    if registry.backends.get(kernel.key.backend) is COMPOSITE:
        others = tuple(name for name in settings.backends or () if name != COMPOSITE.name)
        call = functools.partial(_under, changed(settings, backends=others or None), call)
    elif place is not CPU:
        call = functools.partial(_on_device, context._kind.activate, place.device, call)
    is_simple, forms = place == decision.place and not op.mutates, []
    for transform in decision.transforms:
        is_simple = is_simple and transform.kind != "layout"
    for meta in analysis.outputs:
        is_bare = is_simple and type(meta) is Meta and meta.layout not in STRUCTURED
        forms.append(form_of(meta.shape, meta.dtype, meta.layout, place, True) if is_bare else None)
    needs_preparing = bool(analysis.ranges or op.validate or op.mutates or decision.transforms)
    sole = forms[0] if len(forms) == 1 and place is CPU and not analysis.unneeded else None
    is_observed = settings.verify or bool(watchers)
    return Plan(
        analysis, settings, decision, kernel, call, (*answers.values(),), needs_preparing, is_observed, forms, sole
    )


def _under(settings: Settings, call: Callable[..., Any], *tensors: Any) -> Any:
    with using(settings):
        return call(*tensors)


def _on_device(activate: Callable[[int], Any], device: int, call: Callable[..., Any], *tensors: Any) -> Any:
    with activate(device):
        return call(*tensors)
