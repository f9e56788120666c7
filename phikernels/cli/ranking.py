"""The table of timings that `bench` and `tune` print."""

import textwrap
from collections.abc import Sequence

from phikernels.cli.output import Cell, print_table, say
from phikernels.testing.timing import Timing, Workload
from phikernels.testing.trials import Status

SECONDS_EACH = 0.2

Rows = Sequence[tuple[Workload, Sequence[Timing]]]


def print_comparison(rows: Rows, chosen: Sequence[str] = ()) -> None:
    """Print a column for each backend and variant. `chosen` fills one more column, with an entry for each row."""
    labels = list(dict.fromkeys(timing.target.label for _, timings in rows for timing in timings))
    cells = [
        [workload.op, workload.name, *(_cell(timings, label) for label in labels), *chosen[at : at + 1]]
        for at, (workload, timings) in enumerate(rows)
    ]
    print_table(["op", "workload", *labels, *["chosen"] * bool(chosen)], cells, right=labels)
    if any(timing.status is Status.UNCHECKED for _, timings in rows for timing in timings):
        say(("\nA figure marked ? is not ranked, because reference has no such kernel to compare with.", "dim"))


def fastest(timings: Sequence[Timing]) -> Timing | None:
    """Return the fastest of the kernels that are known to be right."""
    passed = (timing for timing in timings if timing.status is Status.PASSED)
    return min(passed, key=lambda timing: timing.seconds or 0, default=None)


def _cell(timings: Sequence[Timing], label: str) -> Cell:
    timing, best = next((each for each in timings if each.target.label == label), None), fastest(timings)
    if timing is None:
        return "-", "dim"
    if timing.seconds is None:
        return "WRONG", "bold red"
    if timing.status is not Status.PASSED or not (best and best.seconds):
        return f"{timing.seconds * 1e3:.3f} {'?':>7}", "yellow"
    return f"{timing.seconds * 1e3:.3f} {timing.seconds / best.seconds:6.1f}x", "green" if timing is best else ""


def report_failures(rows: Rows, *, err: bool = False) -> int:
    """Print what is wrong with each kernel that failed, and count them."""
    failures = [(workload, each) for workload, timings in rows for each in timings if each.status is Status.FAILED]
    for workload, timing in failures:
        say(("\nFAILED", "bold red"), f" {workload.op} on {timing.target.label}, for {workload.name}", err=err)
        say(textwrap.indent(timing.reason, "  "), err=err)
    return len(failures)
