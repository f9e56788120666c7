"""Watches the calls of a running program, counts them, and saves those that matter as case files.

Calls have one signature if they differ only in their values, and in sizes that one tuned choice would serve. Of those
it keeps the first, the first that is not finite, and for each input those where its magnitude is largest and smallest.
"""

import collections
import json
import math
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from phikernels.core.devices import CPU
from phikernels.dispatcher.analysis import Analysis
from phikernels.dispatcher.planning import Plan
from phikernels.dispatcher.tracing import TraceRecord
from phikernels.dispatcher.tuning import SIZE_FACTOR, Profile
from phikernels.errors import cause_of
from phikernels.registry.places import kind_of
from phikernels.registry.schema import UNNEEDED, Op
from phikernels.tensors.comparison import is_inexact
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.calls import Invocation
from phikernels.testing.casefiles import archive_of, set_calls, write_archive
from phikernels.testing.cases import Case
from phikernels.testing.writing import file_name

# An attribute such as a learning rate makes every call distinct.
MAX_SIGNATURES_PER_OP = 200
# The median time is taken over the latest calls.
TIMES_KEPT = 1000
# More than the headers of one array in an archive.
BYTES_PER_ARRAY = 1024
# An inner axis up to this long is a setting, such as a kernel's height.
LONGEST_SETTING = 8
FIRST, NOT_FINITE = "first", "first not finite"
OVER_LIMIT = "the total would pass --limit"

# For each reason to keep a call, a score. The call with the highest is kept, and the earliest of equal ones.
Scores = dict[str, float]


@dataclass
class Tally:
    """The calls of one op that one kernel served."""

    calls: int = 0
    seconds: float = 0.0
    latest: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=TIMES_KEPT))
    fallbacks: int = 0
    copies: int = 0


@dataclass(eq=False)
class Signature:
    op: Op
    # The label of the kernel that served the first call.
    kernel: str
    profile: Profile
    calls: int = 0
    best: Scores = field(default_factory=dict)
    # The file that is kept for each reason.
    files: dict[str, Path] = field(default_factory=dict)

    def reasons_for(self, scores: Scores) -> list[str]:
        return [reason for reason, score in scores.items() if score > self.best.get(reason, -math.inf)]


