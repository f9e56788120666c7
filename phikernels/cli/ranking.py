"""The table of timings that `bench` and `tune` print."""

import textwrap
from collections.abc import Sequence

from phikernels.cli.output import Cell, print_table, say
from phikernels.testing.trials import Status
from phikernels.tuning.timing import Row, Timing

SECONDS_EACH = 0.2


def print_comparison(rows: Sequence[Row], chosen: Sequence[str] = ()) -> None:
    """Print a column for each backend and variant. `chosen` fills one more column, with an entry for each row."""
    labels = list(dict.fromkeys(timing.target.label for _, timings in rows for timing in timings))
    cells = [
        [
            workload.op,
            workload.name,
            _bandwidth(timings),
            *(_cell(timings, label) for label in labels),
            *chosen[at : at + 1],
        ]
        for at, (workload, timings) in enumerate(rows)
    ]
    print_table(["op", "workload", "GB/s", *labels, *["chosen"] * bool(chosen)], cells, right=["GB/s", *labels])
    dtypes = " or ".join(sorted({workload.dtype.name for workload, _ in rows}))
    say((f"\nMilliseconds for one call in {dtypes}, and as a multiple of the row's fastest.", "dim"))
    say(("GB/s is the size of the inputs and outputs, divided by the time of the fastest.", "dim"))
    if any(timing.status is Status.UNCHECKED for _, timings in rows for timing in timings):
        say(("A figure marked ? is not ranked: its kernel is unchecked, or was wrong on another call.", "dim"))


def _bandwidth(timings: Sequence[Timing]) -> str:
    rates = [each.gigabytes_per_second for each in timings if each.status is Status.PASSED]
    return f"{max(rates):,.2f}" if rates else "-"


def _cell(timings: Sequence[Timing], label: str) -> Cell:
    timing = next((each for each in timings if each.target.label == label), None)
    if timing is None:
        return "-", "dim"
    if timing.status is Status.FAILED:
        return "WRONG", "bold red"
    if timing.status is not Status.PASSED:
        return f"{timing.seconds * 1e3:.3f} {'?':>7}", "yellow"
    ratio = timing.seconds / min(each.seconds for each in timings if each.status is Status.PASSED)
    return f"{timing.seconds * 1e3:.3f} {ratio:6.1f}x", "green" if ratio == 1 else ""


def report_failures(rows: Sequence[Row], *, err: bool = False) -> None:
    """Print each fault once, though a kernel that fails on its samples has the same one in every row."""
    names: dict[tuple[str, str], str] = {}
    for workload, timings in rows:
        for timing in (each for each in timings if each.status is Status.FAILED):
            names.setdefault((f"{workload.op} on {timing.target.label}", timing.reason), workload.name)
    for (kernel, reason), name in names.items():
        say(("\nFAILED", "bold red"), f" {kernel}, for {name}", err=err)
        say(textwrap.indent(reason, "  "), err=err)
