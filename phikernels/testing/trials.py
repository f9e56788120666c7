"""Tries one case on one kernel."""

import enum
import itertools
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import phikernels
from phikernels.dtypes import is_floating
from phikernels.entries import KernelKey
from phikernels.errors import KernelNotFoundError, cause_of
from phikernels.explanations import Cause
from phikernels.layouts import serving
from phikernels.tensors import Tensor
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
        try:
            if self.is_backward:
                saved = _answers(self.call, self.case.outputs)
                self.case = with_out_grad(self.case, saved)
                if (call := backward_call(self.case, saved)) is None:
                    return Trial(Status.NOT_REGISTERED)
                self.call = call
            if refusal := self._refusal(self.call):
                return refusal
            known = self.case.gradients if self.is_backward else self.case.outputs
            expected = _answers(self.call, known) | dict(known)
        except KernelNotFoundError as error:
            return Trial(Status.UNCHECKED, f"reference cannot supply the answers: {str(error).splitlines()[0]}")
        return self._inspect(expected) or self._differentiate(saved)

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
        # What `reference` answers for itself is not kept, or a replay would fail once it is mended.
        if backend != "reference":
            self.case = (
                replace(self.case, gradients=expected) if self.is_backward else replace(self.case, outputs=expected)
            )
        others = variants(self.case, first, backend) if self.is_backward else ()
        for call in itertools.chain([first], (other for other in others if not self._refusal(other))):
            self.call = call
            if fault := next(faults(call, backend, expected, repeat=call is first), None):
                return self._failure(fault)
        self.call = first
        return None

    def _differentiate(self, saved: Outputs) -> Trial:
        """Without known answers, `reference`'s gradient has so far only been compared with itself."""
        if self.key.backend == "reference" and self.is_backward and is_floating(self.key.dtype):
            verdict = against_differences(self.case, saved)
            if verdict.fault:
                return self._failure(verdict.fault)
            if not verdict.compared and not self.case.gradients:
                return Trial(Status.UNCHECKED, "finite differences apply to none of its calls")
        return Trial(Status.PASSED)

    def _failure(self, fault: str) -> Trial:
        return Trial(Status.FAILED, f"{self.call}\n{fault}", self.case)


def _answers(call: Call, known: Mapping[str, Tensor | None]) -> Outputs:
    """`reference`'s outputs. A case file can stand in for a kernel that it lacks."""
    return dict(known) if known and not call.decide("reference").kernel else call.on_reference()


def described(error: Exception) -> str:
    """An exception, with its notes and the innermost place outside phikernels that it came through."""
    ours = Path(phikernels.__file__).parent
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if ours not in Path(frame.filename).parents]
    where = [f"at {frame.filename}:{frame.lineno}, in {frame.name}" for frame in frames[-1:]]
    return "\n".join([cause_of(error), *getattr(error, "__notes__", ()), *where])
