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
from phikernels.registry.places import kind_of
from phikernels.registry.signatures import accepted_by
from phikernels.registry.tables import registry
from phikernels.tensors.forms import Form, form_of


@dataclass(frozen=True, slots=True)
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
    # The form of each output that is expected to be a bare host array, with nothing to convert.
    simple_outputs: tuple[Form | None, ...]
    # That form, if the op has no other output.
    sole_output: Form | None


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
    context = new_context(decision.runs_on, settings.threads)
    context.outputs, context.tf32 = analysis.outputs, settings.tf32
    if op.geometry:
        context._geometry = op.geometry(*analysis.metas, **analysis.attrs)
    attrs = accepted_by(kernel, op, analysis.attrs)
    if attrs.get(name := op.annotations.place_attribute or ""):
        attrs[name] = decision.runs_on
    call: Callable[..., Any] = functools.partial(kernel.function, context, **attrs)
    if registry.backends.get(kernel.key.backend) is COMPOSITE:
        others = tuple(name for name in settings.backends or () if name != COMPOSITE.name)
        call = functools.partial(_under, changed(settings, backends=others or None), call)
    elif decision.runs_on is not CPU:
        call = functools.partial(_on_device, decision.runs_on, call)
    forms = tuple([_simple_form(meta, analysis, decision) for meta in analysis.outputs])
    return Plan(
        analysis,
        settings,
        decision,
        kernel,
        call,
        answers=tuple(answers.values()),
        needs_preparing=bool(analysis.ranges or op.validate or op.mutates or decision.transforms),
        is_observed=settings.verify or bool(watchers),
        simple_outputs=forms,
        sole_output=forms[0] if len(forms) == 1 else None,
    )


def _under(settings: Settings, call: Callable[..., Any], *tensors: Any) -> Any:
    with using(settings):
        return call(*tensors)


def _on_device(place: Place, call: Callable[..., Any], *tensors: Any) -> Any:
    with kind_of(place).activate(place.device):
        return call(*tensors)


def _simple_form(meta: Any, analysis: Analysis, decision: Explanation) -> Form | None:
    is_on_host = decision.runs_on is CPU and decision.place is CPU
    if not isinstance(meta, Meta) or meta.layout in STRUCTURED or not is_on_host:
        return None
    if analysis.op.mutates or any(transform.kind == "layout" for transform in decision.transforms):
        return None
    return form_of(meta.shape, meta.dtype, meta.layout, CPU, True)
