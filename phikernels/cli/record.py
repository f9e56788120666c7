"""`phikernels record`."""

import math
import statistics
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from phikernels.cli import scripts
from phikernels.cli.output import counted, print_table, say
from phikernels.core.programs import Program
from phikernels.dispatcher import settings
from phikernels.dispatcher.tracing import watching
from phikernels.tuning.recording import Recorder, Signature

MEGABYTE = 10**6


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", "folder", metavar="DIR", type=Path, required=True, help="Where the case files go.")
@click.option("--limit", metavar="MB", type=float, default=1000, help="The most to save in all.  [default: 1000]")
@click.option("--aten", is_flag=True, help="Also save the calls of torch's own operators on CPU tensors.")
@scripts.device
@scripts.is_module
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    folder: Path, limit: float, aten: bool, device: str | None, is_module: bool, script: str, args: Sequence[str]
) -> None:
    """Run a Python script, and save its calls as case files.

    For each distinct op, dtypes, attributes and order of size, saves the first call, the first that is not finite, and
    those with the largest and the smallest values. Prints what each op cost. Everything after SCRIPT goes to the
    script. For one that imports spconv or torch_scatter: -m phikernels.compat SCRIPT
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
        with scripts.torch_on(None, device, shows_host=aten), watching(recorder):
            status = scripts.status_of(program)
    finally:
        recorder.finish()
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


def _report(recorder: Recorder, folder: Path) -> None:
    if not recorder.tallies:
        say(("No op was called in this process, so nothing was saved.", "yellow"))
        return
    cases: Counter[tuple[str, str]] = Counter()
    for each in recorder.signatures:
        cases[each.op.name, each.kernel] += len(set(each.files.values()))
    headings = ["op", "backend", "calls", "total ms", "median ms", "fallbacks", "copies", "cases"]
    rows = [
        [
            *names,
            f"{tally.calls:,}",
            *(f"{seconds * 1e3:,.3f}" for seconds in (tally.seconds, statistics.median(tally.latest))),
            *(f"{count:,}" for count in (tally.fallbacks, tally.copies, cases[names])),
        ]
        for names, tally in sorted(recorder.tallies.items(), key=lambda item: -item[1].seconds)
    ]
    say()
    print_table(headings, rows, right=headings[2:])
    size = f"{sum(recorder.sizes.values()) / MEGABYTE:,.1f} MB of at most {recorder.limit / MEGABYTE:,g} MB"
    saved = [each for each in recorder.signatures if each.files]
    if repeated := [each for each in saved if each.calls > 1]:
        say()
        print_table(
            ["case", "stands for", "kept as the"], (row for each in repeated for row in _kept(each)), ["stands for"]
        )
    calls = counted(sum(each.calls for each in saved), "call")
    say(f"\nSaved {counted(cases.total(), 'case')} in {folder}, for {calls}: {size}.")
    for (op, cause), count in recorder.skipped.items():
        say((f"Did not save {counted(count, 'case')} of {op}: {cause}.", "yellow"))
    ops = (each.op for each in saved)
    if own := {op.name: None for op in ops if op.plugin is None and not (op.is_built_in or op.is_on_demand)}:
        say((f"The script defines {', '.join(own)}. Other commands can read those cases once a plugin does.", "yellow"))


def _kept(signature: Signature) -> Iterator[list[str]]:
    for path in sorted(set(signature.files.values())):
        reasons = (reason for reason, each in signature.files.items() if each == path)
        yield [path.stem, counted(signature.calls, "call"), ", ".join(reasons)]
