"""Times kernels on workloads or on stored cases, for `phikernels bench` and `phikernels tune`.

Every kernel is first checked on the very call that will be timed, and a wrong one is never timed.
"""

import fnmatch
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from phikernels.core.dtypes import DType
from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.settings import current
from phikernels.errors import InvalidArgumentError
from phikernels.registry import listing
from phikernels.registry.discovery import find_op
from phikernels.registry.places import kind_of
from phikernels.registry.tables import registry
from phikernels.testing.backward import backward_call, with_upstream
from phikernels.testing.calls import ANY_VARIANT, Invocation, Target
from phikernels.testing.casefiles import case_paths, load_case, unusable
from phikernels.testing.cases import Case, case_of, sample_cases
from phikernels.testing.conformance import cannot_isolate, variants_of
from phikernels.testing.isolation import Stopped, isolated
from phikernels.testing.trials import Attempt, Status, described

# The kernels of one call take turns this many times, so that a change in the machine's load affects them alike.
ROUNDS = 3


class Workload(NamedTuple):
    """A call to time: that of `case`, or with `is_backward` that of its gradient op."""

    name: str
    case: Case
    is_backward: bool = False
    path: Path | None = None

    @property
    def op(self) -> str:
        return find_op(self.case.op.grad).name if self.is_backward and self.case.op.grad else self.case.op.name


class Timing(NamedTuple):
    """One kernel on one workload. `seconds` is the median of `calls` calls, and None for a kernel that failed."""

    target: Target
    status: Status
    reason: str = ""
    seconds: float | None = None
    calls: int = 0


def builtin_workloads(backends: Sequence[str], pattern: str, dtype: DType) -> list[Workload]:
    """List the workloads of the ops that match. An op that has none is timed on its largest sample."""
    wanted = {kernel.key.op for name in backends for kernel in listing.kernels(pattern, name, dtype=dtype)}
    found = []
    for op in sorted(registry.ops.values(), key=lambda op: op.name):
        gradient = registry.op_named(op.grad) if op.grad else None
        directions = [False] * (op.name in wanted) + [True] * bool(gradient and gradient.name in wanted)
        if directions:
            try:
                cases = [(name, case_of(op, sample)) for name, sample in op.workload_calls(dtype) or ()]
                by_size = [] if cases else sorted(sample_cases(op, dtype), key=lambda case: case.size)
            except Exception as error:
                raise InvalidArgumentError(f"the workloads of {op.name} cannot be made: {described(error)}") from error
            cases += [("its largest sample", case) for case in by_size[-1:]]
            found += [Workload(name, case, is_backward) for is_backward in directions for name, case in cases]
    return found


def stored_workloads(folder: Path, pattern: str) -> list[Workload]:
    found = []
    for path in case_paths(folder):
        case = load_case(path)
        both = (
            Workload(path.stem, case, is_backward, path) for is_backward in (False, True)[: 1 + bool(case.upstream)]
        )
        found += [each for each in both if fnmatch.fnmatchcase(each.op, pattern)]
    return found


def compare(
    workloads: Sequence[Workload],
    backends: Sequence[str],
    budget: float,
    timeout: float,
    progress: Callable[[Iterable[Any], int, str], Iterable[Any]],
) -> list[list[Timing]]:
    """Return the timings of each workload, with about `budget` seconds for each kernel that takes it.

    All the checks come first, because a child process cannot use a device once this one has.
    """
    variants = functools.cache(variants_of)
    pairs = [
        (at, Target(backend, variant))
        for at, workload in enumerate(workloads)
        for backend in backends
        for variant in variants(backend, workload.op)
    ]
    tasks = [functools.partial(_checked, workloads[at], target) for at, target in pairs]
    outcomes = isolated(tasks, None if any(map(cannot_isolate, backends)) else timeout, _has_failed)
    verdicts: list[list[Timing]] = [[] for _ in workloads]
    for (at, target), outcome in zip(pairs, progress(outcomes, len(tasks), "checking"), strict=True):
        verdict = Timing(target, Status.FAILED, outcome.reason) if isinstance(outcome, Stopped) else outcome
        if verdict.status not in (Status.DECLINED, Status.NOT_REGISTERED):
            verdicts[at].append(verdict)
    timed = (_timed(workload, each, budget) for workload, each in zip(workloads, verdicts, strict=True))
    return list(progress(timed, len(workloads), "timing"))


def _has_failed(verdict: Timing) -> bool:
    return verdict.status is Status.FAILED


def _checked(workload: Workload, target: Target) -> Timing:
    trial = Attempt(workload.case, target, is_backward=workload.is_backward, thorough=False).make()
    if trial.is_refused and workload.path:
        raise unusable(workload.path, trial.reason.splitlines()[1])
    return Timing(target, trial.status, trial.reason)


def _timed(workload: Workload, verdicts: Sequence[Timing], budget: float) -> list[Timing]:
    calls = {each.target: prepared(workload, each.target) for each in verdicts if not _has_failed(each)}
    timers = {target: _timer(call, target) for target, call in calls.items() if call}
    seconds: dict[Target, list[float]] = {target: [] for target in timers}
    for _ in range(ROUNDS):
        for target, once in timers.items():
            deadline = time.perf_counter() + budget / ROUNDS
            seconds[target].append(once())
            while time.perf_counter() < deadline:
                seconds[target].append(once())
    return [
        each._replace(seconds=statistics.median(times), calls=len(times))
        if (times := seconds.get(each.target))
        else each
        for each in verdicts
        if _has_failed(each) or each.target in timers
    ]


def prepared(workload: Workload, target: Target) -> Invocation | None:
    """Return the call as a training loop makes it: on the backend's place, with frozen indices."""
    case, place = workload.case, target.place
    forward = case.call.copied().to(place).with_frozen_indices()
    if not workload.is_backward:
        return forward
    answers = forward.answers(Target(target.backend, ANY_VARIANT))
    outputs = answers.results if answers else {**case.outputs}
    call = backward_call(replace(with_upstream(case, outputs), inputs=forward.tensors), outputs)
    return call and call.to(place).with_frozen_indices()


def _timer(call: Invocation, target: Target) -> Callable[[], float]:
    """Run the call once, which compiles and builds any rulebook or sorted index, and return a function to time it."""
    plan, place = call.plan(target, current().threads), target.place
    kind, written = kind_of(place), call.op.mutates

    def once() -> float:
        # An in-place op starts from the same values every time.
        fresh = call.mapped(lambda name, label, x: x._copied(x.dtype) if name in written else x) if written else call
        kind.synchronize(place.device)
        start = time.perf_counter()
        execute(plan, fresh.tensors)
        kind.synchronize(place.device)
        return time.perf_counter() - start

    once()
    return once
