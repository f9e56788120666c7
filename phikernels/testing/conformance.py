"""The checks that `phikernels check` runs, as objects that also serve as pytest parameters."""

import fnmatch
import itertools
import os
import tempfile
import unittest
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from phikernels.errors import BackendUnavailableError, InvalidArgumentError, VerificationError
from phikernels.registry import listing
from phikernels.registry.discovery import find_backend, find_op
from phikernels.registry.entries import KernelKey
from phikernels.registry.tables import registry
from phikernels.testing.casefiles import case_paths, load_case, save_case
from phikernels.testing.cases import Case, labellings, sample_cases
from phikernels.testing.trials import Attempt, Status, Trial, described, prevailing


@dataclass(frozen=True)
class Result:
    """`passed` and `declined` count cases. A check stops at its first failure."""

    status: Status
    reason: str
    passed: int
    declined: int


@dataclass(frozen=True)
class Check:
    """One kernel key against its op's samples, or one backend against a case file. Call it in a test."""

    key: KernelKey
    path: Path | None = None
    _case: Case | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return "-".join(map(str, [self.path.stem, *self.key[:2]] if self.path else self.key))

    def __call__(self) -> None:
        """Raise VerificationError on a failure, and skip the test if the kernel was not put to it."""
        result = self.run(Path(tempfile.gettempdir(), f"phikernels-failures-{os.getpid()}"))
        if result.status is Status.FAILED:
            raise VerificationError(f"{self.key} failed\n{result.reason}")
        if result.status is not Status.PASSED:
            raise unittest.SkipTest(f"{self.key} is {result.status}: {result.reason}".removesuffix(": "))

    def run(self, save_to: str | os.PathLike[str] | None = None) -> Result:
        """The outcome. A sample that fails is saved as a case file in the folder `save_to`."""
        trials = []
        for trial in self._trials():
            trials.append(trial)
            if trial.status is Status.FAILED:
                break
        statuses = [trial.status for trial in trials]
        if not trials:
            return Result(Status.UNCHECKED, "no sample reaches this kernel", 0, 0)
        telling = trials[statuses.index(prevailing(statuses))]
        reason = telling.reason
        if telling.case and save_to is not None and self.path is None:
            reason += f"\n{_saved(telling.case, Path(save_to, f'{self}.npz'))}"
        return Result(telling.status, reason, statuses.count(Status.PASSED), statuses.count(Status.DECLINED))

    def _trials(self) -> Iterator[Trial]:
        if reason := why_unavailable(self.key.backend):
            yield Trial(Status.FAILED, f"{self.key.backend} cannot run here: {reason}")
        elif self._case:
            yield Attempt(self._case, self.key, exact=False).make()
        else:
            yield from self._sample_trials()

    def _sample_trials(self) -> Iterator[Trial]:
        try:
            for case in self._samples():
                trials = (Attempt(each, self.key, exact=True).make() for each in labellings(case, self.key.layout))
                reaching = (trial for trial in trials if trial.status is not Status.NOT_REGISTERED)
                yield from itertools.islice(reaching, 1)
        except Exception as error:
            yield Trial(Status.FAILED, f"its samples cannot be made\n{described(error)}")

    def _samples(self) -> Iterator[Case]:
        """The op's own, and those of each op whose gradient it is."""
        forwards = [op for op in registry.ops.values() if op.grad == self.key.op]
        for op in (find_op(self.key.op), *forwards):
            yield from sample_cases(op, self.key.dtype)


def _saved(case: Case, path: Path) -> str:
    try:
        save_case(case, path)
    except (OSError, TypeError, ValueError) as error:
        return f"the case could not be saved: {error}"
    return f"saved as {path}"


def why_unavailable(backend: str) -> str | None:
    """Why a backend cannot be checked here. An unknown one is an error."""
    try:
        return registry.unavailable(find_backend(backend))
    except BackendUnavailableError as error:
        return str(error)


def find_checks(backend: str, op: str, cases: str | os.PathLike[str] | None) -> list[Check]:
    find_backend(backend)
    if cases is None:
        return [Check(kernel.key) for kernel in listing.kernels(op, backend)]
    found = []
    for path in case_paths(Path(cases)):
        case = load_case(path)
        names = [case.op.name, *([case.op.grad] if case.op.grad and case.out_grad else [])]
        keys = [KernelKey(name, backend, case.key_tensor.layout, case.key_tensor.dtype) for name in names]
        found += [Check(key, path, case) for key in keys if fnmatch.fnmatchcase(key.op, op)]
    return found


def checks(backend: str, op: str = "*", *, cases: str | os.PathLike[str] | None = None) -> list[Check]:
    """A check for each key that `backend` registers for the ops that match the glob `op`.

    With `cases`, a folder of case files or one file, there is instead a check for each case and for its gradient.

        @pytest.mark.parametrize("check", phikernels.testing.checks("acme"), ids=str)
        def test_conformance(check):
            check()
    """
    found = find_checks(backend, op, cases)
    # pytest would only skip a test with no parameters.
    if not found:
        raise InvalidArgumentError(f"nothing to check: {cases or backend} has nothing for an op that matches {op!r}")
    return found
