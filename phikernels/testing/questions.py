"""Decides whether a generated case is a fair question for a kernel, and finds the answers to it."""

from typing import NamedTuple

import numpy as np

from phikernels.dispatcher.verification import by_label
from phikernels.tensors.comparison import host_copy, is_inexact
from phikernels.testing.backward import backward_call, with_upstream
from phikernels.testing.calls import Answers, Invocation, Results, Target
from phikernels.testing.cases import Case

# The oracle's answers for a case's forward call (True) and its gradient, which attempts on several kernels can share.
Memo = dict[bool, Answers]


class Question(NamedTuple):
    """A case, the call that the kernel gets for it, and what the oracle answers."""

    case: Case
    call: Invocation
    memo: Memo

    @property
    def expected(self) -> Results:
        return self.memo[False not in self.memo].results


def posed(case: Case, target: Target, *, is_backward: bool) -> Question | None:
    """Return None if the op or its oracle refuses the case, or if the case is outside the op's domain.

    A NaN from finite inputs shows the latter. The gradient of a result that has overflowed is not asked for either.
    """
    call, forward = case.call, case.call.answers_if_valid(target)
    if forward is None or (case.is_finite and _has(forward.results, nan_only=not is_backward)):
        return None
    if not is_backward:
        return Question(case, call, {True: forward})
    case = with_upstream(case, forward.results)
    gradient_call = backward_call(case, forward.results)
    backward = gradient_call.answers_if_valid(target) if gradient_call else None
    if gradient_call is None or backward is None or (case.is_finite and _has(backward.results, nan_only=True)):
        return None
    return Question(case, gradient_call, {True: forward, False: backward})


def _has(results: Results, *, nan_only: bool) -> bool:
    floats = (host_copy(each) for each in by_label(results).values() if is_inexact(each.dtype))
    return any(np.isnan(each).any() if nan_only else not np.isfinite(each).all() for each in floats)
