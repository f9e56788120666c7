"""Tries one case on one kernel."""

import enum
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import phikernels
from phikernels.core import lists
from phikernels.dispatcher.explanations import Cause
from phikernels.dispatcher.verification import by_label
from phikernels.errors import InvalidArgumentError, cause_of
from phikernels.registry.entries import REFERENCE
from phikernels.registry.links import link_of
from phikernels.tensors.comparison import is_inexact
from phikernels.testing import isolation
from phikernels.testing.backward import backward_call, equivalents, with_masks, with_unused_outputs, with_upstream
from phikernels.testing.calls import Invocation, Results, Target
from phikernels.testing.casefiles import Arrays, archive_or_error
from phikernels.testing.cases import Case
from phikernels.testing.differences import against_differences
from phikernels.testing.inspection import Inspection, Rigor
from phikernels.testing.questions import Memo
from phikernels.testing.state import stale_result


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
    # The case, with the results that were expected.
    case: Case | None = None
    # For a failure: what set the call apart from the case's plain one.
    condition: str = ""
    # Whether another kernel supplied the answers.
    is_compared: bool = False
    is_shrunk: bool = False
    # Whether the failure is that the op or `reference` refuses the case, so that the kernel is not to blame.
    is_refused: bool = False
    # Whether the call had no element to compute, so that a pass says little.
    is_empty: bool = False
    omitted: frozenset[str] = frozenset()
    warnings: frozenset[str] = frozenset()


class Doing(NamedTuple):
    """What a child process tells its parent before each case, in case it crashes."""

    call: str
    # The arrays of a case file, or why there are none.
    archive: Arrays | str | None = None
    is_backward: bool = False


