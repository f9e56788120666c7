"""Shares a kernel's work among threads.

Every output element is computed by one job, in an order that does not depend on how the work was cut. That is what
gives the same bits at any thread count.
"""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from phikernels import Context

# A hand-off costs tens of microseconds, so each thread should get at least this many elements to read or write.
WORK_PER_THREAD = 400_000
# Several jobs for each thread even out jobs of unequal cost, and processors that are also busy elsewhere.
JOBS_PER_THREAD = 4


@functools.lru_cache(maxsize=4)
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "phikernels")


if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count(ctx: Context, work: int) -> int:
    """Return how many threads are worth using on `work` elements."""
    return 1 if work < 2 * WORK_PER_THREAD else min(ctx.threads, work // WORK_PER_THREAD)


def job_count(threads: int) -> int:
    return 1 if threads == 1 else threads * JOBS_PER_THREAD


def even_cuts(count: int, parts: int) -> list[int]:
    parts = max(min(parts, count), 1)
    return [count * part // parts for part in range(parts + 1)]


def tapering_cuts(count: int, parts: int) -> list[int]:
    """Cut so that each part is smaller than the one before, and the threads finish close together."""
    return [count - count * left**2 // parts**2 for left in range(parts, -1, -1)]


def run_jobs(ctx: Context, threads: int, job: Callable[..., Any], arguments: Iterable[Sequence[Any]]) -> None:
    """Run `job(*each)` for each of `arguments`. The caller works too, and all threads pull from one queue."""
    if threads == 1:
        for each in arguments:
            job(*each)
        return
    # Only the queue refers to the job, so a helper that wakes too late to take any keeps no array alive.
    waiting = iter([functools.partial(job, *each) for each in arguments])
    helpers: list[Future[None]] = []
    failures: list[BaseException] = []
    try:
        try:
            # Each of a team's threads takes the GIL in turn, which pays only if most of them find work.
            if ctx.team and 2 * threads > ctx.threads:
                ctx.team(functools.partial(_help, waiting, failures))
            else:
                # The pool refuses work once the interpreter is shutting down, and then the caller does it all.
                with contextlib.suppress(RuntimeError):
                    pool = _pool(max(ctx.threads, threads) - 1)
                    helpers.extend(pool.submit(_help, waiting, failures) for _ in range(threads - 1))
            for call in waiting:
                call()
        finally:
            _abandon(waiting)
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        if failures:
            raise failures[0]
    finally:
        # An error's traceback leads back to this list. That cycle would hold the call's arrays until a collection.
        failures.clear()


def _help(waiting: Iterator[Callable[[], Any]], failures: list[BaseException]) -> None:
    try:
        for call in waiting:
            call()
    except BaseException as error:
        _abandon(waiting)
        failures.append(error)


def _abandon(waiting: Iterator[Any]) -> None:
    """Empty the queue, so that no thread starts another job after an error or Ctrl-C."""
    collections.deque(waiting, maxlen=0)


def running_totals(ctx: Context, threads: int, measure: Callable[[int, int], Any], cuts: Sequence[int]) -> list[int]:
    """Return, for each cut, the sum of `measure(first, last)` over the pieces before it."""
    sizes = [0] * len(cuts)

    def job(piece: int) -> None:
        sizes[piece] = int(measure(cuts[piece - 1], cuts[piece]))

    run_jobs(ctx, threads, job, zip(range(1, len(cuts))))
    return list(itertools.accumulate(sizes))


def run_range(ctx: Context, job: Callable[[int, int], Any], count: int, work: int) -> None:
    """Run `job(first, last)` over pieces of `range(count)`, which together touch about `work` elements."""
    threads = thread_count(ctx, work)
    if threads == 1:
        job(0, count)
    else:
        run_jobs(ctx, threads, job, itertools.pairwise(dict.fromkeys(tapering_cuts(count, job_count(threads)))))
