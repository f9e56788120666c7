"""`phikernels tune`."""

import os
from collections.abc import Sequence
from pathlib import Path

import click

from phikernels.cli import options
from phikernels.cli.output import counted, say, with_progress
from phikernels.cli.ranking import SECONDS_EACH, print_comparison, report_failures
from phikernels.dispatcher.tuning import as_text
from phikernels.testing.casefiles import case_paths
from phikernels.testing.writing import whole_file
from phikernels.tuning.choices import earlier_choices, new_choices, still_standing
from phikernels.tuning.timing import compare, stored_workloads, winners


@click.command()
@click.option("--cases", metavar="DIR", type=Path, required=True, help="The case files, as from `phikernels record`.")
@click.option("-o", "--output", metavar="FILE", type=Path, required=True, help="The tuned file to write.")
@options.backends
@options.op
@options.timeout
def command(cases: Path, output: Path, backends: Sequence[str], op: str, timeout: float) -> None:
    """Write down the fastest correct kernel for each case.

    A kernel that `check` fails, on the cases or on its samples, is reported and never chosen. If FILE exists, its
    choices for other calls stay. Use it with PHIKERNELS_TUNED=FILE, or with phikernels.options(tuned=FILE).
    """
    _require_writable(output)
    names, workloads = options.runnable(backends, timeout), stored_workloads(cases, op)
    if any(output.samefile(each) for each in (case_paths(cases) if output.exists() else ())):
        raise click.UsageError(f"--output: {output} is one of the case files")
    earlier = earlier_choices(output)
    rows = compare(workloads, names, SECONDS_EACH, timeout, with_progress, in_full=True)
    if not rows:
        raise click.UsageError(f"nothing to tune: no case in {cases} matches {op!r} and runs on {' or '.join(names)}")
    chosen = winners(rows)
    print_comparison(rows, [", ".join(each.target.label for each in row) or "none" for row in chosen])
    report_failures(rows)
    choices, kept = new_choices(chosen), still_standing(earlier, chosen, rows)
    dropped = len(earlier.choices) - len(kept)
    if choices or dropped:
        try:
            with whole_file(output) as file:
                file.write(as_text([*kept, *choices]).encode())
        except OSError as error:
            raise click.UsageError(f"--output: cannot write {output}: {error.strerror}") from None
        others = f" Of its earlier choices, {len(kept):,} stayed and {dropped:,} went." * bool(earlier.choices)
        say(f"\nWrote {counted(len(choices), 'choice')} to {output}.{others}")
    if not choices:
        ending = "." if dropped else f", so {output} was not written."
        say((f"\nNo kernel is known to be right{ending}", "bold red"))
        click.get_current_context().exit(1)


def _require_writable(output: Path) -> None:
    """Find the usual mistakes before the work, which may take minutes."""
    existing = next(each for each in (output, *output.absolute().parents) if os.path.exists(each))
    if os.path.isdir(output):
        raise click.UsageError(f"--output: {output} is a folder, and must be a file")
    if not os.access(existing, os.W_OK) or (existing != output and not existing.is_dir()):
        raise click.UsageError(f"--output: cannot write {output}, because {existing} is read-only or not a folder")
