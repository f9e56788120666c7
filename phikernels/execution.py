"""Carries out a plan: check the data, convert it, run the kernel, collect the results."""

import time
from collections.abc import Sequence
from typing import Any

from phikernels import transforms
from phikernels.bounds import check_range
from phikernels.comparison import difference
from phikernels.errors import InvalidArgumentError, VerificationError, open_with
from phikernels.places import kind_of
from phikernels.planning import Plan, make_plan
from phikernels.results import as_expected, collect
from phikernels.settings import settings_of, using
from phikernels.tracing import Call, open_traces


def execute(plan: Plan, tensors: Sequence[Any]) -> Any:
    if plan.needs_preparing:
        tensors = _prepared(plan, tensors)
    try:
        returned = plan.call(*tensors)
    except Exception as error:
        if isinstance(error, InvalidArgumentError):
            open_with(plan.analysis.op.name, error)
        error.add_note(f"raised in the kernel {plan.kernel}")
        raise
    if len(forms := plan.simple_outputs) == 1:
        return as_expected(returned, forms[0]) or collect(plan, returned)
    return collect(plan, returned)


def _prepared(plan: Plan, tensors: Sequence[Any]) -> Sequence[Any]:
    analysis, op = plan.analysis, plan.analysis.op
    try:
        for name, valid in analysis.ranges.items():
            if (index := tensors[op.inputs.index(name)]) is not None:
                check_range(name, index, valid)
        if op.validate:
            op.validate(*tensors, **analysis.attrs)
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    return transforms.apply(op, plan.decision.transforms, tensors) if plan.decision.transforms else tensors


def execute_observed(plan: Plan, tensors: Sequence[Any]) -> Any:
    """`execute`, timed for any open traces and verified if the options ask."""
    decision, traces = plan.decision, open_traces.get()
    kind, device = kind_of(decision.runs_on), decision.runs_on.device
    if traces:
        kind.synchronize(device)
    start = time.perf_counter()
    outputs = execute(plan, tensors)
    if traces:
        kind.synchronize(device)
        call = Call(plan.kernel.key, time.perf_counter() - start, decision.transforms, decision.fallback)
        for calls in traces:
            calls.append(call)
    if plan.settings.verify and plan.kernel.key.backend != "reference":
        _verify(plan, tensors, outputs)
    return outputs


def _verify(plan: Plan, tensors: Sequence[Any], outputs: Any) -> None:
    on_reference = settings_of(("reference",), "allow", plan.settings.threads, False)
    try:
        oracle = make_plan(plan.analysis, on_reference)
    except NotImplementedError as error:
        error.add_note("verify=True needs a reference kernel to compare with")
        raise
    with using(on_reference):
        expected = execute(oracle, tensors)
    names = plan.analysis.op.outputs
    if len(names) == 1:
        outputs, expected = (outputs,), (expected,)
    for name, found, wanted in zip(names, outputs, expected, strict=True):
        if problem := difference(name, found, wanted):
            raise VerificationError(f"the kernel {plan.kernel} disagrees with reference: {problem}")
