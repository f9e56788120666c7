"""The door that every call passes.

A call's plan depends only on the op, the options, the attributes and the forms of the tensors. It is made once for
each such signature, and kept until the registry changes.
"""

from typing import Any

from phikernels import registry
from phikernels.discovery import find_op
from phikernels.errors import InvalidArgumentError
from phikernels.execution import execute, execute_observed
from phikernels.explanations import Explanation
from phikernels.metas import Meta
from phikernels.notices import announce
from phikernels.planning import Plan, analyse, bind, decide, make_plan
from phikernels.registry import derived as plans
from phikernels.schema import Attrs, Op
from phikernels.settings import chosen, current
from phikernels.tensors import Tensor
from phikernels.tracing import open_traces

# Sparse tensors change shape on every training step, so their plans must not pile up.
MAX_PLANS = 2048
SCALARS: frozenset[type] = frozenset({bool, int, float, str, type(None)})
IMMUTABLE = SCALARS | {tuple}
PLAIN = IMMUTABLE | {list}


def dispatch(op: str, /, *tensors: Any, **attrs: Any) -> Any:
    """Run the op named `op`. Tensors are positional and may be plain arrays; attributes go by keyword.

    An op with one output returns a Tensor, and any other a tuple.
    """
    try:
        plan = plans[_signature(op, tensors, attrs)]
    except (KeyError, AttributeError, TypeError):
        plan = None
    if plan is None:
        definition = find_op(op)
        tensors, attrs = bind(definition, tensors, attrs)
        plan = _find_plan(definition, tensors, attrs)
    if plan.settings.verify or open_traces.get():
        return execute_observed(plan, tensors)
    return execute(plan, tensors)


def _signature(op: str, tensors: tuple[Any, ...], attrs: Attrs) -> tuple[Any, ...]:
    """Raises AttributeError for a tensor argument that is not yet a Tensor."""
    signature: tuple[Any, ...] = (op, chosen.get())
    for tensor in tensors:
        signature += (None if tensor is None else tensor._form,)
    if attrs:
        # As text, because 1, 1.0 and True are equal as keys, and so are 0.0 and -0.0.
        signature += (repr(attrs) if PLAIN.issuperset(map(type, attrs.values())) else object(),)
    return signature


def _find_plan(op: Op, tensors: tuple[Any, ...], attrs: Attrs) -> Plan:
    for name, value in zip(op.inputs, tensors, strict=True):
        if isinstance(value, Meta):
            raise InvalidArgumentError(f"{op.name}: {name} is a Meta, which has no data; only `infer` takes one")
    signature = _signature(op.name, tensors, attrs)
    plan: Plan | None = plans.get(signature)
    if plan is not None:
        return plan
    # Under the lock, so that no plan outlives the registry that it was made from.
    with registry.lock:
        plan = make_plan(analyse(find_op(op.name), tensors, attrs), current())
        announce(plan)
        if plan.decision.repeatable and _is_plain(attrs, PLAIN) and _is_plain(plan.analysis.attrs, IMMUTABLE):
            if len(plans) >= MAX_PLANS:
                plans.clear()
            plans[signature] = plan
    return plan


def _is_plain(attrs: Attrs, types: frozenset[type]) -> bool:
    """Whether the attributes are scalars or flat sequences of them, which their text describes in full."""
    return all(
        type(value) in SCALARS or (type(value) in types and SCALARS.issuperset(map(type, value)))
        for value in attrs.values()
    )


def infer(op: str, /, *tensors: Any, **attrs: Any) -> Any:
    """The Meta of each output that `dispatch` would return, without running anything. Metas may stand for tensors."""
    definition = find_op(op)
    outputs = analyse(definition, *bind(definition, tensors, attrs)).outputs
    return outputs[0] if len(outputs) == 1 else outputs


def explain(op: str, /, *tensors: Any, **attrs: Any) -> Explanation:
    """Which kernel `dispatch` would choose, why each other one loses, and what would be converted. Print it."""
    definition = find_op(op)
    return decide(analyse(definition, *bind(definition, tensors, attrs)), current())


def as_tuple(outputs: Any) -> tuple[Tensor | None, ...]:
    """What `dispatch` returned, with one entry for each output."""
    return outputs if isinstance(outputs, tuple) else (outputs,)
