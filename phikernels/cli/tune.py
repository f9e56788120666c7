"""`phikernels tune`."""

import os
from collections.abc import Sequence
from pathlib import Path

import click

from phikernels.cli import options
from phikernels.cli.output import counted, say, with_progress
from phikernels.cli.ranking import SECONDS_EACH, print_comparison, report_failures
from phikernels.dispatcher.tuning import Choice, as_text
from phikernels.testing.casefiles import case_paths
from phikernels.testing.writing import whole_file
from phikernels.tuning.timing import compare, stored_workloads, winners


@click.command()
@click.option("--cases", metavar="DIR", type=Path, required=True, help="The case files, as from `phikernels record`.")
@click.option("-o", "--output", metavar="FILE", type=Path, required=True, help="The tuned file to write.")
@options.backends
@options.op
@options.timeout
def command(cases: Path, output: Path, backends: Sequence[str], op: str, timeout: float) -> None:
    """Write down the fastest correct kernel for each case.

    A kernel that disagrees with reference is reported and never chosen. Use the file with PHIKERNELS_TUNED=FILE, or
    with phikernels.options(tuned=FILE).
    """
    _require_writable(output)
    names, workloads = options.runnable(backends, timeout), stored_workloads(cases, op)
    if any(output.samefile(each) for each in (case_paths(cases) if output.exists() else ())):
        raise click.UsageError(f"--output: {output} is one of the case files")
    rows = compare(workloads, names, SECONDS_EACH, timeout, with_progress)
    if not rows:
        raise click.UsageError(f"nothing to tune: no case in {cases} matches {op!r} and runs on {' or '.join(names)}")
    chosen = winners(rows)
    print_comparison(rows, [", ".join(each.target.label for each in row) or "none" for row in chosen])
    report_failures(rows)
    choices = [
        Choice(each.profile, each.target.backend, each.target.variant) for row in chosen for each in row if each.profile
    ]
    if not choices:
        say((f"\nNo kernel is known to be right, so {output} was not written.", "bold red"))
        click.get_current_context().exit(1)
    try:
        with whole_file(output) as file:
            file.write(as_text(choices).encode())
    except OSError as error:
        raise click.UsageError(f"--output: cannot write {output}: {error.strerror}") from None
    say(f"\nWrote {counted(len(choices), 'choice')} to {output}.")


def _require_writable(output: Path) -> None:
    """Find the usual mistakes before the work, which may take minutes."""
    existing = next(each for each in (output, *output.absolute().parents) if os.path.exists(each))
    if os.path.isdir(output):
        raise click.UsageError(f"--output: {output} is a folder, and must be a file")
    if not os.access(existing, os.W_OK) or (existing != output and not existing.is_dir()):
        raise click.UsageError(f"--output: cannot write {output}, because {existing} is read-only or not a folder")
