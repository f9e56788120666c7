"""How much of a call the `cpu` backend cannot share among threads, which limits what more cores would gain."""

import time
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import phikernels as phi
from phikernels_cpu.runtime import threads

CORES = 16
CALLS = 3


def serial_share(call: Callable[[], Any]) -> float:
    """Return the share of the call's time that is outside the jobs that `CORES` threads would share.

    The jobs run in turn, so the machine need not have that many cores. Time in torch's own ops counts as serial.
    """
    shared: list[float] = []
    run_jobs = threads.run_jobs

    def run_in_turn(ctx: phi.Context, count: int, job: Callable[..., Any], arguments: Iterable[Any]) -> None:
        jobs, start = list(arguments), time.perf_counter()
        run_jobs(ctx, 1, job, jobs)
        if min(count, len(jobs)) > 1:
            shared.append(time.perf_counter() - start)

    def measure() -> tuple[float, float]:
        shared.clear()
        start = time.perf_counter()
        call()
        return time.perf_counter() - start, sum(shared)

    # A pullback keeps the options of its forward call, so the count is changed below them.
    with mock.patch.object(threads, "run_jobs", run_in_turn), mock.patch.object(phi.Context, "threads", CORES):
        total, parallel = min(measure() for _ in range(CALLS))
    return 1 - parallel / total
