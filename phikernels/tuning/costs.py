"""Estimates from a program's recorded cases what each op costs it on `reference`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from phikernels.core.devices import CPU
from phikernels.dispatcher.tuning import SIZE_FACTOR, Profile
from phikernels.registry.entries import KernelKey
from phikernels.testing.calls import Invocation
from phikernels.testing.casefiles import case_paths, load_case
from phikernels.tuning.recording import profile_of

# The first run pays for imports and for planning.
RUNS = 3


@dataclass
class Cost:
    calls: int = 0
    seconds: float = 0.0


def costs(folder: Path, backend: str, is_counted: Callable[[Invocation], bool]) -> dict[KernelKey, Cost]:
    """Add up the calls that each case stands for, and their time, under the key that `backend` would serve them by."""
    found: dict[KernelKey, Cost] = {}
    seen: dict[tuple[str, int | None], list[Profile]] = {}
    for case in map(load_case, case_paths(folder)):
        call = case.call
        profile, key = profile_of(call.analysis), call.analysis.key
        # The recorder keeps several cases of one signature, and each carries the count of them all.
        alike = seen.setdefault((profile.kind, case.calls), [])
        if any(profile.factor_from(each) <= SIZE_FACTOR for each in alike) or not is_counted(call):
            continue
        alike.append(profile)
        cost = found.setdefault(KernelKey(call.op.name, backend, key.layout, key.dtype), Cost())
        cost.calls += case.calls or 1
        cost.seconds += (case.calls or 1) * _seconds(call.to(CPU))
    return found


def _seconds(call: Invocation) -> float:
    times = []
    for oracle in [*call.oracles()][:1] * RUNS:
        copy, start = call.copied(), time.perf_counter()
        copy.run(oracle)
        times.append(time.perf_counter() - start)
    return min(times, default=0.0)
