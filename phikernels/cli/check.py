"""`phikernels check`."""

import dataclasses
import math
import textwrap
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from phikernels.cli import options
from phikernels.cli.catalogue import backend_names, key_record
from phikernels.cli.output import Cell, counted, print_json, print_table, progress_bar, say
from phikernels.core.dtypes import as_dtype
from phikernels.registry.entries import REFERENCE
from phikernels.testing.availability import why_unavailable
from phikernels.testing.conformance import Check, Result, find_checks, run_checks
from phikernels.testing.trials import Status, prevailing
from phikernels.testing.varying import MAX_DEPTH, Depth

STYLES = {
    Status.FAILED: "bold red",
    Status.PASSED: "green",
    Status.UNCHECKED: "yellow",
    Status.DECLINED: "yellow",
    Status.NOT_REGISTERED: "dim",
}
# With more columns than this, a dash stands for "not registered" or "no case".
FEW_DTYPES = 6
# With more checks than this, what each one covered is left to --json.
FEW_CHECKS = 18
DEEP_SECONDS = 60
REFRESH_SECONDS = 0.1

Results = dict[Check, Result]


@click.command()
@options.backends
@options.op
@click.option("--dtype", metavar="DTYPE", help="Only the kernels for this dtype.")
@click.option("--cases", metavar="DIR", type=Path, help="Run these case files, or this one, instead of the samples.")
@click.option(
    "--save", metavar="DIR", type=Path, default="phikernels-failures", show_default=True, help="Where failures go."
)
@click.option("--strict", is_flag=True, help="Also fail if any kernel stays unchecked.")
@click.option(
    "--effort",
    metavar="FACTOR",
    type=click.FloatRange(0, MAX_DEPTH),
    default=1,
    callback=options.not_nan,
    help="Scale the work that goes into variations of the samples. With 0 there are none.  [default: 1]",
)
@click.option(
    "--deep",
    metavar="[SECONDS]",
    type=click.FloatRange(0, MAX_DEPTH),
    is_flag=False,
    flag_value=DEEP_SECONDS,
    default=0,
    callback=options.not_nan,
    help=f"Also try offsets past 2^31, and search at random for this long in all, by default {DEEP_SECONDS} seconds.",
)
@click.option("--seed", metavar="N", type=click.IntRange(0), default=0, help="Start the search of --deep from this.")
@options.timeout
@click.option("--json", "as_json", is_flag=True, help="Print a list with one record for each check.")
def command(
    backends: Sequence[str],
    op: str,
    dtype: str | None,
    cases: Path | None,
    save: Path,
    strict: bool,
    effort: float,
    deep: float,
    seed: int,
    timeout: float,
    as_json: bool,
) -> None:
    """Check kernels against the reference backend.

    Tries each op's samples, and variations of them in size, values and state. A case that fails is shrunk and saved.
    Without --backend, checks every backend that can run here. Exit status 1 means that a check failed, that a named
    backend is unavailable, or that nothing was checked.
    """
    if deep and cases:
        raise click.UsageError("--deep varies the samples, and cannot go with --cases")
    wanted = None if dtype is None else as_dtype(dtype, "--dtype")
    reasons = {name: why_unavailable(name, timeout) for name in backends or backend_names()}
    found = find_checks([name for name, reason in reasons.items() if not reason], op, cases)
    by_backend = {name: [x for x in each if wanted is None or x.key.dtype == wanted] for name, each in found.items()}
    # Those of `reference` have nothing to be compared with, and so take none of the time.
    searches = sum(len(each) for name, each in by_backend.items() if name != REFERENCE)
    depth, scope = Depth(effort, deep / max(searches, 1), seed), _scope(op, dtype, cases)
    everything: Results = {}
    passes: list[bool] = []
    for name, reason in reasons.items():
        if reason:
            style = STYLES[Status.FAILED] if backends else "dim"
            say((name, "bold"), (f" is unavailable: {reason}\n", style), err=as_json)
        results = _run(name, by_backend.get(name, []), save, timeout, depth)
        everything |= results
        status = prevailing([Status.NOT_REGISTERED, *(result.status for result in results.values())])
        if not as_json and results and (backends or status is not Status.NOT_REGISTERED):
            _report(name, results)
        if backends or status in (Status.PASSED, Status.FAILED):
            passes.append(status is Status.PASSED)
        if backends and not reason and status not in (Status.PASSED, Status.FAILED):
            say((f"Nothing was checked on {name}{scope}.", STYLES[Status.FAILED]), err=as_json)
    if not passes:
        say((f"Nothing was checked{scope}.", STYLES[Status.FAILED]), err=as_json)
    if unchecked := _unchecked(everything):
        ending = "so --strict fails" if strict else "which --strict would count as a failure"
        message = f"{counted(len(unchecked), 'kernel')} stayed unchecked, {ending}:"
        say((message, STYLES[Status.FAILED if strict else Status.UNCHECKED]), err=as_json)
        say(textwrap.indent("\n".join(unchecked), "  "), err=as_json)
    if as_json:
        print_json([_record(check, result) for check, result in everything.items()])
    click.get_current_context().exit(0 if passes and all(passes) and not (strict and unchecked) else 1)


