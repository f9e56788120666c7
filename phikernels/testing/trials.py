"""Tries one case on one kernel."""

import enum
import itertools
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import phikernels
from phikernels.core.dtypes import is_floating
from phikernels.core.layouts import serving
from phikernels.dispatcher.explanations import Cause
from phikernels.errors import cause_of
from phikernels.registry.entries import KernelKey
from phikernels.tensors.base import Tensor
from phikernels.testing.backward import backward_call, forward_call, variants, with_out_grad
from phikernels.testing.calls import Call, Outputs
from phikernels.testing.cases import Case
from phikernels.testing.differences import against_differences
from phikernels.testing.inspection import faults


class Status(enum.StrEnum):
    """In order of precedence."""

    FAILED = "failed"
    PASSED = "passed"
    UNCHECKED = "unchecked"
    DECLINED = "declined"
    NOT_REGISTERED = "not registered"


def prevailing(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=list(Status).index)


@dataclass(frozen=True)
class Trial:
    status: Status
    reason: str = ""
    # For a failure: the case, with the results that were expected.
    case: Case | None = None


class Attempt:
    """A case put to a backend, for the case's op or for its gradient op. It remembers how far it came, for a failure.

    With `exact`, only the kernel of that very key may serve; otherwise any of the backend's.
    """

    def __init__(self, case: Case, key: KernelKey, *, exact: bool) -> None:
        self.case, self.key, self.exact = case, key, exact
        self.is_backward = key.op != case.op.name
        self.call = forward_call(case)

    def make(self) -> Trial:
        try:
            return self._make()
        except Exception as error:
            return self._failure(described(error))

    def _make(self) -> Trial:
        saved: Outputs = {}
        if self.is_backward:
            if not (self.case.outputs or self.call.oracle(self.key.backend)):
                return Trial(Status.UNCHECKED, f"no {self.case.op.name} kernel can supply the forward's outputs")
            saved = self._answers(self.case.outputs)
            self.case = with_out_grad(self.case, saved)
            if (call := backward_call(self.case, saved)) is None:
                return Trial(Status.NOT_REGISTERED)
            self.call = call
        if refusal := self._refusal(self.call):
            return refusal
        known = self.case.gradients if self.is_backward else self.case.outputs
        is_independent = self.call.oracle(self.key.backend) != self.key.backend
        expected = self._answers(known) | dict(known)
        # A backend's answers for itself are not kept, or a replay would fail once it is mended.
        if is_independent and self.is_backward:
            self.case = replace(self.case, gradients=expected)
        elif is_independent:
            self.case = replace(self.case, outputs=expected)
        if failure := self._inspect(expected):
            return failure
        return Trial(Status.PASSED) if is_independent else self._judge_alone(saved, has_answers=bool(known))

    def _answers(self, known: Mapping[str, Tensor | None]) -> Outputs:
        """A case file can stand in for a kernel that `reference` lacks."""
        return (
            dict(known) if known and not self.call.decide("reference").kernel else self.call.answers(self.key.backend)
        )

    def _refusal(self, call: Call) -> Trial | None:
        """Why the call does not reach the kernel under test."""
        decision = call.decide(self.key.backend)
        if decision.kernel and (decision.kernel.key == self.key or not self.exact):
            return None
        declines = [loser.reason for loser in decision.rejected if loser.cause is Cause.DECLINED]
        # A backend's kernels for a call are asked in the order of `serving`, until one accepts.
        asked = serving(decision.layout)[: None if decision.kernel is None else 1]
        if declines and (not self.exact or (decision.dtype == self.key.dtype and self.key.layout in asked)):
            return Trial(Status.DECLINED, declines[0])
        return Trial(Status.NOT_REGISTERED)

    def _inspect(self, expected: Outputs) -> Trial | None:
        backend, first = self.key.backend, self.call
        others = variants(self.case, first, backend) if self.is_backward else ()
        for call in itertools.chain([first], (other for other in others if not self._refusal(other))):
            self.call = call
            if fault := next(faults(call, backend, expected, repeat=call is first), None):
                return self._failure(fault)
        self.call = first
        return None

    def _judge_alone(self, saved: Outputs, has_answers: bool) -> Trial:
        """The outcome for a kernel that is its own oracle: `reference`'s, or one that `reference` has no match for."""
        doubt = None
        if self.is_backward and is_floating(self.key.dtype):
            verdict = against_differences(self.case, saved, self.key.backend)
            if verdict.fault:
                return self._failure(verdict.fault)
            doubt = None if verdict.compared else "finite differences apply to none of its calls"
        if self.key.backend != "reference":
            doubt = "no fault was found, but reference has no such kernel to compare its values with"
        return Trial(Status.UNCHECKED, doubt) if doubt and not has_answers else Trial(Status.PASSED)

    def _failure(self, fault: str) -> Trial:
        return Trial(Status.FAILED, f"{self.call}\n{fault}", self.case)


def described(error: Exception) -> str:
    """An exception, with its notes and the innermost place outside phikernels that it came through."""
    ours = Path(phikernels.__file__).parent
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if ours not in Path(frame.filename).parents]
    where = [f"at {frame.filename}:{frame.lineno}, in {frame.name}" for frame in frames[-1:]]
    return "\n".join([cause_of(error), *getattr(error, "__notes__", ()), *where])
