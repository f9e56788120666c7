"""`phikernels list`."""

import click

import phikernels as phi
from phikernels.cli.catalogue import dtype_names, grouped, why_unavailable
from phikernels.cli.output import print_json, print_table, say
from phikernels.registry import discovery


@click.command()
@click.argument("op", metavar="[OP-GLOB]", required=False)
@click.option("--backend", metavar="NAME", help="Only this backend's kernels.")
@click.option("--layout", metavar="LAYOUT", help="Only kernels that take this layout, such as dense or sparse_coo.")
@click.option("--dtype", metavar="DTYPE", help="Only kernels that take this dtype.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of {op, backend, layout, dtype, available}.")
def command(op: str | None, backend: str | None, layout: str | None, dtype: str | None, as_json: bool) -> None:
    """List the registered kernels.

    Those of backends that cannot run here are listed too, and marked. Quote a glob: phikernels list 'sparse_*'
    """
    if op is not None and not any(wildcard in op for wildcard in "*?["):
        discovery.find_op(op)
    if backend is not None:
        discovery.find_backend(backend)
    kernels = phi.kernels(op, backend, layout, dtype)
    if as_json:
        print_json([_record(kernel.key) for kernel in kernels])
    elif kernels:
        _print_kernels(kernels)
    else:
        say("No kernel matches.")


def _record(key: phi.KernelKey) -> dict[str, str | bool]:
    return {field: str(value) for field, value in key._asdict().items()} | {
        "available": not why_unavailable(key.backend)
    }


def _print_kernels(kernels: list[phi.Kernel]) -> None:
    rows = []
    for (op, backend, layout), group in grouped(kernels, lambda kernel: kernel.key[:3]).items():
        note, style = ("unavailable", "dim") if why_unavailable(backend) else ("", "")
        rows.append([(cell, style) for cell in (op, backend, str(layout), " ".join(dtype_names(group)), note)])
    print_table(["op", "backend", "layout", "dtypes", ""], rows)
    say(f"\n{len(kernels):,} {'kernel' if len(kernels) == 1 else 'kernels'}")
    for backend in sorted({kernel.key.backend for kernel in kernels}):
        if reason := why_unavailable(backend):
            say((f"{backend} is unavailable: {reason}", "dim"))
