"""`phikernels bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from phikernels.cli import options
from phikernels.cli.output import print_json, say, with_progress
from phikernels.cli.ranking import SECONDS_EACH, print_comparison, report_failures
from phikernels.core.dtypes import as_dtype
from phikernels.testing.timing import Timing, Workload, builtin_workloads, compare, stored_workloads


@click.command()
@options.backends
@options.op
@click.option("--dtype", metavar="DTYPE", help="The dtype of the values.  [default: float32]")
@click.option("--cases", metavar="DIR", type=Path, help="Time these case files, or this one, instead of the workloads.")
@options.timeout
@click.option("--json", "as_json", is_flag=True, help="Print a list with one record for each kernel and call.")
def command(
    backends: Sequence[str], op: str, dtype: str | None, cases: Path | None, timeout: float, as_json: bool
) -> None:
    """Time backends and variants side by side.

    Each kernel is first checked against reference on the same call, and a wrong one is reported and not timed. Each
    figure is the median of repeated calls, with the inputs on the backend's place. Without --backend, times every
    backend that can run here.
    """
    values = as_dtype(dtype or "float32", "--dtype")
    names = options.runnable(backends, timeout)
    if cases:
        workloads = [w for w in stored_workloads(cases, op) if not dtype or w.case.call.analysis.key.dtype == values]
    else:
        workloads = builtin_workloads(names, op, values)
    timings = compare(workloads, names, SECONDS_EACH, timeout, with_progress)
    rows = [(workload, each) for workload, each in zip(workloads, timings, strict=True) if each]
    if not rows:
        scope = f"in {cases} runs" if cases else f"runs in {values}"
        raise click.UsageError(f"nothing to time: no op that matches {op!r} {scope} on {' or '.join(names)}")
    if as_json:
        print_json([_record(workload, timing) for workload, each in rows for timing in each if timing.seconds])
    else:
        print_comparison(rows)
        scope = "" if cases else f" in {values}"
        say((f"\nMilliseconds for one call{scope}, and as a multiple of the row's fastest.", "dim"))
    click.get_current_context().exit(1 if report_failures(rows, err=as_json) else 0)


def _record(workload: Workload, timing: Timing) -> dict[str, Any]:
    return {
        "op": workload.op,
        "workload": workload.name,
        "backend": timing.target.backend,
        "seconds": timing.seconds,
        "calls": timing.calls,
        "dtype": workload.case.call.analysis.key.dtype.name,
        "variant": timing.target.variant,
        "status": timing.status,
    }
