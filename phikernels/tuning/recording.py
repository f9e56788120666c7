"""Watches the calls of a running program, counts them, and saves one case file for each distinct call."""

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

from phikernels.core.devices import CPU
from phikernels.dispatcher.planning import Plan
from phikernels.dispatcher.tracing import TraceRecord
from phikernels.dispatcher.tuning import SIZE_FACTOR, Profile
from phikernels.errors import cause_of
from phikernels.registry.schema import Op
from phikernels.tensors.rulebooks import Rulebook
from phikernels.testing.calls import Invocation
from phikernels.testing.casefiles import archive_of, write_archive
from phikernels.testing.cases import Case
from phikernels.testing.writing import file_name

# An attribute such as a learning rate makes every call distinct.
MAX_CASES_PER_OP = 200
# The median time is taken over the latest calls.
TIMES_KEPT = 1000
# More than the headers of one array in an archive.
BYTES_PER_ARRAY = 1024


@dataclass
class Tally:
    """The calls of one op that one kernel served."""

    calls: int = 0
    seconds: float = 0.0
    latest: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=TIMES_KEPT))
    fallbacks: int = 0
    copies: int = 0
    cases: int = 0


class Recorder:
    """A watcher for `tracing.watching`. Nothing that goes wrong here is raised into the program."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit, self.bytes_saved = folder, limit, 0
        # By op and by the kernel's label.
        self.tallies: dict[tuple[str, str], Tally] = collections.defaultdict(Tally)
        self.saved: collections.Counter[Op] = collections.Counter()
        # The distinct calls that were not saved, by op and cause.
        self.skipped: collections.Counter[tuple[str, str]] = collections.Counter()
        self.write_error: OSError | None = None
        self._seen: dict[Op, dict[str, list[Profile]]] = collections.defaultdict(dict)
        self._lock, self._process = threading.RLock(), os.getpid()

    def __call__(self, plan: Plan, tensors: Sequence[Any]) -> Callable[[TraceRecord], None]:
        # A forked child has a copy of this object, whose counts nobody would read.
        if os.getpid() != self._process:
            return lambda record: None
        profile, op = Profile.of(plan.analysis), plan.analysis.op
        with self._lock:
            case = self._copy(plan, tensors) if self._is_new(op, profile) else None

        def completed(record: TraceRecord) -> None:
            with self._lock:
                tally = self.tallies[op.name, plan.kernel.label]
                tally.calls += 1
                tally.seconds += record.seconds
                tally.latest.append(record.seconds)
                tally.fallbacks += record.fallback
                tally.copies += len(record.transforms)
                # Only now, since a call that raised would make an unusable case.
                if case is not None and self._is_new(op, profile):
                    self._seen[op].setdefault(profile.kind, []).append(profile)
                    if cause := case if isinstance(case, str) else self._save(case, profile):
                        self.skipped[op.name, cause] += 1
                    tally.cases += not cause

        return completed

    def _is_new(self, op: Op, profile: Profile) -> bool:
        """Say whether no choice that is tuned on an earlier call would hold for this one."""
        seen = self._seen[op]
        is_known = any(profile.factor_from(old) <= SIZE_FACTOR for old in seen.get(profile.kind, ()))
        return not is_known and sum(map(len, seen.values())) <= MAX_CASES_PER_OP

    def _copy(self, plan: Plan, tensors: Sequence[Any]) -> Case | str:
        """Copy a call to the host before its kernel can change it, or say why it will not be saved."""
        call = Invocation(plan.analysis.op, tuple(tensors), plan.analysis.attrs)
        if sum(map(len, self._seen[call.op].values())) == MAX_CASES_PER_OP:
            return f"an op gets at most {MAX_CASES_PER_OP} cases, and later calls are not counted here"
        if self.write_error:
            return "a write had failed"
        stored = (each for each in call.labelled.values() if not isinstance(each, Rulebook))
        if cause := self._lacks_room(sum(math.prod(each.data.shape) * each.dtype.itemsize for each in stored)):
            return cause
        try:
            call = call.to(CPU).copied()
        except Exception as error:
            return cause_of(error)
        return Case(call.op, call.tensors, call.attrs)

    def _lacks_room(self, size: int) -> str | None:
        return "the total would pass --limit" if self.bytes_saved + size > self.limit else None

    def _save(self, case: Case, profile: Profile) -> str | None:
        """Write a case file, or say why not."""
        try:
            arrays, analysis = archive_of(case, "phikernels record"), case.call.analysis
            if Profile.of(analysis).attrs != Profile.of(replace(analysis, attrs=case.attrs)).attrs:
                return "the op's `normalize` changes attributes that are canonical already"
            if cause := self._lacks_room(sum(array.nbytes + BYTES_PER_ARRAY for array in arrays.values())):
                return cause
            shape = "x".join(map(str, analysis.key.values.shape)) or "scalar"
            mark = zlib.crc32(json.dumps(profile, sort_keys=True).encode())
            path = self.folder / f"{file_name(f'{case.op.name}-{analysis.key.dtype}-{shape}-{mark:08x}')}.npz"
            # Floats hardly compress, and the program is waiting.
            write_archive(arrays, path, compress=False)
            self.bytes_saved += path.stat().st_size
        except OSError as error:
            self.write_error = error
            return "a write had failed"
        except Exception as error:
            return cause_of(error)
        self.saved[case.op] += 1
        return None
