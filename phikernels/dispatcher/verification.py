"""The option `verify`: checks that a kernel wrote only what its op declares, and that it agrees with `reference`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from phikernels.core import lists
from phikernels.core.devices import CPU
from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.planning import Plan, make_plan
from phikernels.dispatcher.settings import changed, using
from phikernels.errors import VerificationError
from phikernels.registry.entries import REFERENCE
from phikernels.registry.places import kind_of
from phikernels.registry.schema import Op
from phikernels.tensors.base import Tensor
from phikernels.tensors.comparison import TOLERANCES, Stated, changed_bits, disagreement, host_copy, tolerance_for
from phikernels.tensors.rulebooks import Rulebook

# Each is told of a call that fails, with its tensors as they were before it, on any thread.
on_failure: list[Callable[[Plan, Sequence[Any], VerificationError], None]] = []


def results_of(op: Op, tensors: Sequence[Any], returned: Any) -> dict[str, Any]:
    """Return by name all that a call produced: its outputs, and any other argument that it wrote in place."""
    outputs = dict(zip(op.outputs, (returned,) if len(op.outputs) == 1 else returned, strict=True))
    return outputs | {name: tensors[op.inputs.index(name)] for name in op.mutates if name not in outputs}


def by_label(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return each tensor that is present under its label, such as `x` or `xs[0]`."""
    return {label: member for _, label, member in lists.labelled(named, named.values())}


def verified(plan: Plan, tensors: Sequence[Any], run: Callable[[], Any]) -> Any:
    """Return `run()`, which carries out the plan on these tensors, after checking what its kernel did."""
    op, originals = plan.analysis.op, _each(_preserved, tensors)
    try:
        outputs = run()
        if write := _undeclared_write(op, originals, tensors):
            raise VerificationError(f"the kernel {plan.kernel} changed an input that is not in `mutates`: {write}")
        if plan.kernel.key.backend != REFERENCE and not op.random:
            _compare(plan, originals, by_label(results_of(op, tensors, outputs)))
    except VerificationError as error:
        for report in on_failure:
            report(plan, originals, error)
        raise
    return outputs


def _each(change: Callable[[Tensor], Tensor], tensors: Sequence[Any]) -> list[Any]:
    return [value if isinstance(value, Rulebook) else lists.mapped(change, value) for value in tensors]


def _preserved(value: Tensor) -> Tensor:
    return value if value.frozen and value.place is CPU else value._copied(value.dtype)


def _undeclared_write(op: Op, originals: Sequence[Any], tensors: Sequence[Any]) -> str | None:
    arguments = list(lists.labelled(op.inputs, tensors))
    written = [each for name, _, each in arguments if name in op.mutates]
    for (name, label, now), (_, _, before) in zip(arguments, lists.labelled(op.inputs, originals), strict=True):
        if now is before or name in op.mutates:
            continue
        # In `add_(x, x)`, the second argument changes with the first.
        if any(each.place == now.place and kind_of(now.place).shares_memory(each.data, now.data) for each in written):
            continue
        if change := changed_bits(label, host_copy(before), host_copy(now)):
            return change
    return None


def _compare(plan: Plan, originals: Sequence[Any], found: Mapping[str, Tensor]) -> None:
    op = plan.analysis.op
    on_reference = changed(plan.settings, backends=(REFERENCE,), fallback="allow", verify=False, prefer=(), tuned=None)

    def answers(change: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        inputs = _each(change, originals)
        with using(on_reference):
            return by_label(results_of(op, inputs, execute(make_plan(plan.analysis, on_reference), inputs)))

    try:
        expected = answers(_preserved)
    except NotImplementedError as error:
        error.add_note("verify=True needs a reference kernel to compare with")
        raise
    if problem := disagreement(found, expected, _tolerances(plan), answers):
        raise VerificationError(f"the kernel {plan.kernel} disagrees with reference: {problem}")


def _tolerances(plan: Plan) -> Stated:
    stated, single = plan.analysis.op.tolerance, np.dtype(np.float32)
    if plan.settings.tf32 and plan.decision.runs_on is not CPU:
        # TF32 has as many significant bits as float16.
        return {**stated, single: max(tolerance_for(single, stated), TOLERANCES["float16"])}
    return stated
