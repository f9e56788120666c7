"""`phikernels check`."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
from rich.console import Console
from rich.progress import track

from phikernels.cli.catalogue import backend_names
from phikernels.cli.output import Cell, print_table, say
from phikernels.testing.conformance import Check, Result, find_checks, why_unavailable
from phikernels.testing.trials import Status, prevailing

STYLES = {
    Status.FAILED: "bold red",
    Status.PASSED: "green",
    Status.UNCHECKED: "yellow",
    Status.DECLINED: "yellow",
    Status.NOT_REGISTERED: "dim",
}

Results = dict[Check, Result]


@click.command()
@click.option("--backend", "backends", metavar="B", multiple=True, help="Check this backend. May be repeated.")
@click.option("--op", metavar="GLOB", default="*", help="Check only the ops that match, such as 'sparse_*'.")
@click.option("--cases", metavar="DIR", type=Path, help="Run these case files, or this one, instead of the samples.")
@click.option(
    "--save", metavar="DIR", type=Path, default="phikernels-failures", show_default=True, help="Where failures go."
)
@click.pass_context
def command(ctx: click.Context, backends: Sequence[str], op: str, cases: Path | None, save: Path) -> None:
    """Check kernels against the reference backend.

    Without --backend, checks every backend that can run here. Exit status 1 means that a check failed, that a named
    backend is unavailable, or that nothing was checked.
    """
    reasons = {name: why_unavailable(name) for name in backends or backend_names()}
    by_backend = {name: find_checks(name, op, cases) for name, reason in reasons.items() if not reason}
    passes: list[bool] = []
    for name, reason in reasons.items():
        if reason:
            say((name, "bold"), (f" is unavailable: {reason}\n", STYLES[Status.FAILED] if backends else "dim"))
        if not (backends or by_backend.get(name)):
            continue
        results = {check: check.run(save) for check in _with_progress(by_backend.get(name, ()), name)}
        status = prevailing([Status.NOT_REGISTERED, *(result.status for result in results.values())])
        if results:
            _report(name, results)
        if backends or status in (Status.PASSED, Status.FAILED):
            passes.append(status is Status.PASSED)
        if backends and not reason and status not in (Status.PASSED, Status.FAILED):
            say((f"Nothing was checked on {name}{_scope(op, cases)}.", STYLES[Status.FAILED]))
    if not passes:
        say((f"Nothing was checked{_scope(op, cases)}.", STYLES[Status.FAILED]))
    ctx.exit(0 if passes and all(passes) else 1)


def _with_progress(checks: Sequence[Check], backend: str) -> Iterable[Check]:
    """A first run compiles every kernel, which takes long enough to look like a hang."""
    console = Console(stderr=True)
    return track(checks, backend, console=console, transient=True, disable=not console.is_terminal)


def _scope(op: str, cases: Path | None) -> str:
    return (f" from {cases}" if cases else "") + (f" for the ops that match {op!r}" if op != "*" else "")


def _report(backend: str, results: Results) -> None:
    _print_matrix(backend, results)
    say()
    remarks: dict[tuple[Status, str], list[str]] = {}
    for check, result in results.items():
        if result.reason:
            remarks.setdefault((result.status, result.reason), []).append(str(check.path or check.key))
    for (status, reason), subjects in remarks.items():
        say((status.upper(), STYLES[status]), f" {', '.join(dict.fromkeys(subjects))}")
        say(textwrap.indent(reason, "  "), "\n")
    say((backend, "bold"), f": {_summary(results)}\n")


def _print_matrix(backend: str, results: Results) -> None:
    cells: dict[tuple[str, str], list[Result]] = {}
    for check, result in results.items():
        cells.setdefault((check.key.op, check.key.dtype.name), []).append(result)
    ops, dtypes = (sorted(set(names)) for names in zip(*cells, strict=True))
    print_table([backend, *dtypes], ([op, *(_cell(cells.get((op, dtype), [])) for dtype in dtypes)] for op in ops))


def _cell(results: Sequence[Result]) -> Cell:
    """One op and dtype may have a key for each layout. The cell says `passed` only if none of them is in doubt."""
    statuses = {result.status for result in results}
    status = prevailing(statuses - {Status.PASSED, Status.NOT_REGISTERED} or statuses or [Status.NOT_REGISTERED])
    passed, declined = sum(result.passed for result in results), sum(result.declined for result in results)
    if passed and declined and status in (Status.PASSED, Status.DECLINED):
        return f"passed {passed}, declined {declined}", STYLES[Status.DECLINED]
    return status, STYLES[status]


def _summary(results: Results) -> str:
    by_subject: dict[object, list[Status]] = {}
    for check, result in results.items():
        by_subject.setdefault(check.path or check.key, []).append(result.status)
    counts = Counter(map(prevailing, by_subject.values()))
    noun = "case file" if next(iter(results)).path else "kernel"
    tally = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    return f"{len(by_subject)} {noun}{'s' * (len(by_subject) != 1)}, {tally}"
