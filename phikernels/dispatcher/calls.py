"""`dispatch`, `infer` and `explain`.

A call's plan depends only on its signature: the op, the options, the attributes and the forms of the tensors. The plan
is made once for each signature, and kept until the registry changes or a kernel's `supports` changes its answer.
"""

from typing import Any

import numpy as np
from numpy import ndarray

from phikernels.core.devices import Place
from phikernels.core.metas import Meta
from phikernels.dispatcher.analysis import analyse
from phikernels.dispatcher.arguments import Arguments, as_argument, bind, bind_to_inspect, finish_writes, is_copied
from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.explanations import Explanation
from phikernels.dispatcher.notices import announce
from phikernels.dispatcher.observation import execute_observed
from phikernels.dispatcher.planning import Plan, make_plan
from phikernels.dispatcher.resolution import Answers, ask_supports, resolve
from phikernels.dispatcher.settings import chosen, current
from phikernels.dispatcher.tracing import open_traces
from phikernels.errors import InvalidArgumentError
from phikernels.registry.discovery import find_op
from phikernels.registry.schema import Attrs, Op
from phikernels.registry.tables import registry
from phikernels.tensors.base import Tensor, wrapped

# Sparse tensors change shape on every training step, so their plans must not pile up.
MAX_PLANS = 2048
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
IMMUTABLE = SCALARS | {tuple}
PLAIN = IMMUTABLE | {list}

plans = registry.derived


def dispatch(op: str, /, *tensors: Any, **attrs: Any) -> Any:
    """Run the op named `op`. Tensors are positional and may be plain arrays; attributes go by keyword.

    An op with one output returns a Tensor, or a list of them, and any other op returns a tuple.
    """
    # This repeats `_signature`, so that the same pass wraps the arrays. A function call is a tenth of a dispatch.
    signature: tuple[Any, ...] = (op, chosen.get())
    arguments = []
    for tensor in tensors:
        if type(tensor) is ndarray:
            tensor = wrapped(tensor)
        arguments.append(tensor)
        signature += (tensor._form if type(tensor) is Tensor else _form_of(tensor),)
    try:
        plan = plans[signature + _described(attrs) if attrs else signature]
    except (KeyError, TypeError):
        plan = None
    if plan is None:
        return _bind_and_run(op, tuple(arguments), attrs)
    if plan.answers:
        plan = _still_valid(plan, op, tuple(arguments), attrs)
    if plan.is_observed or open_traces.get():
        return execute_observed(plan, arguments)
    return execute(plan, arguments)


def _signature(op: str, tensors: Arguments, attrs: Attrs) -> tuple[Any, ...]:
    return op, chosen.get(), *map(_form_of, tensors), *_described(attrs)


def _form_of(argument: Any) -> Any:
    """Return what a plan depends on. For an argument that has yet to be converted, that equals nothing else."""
    if argument is None:
        return None
    if type(argument) is list:
        try:
            return tuple([member._form for member in argument])
        except AttributeError:
            return object()
    return argument._form if isinstance(argument, Tensor) else object()


def _described(attrs: Attrs) -> tuple[Any, ...]:
    """Describe the attributes so that 1, 1.0 and True differ, and so do 0.0 and -0.0, although they are equal."""
    described: tuple[Any, ...] = ()
    for name, value in attrs.items():
        kind = type(value)
        described += (name, kind, value if kind in EXACT else repr(value) if kind in PLAIN else object())
    return described


def _bind_and_run(name: str, arguments: Arguments, keywords: Attrs) -> Any:
    op = find_op(name)
    tensors, attrs, written = bind_to_run(op, arguments, keywords)
    # Converted now, so that `torch.float32` or a tensor with no axes finds the plan of the plain value.
    for attribute in attrs.keys() & op.annotations.converters.keys():
        attrs[attribute] = op.annotations.converters[attribute](f"{op.name}: {attribute}", attrs[attribute])
    plan = plan_for(name, tensors, attrs)
    outputs = (execute_observed if plan.is_observed or open_traces.get() else execute)(plan, tensors)
    finish_writes(written)
    return outputs


def plan_for(name: str, tensors: Arguments, attrs: Attrs) -> Plan:
    """Find or make the plan of a call whose arguments are bound."""
    plan: Plan | None = plans.get(_signature(name, tensors, attrs))
    return _new_plan(name, tensors, attrs) if plan is None else _still_valid(plan, name, tensors, attrs)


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


def _still_valid(plan: Plan, name: str, tensors: Arguments, attrs: Attrs) -> Plan:
    """Ask each `supports` that took part in the plan, once, and plan again if one has changed its answer."""
    for answer in plan.answers:
        reason = ask_supports(answer.kernel, answer.ask)
        if bool(reason) is not bool(answer.reason):
            asked = [*plan.answers[: plan.answers.index(answer)], answer._replace(reason=reason)]
            return _new_plan(name, tensors, attrs, {each.kernel: each for each in asked})
    return plan


def _new_plan(name: str, tensors: Arguments, attrs: Attrs, answers: Answers | None = None) -> Plan:
    # Under the lock, so that no plan outlives the registry that it was made from.
    with registry.lock:
        plan = make_plan(analyse(find_op(name), tensors, attrs), current(), answers=answers)
        announce(plan)
        if plan.decision.repeatable and is_plain(attrs, PLAIN) and is_plain(plan.analysis.attrs, IMMUTABLE):
            if len(plans) >= MAX_PLANS:
                plans.clear()
            plans[_signature(name, tensors, attrs)] = plan
    return plan


def is_plain(attrs: Attrs, types: frozenset[type]) -> bool:
    """Say whether the attributes are scalars or short, flat sequences of them, which their text describes in full."""
    return all(
        type(value) in SCALARS
        or (type(value) in types and len(value) <= MAX_ITEMS and SCALARS.issuperset(map(type, value)))
        for value in attrs.values()
    )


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
