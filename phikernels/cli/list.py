"""`phikernels list`."""

import fnmatch
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import phikernels as phi
from phikernels.cli.catalogue import NOT_DETERMINISTIC, dtype_names, grouped, key_record, notes_on, why_unavailable
from phikernels.cli.output import counted, print_json, print_table, say
from phikernels.core.dtypes import as_dtype
from phikernels.core.layouts import OTHER_SPARSE, as_layout, serving
from phikernels.registry import discovery
from phikernels.registry.entries import COMPOSITE, REFERENCE
from phikernels.registry.tables import registry


@click.command()
@click.argument("op", metavar="[OP-GLOB]", required=False)
@click.option("--backend", "backends", metavar="NAME", multiple=True, help="Only this backend. May be repeated.")
@click.option("--layout", metavar="LAYOUT", help="Only kernels that take this layout, such as dense or sparse_coo.")
@click.option("--dtype", metavar="DTYPE", help="Only kernels that take this dtype.")
@click.option("--missing", is_flag=True, help="List the kernels that each --backend still lacks.")
@click.option("--cases", metavar="DIR", type=Path, help="With --missing: only what these recorded calls need.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of {op, backend, layout, dtype, available}.")
def command(
    op: str | None,
    backends: Sequence[str],
    layout: str | None,
    dtype: str | None,
    missing: bool,
    cases: Path | None,
    as_json: bool,
) -> None:
    """List the registered kernels.

    Those of backends that cannot run here are listed too, and marked. OP-GLOB may also be a namespace. Quote a glob:
    phikernels list 'sparse_*'
    """
    if missing and not backends:
        raise click.UsageError("--missing needs a --backend")
    if cases and not missing:
        raise click.UsageError("--cases needs --missing")
    names = [discovery.find_backend(name).name for name in dict.fromkeys(backends)]
    discovery.define_awaited(lambda key: key.backend in names)
    kernels = phi.kernels(op and _pattern(op), None, layout, dtype)
    if cases:
        _print_needed(names, cases, _pattern(op or "*"), layout, dtype, as_json)
        return
    if missing:
        kernels = [each for name in names for each in _lacking(name, kernels)]
    elif names:
        kernels = [kernel for kernel in kernels if kernel.key.backend in names]
    if as_json:
        print_json([_record(kernel) for kernel in kernels])
    elif kernels:
        _print_kernels(kernels, missing)
    else:
        say("No kernel is missing." if missing else "No kernel matches.")


def _pattern(op: str) -> str:
    if any(wildcard in op for wildcard in "*?["):
        return op
    discovery.plugins()
    is_used = "." not in op and any(name.startswith(f"{op}.") for name in registry.ops)
    is_namespace = op not in registry.ops and (is_used or op in registry.definers)
    return f"{op}.*" if is_namespace else discovery.find_op(op).name


def _lacking(backend: str, kernels: Sequence[phi.Kernel]) -> list[phi.Kernel]:
    """Return the kernels that `backend` has no match for, as if they were its own.

    They are those of `reference`, and for an op that it lacks, those of every other backend. Ops that are defined
    on demand are left out, since no backend needs them all.
    """
    covered = {kernel.key.op for kernel in phi.kernels(backend=REFERENCE)}
    wanted = {
        kernel.key._replace(backend=backend): kernel
        for kernel in kernels
        if kernel.key.backend == REFERENCE or (kernel.key.op not in covered and kernel.key.backend != COMPOSITE.name)
        if not registry.definer_of(kernel.key.op)
    }
    return [
        replace(kernel, key=key, variant=None, deterministic=True)
        for key, kernel in wanted.items()
        if not _is_served(key)
    ]


def _print_needed(
    backends: Sequence[str], folder: Path, op: str, layout: str | None, dtype: str | None, as_json: bool
) -> None:
    """Print the keys of the recorded calls that each backend lacks or declines, the most costly first."""
    from phikernels.testing.calls import ANY_VARIANT, Invocation, Target
    from phikernels.testing.casefiles import case_paths
    from phikernels.tuning.costs import costs

    def is_needed(backend: str, call: Invocation) -> bool:
        key = call.analysis.key
        is_asked = fnmatch.fnmatchcase(call.op.name, op) and (dtype is None or key.dtype == as_dtype(dtype))
        is_asked = is_asked and (layout is None or as_layout(layout) in serving(key.layout))
        return is_asked and not call.decide(Target(backend, ANY_VARIANT)).kernel

    if not case_paths(folder):
        raise click.UsageError(f"--cases: {folder} has no case files; make some with `phikernels record`")
    found = [each for name in backends for each in costs(folder, name, functools.partial(is_needed, name)).items()]
    found.sort(key=lambda each: -each[1].seconds)
    if as_json:
        print_json([{field: str(value) for field, value in key._asdict().items()} | vars(cost) for key, cost in found])
    elif found:
        headings = ["op", "backend", "layout", "dtype", "calls", "ms on reference"]
        rows = ([*map(str, key), f"{cost.calls:,}", f"{cost.seconds * 1e3:,.3f}"] for key, cost in found)
        print_table(headings, rows, right=headings[4:])
        say(f"\n{counted(len(found), 'kernel')} missing")
    else:
        say("No kernel is missing.")


def _is_served(key: phi.KernelKey) -> bool:
    layouts = (*serving(key.layout), OTHER_SPARSE.get(key.layout, key.layout))
    return any(key._replace(layout=layout) in registry.kernel_stacks for layout in layouts)


def _record(kernel: phi.Kernel) -> dict[str, Any]:
    record = key_record(kernel.key, kernel.variant) | {"available": not why_unavailable(kernel.key.backend)}
    record |= {} if kernel.deterministic else {"deterministic": False}
    return {field: value for field, value in record.items() if value is not None}


def _print_kernels(kernels: list[phi.Kernel], missing: bool) -> None:
    def row_of(kernel: phi.Kernel) -> tuple[str, str, str, str]:
        key = kernel.key
        if missing:
            note = "a composite kernel serves it" * _is_served(key._replace(backend=COMPOSITE.name))
        else:
            note = ", ".join(notes_on(kernel))
        return key.op, kernel.label, str(key.layout), note

    rows = [
        [
            (cell, "dim" if note and note != NOT_DETERMINISTIC else "")
            for cell in (*names, " ".join(dtype_names(group)), note)
        ]
        for (*names, note), group in grouped(kernels, row_of).items()
    ]
    print_table(["op", "backend", "layout", "dtypes", ""], rows)
    say(f"\n{counted(len(kernels), 'kernel')}{' missing' * missing}")
    for backend in sorted({kernel.key.backend for kernel in kernels}):
        if reason := why_unavailable(backend):
            say((f"{backend} is unavailable: {reason}", "dim"))
