"""The checks that `phikernels check` runs, as objects that also serve as pytest parameters."""

import fnmatch
import functools
import itertools
import os
import tempfile
import unittest
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phikernels.core import attributes
from phikernels.errors import BackendUnavailableError, InvalidArgumentError, VerificationError
from phikernels.registry import listing
from phikernels.registry.discovery import find_backend, find_op
from phikernels.registry.entries import KernelKey
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry
from phikernels.testing.backward import all_cases, forwards_of
from phikernels.testing.calls import Target
from phikernels.testing.casefiles import Arrays, archive_or_error, case_paths, load_case, unusable, write_archive
from phikernels.testing.cases import Case, case_of, labellings, sample_cases
from phikernels.testing.enlarging import enlarged
from phikernels.testing.isolation import CAN_FORK, Stopped, isolated
from phikernels.testing.trials import Attempt, Status, Trial, described, prevailing
from phikernels.testing.writing import file_name

# The seconds that one run of a kernel may take, with its compilation, before it counts as hung.
TIMEOUT = 60.0
MAX_TIMEOUT = 10**5
# How many larger cases a kernel gets, if it declined any sample.
LARGER_CASES = 4

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Result:
    """The outcome of a check, which stops at its first failure. `passed` and `declined` count cases.

    `omitted` describes each kind of test that could not run, and `warnings` are about the op's definition.
    """

    status: Status
    reason: str
    passed: int
    declined: int
    omitted: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Check:
    """One kernel against its op's samples, or one backend and variant against a case file. Call it in a test."""

    key: KernelKey
    path: Path | None = None
    variant: str | None = None

    def __str__(self) -> str:
        parts = [self.path.stem, *self.key[:2]] if self.path else self.key
        return "-".join(map(str, [*parts, *filter(None, [self.variant])]))

    @property
    def subject(self) -> str:
        """Name the kernel, as reports do."""
        return f"{self.key}{f', variant {self.variant}' if self.variant else ''}"

    def __call__(self) -> None:
        """Raise VerificationError on a failure, and skip the test if the kernel was not put to it."""
        result = self.run(Path(tempfile.gettempdir(), f"phikernels-failures-{os.getpid()}"))
        if result.status is Status.FAILED:
            raise VerificationError(f"{self.subject} failed\n{result.reason}")
        if result.status is not Status.PASSED:
            raise unittest.SkipTest(f"{self.subject} is {result.status}: {result.reason}".removesuffix(": "))

    def run(self, save_to: Folder = None, *, timeout: float | None = None, effort: float = 1.0) -> Result:
        """Return the outcome. A sample that fails is saved as a case file in the folder `save_to`.

        With a `timeout` in seconds, the check runs in a child process, and a crash or a hang is a failure.
        """
        (result,) = run_checks([self], save_to, timeout)
        return result

    def _run_here(self, save_to: Folder) -> Result:
        trials = []
        for trial in self._trials():
            trials.append(trial)
            if trial.status is Status.FAILED:
                break
        if not trials:
            return Result(Status.UNCHECKED, "no sample reaches this kernel", 0, 0)
        statuses = [trial.status for trial in trials]
        telling = trials[statuses.index(prevailing(statuses))]
        status, reason = telling.status, telling.reason
        if telling.case and self.path is None:
            reason += self._saved(archive_or_error(telling.case), save_to)
        passes = [trial for trial in trials if trial.status is Status.PASSED]
        if status is Status.PASSED and self.path is None and all(trial.is_empty for trial in passes):
            status, reason = Status.UNCHECKED, "it passed only on calls with no elements"
        omitted = tuple(sorted({each for trial in trials for each in trial.omitted}))
        warnings = tuple(sorted({each for trial in trials for each in trial.warnings}))
        return Result(status, reason, len(passes), statuses.count(Status.DECLINED), omitted, warnings)

    def _after(self, stopped: Stopped, save_to: Folder) -> Result:
        call, archive = stopped.doing or ("while its samples were made", None)
        return Result(Status.FAILED, f"{call}\n{stopped.reason}{self._saved(archive, save_to)}", 0, 0)

    def _saved(self, archive: Arrays | str | None, folder: Folder) -> str:
        """Save a case, and return the line that says so."""
        if archive is None or folder is None:
            return ""
        if isinstance(archive, str):
            return f"\nthe case could not be saved: {archive}"
        path = Path(folder, f"{file_name(str(self))}.npz")
        try:
            write_archive(archive, path)
        except OSError as error:
            return f"\nthe case could not be saved: {error}"
        return f"\nsaved as {path}"

    def _trials(self) -> Iterator[Trial]:
        if reason := why_unavailable(self.key.backend):
            yield Trial(Status.FAILED, f"{self.key.backend} cannot run here: {reason}")
        elif self.path:
            case = load_case(self.path)
            target = Target(self.key.backend, self.variant)
            trial = Attempt(case, target, is_backward=case.op is not find_op(self.key.op)).make()
            if trial.is_refused:
                raise unusable(self.path, trial.reason.splitlines()[1])
            yield trial
        else:
            try:
                yield from self._sample_trials(Target(self.key.backend, self.variant, self.key))
            except Exception as error:
                yield Trial(Status.FAILED, f"its samples cannot be made\n{described(error)}")

    def _sample_trials(self, target: Target) -> Iterator[Trial]:
        """Try the op's own samples, and the cases of each op whose gradient it is."""
        op, dtype = find_op(self.key.op), self.key.dtype
        yield from self._with_larger(op, sample_cases(op, dtype), target, is_backward=False)
        for forward in forwards_of(op):
            # The gradient's key may have another dtype than the forward's, as for the modulus of a complex number.
            offered = dict.fromkeys(kernel.key.dtype for kernel in listing.kernels(forward.name))
            for each in [dtype] if dtype in offered or not offered else offered:
                yield from self._with_larger(forward, all_cases(forward, each, target, (op,)), target, is_backward=True)

    def _with_larger(self, op: Op, cases: Iterable[Case], target: Target, *, is_backward: bool) -> Iterator[Trial]:
        """Try `cases`, then larger forms of those that were declined, and as a last resort the op's workloads."""
        declined: list[Case] = []

        def reaching(some: Iterable[Case]) -> Iterator[Trial]:
            for case in some:
                for each in labellings(case, self.key.layout):
                    trial = Attempt(each, target, is_backward=is_backward).make()
                    if trial.status is Status.DECLINED:
                        trial = _fault_of_overridden(each, target, is_backward) or trial
                    if trial.status is not Status.NOT_REGISTERED:
                        declined.extend([each] * (trial.status is Status.DECLINED))
                        yield trial
                        break

        def larger() -> Iterator[Trial]:
            trials = reaching(enlarged(list(declined), target, is_backward=is_backward))
            usable = (trial for trial in trials if not trial.is_refused and trial.status is not Status.DECLINED)
            yield from itertools.islice(usable, LARGER_CASES)

        has_passed = False
        for trial in itertools.chain(reaching(cases), larger()):
            has_passed |= trial.status is not Status.DECLINED and not trial.is_empty
            yield trial
        if declined and not has_passed:
            declined.clear()
            workloads = (case_of(op, sample) for _, sample in op.workload_calls(self.key.dtype) or ())
            yield from (trial for trial in reaching(workloads) if trial.status is not Status.DECLINED)
            yield from larger()


