"""`phikernels record`."""

import math
import statistics
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

import click

from phikernels.cli.output import counted, print_table, say
from phikernels.core.programs import Program
from phikernels.dispatcher import settings
from phikernels.dispatcher.tracing import watching
from phikernels.tuning.recording import Recorder

MEGABYTE = 10**6


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", "folder", metavar="DIR", type=Path, required=True, help="Where the case files go.")
@click.option("--limit", metavar="MB", type=float, default=1000, help="The most to save in all.  [default: 1000]")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(folder: Path, limit: float, is_module: bool, script: str, args: Sequence[str]) -> None:
    """Run a Python script, and save its calls as case files.

    Saves one case for each distinct op, dtypes, attributes and order of size, and prints what each op cost. Everything
    after SCRIPT goes to the script. For one that imports spconv or torch_scatter: -m phikernels.compat SCRIPT
    """
    if not 0 <= limit * MEGABYTE < math.inf:
        raise click.UsageError(f"--limit must be a number of megabytes, got {limit}")
    # The script may change the working directory.
    recorder, program = Recorder(folder.absolute(), int(limit * MEGABYTE)), Program(script, args, is_module)
    program.enter()
    _require_writable(folder)
    # The script may set PHIKERNELS_ variables before its first call.
    settings._from_environment.cache_clear()
    try:
        with watching(recorder):
            status = _run(program)
    finally:
        _report(recorder, folder)
    if error := recorder.write_error:
        raise click.UsageError(f"some cases could not be saved: {error}")
    click.get_current_context().exit(status)


def _require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise click.UsageError(f"--output: cannot write in {folder}: {error.strerror}") from None


def _run(program: Program) -> int:
    """Run the program, and return the exit status that Python would."""
    try:
        program.run()
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, Program.__module__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        return 1
    return 0


def _report(recorder: Recorder, folder: Path) -> None:
    if not recorder.tallies:
        say(("No op was called in this process, so nothing was saved.", "yellow"))
        return
    headings = ["op", "backend", "calls", "total ms", "median ms", "fallbacks", "copies", "cases"]
    rows = [
        [
            *names,
            f"{tally.calls:,}",
            *(f"{seconds * 1e3:,.3f}" for seconds in (tally.seconds, statistics.median(tally.latest))),
            *(f"{count:,}" for count in (tally.fallbacks, tally.copies, tally.cases)),
        ]
        for names, tally in sorted(recorder.tallies.items(), key=lambda item: -item[1].seconds)
    ]
    say()
    print_table(headings, rows, right=headings[2:])
    size = f"{recorder.bytes_saved / MEGABYTE:,.1f} MB of at most {recorder.limit / MEGABYTE:,g} MB"
    say(f"\nSaved {counted(recorder.saved.total(), 'case')} in {folder}: {size}.")
    for (op, cause), count in recorder.skipped.items():
        say((f"Did not save {counted(count, 'case')} of {op}: {cause}.", "yellow"))
    if own := [op.name for op in recorder.saved if op.plugin is None and not op.is_built_in]:
        say((f"The script defines {', '.join(own)}. Other commands can read those cases once a plugin does.", "yellow"))
