"""`phikernels bench`."""

from collections.abc import Sequence

import click

from phikernels.cli.catalogue import backend_names
from phikernels.cli.output import Cell, print_json, print_table, say
from phikernels.core.dtypes import as_dtype
from phikernels.errors import BackendUnavailableError
from phikernels.testing.conformance import why_unavailable
from phikernels.testing.timing import Timing, timings

SECONDS_EACH = 0.2


@click.command()
@click.option("--backend", "backends", metavar="B", multiple=True, help="Time this backend. May be repeated.")
@click.option("--op", metavar="GLOB", default="*", help="Time only the ops that match, such as 'sparse_*'.")
@click.option("--dtype", default="float32", show_default=True, help="The dtype of the values.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of {op, workload, backend, seconds, calls, dtype}.")
def command(backends: Sequence[str], op: str, dtype: str, as_json: bool) -> None:
    """Time backends side by side.

    Each figure is the median of repeated calls, with the inputs on the backend's place and its plans already built.
    Without --backend, times every backend that can run here.
    """
    values = as_dtype(dtype, "--dtype")
    for name in backends:
        if reason := why_unavailable(name):
            raise BackendUnavailableError(f"{name} is unavailable: {reason}")
    names = [name for name in dict.fromkeys(backends or backend_names()) if not why_unavailable(name)]
    found = list(timings(names, op, values, SECONDS_EACH))
    if not found:
        raise click.UsageError(f"nothing to time: no op that matches {op!r} runs in {values} on {' or '.join(names)}")
    if as_json:
        print_json([timing._asdict() | {"dtype": values.name} for timing in found])
    else:
        _print_comparison(found, names)
        say((f"\nMilliseconds for one call in {values}, and as a multiple of the row's fastest.", "dim"))


def _print_comparison(found: Sequence[Timing], backends: Sequence[str]) -> None:
    rows: dict[tuple[str, str], dict[str, float]] = {}
    for timing in sorted(found, key=lambda timing: timing.op):
        rows.setdefault((timing.op, timing.workload), {})[timing.backend] = timing.seconds
    cells = ([*labels, *(_cell(seconds, name) for name in backends)] for labels, seconds in rows.items())
    print_table(["op", "workload", *backends], cells, right=backends)


def _cell(seconds: dict[str, float], backend: str) -> Cell:
    if backend not in seconds:
        return "-", "dim"
    ratio = seconds[backend] / min(seconds.values())
    return f"{seconds[backend] * 1e3:.3f} {ratio:6.1f}x", "green" if ratio == 1 else ""