def _fault_of_overridden(case: Case, target: Target, is_backward: bool) -> Trial | None:
    """Put a declined case to the kernels that the target overrides, since they would serve it. Return a failure."""
    overridden = target._replace(overridden=True)
    if not any(map(overridden.includes, target.in_line())):
        return None
    trial = Attempt(case, overridden, is_backward=is_backward).make()
    note = "the kernel declines this call, and the fault is in a kernel that it overrides"
    return replace(trial, reason=f"{trial.reason}\n{note}") if trial.status is Status.FAILED else None


def run_checks(checks: Sequence[Check], save_to: Folder, timeout: float | None) -> Iterator[Result]:
    """Yield the outcome of each check. With a `timeout`, they share a child process for as long as none fails."""
    if timeout is not None and not 0 <= attributes.real("timeout", timeout) <= MAX_TIMEOUT:
        raise InvalidArgumentError(f"timeout must be from 0 to {MAX_TIMEOUT:,} seconds, got {timeout!r}")
    in_use = [check.key.backend for check in checks if timeout and cannot_isolate(check.key.backend)]
    causes = [f"this process already uses {name}" for name in in_use[:1]] if CAN_FORK else ["this system cannot fork"]
    unprotected = [f"protection from crashes and hangs: {cause}" for cause in causes if timeout]
    tasks = [functools.partial(check._run_here, save_to) for check in checks]
    outcomes = isolated(tasks, None if in_use else timeout, lambda result: result.status is Status.FAILED)
    for check, outcome in zip(checks, outcomes, strict=True):
        result = check._after(outcome, save_to) if isinstance(outcome, Stopped) else outcome
        yield replace(result, omitted=(*result.omitted, *unprotected))


