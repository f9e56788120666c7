"""`phikernels bench`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from phikernels.cli import options
from phikernels.cli.output import print_json, with_progress
from phikernels.cli.ranking import SECONDS_EACH, print_comparison, report_failures
from phikernels.cli.shapes import attr_option, described_call, shape_option, summary
from phikernels.core.dtypes import as_dtype
from phikernels.registry.discovery import find_op
from phikernels.tuning.filling import random_case
from phikernels.tuning.timing import Timing, Workload, compare, op_workloads, stored_workloads


@click.command()
@options.backends
@options.op
@click.option("--dtype", metavar="DTYPE", help="The dtype of the values.  [default: float32]")
@click.option("--cases", metavar="DIR", type=Path, help="Time these case files, or this one, instead of the workloads.")
@shape_option
@attr_option
@options.timeout
@click.option("--json", "as_json", is_flag=True, help="Print a list with one record for each kernel and call.")
def command(
    backends: Sequence[str],
    op: str,
    dtype: str | None,
    cases: Path | None,
    shapes: Sequence[str],
    attrs: Sequence[str],
    timeout: float,
    as_json: bool,
) -> None:
    """Time backends and variants side by side.

    Times each op's workloads, or case files, or with --shape one op on random values. A kernel is first checked against
    reference on the same call, and a wrong one is reported and not timed. Without --backend, times every backend that
    can run here.
    """
    values = as_dtype("float32" if dtype is None else dtype, "--dtype")
    names = options.runnable(backends, timeout)
    if shapes or attrs:
        if cases or any(wildcard in op for wildcard in "*?["):
            raise click.UsageError("--shape and --attr need --op to name one op, and cannot go with --cases")
        definition = find_op(op)
        metas, given = described_call(definition, shapes, attrs, values)
        workloads = [Workload.of(summary(definition, metas), random_case(definition, metas, given))]
    elif cases:
        workloads = [each for each in stored_workloads(cases, op) if dtype is None or each.dtype == values]
    else:
        workloads = op_workloads(names, op, values)
    rows = compare(workloads, names, SECONDS_EACH, timeout, with_progress)
    if not rows:
        scope = f"in {cases} runs" if cases else "takes these shapes" if shapes else f"runs in {values}"
        raise click.UsageError(f"nothing to time: no op that matches {op!r} {scope} on {' or '.join(names)}")
    if as_json:
        print_json([_record(workload, timing) for workload, each in rows for timing in each if timing.calls])
    else:
        print_comparison(rows)
    report_failures(rows, err=as_json)


def _record(workload: Workload, timing: Timing) -> dict[str, Any]:
    return {
        "op": workload.op,
        "workload": workload.name,
        "backend": timing.target.backend,
        "seconds": timing.seconds,
        "calls": timing.calls,
        "bytes": timing.bytes,
        "gb_per_s": timing.gigabytes_per_second,
        "dtype": workload.dtype.name,
        "variant": timing.target.variant,
        "status": timing.status,
    }
