"""Decides which cases one kernel gets, and in what order: the samples, larger ones if it declines, and variations."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from phikernels.registry import listing
from phikernels.registry.discovery import find_op
from phikernels.registry.entries import KernelKey
from phikernels.registry.schema import Op
from phikernels.testing.backward import all_cases, forwards_of
from phikernels.testing.calls import Target
from phikernels.testing.cases import Case, case_of, labellings, sample_cases
from phikernels.testing.coverage import Coverage
from phikernels.testing.inspection import Rigor
from phikernels.testing.shrinking import shrunk
from phikernels.testing.trials import Attempt, Status, Trial
from phikernels.testing.variations.enlarging import enlarged
from phikernels.testing.varying import Depth, Varying

# How many larger cases a kernel gets, if it declined any sample.
LARGER_CASES = 4
# At an effort of 1, how many of its first samples are followed by other calls in the same memory.
STATEFUL_SAMPLES = 4


def sample_trials(key: KernelKey, variant: str | None, depth: Depth, coverage: Coverage) -> Iterator[Trial]:
    """Try the op's own samples, and the cases of each op whose gradient it is. A failure comes shrunk."""
    op, target = find_op(key.op), Target(key.backend, variant, key)
    sources: list[tuple[Op, Iterable[Case], bool]] = [(op, sample_cases(op, key.dtype), False)]
    for forward in forwards_of(op):
        # The gradient's key may have another dtype than the forward's, as for the modulus of a complex number.
        offered = dict.fromkeys(kernel.key.dtype for kernel in listing.kernels(forward.name))
        for dtype in [key.dtype] if key.dtype in offered or not offered else offered:
            sources.append((forward, all_cases(forward, dtype, target, (op,)), True))

    varyings = []
    for source, cases, is_backward in sources:
        seeds = []
        for trial in _Samples(key, target, is_backward, math.ceil(STATEFUL_SAMPLES * depth.effort)).trials(
            source, cases
        ):
            coverage.samples += trial.status is Status.PASSED
            seeds += [trial.case] if trial.case and trial.status is Status.PASSED and trial.is_compared else []
            yield trial
        varyings += [Varying(seeds, target, is_backward, coverage)] if seeds else []
    if not varyings:
        coverage.lack("variations", "no other kernel can say which calls are valid, and what their answers are")
        return
    if not depth.effort:
        coverage.lack("variations", "--effort is 0")
    if not depth.deep:
        coverage.lack("offsets past 2^31, and a random search", "they need --deep")
    for varying in varyings:
        planned = varying.planned(depth.effort / len(varyings) ** 0.5) if depth.effort else ()
        searched = varying.searched(depth.deep / len(varyings), depth.seed) if depth.deep else ()
        for trial in itertools.chain(planned, searched):
            yield with_shrinking(trial, target, varying.is_backward)


def with_shrinking(trial: Trial, target: Target, is_backward: bool) -> Trial:
    can_shrink = trial.status is Status.FAILED and trial.case and not trial.is_refused
    return shrunk(trial, target, is_backward=is_backward) if can_shrink else trial


@dataclass
class _Samples:
    key: KernelKey
    target: Target
    is_backward: bool
    # How many of the first samples get the checks of state.
    stateful: int
    passes: int = 0

    def trials(self, op: Op, cases: Iterable[Case]) -> Iterator[Trial]:
        """Try `cases`, then larger forms of those that were declined, and as a last resort the op's workloads."""
        declined: list[Case] = []
        yield from self._reaching(cases, declined)
        yield from self._larger(declined)
        if declined and not self.passes:
            declined.clear()
            workloads = (case_of(op, sample) for _, sample in op.workload_calls(self.key.dtype) or ())
            yield from (trial for trial in self._reaching(workloads, declined) if trial.status is not Status.DECLINED)
            yield from self._larger(declined)

    def _larger(self, declined: list[Case]) -> Iterator[Trial]:
        trials = self._reaching(enlarged(declined, self.target, is_backward=self.is_backward), [])
        usable = (trial for trial in trials if not trial.is_refused and trial.status is not Status.DECLINED)
        return itertools.islice(usable, LARGER_CASES)

    def _reaching(self, cases: Iterable[Case], declined: list[Case]) -> Iterator[Trial]:
        """Try each case under the first of its labels that takes it to the kernel."""
        for case in cases:
            for each in labellings(case, self.key.layout):
                trial = self._attempt(each, self.target)
                if trial.status is Status.DECLINED:
                    trial = self._fault_of_overridden(each) or trial
                if trial.status is not Status.NOT_REGISTERED:
                    declined.extend([each] * (trial.status is Status.DECLINED))
                    self.passes += trial.status is not Status.DECLINED and not trial.is_empty
                    yield trial
                    break

    def _attempt(self, case: Case, target: Target) -> Trial:
        rigor = Rigor.STATEFUL if self.passes < self.stateful else Rigor.THOROUGH
        trial = Attempt(case, target, is_backward=self.is_backward, rigor=rigor).make()
        return with_shrinking(trial, target, self.is_backward)

    def _fault_of_overridden(self, case: Case) -> Trial | None:
        """Put a declined case to the kernels that the target overrides, since they would serve it."""
        overridden = self.target._replace(overridden=True)
        if not any(map(overridden.includes, self.target.in_line())):
            return None
        trial = self._attempt(case, overridden)
        note = "the kernel declines this call, and the fault is in a kernel that it overrides"
        return replace(trial, reason=f"{trial.reason}\n{note}") if trial.status is Status.FAILED else None