def cannot_isolate(backend: str) -> bool:
    """Say whether this process may have started the backend's driver, which a forked child could then not use."""
    found = find_backend(backend)
    return found.place != "cpu" and found.probe is not None and found in registry._probed


def why_unavailable(backend: str, timeout: float | None = None) -> str | None:
    """Say why a backend cannot be checked here. An unknown one is an error.

    With a `timeout`, a device is probed in a child process, so that its driver is not started in this one.
    """
    try:
        found = find_backend(backend)
    except BackendUnavailableError as error:
        return str(error)
    if not timeout or found.place == "cpu" or found.probe is None or cannot_isolate(backend):
        return registry.unavailable(found)
    (reason,) = isolated([functools.partial(why_unavailable, backend)], timeout)
    return f"its probe failed, as {reason.reason}" if isinstance(reason, Stopped) else reason


def variants_of(backend: str, op: str) -> list[str | None]:
    """List the variants that a backend has for an op, the unnamed one first."""
    names = {kernel.variant for kernel in listing.kernels(op, backend)}
    return sorted(names, key=lambda name: name or "")


def find_checks(backends: Iterable[str], op: str, cases: Folder) -> dict[str, list[Check]]:
    """List each backend's checks. Every case file is read, so that an unusable one is reported before any work."""
    found: dict[str, list[Check]] = {find_backend(name).name: [] for name in backends}
    if cases is None:
        return {name: [Check(each.key, None, each.variant) for each in listing.kernels(op, name)] for name in found}
    variants = functools.cache(variants_of)
    for path in case_paths(Path(cases)):
        case = load_case(path)
        key = case.call.analysis.key
        names = [case.op.name, *([find_op(case.op.grad).name] if case.op.grad and case.upstream else [])]
        for backend, name in itertools.product(found, names):
            if fnmatch.fnmatchcase(name, op):
                kernel_key = KernelKey(name, backend, key.layout, key.dtype)
                found[backend] += [Check(kernel_key, path, variant) for variant in variants(backend, name) or [None]]
    return found


def checks(backend: str, op: str = "*", *, cases: Folder = None) -> list[Check]:
    """Return a check for each kernel that `backend` registers for the ops that match the glob `op`.

    With `cases`, a folder of case files or one file, there is instead a check for each case and for its gradient.

        @pytest.mark.parametrize("check", phikernels.testing.checks("acme"), ids=str)
        def test_conformance(check):
            check()
    """
    found = find_checks([backend], op, cases)[backend]
    # pytest would only skip a test with no parameters.
    if not found:
        raise InvalidArgumentError(f"nothing to check: {cases or backend} has nothing for an op that matches {op!r}")
    return found
