"""Carries out a plan: checks the data, converts it, runs the kernel, and collects the results."""

from collections.abc import Sequence
from typing import Any

from phikernels.core import lists
from phikernels.dispatcher import mutation, reordering, transforms
from phikernels.dispatcher.bounds import check_range
from phikernels.dispatcher.planning import Plan
from phikernels.dispatcher.results import collect
from phikernels.errors import InvalidArgumentError, open_with
from phikernels.tensors.base import as_expected


def execute(plan: Plan, given: Sequence[Any]) -> Any:
    tensors = _prepared(plan, given) if plan.needs_preparing else given
    try:
        returned = plan.call(*tensors)
    except Exception as error:
        if isinstance(error, InvalidArgumentError):
            open_with(plan.analysis.op.name, error)
        error.add_note(f"raised in the kernel {plan.kernel}")
        raise
    if plan.sole_output is not None and (output := as_expected(returned, plan.sole_output)) is not None:
        return output
    return collect(plan, returned, given, tensors)


def _prepared(plan: Plan, given: Sequence[Any]) -> Sequence[Any]:
    analysis, op, tensors = plan.analysis, plan.analysis.op, given
    try:
        for name, valid in analysis.ranges.items():
            index = given[op.inputs.index(name)]
            if type(index) is list:
                for _, label, member in lists.labelled([name], [index]):
                    check_range(label, member, valid)
            elif index is not None:
                check_range(name, index, valid)
        if op.validate:
            op.validate(*given, **analysis.attrs)
        if op.mutates:
            tensors = mutation.prepared(op, given)
        if plan.decision.transforms:
            tensors = reordering.to_kernel(plan, given, transforms.apply(op, plan.decision.transforms, tensors))
    except InvalidArgumentError as error:
        open_with(op.name, error)
        raise
    return tensors
