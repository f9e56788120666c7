"""Times kernels, for `phikernels bench` and `phikernels tune`.

Every kernel is first checked on the very call that will be timed, and a wrong one is never timed.
"""

import fnmatch
import functools
import glob
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from phikernels.core.dtypes import DType
from phikernels.dispatcher.analysis import Analysis
from phikernels.dispatcher.execution import execute
from phikernels.dispatcher.settings import current
from phikernels.dispatcher.verification import by_label
from phikernels.errors import InvalidArgumentError
from phikernels.registry import listing
from phikernels.registry.discovery import find_op
from phikernels.registry.links import link_of
from phikernels.registry.places import kind_of
from phikernels.registry.tables import registry
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.availability import cannot_isolate
from phikernels.testing.backward import backward_call, with_upstream
from phikernels.testing.calls import Invocation, Target
from phikernels.testing.casefiles import case_paths, load_case, unusable
from phikernels.testing.cases import Case, case_of, sample_cases
from phikernels.testing.conformance import Check, run_checks, variants_of
from phikernels.testing.inspection import Rigor
from phikernels.testing.isolation import Stopped, isolated
from phikernels.testing.questions import Memo
from phikernels.testing.trials import Attempt, Status, described
from phikernels.testing.varying import Depth

# The kernels of one call take turns this many times, so that a change in the machine's load affects them alike.
ROUNDS = 3


class Workload(NamedTuple):
    """A call to time: that of a case, or with `is_backward` that of its gradient op."""

    op: str
    name: str
    dtype: DType
    is_backward: bool
    # A file is read again when it is needed, so that a folder of cases need not fit in memory.
    source: Case | Path

    @classmethod
    def of(cls, name: str, case: Case, is_backward: bool = False) -> "Workload":
        op = link_of(case.op).backward if is_backward else case.op
        return cls(op.name, name, case.call.analysis.key.dtype, is_backward, case)

    def case(self) -> Case:
        return load_case(self.source) if isinstance(self.source, Path) else self.source


class Timing(NamedTuple):
    """One kernel on one workload. `seconds` is the median of `calls` calls, of which a kernel that failed has none."""

    target: Target
    status: Status
    reason: str = ""
    seconds: float = 0.0
    calls: int = 0
    # The call as it was timed, and the bytes of its inputs and outputs.
    analysis: Analysis | None = None
    bytes: int = 0

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes / self.seconds / 1e9 if self.seconds else 0.0


Row = tuple[Workload, list[Timing]]
Progress = Callable[[Iterable[Any], int, str], Iterable[Any]]


def op_workloads(backends: Sequence[str], pattern: str, dtype: DType) -> list[Workload]:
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
            found += [Workload.of(name, case, is_backward) for is_backward in directions for name, case in cases]
    return found


def stored_workloads(folder: Path, pattern: str) -> list[Workload]:
    found = []
    for path in case_paths(folder):
        case = load_case(path)
        for is_backward in (False, True) if case.upstream else (False,):
            workload = Workload.of(path.stem.removeprefix(f"{case.op.name}-"), case, is_backward)
            found += [workload._replace(source=path)] * fnmatch.fnmatchcase(workload.op, pattern)
    return found


def compare(
    workloads: Sequence[Workload],
    backends: Sequence[str],
    budget: float,
    timeout: float,
    progress: Progress,
    *,
    in_full: bool = False,
) -> list[Row]:
    """Time each workload for about `budget` seconds on each kernel that takes it. Leave out those that none takes.

    With `in_full`, a kernel must also pass all that `phikernels check` does, with these cases and without them.
    All the checks come first, because a child process cannot use a device once this one has.
    """
    variants = functools.cache(variants_of)
    pairs = [
        (at, Target(backend, variant))
        for at, workload in enumerate(workloads)
        for backend in backends
        for variant in variants(backend, workload.op)
    ]

    @functools.lru_cache(maxsize=1)
    def loaded(at: int) -> tuple[Case, Memo]:
        return workloads[at].case(), {}

    def checked(at: int, target: Target) -> Timing:
        workload, (case, memo) = workloads[at], loaded(at)
        rigor = Rigor.STATEFUL if in_full else Rigor.TWICE
        trial = Attempt(case, target, is_backward=workload.is_backward, rigor=rigor, memo=memo).make()
        if trial.is_refused and isinstance(workload.source, Path):
            raise unusable(workload.source, trial.reason.splitlines()[1])
        if trial.status is Status.PASSED and (trial.is_empty or find_op(workload.op).random):
            return Timing(target, Status.UNCHECKED, "no values were compared")
        return Timing(target, trial.status, trial.reason)

    tasks = [functools.partial(checked, *pair) for pair in pairs]
    outcomes = isolated(
        tasks, None if any(timeout and cannot_isolate(each, timeout) for each in backends) else timeout, _has_failed
    )
    rows: list[Row] = [(workload, []) for workload in workloads]
    for (at, target), outcome in zip(pairs, progress(outcomes, len(tasks), "checking"), strict=True):
        verdict = Timing(target, Status.FAILED, outcome.reason) if isinstance(outcome, Stopped) else outcome
        if verdict.status not in (Status.DECLINED, Status.NOT_REGISTERED):
            rows[at][1].append(verdict)
    rows = _without_trust_in_failures([row for row in rows if row[1]])
    rows = _without_faulty_kernels(rows, timeout, progress) if in_full else rows
    return list(progress(((workload, _timed(workload, each, budget)) for workload, each in rows), len(rows), "timing"))


