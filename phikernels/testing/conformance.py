"""The checks that `phikernels check` runs, as objects that also serve as pytest parameters."""

import fnmatch
import functools
import glob
import itertools
import math
import os
import shlex
import tempfile
import unittest
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phikernels.core import attributes
from phikernels.errors import InvalidArgumentError, VerificationError
from phikernels.registry import listing
from phikernels.registry.discovery import find_backend, find_op
from phikernels.registry.entries import KernelKey
from phikernels.testing.availability import cannot_isolate, why_unavailable
from phikernels.testing.calls import Target
from phikernels.testing.casefiles import (
    Arrays,
    archive_or_error,
    case_from,
    case_paths,
    load_case,
    unusable,
    write_archive,
)
from phikernels.testing.coverage import Coverage
from phikernels.testing.examination import sample_trials, with_shrinking
from phikernels.testing.inspection import Rigor
from phikernels.testing.isolation import CAN_FORK, Stopped, isolated
from phikernels.testing.shrinking import shrunk_crash
from phikernels.testing.trials import Attempt, Doing, Status, Trial, described, prevailing
from phikernels.testing.varying import Depth
from phikernels.testing.writing import file_name

# The seconds that one run of a kernel may take, with its compilation, before it counts as hung.
TIMEOUT = 60.0
MAX_TIMEOUT = 10**5

Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Result:
    """The outcome of a check, which stops at its first failure. `passed` and `declined` count cases.

    `covered` says what the cases that passed had in them, and `uncovered` what no case had, and why. `omitted`
    describes each kind of test that the kernel's op or place rules out. `warnings` are about the op's definition.
    """

    status: Status
    reason: str
    passed: int
    declined: int
    omitted: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    covered: tuple[str, ...] = ()
    uncovered: tuple[str, ...] = ()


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

    def __call__(self, *, effort: float = 1.0) -> None:
        """Raise VerificationError on a failure, and skip the test if the kernel was not put to it."""
        result = self.run(Path(tempfile.gettempdir(), f"phikernels-failures-{os.getpid()}"), effort=effort)
        if result.status is Status.FAILED:
            raise VerificationError(f"{self.subject} failed\n{result.reason}")
        if result.status is not Status.PASSED:
            raise unittest.SkipTest(f"{self.subject} is {result.status}: {result.reason}".removesuffix(": "))

    def run(
        self,
        save_to: Folder = None,
        *,
        timeout: float | None = None,
        effort: float = 1.0,
        deep: float = 0.0,
        seed: int = 0,
    ) -> Result:
        """Return the outcome. A case that fails is shrunk, and saved as a case file in the folder `save_to`.

        timeout: run the check in a child process, where a crash, or a run of more seconds than this, is a failure.
        effort: scale the work that goes into variations of the samples. With 0 there are none.
        deep: also try offsets past 2^31, and search at random for this many seconds, starting from `seed`.
        """
        (result,) = run_checks([self], save_to, timeout, Depth(effort, deep, seed))
        return result

    @property
    def _target(self) -> Target:
        return Target(self.key.backend, self.variant, None if self.path else self.key)

    def _run_here(self, save_to: Folder, depth: Depth) -> Result:
        trials, coverage = [], Coverage()
        for trial in self._trials(depth, coverage):
            if trial.status is Status.FAILED:
                trials.append(replace(trial, reason=trial.reason + self._kept(trial, save_to, depth)))
                break
            trials.append(replace(trial, case=None))
        if not trials:
            return Result(Status.UNCHECKED, "no sample reaches this kernel", 0, 0)
        statuses = [trial.status for trial in trials]
        status = prevailing(statuses)
        reason = trials[statuses.index(status)].reason
        passes = [trial for trial in trials if trial.status is Status.PASSED]
        if status is Status.PASSED and self.path is None and all(trial.is_empty for trial in passes):
            status, reason = Status.UNCHECKED, "it passed only on calls with no elements"
        omitted = tuple(sorted({each for trial in trials for each in trial.omitted}))
        warnings = tuple(sorted({each for trial in trials for each in trial.warnings}))
        result = Result(status, reason, len(passes), statuses.count(Status.DECLINED), omitted, warnings)
        return replace(result, covered=coverage.lines(), uncovered=tuple(coverage.gaps))

    def _trials(self, depth: Depth, coverage: Coverage) -> Iterator[Trial]:
        if reason := why_unavailable(self.key.backend):
            yield Trial(Status.FAILED, f"{self.key.backend} cannot run here: {reason}")
        elif self.path:
            case = load_case(self.path)
            is_backward = case.op is not find_op(self.key.op)
            rigor = Rigor.STATEFUL if depth.effort else Rigor.THOROUGH
            trial = Attempt(case, self._target, is_backward=is_backward, rigor=rigor).make()
            if trial.is_refused:
                raise unusable(self.path, trial.reason.splitlines()[1])
            coverage.recorded = case.calls
            yield with_shrinking(trial, self._target, is_backward)
        else:
            try:
                yield from sample_trials(self.key, self.variant, depth, coverage)
            except Exception as error:
                yield Trial(Status.FAILED, f"its samples cannot be made\n{described(error)}")

    def _after(self, stopped: Stopped, save_to: Folder, timeout: float | None, depth: Depth) -> Result:
        """Report a crash or a hang. Only a crash is shrunk, since each try of a hang would take the whole timeout."""
        call, archive, is_backward = stopped.doing or Doing("while its samples were made")
        reason = f"{call}\n{stopped.reason}"

        def smaller() -> str:
            case = case_from(archive) if isinstance(archive, dict) else load_case(Path(self.path or ""))
            trial = shrunk_crash(Trial(Status.FAILED, reason, case), self._target, is_backward, timeout)
            return trial.reason + self._kept(trial, save_to, depth)

        if stopped.has_crashed and (isinstance(archive, dict) or self.path):
            (outcome,) = isolated([smaller], timeout and 2 * timeout)
            if isinstance(outcome, str):
                return Result(Status.FAILED, outcome, 0, 0)
        return Result(Status.FAILED, reason + self._saved(archive, save_to, depth), 0, 0)

    def _kept(self, failure: Trial, folder: Folder, depth: Depth) -> str:
        if failure.case is None and not depth.deep:
            return ""
        is_new = self.path is None or failure.is_shrunk
        return self._saved(archive_or_error(failure.case) if failure.case and is_new else None, folder, depth)

    def _saved(self, archive: Arrays | str | None, folder: Folder, depth: Depth) -> str:
        """Save a case, if there is a new one, and return the lines that say so and how to repeat the failure."""
        if archive is None or folder is None:
            return self._repeated(self.path, depth)
        path = Path(folder, f"{file_name(str(self))}.npz")
        try:
            if isinstance(archive, str):
                raise OSError(archive)
            write_archive(archive, path)
        except OSError as error:
            return f"\nthe case could not be saved: {error}{self._repeated(self.path, depth)}"
        return f"\nsaved as {path}{self._repeated(path, depth)}"

    def _repeated(self, path: Path | None, depth: Depth) -> str:
        words = ["phikernels", "check", "--backend", self.key.backend, "--op", glob.escape(self.key.op)]
        if path:
            words += ["--cases", str(path)]
        else:
            words += ["--dtype", self.key.dtype.name, *["--effort", f"{depth.effort:g}"] * (depth.effort != 1)]
            words += ["--deep", str(math.ceil(depth.deep)), "--seed", str(depth.seed)] * bool(depth.deep)
        return f"\nrepeat it with: {shlex.join(words)}"