class Recorder:
    """A watcher for `tracing.watching`. Nothing that goes wrong here is raised into the program."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        # By op and by the kernel's label.
        self.tallies: dict[tuple[str, str], Tally] = collections.defaultdict(Tally)
        self.signatures: list[Signature] = []
        self.sizes: dict[Path, int] = {}
        # The calls that should have been saved and were not, by op and cause.
        self.skipped: collections.Counter[tuple[str, str]] = collections.Counter()
        self.write_error: OSError | None = None
        self._by_kind: dict[str, list[Signature]] = {}
        self._counts: collections.Counter[Op] = collections.Counter()
        self._lock, self._process = threading.RLock(), os.getpid()

    def __call__(self, plan: Plan, tensors: Sequence[Any]) -> Callable[[TraceRecord], None]:
        # A forked child has a copy of this object, whose counts nobody would read.
        if os.getpid() != self._process:
            return lambda record: None
        op, profile = plan.analysis.op, profile_of(plan.analysis)
        mask = {UNNEEDED: plan.analysis.unneeded} if plan.analysis.unneeded else {}
        call, profile = (
            Invocation(op, tuple(tensors), plan.analysis.attrs | mask),
            profile._replace(attrs=profile.attrs | mask),
        )
        try:
            scores = _scores(call)
        # The call itself will meet whatever is wrong with its tensors.
        except Exception:
            scores = {FIRST: 0}
        with self._lock:
            known = self._signature(profile)
            is_wanted = known.reasons_for(scores) if known else self._counts[op] < MAX_SIGNATURES_PER_OP
            case = self._copy(call) if is_wanted else None

        def completed(record: TraceRecord) -> None:
            with self._lock:
                tally = self.tallies[op.name, plan.kernel.label]
                tally.calls += 1
                tally.seconds += record.seconds
                tally.latest.append(record.seconds)
                tally.fallbacks += record.fallback
                tally.copies += len(record.transforms)
                # Only now, since a call that raised would make an unusable case.
                self._count(Signature(op, plan.kernel.label, profile), scores, case)

        return completed

    def _signature(self, profile: Profile) -> Signature | None:
        alike = self._by_kind.get(profile.kind, ())
        return next((each for each in alike if profile.factor_from(each.profile) <= SIZE_FACTOR), None)

    def _count(self, new: Signature, scores: Scores, case: Case | str | None) -> None:
        signature, op = self._signature(new.profile) or new, new.op
        if signature is new:
            if self._counts[op] >= MAX_SIGNATURES_PER_OP:
                self.skipped[op.name, f"an op gets at most {MAX_SIGNATURES_PER_OP} signatures"] += 1
                return
            self._counts[op] += 1
            self.signatures.append(new)
            self._by_kind.setdefault(new.profile.kind, []).append(new)
        signature.calls += 1
        if case is not None and (reasons := signature.reasons_for(scores)):
            signature.best |= {reason: scores[reason] for reason in reasons}
            if cause := case if isinstance(case, str) else self._save(case, signature, reasons):
                self.skipped[op.name, cause] += 1

    def _copy(self, call: Invocation) -> Case | str:
        """Copy a call to the host before its kernel can change it, or say why it will not be saved."""
        if self.write_error:
            return "a write had failed"
        stored = (each for each in call.labelled.values() if not isinstance(each, Rulebook))
        if sum(math.prod(each.data.shape) * each.dtype.itemsize for each in stored) > self.limit:
            return OVER_LIMIT
        try:
            call = call.to(CPU).copied()
        except Exception as error:
            return cause_of(error)
        return Case(call.op, call.tensors, call.attrs, calls=1)

    def _save(self, case: Case, signature: Signature, reasons: list[str]) -> str | None:
        """Write a case file in place of those that it outdoes, or say why not."""
        still_kept = {path for reason, path in signature.files.items() if reason not in reasons}
        outdone = set(signature.files.values()) - still_kept
        try:
            arrays, analysis = archive_of(case, "phikernels record"), case.call.analysis
            given = replace(analysis, attrs={name: case.attrs[name] for name in analysis.attrs})
            if Profile.of(analysis).attrs != Profile.of(given).attrs:
                return "the op's `normalize` changes attributes that are canonical already"
            others = sum(size for path, size in self.sizes.items() if path not in outdone)
            if others + sum(array.nbytes + BYTES_PER_ARRAY for array in arrays.values()) > self.limit:
                return OVER_LIMIT
            shape = "x".join(map(str, analysis.key.values.shape)) or "scalar"
            mark = zlib.crc32(json.dumps(signature.profile, sort_keys=True).encode())
            name = (
                f"{case.op.name}-{analysis.key.dtype}-{shape}-{mark:08x}{f'-{signature.calls}' * (signature.calls > 1)}"
            )
            path = self.folder / f"{file_name(name)}.npz"
            # Floats hardly compress, and the program is waiting.
            write_archive(arrays, path, compress=False)
            self.sizes[path] = path.stat().st_size
            signature.files |= dict.fromkeys(reasons, path)
            for each in outdone:
                del self.sizes[each]
                each.unlink(missing_ok=True)
        except OSError as error:
            self.write_error = error
            return "a write had failed"
        except Exception as error:
            return cause_of(error)
        return None

    def finish(self) -> None:
        """Note in each file how many calls it stands for, which is known only now."""
        with self._lock:
            try:
                for signature in (each for each in self.signatures if each.calls > 1):
                    for path in set(signature.files.values()):
                        set_calls(path, signature.calls)
            except OSError as error:
                self.write_error = error


def profile_of(analysis: Analysis) -> Profile:
    return Profile.of(analysis, _is_size)


def _is_size(label: str, shape: tuple[int, ...], axis: int) -> bool:
    """Keep more calls apart than a tuned choice does, since each width may take another path through a kernel."""
    return axis < len(shape) - 1 and shape[axis] > LONGEST_SETTING


def _scores(call: Invocation) -> Scores:
    """An input's magnitude is that of its largest finite element. One that is all zeros has none."""
    scores: Scores = {FIRST: 0}
    peaks: dict[str, float] = {}
    unread = call.op.shape_only_inputs(call.attrs)
    for name, _, value in call.arguments():
        if is_inexact(value.dtype) and name not in unread and 0 not in value.data.shape:
            with np.errstate(all="ignore"):
                sizes = np.abs(kind_of(value.place).download(value.data))
                if not math.isfinite(peak := float(sizes.max())):
                    scores[NOT_FINITE], peak = 0, float(np.where(np.isfinite(sizes), sizes, 0).max())
            peaks[name] = max(peak, peaks.get(name, 0))
    for name, peak in peaks.items():
        scores |= {f"largest {name}": peak, f"smallest {name}": -peak} if peak else {}
    return scores
