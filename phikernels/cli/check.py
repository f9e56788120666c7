"""`phikernels check`."""

import dataclasses
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from phikernels.cli import options
from phikernels.cli.catalogue import backend_names, key_record
from phikernels.cli.output import Cell, counted, print_json, print_table, say, with_progress
from phikernels.testing.conformance import Check, Result, find_checks, run_checks, why_unavailable
from phikernels.testing.trials import Status, prevailing

STYLES = {
    Status.FAILED: "bold red",
    Status.PASSED: "green",
    Status.UNCHECKED: "yellow",
    Status.DECLINED: "yellow",
    Status.NOT_REGISTERED: "dim",
}
# With more columns than this, a dash stands for "not registered" or "no case".
FEW_DTYPES = 6

Results = dict[Check, Result]


@click.command()
@options.backends
@options.op
@click.option("--cases", metavar="DIR", type=Path, help="Run these case files, or this one, instead of the samples.")
@click.option(
    "--save", metavar="DIR", type=Path, default="phikernels-failures", show_default=True, help="Where failures go."
)
@click.option("--strict", is_flag=True, help="Also fail if any kernel stays unchecked.")
@options.timeout
@click.option("--json", "as_json", is_flag=True, help="Print a list with one record for each check.")
def command(
    backends: Sequence[str], op: str, cases: Path | None, save: Path, strict: bool, timeout: float, as_json: bool
) -> None:
    """Check kernels against the reference backend.

    Without --backend, checks every backend that can run here. Exit status 1 means that a check failed, that a named
    backend is unavailable, or that nothing was checked.
    """
    reasons = {name: why_unavailable(name, timeout) for name in backends or backend_names()}
    by_backend = find_checks([name for name, reason in reasons.items() if not reason], op, cases)
    everything: Results = {}
    passes: list[bool] = []
    for name, reason in reasons.items():
        if reason:
            style = STYLES[Status.FAILED] if backends else "dim"
            say((name, "bold"), (f" is unavailable: {reason}\n", style), err=as_json)
        checks = by_backend.get(name, [])
        results = dict(zip(checks, with_progress(run_checks(checks, save, timeout), len(checks), name), strict=True))
        everything |= results
        status = prevailing([Status.NOT_REGISTERED, *(result.status for result in results.values())])
        if not as_json and results and (backends or status is not Status.NOT_REGISTERED):
            _report(name, results)
        if backends or status in (Status.PASSED, Status.FAILED):
            passes.append(status is Status.PASSED)
        if backends and not reason and status not in (Status.PASSED, Status.FAILED):
            say((f"Nothing was checked on {name}{_scope(op, cases)}.", STYLES[Status.FAILED]), err=as_json)
    if not passes:
        say((f"Nothing was checked{_scope(op, cases)}.", STYLES[Status.FAILED]), err=as_json)
    if unchecked := _unchecked(everything):
        ending = "so --strict fails" if strict else "which --strict would count as a failure"
        message = f"{counted(len(unchecked), 'kernel')} stayed unchecked, {ending}:"
        say((message, STYLES[Status.FAILED if strict else Status.UNCHECKED]), err=as_json)
        say(textwrap.indent("\n".join(unchecked), "  "), err=as_json)
    if as_json:
        print_json([_record(check, result) for check, result in everything.items()])
    click.get_current_context().exit(0 if passes and all(passes) and not (strict and unchecked) else 1)


def _scope(op: str, cases: Path | None) -> str:
    return (f" from {cases}" if cases else "") + (f" for the ops that match {op!r}" if op != "*" else "")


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
        if result.reason:
            subject = f"{check.subject} on {check.path}" if check.path else check.subject
            remarks.setdefault((result.status.upper(), STYLES[result.status], result.reason), []).append(subject)
        for heading, texts in (("NOT RUN", result.omitted), ("WARNING", result.warnings)):
            for text in texts:
                remarks.setdefault((heading, STYLES[Status.UNCHECKED], text), []).append(check.key.op)
    for (heading, style, text), subjects in remarks.items():
        say((heading, style), f" {', '.join(dict.fromkeys(subjects))}")
        say(textwrap.indent(text, "  "), "\n")
    say((backend, "bold"), f": {_summary(results)}\n")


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