class Attempt:
    """A case put to a kernel of the case's op, or with `is_backward` of its gradient op.

    It remembers how far it came, for the report of a failure.
    """

    def __init__(
        self, case: Case, target: Target, *, is_backward: bool, rigor: Rigor = Rigor.THOROUGH, memo: Memo | None = None
    ) -> None:
        self.case, self.target, self.is_backward, self.rigor = case, target, is_backward, rigor
        self.call = self.forward = case.call
        self.memo = {} if memo is None else memo
        self.omitted: set[str] = set()
        self.is_refused = False

    def make(self) -> Trial:
        try:
            trial = self._make()
        except (Exception, SystemExit) as error:
            trial = self._failure(described(error))
            self.is_refused |= isinstance(error, InvalidArgumentError) and not self.call.is_valid()
        return replace(trial, omitted=frozenset(self.omitted), is_refused=self.is_refused)

    def _make(self) -> Trial:
        saved: Results = {}
        if self.is_backward:
            self._announce()
            saved = self._expected(self.case.outputs)[0]
            if not saved:
                return Trial(Status.UNCHECKED, f"no {self.case.op.name} kernel can supply the forward's outputs")
            self.case = with_upstream(self.case, saved)
            if (call := backward_call(self.case, saved)) is None:
                return Trial(Status.NOT_REGISTERED)
            self.call = call
        if refusal := self._refusal(self.call):
            return refusal
        self._announce()
        known = self.case.gradients if self.is_backward else self.case.outputs
        expected, oracle = self._expected(known)
        expected |= known
        is_trusted = oracle is not None and (oracle.backend == REFERENCE or oracle.over_reference)
        is_independent = is_trusted and self.call.decide(oracle or self.target).kernel is not self._kernel(self.call)
        # A kernel's answers for itself are not kept, or a replay would fail once it is mended.
        if is_independent and not self.call.op.random:
            case = self.case
            self.case = replace(case, gradients=expected) if self.is_backward else replace(case, outputs=expected)
        if failure := self._inspect(expected, saved):
            return failure
        trial = (
            Trial(Status.PASSED, is_compared=True)
            if is_independent
            else self._judge_alone(saved, is_trusted, bool(known))
        )
        is_empty = all(0 in each.data.shape for each in by_label(expected).values())
        return replace(trial, case=self.case, is_empty=is_empty, warnings=frozenset(self._detached(expected)))

    def _announce(self) -> None:
        """Give the parent process the call and the case, which it will need if this process crashes."""
        # A case that came from a file can be read again.
        is_new = self.case.generated or self.target.key
        isolation.announce(
            lambda: Doing(str(self.call), archive_or_error(self.case) if is_new else None, self.is_backward)
        )

    def _expected(self, known: Mapping[str, Any]) -> tuple[Results, Target | None]:
        """Return the oracle's results, and the oracle. A case file can stand in for a kernel that `reference` lacks."""
        is_forward = self.call is self.forward
        try:
            answers = self.memo.get(is_forward) or self.call.answers(None if known else self.target)
        except InvalidArgumentError:
            # An oracle other than the kernel under test has refused the call.
            self.is_refused = self.call.is_valid() and any(self.call.oracles())
            raise
        if answers and answers.oracle.backend == REFERENCE:
            self.memo[is_forward] = answers
        return (dict(answers.results), answers.oracle) if answers else (dict(known), None)

    def _kernel(self, call: Invocation) -> object:
        return call.decide(self.target).kernel

    def _refusal(self, call: Invocation) -> Trial | None:
        """Say why the call does not reach the kernel under test."""
        decision = call.decide(self.target)
        if decision.kernel:
            return None
        declines = [loser.reason for loser in decision.rejected if loser.cause is Cause.DECLINED]
        return Trial(Status.DECLINED, declines[0]) if declines else Trial(Status.NOT_REGISTERED)

    def _inspect(self, expected: Results, saved: Results) -> Trial | None:
        first = self.call
        for call, inspection in self._inspections(
            Inspection(first, self.target, expected, self.omitted, self.case.generated), saved
        ):
            self.call = call
            if found := inspection.fault(call, self.rigor) if call is first else inspection.wrong_result(call):
                break
        else:
            self.call = first
            if self.rigor is Rigor.STATEFUL and not first.op.random:
                with np.errstate(all="ignore"):
                    found = stale_result(self.case, first, self.target, self.is_backward, self.omitted)
        if not found:
            return None
        self.call, fault = found
        return self._failure(fault)

    def _inspections(self, first: Inspection, saved: Results) -> Iterator[tuple[Invocation, Inspection]]:
        yield first.asked, first
        for call in with_masks(self.case, saved) if self.is_backward and self.rigor >= Rigor.VARIED else ():
            if self._kernel(call):
                needed = {name: value for name, value in first.expected.items() if name not in call.analysis.unneeded}
                yield call, replace(first, expected=needed)
        if self.is_backward and self.rigor >= Rigor.THOROUGH:
            yield from (
                (call, first) for call in equivalents(self.case, first.asked, self.target) if self._kernel(call)
            )
            for call, with_zeros in with_unused_outputs(self.case, first.asked):
                if self._kernel(call) and (answers := with_zeros.answers(self.target)):
                    # The op may infer no gradient at all for an input that only the absent one reaches.
                    inferred = dict(zip(call.op.outputs, call.analysis.outputs, strict=True))
                    results = {name: value for name, value in answers.results.items() if inferred.get(name)}
                    yield call, replace(first, asked=with_zeros, expected=results)

    def _judge_alone(self, saved: Results, is_trusted: bool, has_answers: bool) -> Trial:
        """Judge a kernel that is its own oracle: `reference`'s, a composite one, or one with no match in either."""
        doubt = None
        if self.is_backward and self.rigor >= Rigor.THOROUGH and is_inexact(self.call.analysis.key.dtype):
            verdict = against_differences(self.case, saved, self.target)
            if verdict.fault:
                return self._failure(verdict.fault)
            if self.case.op.random:
                self.omitted.add("finite differences: the forward op is random")
            elif not verdict.compared:
                doubt = "finite differences apply to none of its calls"
        if not is_trusted and not self.call.op.random:
            doubt = "no fault was found, but reference has no such kernel to compare its values with"
        return Trial(Status.UNCHECKED, doubt) if doubt and not has_answers else Trial(Status.PASSED)

    def _detached(self, results: Results) -> Iterator[str]:
        """Warn of each floating output that the op's gradient ignores, since a loss that uses it trains wrongly."""
        op = self.call.op
        for name in op.outputs if op.grad else ():
            is_floating = any(is_inexact(each.dtype) for each in lists.members(results.get(name)))
            if is_floating and name not in link_of(op).differentiable:
                yield (
                    f"the floating output {name} of {op.name} has no gradient, so it is detached; "
                    f"give {op.grad} an input {name}_grad if it should have one"
                )

    def _failure(self, fault: str) -> Trial:
        return Trial(Status.FAILED, f"{self.call}\n{fault}", self.case, self.call.note)


def described(error: BaseException) -> str:
    """Describe an exception, with its notes and the innermost place outside phikernels that it came through."""
    ours = Path(phikernels.__file__).parent
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if ours not in Path(frame.filename).parents]
    where = [f"at {frame.filename}:{frame.lineno}, in {frame.name}" for frame in frames[-1:]]
    return "\n".join([cause_of(error), *getattr(error, "__notes__", ()), *where])
