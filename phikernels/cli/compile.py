"""`phikernels compile`."""

import contextlib
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from typing import Any, NamedTuple

import click
from rich.console import Console
from rich.progress import track

import phikernels as phi
from phikernels.cli.catalogue import backend_names, why_unavailable
from phikernels.cli.output import say
from phikernels.core import lists
from phikernels.core.dtypes import as_dtype, is_integer
from phikernels.dispatcher import settings
from phikernels.dispatcher.arguments import bind
from phikernels.dispatcher.calls import as_tuple
from phikernels.errors import cause_of
from phikernels.registry import listing
from phikernels.registry.discovery import find_backend, find_op
from phikernels.registry.entries import COMPOSITE, REFERENCE
from phikernels.registry.links import link_of
from phikernels.registry.places import as_place
from phikernels.registry.schema import Op, Sample
from phikernels.registry.tables import registry

# Each process loads a compiler of its own, which takes a few hundred megabytes.
MAX_PROCESSES = 8


class Task(NamedTuple):
    """The kernels of one op, dtype and variant, in a form that another process can look up."""

    backend: str
    label: str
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
    for task, failure in sorted(failures.items()):
        say(("FAILED", "bold red"), f" {task.op} ({task.label}, {task.dtype}): {failure}")
    for backend, count in sorted(Counter(task.backend for task in tasks if task not in failures).items()):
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
        Task(backend, kernel.label, kernel.key.op, kernel.key.dtype.name)
        for backend in backends
        for kernel in listing.kernels("*", backend)
        if not dtypes or kernel.key.dtype.name in dtypes
    }
    if not tasks:
        scope = f" for {', '.join(sorted(dtypes))}" if dtypes else ""
        raise click.ClickException(f"there is no kernel to compile{scope}; `phikernels list` shows every kernel")
    # Neighbours in the list share code, which two processes would both compile if they took them at the same time.
    return random.Random(0).sample(sorted(tasks), len(tasks))


def _run_in_parallel(tasks: list[Task]) -> Iterator[tuple[Task, str]]:
    """Yield each task that fails, with the reason."""
    processes = min(phi.Context(as_place("cpu"), settings.current().threads).threads, MAX_PROCESSES, len(tasks))
    console = Console(stderr=True)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _quieten) as pool:
        try:
            futures = {pool.submit(attempt, task): task for task in tasks}
            shown = {"console": console, "transient": True, "disable": not console.is_terminal}
            for future in track(as_completed(futures), "Compiling", len(tasks), **shown):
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
        backend, op = find_backend(task.backend), find_op(task.op)
        forwards = [each for each in registry.ops.values() if each.grad == op.name]
        # `reference` supplies the forward's results to a backend that has only the gradient.
        order = list(dict.fromkeys([task.backend, REFERENCE]))
        with phi.options(backends=order, prefer={op.name: task.label}, fallback="allow", verify=False, threads=1):
            for each in (op, *forwards):
                for sample in each.sample_calls(as_dtype(task.dtype)):
                    run_sample(each, sample, as_place(backend.place), with_gradient=each is not op)
        if backend.precompile:
            backend.precompile()
    except Exception as error:
        return cause_of(error)
    return None


def run_sample(op: Op, sample: Sample, place: phi.Place, *, with_gradient: bool) -> None:
    """Call an op twice, since a backend may take another path when its indices are frozen."""
    tensors, given = sample
    on_host, attrs = bind(op, tensors, dict(given))
    plain = [lists.mapped(lambda tensor: tensor.to(place), each) for each in on_host]
    named = zip(op.inputs, plain, strict=True)
    frozen = [each if name in op.mutates else lists.mapped(_frozen_index, each) for name, each in named]
    for inputs in (plain, frozen):
        with contextlib.suppress(phi.KernelNotFoundError):
            if with_gradient:
                _differentiate(op, inputs, attrs)
            else:
                phi.dispatch(op.name, *inputs, **attrs)


def _frozen_index(tensor: phi.Tensor) -> phi.Tensor:
    return tensor.freeze() if is_integer(tensor.dtype) else tensor


def _differentiate(op: Op, inputs: list[Any], attrs: dict[str, Any]) -> None:
    outputs, pullback = phi.vjp(op.name, *inputs, **attrs)
    by_name = dict(zip(op.outputs, as_tuple(outputs), strict=True))
    # A call for inference keeps too little for a gradient.
    with contextlib.suppress(phi.InvalidArgumentError):
        pullback(*(lists.mapped(lambda out: out.values, by_name[name]) for name in link_of(op).differentiable))
