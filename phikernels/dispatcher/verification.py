"""The option `verify`: runs `reference` too, and compares."""

from collections.abc import Callable, Sequence
from typing import Any

from phikernels.core import lists
from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.planning import Plan, make_plan
from phikernels.dispatcher.settings import changed, using
from phikernels.errors import VerificationError
from phikernels.registry.entries import REFERENCE
from phikernels.tensors.comparison import difference


def verifier(plan: Plan, tensors: Sequence[Any]) -> Callable[[Any], None] | None:
    """Prepare, before the kernel runs, the function that checks its outputs."""
    if plan.kernel.key.backend == REFERENCE:
        return None
    op = plan.analysis.op
    on_reference = changed(plan.settings, backends=(REFERENCE,), fallback="allow", verify=False)
    named = zip(op.inputs, tensors, strict=True)
    inputs = [
        lists.mapped(lambda x: x._copied(x.dtype), value) if name in op.mutates else value for name, value in named
    ]

    def verify(outputs: Any) -> None:
        try:
            oracle = make_plan(plan.analysis, on_reference)
        except NotImplementedError as error:
            error.add_note("verify=True needs a reference kernel to compare with")
            raise
        with using(on_reference):
            expected = execute(oracle, inputs)
        if len(op.outputs) == 1:
            outputs, expected = (outputs,), (expected,)
        pairs = zip(lists.labelled(op.outputs, outputs), lists.labelled(op.outputs, expected), strict=True)
        for (_, label, found), (_, _, wanted) in pairs:
            if problem := difference(label, found, wanted):
                raise VerificationError(f"the kernel {plan.kernel} disagrees with reference: {problem}")

    return verify
