"""`dispatch`, `infer` and `explain`.

A call's plan depends only on the registry, the op, the options, the attributes and the forms of the tensors. It is made
once for each combination of those, and kept unless a kernel's `supports` changes its answer.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from phikernels.core.caches import cache
from phikernels.core.devices import Place
from phikernels.core.metas import Meta
from phikernels.dispatcher.analysis import analyse, analyse_forms
from phikernels.dispatcher.arguments import Arguments, as_argument, bind, bind_to_inspect, finish_writes, is_copied
from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.explanations import Explanation
from phikernels.dispatcher.notices import announced
from phikernels.dispatcher.observation import execute_observed
from phikernels.dispatcher.planning import Plan, make_plan
from phikernels.dispatcher.resolution import Answers, ask_supports, resolve
from phikernels.dispatcher.settings import Settings, chosen, current
from phikernels.dispatcher.tracing import open_traces
from phikernels.errors import InvalidArgumentError
from phikernels.registry.discovery import find_op
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor, wrapped

# The longest list attribute that a kept plan may have.
MAX_ITEMS = 256
NUMPY_DTYPES = [np.dtype(code) for code in (*"?bhilqBHILQefdFD", "bfloat16", "float8_e4m3fn", "float8_e5m2")]
# Immutable types whose `repr` describes a value in full.
SCALARS: frozenset[type] = frozenset(
    {bool, int, float, complex, str, type(None), Place}
    | {dtype.type for dtype in NUMPY_DTYPES}
    | {type(dtype) for dtype in NUMPY_DTYPES}
)
# Of those, the types whose values are the same if they are equal.
EXACT: frozenset[type] = frozenset({bool, int, str, type(None)} | {np.dtype(code).type for code in "?bhilqBHILQ"})


def dispatch(op: str, /, *tensors: Any, **attrs: Any) -> Any:
    """Run the op named `op`. Tensors are positional and may be plain arrays; attributes go by keyword.

    An op with one output returns a Tensor, or a list of them, and any other op returns a tuple.
    """
    described = _described(attrs) if attrs else ()
    arguments = []
    key: tuple[Any, ...] = registry.revision, op, chosen.get(), described
    for tensor in tensors:
        if type(tensor) is not Tensor and tensor is not None and type(tensor := wrapped(tensor)) is not Tensor:
            return _bind_and_run(op, tensors, attrs)
        arguments.append(tensor)
        key += (None if tensor is None else tensor._form,)
    if described is None or type(op) is not str or (plan := _kept_plan(*key)) is None:
        return _bind_and_run(op, tensors, attrs)
    if plan.answers:
        plan = _still_valid(plan)
    if plan.is_observed or open_traces.get():
        return execute_observed(plan, arguments)
    return execute(plan, arguments)


def _described(attrs: Attrs) -> tuple[Any, ...] | None:
    """Return the attributes as a key in which 1, 1.0 and True differ, as do 0.0 and -0.0. None if they cannot be."""
    described: tuple[Any, ...] = ()
    for name, value in attrs.items():
        kind = type(value)
        if kind in EXACT:
            described += ((name, value, kind, None),)
        elif kind in SCALARS:
            described += ((name, value, kind, repr(value)),)
        elif (kind is tuple or kind is list) and len(value) <= MAX_ITEMS and SCALARS.issuperset(map(type, value)):
            described += ((name, tuple(value), kind, repr(value)),)
        else:
            return None
    return described


def _bind_and_run(name: str, arguments: Arguments, keywords: Attrs) -> Any:
    op = find_op(name)
    tensors, attrs, written = bind_to_run(op, arguments, keywords)
    outputs = run(plan_for(op, tensors, attrs, current()), tensors)
    finish_writes(written)
    return outputs


def run(plan: Plan, tensors: Sequence[Any]) -> Any:
    return (execute_observed if plan.is_observed or open_traces.get() else execute)(plan, tensors)


def plan_for(op: Op, tensors: Sequence[Any], attrs: Attrs, settings: Settings) -> Plan:
    """Find or make the plan of a call whose arguments are bound."""
    forms: tuple[Any, ...] = ()
    for tensor in tensors:
        if type(tensor) is list:
            forms += (tuple([each._form for each in tensor]),)
        else:
            forms += (None if tensor is None else tensor._form,)
    described = _described(attrs) if attrs else ()
    if described is None:
        # Converted now, so that `torch.float32` or a tensor with no axes finds the plan of the plain value.
        converters = op.annotations.converters
        attrs = attrs | {
            name: converters[name](f"{op.name}: {name}", attrs[name]) for name in converters.keys() & attrs
        }
        described = _described(attrs)
    plan = None if described is None else _kept_plan(registry.revision, op.name, settings, described, *forms)
    if plan is None:
        return announced(make_plan(analyse(op, tensors, attrs), settings))
    return _still_valid(plan) if plan.answers else plan


# Sparse tensors change shape on every training step, so their plans must not pile up.
@cache(2048, typed=False)
def _kept_plan(
    revision: int, name: str, settings: Settings | None, described: tuple[Any, ...], *forms: Any
) -> Plan | None:
    """Return None for a call that must be bound first, and for one whose kernel could edit the attributes it shares."""
    op, attrs = registry.ops.get(name) or find_op(name), {}
    for attribute, value, kind, _ in described:
        attrs[attribute] = list(value) if kind is list else value
    if len(forms) != len(op.inputs) or not op.attribute_names.issuperset(attrs):
        return None
    if lists := op.annotations.list_inputs:
        if any(form and type(form) is not tuple for each, form in zip(op.inputs, forms, strict=True) if each in lists):
            return None
        forms = tuple([list(form) if type(form) is tuple else form for form in forms])
    analysis = analyse_forms(op, forms, attrs)
    for value in analysis.attrs.values():
        if type(value) not in SCALARS and not (type(value) is tuple and SCALARS.issuperset(map(type, value))):
            return None
    plan = announced(make_plan(analysis, settings or current()))
    plan.is_new = True
    return plan


def bind_to_run(op: Op, arguments: Arguments, keywords: Attrs) -> tuple[Arguments, Attrs, list[tuple[Any, Tensor]]]:
    """Bind, and also return what `finish_writes` needs after the call."""
    written = []

    def convert(value: Any, name: str, label: str) -> Tensor:
        tensor = as_argument(op, value, name, label)
        if isinstance(tensor, Meta):
            raise InvalidArgumentError(f"{label} is a Meta, which has no data; only `infer` and `explain` take one")
        if name in op.mutates:
            if is_copied(value, tensor) and not (isinstance(value, np.ndarray) and value.flags.writeable):
                raise InvalidArgumentError(
                    f"{label} is written in place, but this {type(value).__name__} has no memory that can be "
                    "written; pass a writable array"
                )
            written.append((value, tensor))
        return tensor

    return *bind(op, arguments, keywords, convert), written


def _still_valid(plan: Plan) -> Plan:
    """Ask each `supports` that took part in the plan, once for a call, and plan again if one changes its answer."""
    if plan.is_new:
        plan.is_new = False
        return plan
    latest = plan.replacement or plan
    for answer in latest.answers:
        reason = ask_supports(answer.kernel, answer.ask)
        if bool(reason) is not bool(answer.reason):
            asked = [*latest.answers[: latest.answers.index(answer)], answer._replace(reason=reason)]
            answers: Answers = {each.kernel: each for each in asked}
            latest = plan.replacement = announced(make_plan(plan.analysis, plan.settings, answers=answers))
            break
    return latest


def infer(op: str, /, *tensors: Any, **attrs: Any) -> Any:
    """Return the Meta of each output that `dispatch` would return, and run nothing. Metas may stand for tensors."""
    definition = find_op(op)
    outputs = analyse(definition, *bind_to_inspect(definition, tensors, attrs)).outputs
    return outputs[0] if len(outputs) == 1 else outputs


def explain(op: str, /, *tensors: Any, **attrs: Any) -> Explanation:
    """Say which kernel `dispatch` would choose, why each other one loses, and what would be converted. Print it."""
    definition = find_op(op)
    return resolve(analyse(definition, *bind_to_inspect(definition, tensors, attrs)), current())


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    """Return what `dispatch` returned, with one entry for each output."""
    return outputs if isinstance(outputs, tuple) else (outputs,)