def _run(backend: str, checks: Sequence[Check], save: Path, timeout: float, depth: Depth) -> Results:
    results: Results = {}
    cases, shown = 0, -math.inf
    with progress_bar(len(checks), backend) as show:

        def on_case() -> None:
            nonlocal cases, shown
            cases += 1
            if time.monotonic() > shown + REFRESH_SECONDS:
                shown = time.monotonic()
                show(len(results), f"{checks[len(results)].subject}, step {cases:,}")

        for check, result in zip(checks, run_checks(checks, save, timeout, depth, on_case), strict=True):
            results[check], cases = result, 0
    return results


def _scope(op: str, dtype: str | None, cases: Path | None) -> str:
    return (
        f" from {cases}" * bool(cases) + f" for the ops that match {op!r}" * (op != "*") + f" in {dtype}" * bool(dtype)
    )


def _statuses(results: Results, *, by_file: bool) -> Mapping[object, Status]:
    """Return the prevailing status of each kernel, or with `by_file` of each case file."""
    found: dict[object, list[Status]] = {}
    for check, result in results.items():
        found.setdefault((by_file and check.path) or check.subject, []).append(result.status)
    return {subject: prevailing(statuses) for subject, statuses in found.items()}


def _unchecked(results: Results) -> list[str]:
    statuses = _statuses(results, by_file=False)
    return [str(kernel) for kernel, status in statuses.items() if status in (Status.UNCHECKED, Status.DECLINED)]


def _record(check: Check, result: Result) -> dict[str, Any]:
    return key_record(check.key, check.variant) | {"case": check.path and str(check.path)} | dataclasses.asdict(result)


def _report(backend: str, results: Results) -> None:
    _print_matrix(backend, results)
    say()
    remarks: dict[tuple[str, str, str], list[str]] = {}
    for check, result in results.items():
        subject = f"{check.subject} on {check.path}" if check.path else check.subject
        if result.covered and result.status is Status.PASSED and len(results) <= FEW_CHECKS:
            remarks.setdefault(("COVERED", "dim", "\n".join(result.covered)), []).append(subject)
        if result.reason:
            remarks.setdefault((result.status.upper(), STYLES[result.status], result.reason), []).append(subject)
        gaps = result.uncovered if result.status is Status.PASSED else ()
        for heading, texts in (("NOT COVERED", gaps), ("NOT RUN", result.omitted), ("WARNING", result.warnings)):
            for text in texts:
                remarks.setdefault((heading, STYLES[Status.UNCHECKED], text), []).append(check.key.op)
    ops = {check.key.op for check in results}
    # Failures come last, where they are seen first.
    for (heading, style, text), subjects in sorted(remarks.items(), key=lambda item: item[0][0] == "FAILED"):
        names = dict.fromkeys(subjects)
        say((heading, style), f" {'every op' if len(ops) > 1 and names.keys() == ops else ', '.join(names)}")
        say(textwrap.indent(text, "  "), "\n")
    say((backend, "bold"), f": {_summary(results)}")
    hint = " To see what they covered, choose one --op, or use --json." * (len(results) > FEW_CHECKS)
    say((f"{counted(sum(result.passed for result in results.values()), 'case')} passed.{hint}\n", "dim"))


def _print_matrix(backend: str, results: Results) -> None:
    cells: dict[tuple[str, str], list[Result]] = {}
    for check, result in results.items():
        row = "/".join(filter(None, (check.key.op, check.variant)))
        cells.setdefault((row, check.key.dtype.name), []).append(result)
    rows, dtypes = (sorted(set(names)) for names in zip(*cells, strict=True))
    spelled = ("no case", "dim") if next(iter(results)).path else _cell([])
    absent = spelled if len(dtypes) <= FEW_DTYPES else ("-", "dim")
    table = ([row, *(_cell(cells[row, each]) if (row, each) in cells else absent for each in dtypes)] for row in rows)
    print_table([backend, *dtypes], table)


def _cell(results: Sequence[Result]) -> Cell:
    """Sum up one op and dtype, which may have a key for each layout. It is `passed` only if none is in doubt."""
    statuses = {result.status for result in results}
    status = prevailing(statuses - {Status.PASSED, Status.NOT_REGISTERED} or statuses or [Status.NOT_REGISTERED])
    passed, declined = sum(result.passed for result in results), sum(result.declined for result in results)
    if passed and declined and status in (Status.PASSED, Status.DECLINED):
        return f"passed {passed}, declined {declined}", STYLES[Status.DECLINED]
    return status, STYLES[status]


def _summary(results: Results) -> str:
    statuses = _statuses(results, by_file=True)
    counts, noun = Counter(statuses.values()), "case file" if next(iter(results)).path else "kernel"
    return ", ".join([counted(len(statuses), noun), *(f"{counts[each]} {each}" for each in Status if counts[each])])