def _has_failed(verdict: Timing) -> bool:
    return verdict.status is Status.FAILED


def _without_trust_in_failures(rows: Sequence[Row]) -> list[Row]:
    """A kernel that is wrong on one call may have been right on another only because of its values."""
    wrong = {(w.op, w.dtype, each.target) for w, verdicts in rows for each in verdicts if _has_failed(each)}

    def doubted(workload: Workload, verdict: Timing) -> Timing:
        is_suspect = verdict.status is Status.PASSED and (workload.op, workload.dtype, verdict.target) in wrong
        return verdict._replace(status=Status.UNCHECKED) if is_suspect else verdict

    return [(workload, [doubted(workload, each) for each in verdicts]) for workload, verdicts in rows]


def _without_faulty_kernels(rows: Sequence[Row], timeout: float, progress: Progress) -> list[Row]:
    """Fail each kernel that fails on its op's samples, since a choice also serves calls that were not recorded."""
    passing = {
        (w.op, w.dtype, each.target): 0 for w, verdicts in rows for each in verdicts if each.status is Status.PASSED
    }
    checks = {
        Check(kernel.key, None, kernel.variant): (op, dtype, target)
        for op, dtype, target in passing
        for kernel in listing.kernels(glob.escape(op), target.backend, dtype=dtype)
        if kernel.variant == target.variant
    }
    results = progress(run_checks(list(checks), None, timeout, Depth()), len(checks), "checking on samples")
    faults = {each: x.reason for each, x in zip(checks.values(), results, strict=True) if x.status is Status.FAILED}

    def judged(workload: Workload, verdict: Timing) -> Timing:
        reason = faults.get((workload.op, workload.dtype, verdict.target))
        return Timing(verdict.target, Status.FAILED, reason) if reason else verdict

    return [(workload, [judged(workload, each) for each in verdicts]) for workload, verdicts in rows]


def winners(rows: Sequence[Row]) -> list[list[Timing]]:
    """For each row, list the fastest correct kernel of each kind of place."""
    found = []
    for _, timings in rows:
        best: dict[str, Timing] = {}
        for each in sorted(timings, key=lambda each: each.seconds):
            if each.status is Status.PASSED and each.analysis:
                best.setdefault(each.analysis.place.kind, each)
        found.append(list(best.values()))
    return found


def _timed(workload: Workload, verdicts: Sequence[Timing], budget: float) -> list[Timing]:
    targets = [each.target for each in verdicts if not _has_failed(each)]
    if not targets:
        return list(verdicts)
    call = _backward(workload.case(), targets[0]) if workload.is_backward else workload.case().call
    # As in a training loop, the tensors are on the backend's place and the indices are frozen.
    calls = {target: call.copied().to(target.place).with_frozen_indices() for target in targets}
    timers = {target: _timer(each, target) for target, each in calls.items()}
    traffic = _traffic(calls[targets[0]], targets[0])
    seconds: dict[Target, list[float]] = {target: [] for target in targets}
    for _ in range(ROUNDS):
        for target, once in timers.items():
            deadline = time.perf_counter() + budget / ROUNDS
            seconds[target].append(once())
            while time.perf_counter() < deadline:
                seconds[target].append(once())

    def measured(verdict: Timing) -> Timing:
        times, analysis = seconds[verdict.target], calls[verdict.target].analysis
        return verdict._replace(seconds=statistics.median(times), calls=len(times), analysis=analysis, bytes=traffic)

    return [each if _has_failed(each) else measured(each) for each in verdicts]


def _traffic(call: Invocation, target: Target) -> int:
    """Count the bytes of the inputs that are read and of the results, once each. No kernel need build a rulebook."""
    unread = call.unread
    inputs = [value for name, _, value in call.arguments() if name not in unread]
    tensors = [*inputs, *by_label(call.copied().run(target)).values()]
    parts = {id(part): part for each in tensors if not isinstance(each, Rulebook) for part in (each, *each._structure)}
    return sum(math.prod(part.data.shape) * part.dtype.itemsize for part in parts.values())


def _backward(case: Case, target: Target) -> Invocation:
    answers = case.call.answers(None if case.outputs else target)
    outputs = answers.results if answers else {**case.outputs}
    call = backward_call(with_upstream(case, outputs), outputs)
    assert call is not None
    return call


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
