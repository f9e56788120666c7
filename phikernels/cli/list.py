"""`phikernels list`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

import phikernels as phi
from phikernels.cli.catalogue import NOT_DETERMINISTIC, dtype_names, grouped, key_record, notes_on, why_unavailable
from phikernels.cli.output import counted, print_json, print_table, say
from phikernels.core.layouts import OTHER_SPARSE, serving
from phikernels.registry import discovery
from phikernels.registry.entries import COMPOSITE, REFERENCE
from phikernels.registry.tables import registry


@click.command()
@click.argument("op", metavar="[OP-GLOB]", required=False)
@click.option("--backend", "backends", metavar="NAME", multiple=True, help="Only this backend. May be repeated.")
@click.option("--layout", metavar="LAYOUT", help="Only kernels that take this layout, such as dense or sparse_coo.")
@click.option("--dtype", metavar="DTYPE", help="Only kernels that take this dtype.")
@click.option("--missing", is_flag=True, help="List the kernels that each --backend still lacks.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of {op, backend, layout, dtype, available}.")
def command(
    op: str | None, backends: Sequence[str], layout: str | None, dtype: str | None, missing: bool, as_json: bool
) -> None:
    """List the registered kernels.

    Those of backends that cannot run here are listed too, and marked. OP-GLOB may also be a namespace. Quote a glob:
    phikernels list 'sparse_*'
    """
    if missing and not backends:
        raise click.UsageError("--missing needs a --backend")
    names = [discovery.find_backend(name).name for name in dict.fromkeys(backends)]
    kernels = phi.kernels(op and _pattern(op), None, layout, dtype)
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
    is_namespace = op not in registry.ops and any(name.startswith(f"{op}.") for name in registry.ops)
    return f"{op}.*" if is_namespace else discovery.find_op(op).name


def _lacking(backend: str, kernels: Sequence[phi.Kernel]) -> list[phi.Kernel]:
    """Return the kernels that `backend` has no match for, as if they were its own.

    They are those of `reference`, and for an op that it lacks, those of every other backend.
    """
    covered = {kernel.key.op for kernel in phi.kernels(backend=REFERENCE)}
    wanted = {
        kernel.key._replace(backend=backend): kernel
        for kernel in kernels
        if kernel.key.backend == REFERENCE or (kernel.key.op not in covered and kernel.key.backend != COMPOSITE.name)
    }
    return [
        replace(kernel, key=key, variant=None, deterministic=True)
        for key, kernel in wanted.items()
        if not _is_served(key)
    ]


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