def run_checks(
    checks: Sequence[Check],
    save_to: Folder,
    timeout: float | None,
    depth: Depth,
    on_case: Callable[[], None] | None = None,
) -> Iterator[Result]:
    """Yield the outcome of each check. With a `timeout`, they share a child process for as long as none fails."""
    if timeout is not None and not 0 <= attributes.real("timeout", timeout) <= MAX_TIMEOUT:
        raise InvalidArgumentError(f"timeout must be from 0 to {MAX_TIMEOUT:,} seconds, got {timeout!r}")
    depth.validate()
    backends = dict.fromkeys(check.key.backend for check in checks)
    in_use = [name for name in backends if timeout and CAN_FORK and cannot_isolate(name, timeout)]
    causes = [f"this process already uses {name}" for name in in_use[:1]] if CAN_FORK else ["this system cannot fork"]
    unprotected = [f"protection from crashes and hangs: {cause}" for cause in causes if timeout]
    tasks = [functools.partial(check._run_here, save_to, depth) for check in checks]
    outcomes = isolated(tasks, None if in_use else timeout, lambda result: result.status is Status.FAILED, on_case)
    for check, outcome in zip(checks, outcomes, strict=True):
        result = check._after(outcome, save_to, timeout, depth) if isinstance(outcome, Stopped) else outcome
        yield replace(result, omitted=(*result.omitted, *unprotected))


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
