"""`phikernels compile`."""

import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from typing import NamedTuple

import click

import phikernels as phi
from phikernels.cli.catalogue import backend_names, why_unavailable
from phikernels.cli.output import say, with_progress
from phikernels.core.dtypes import as_dtype
from phikernels.dispatcher import settings
from phikernels.errors import cause_of
from phikernels.registry import listing
from phikernels.registry.discovery import find_backend, find_op
from phikernels.registry.entries import COMPOSITE, REFERENCE
from phikernels.registry.places import as_place
from phikernels.testing.backward import all_cases
from phikernels.testing.calls import Invocation, Target

# Each process loads a compiler of its own, which takes a few hundred megabytes.
MAX_PROCESSES = 8


class Task(NamedTuple):
    """The kernels of one op, dtype and variant, in a form that another process can look up."""

    target: Target
    op: str
    dtype: str


@click.command()
@click.option("--dtype", "dtypes", metavar="D", multiple=True, help="Compile for this dtype. May be repeated.")
@click.option("--backend", "backends", metavar="B", multiple=True, help="Compile this backend. May be repeated.")
def command(dtypes: Sequence[str], backends: Sequence[str]) -> None:
    """Compile kernels now, so that later runs load them from disk.

    Without options, compiles every dtype of every backend that can run here.
    """
    tasks = tasks_for(backends, {as_dtype(name, "--dtype").name for name in dtypes})
    failures = dict(_run_in_parallel(tasks))
    for task, failure in sorted(failures.items(), key=str):
        say(("FAILED", "bold red"), f" {task.op} ({task.target.label}, {task.dtype}): {failure}")
    for backend, count in sorted(Counter(task.target.backend for task in tasks if task not in failures).items()):
        say((backend, "bold"), f": {count} {'kernel is' if count == 1 else 'kernels are'} ready")
    if failures:
        raise click.ClickException(f"{len(failures)} of {len(tasks)} kernels could not be compiled")


def tasks_for(named: Sequence[str], dtypes: set[str]) -> list[Task]:
    known = backend_names()
    for name in named:
        if name not in known:
            find_backend(name)
        if reason := why_unavailable(name):
            raise click.ClickException(f"{name} is unavailable: {reason}")
    backends = named or [
        name for name in known if name not in (REFERENCE, COMPOSITE.name) and not why_unavailable(name)
    ]
    tasks = {
        Task(Target(backend, kernel.variant), kernel.key.op, kernel.key.dtype.name)
        for backend in backends
        for kernel in listing.kernels("*", backend)
        if not dtypes or kernel.key.dtype.name in dtypes
    }
    if not tasks:
        scope = f" for {', '.join(sorted(dtypes))}" if dtypes else ""
        raise click.ClickException(f"there is no kernel to compile{scope}; `phikernels list` shows every kernel")
    # Neighbours in the list share code, which two processes would both compile if they took them at the same time.
    return random.Random(0).sample(sorted(tasks, key=str), len(tasks))


def _run_in_parallel(tasks: list[Task]) -> Iterator[tuple[Task, str]]:
    """Yield each task that fails, with the reason."""
    processes = min(phi.Context(as_place("cpu"), settings.current().threads).threads, MAX_PROCESSES, len(tasks))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _quieten) as pool:
        try:
            futures = {pool.submit(attempt, task): task for task in tasks}
            for future in with_progress(as_completed(futures), len(tasks), "Compiling"):
                if failure := future.result():
                    yield futures[future], failure
        except BrokenExecutor:
            raise click.ClickException(
                "a compiling process was killed, by a faulty kernel or for lack of memory; "
                "PHIKERNELS_THREADS=1 runs one process at a time"
            ) from None
        except KeyboardInterrupt:
            for process in multiprocessing.active_children():
                process.terminate()
            raise


def _quieten() -> None:
    """Leave the terminal, and Ctrl-C, to the parent process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def attempt(task: Task) -> str | None:
    """Call a kernel on its op's samples, and let its backend compile what those miss. Return what went wrong."""
    try:
        for call in sample_calls(task):
            call.run(task.target, threads=1)
        if precompile := find_backend(task.target.backend).precompile:
            precompile()
    except Exception as error:
        return cause_of(error)
    return None


def sample_calls(task: Task) -> Iterator[Invocation]:
    """Yield each sample twice, since a backend may take another path when its indices are frozen."""
    for case in all_cases(find_op(task.op), as_dtype(task.dtype), task.target):
        call = case.call.copied().to(task.target.place)
        if call.decide(task.target).kernel:
            yield from (call, call.with_frozen_indices())
