"""`phikernels run`."""

import collections
import contextlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from phikernels.cli import scripts
from phikernels.cli.output import print_table, say
from phikernels.core.devices import CPU
from phikernels.core.programs import Program
from phikernels.dispatcher import settings, verification
from phikernels.dispatcher.planning import Plan
from phikernels.dispatcher.tracing import TraceRecord, open_traces
from phikernels.errors import PhiError, VerificationError
from phikernels.registry.entries import REFERENCE
from phikernels.testing.calls import Invocation
from phikernels.testing.casefiles import save_case
from phikernels.testing.cases import Case
from phikernels.testing.writing import file_name


@click.command(context_settings={"allow_interspersed_args": False})
@scripts.backend
@scripts.device
@click.option("--verify", is_flag=True, help="Compare each kernel's result with reference's, and stop at a wrong one.")
@click.option(
    "--save", metavar="DIR", type=Path, default="phikernels-failures", show_default=True, help="Where that call goes."
)
@scripts.is_module
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(
    backend: str | None, device: str | None, verify: bool, save: Path, is_module: bool, script: str, args: Sequence[str]
) -> None:
    """Run an unedited PyTorch script on a backend or a device.

    At the end, prints the share of the calls and of their time that each backend served. Everything after SCRIPT goes
    to the script.
    """
    program, shares, failures = Program(script, args, is_module), Shares(), list[VerificationError]()
    program.enter()
    # The script may set PHIKERNELS_ variables before its first call.
    settings._from_environment.cache_clear()
    with contextlib.ExitStack() as stack:
        if verify:
            stack.enter_context(_verifying(save.absolute(), failures, is_torch=bool(backend or device)))
        stack.enter_context(scripts.torch_on(backend, device, shows_host=backend is not None))
        stack.callback(open_traces.reset, open_traces.set((shares,)))
        status = scripts.status_of(program)
    shares.report()
    click.get_current_context().exit(1 if failures else status)


class Shares(list[TraceRecord]):
    """A trace that keeps only totals, since a training run makes millions of calls."""

    def __init__(self) -> None:
        self.calls: collections.Counter[str] = collections.Counter()
        self.seconds: dict[str, float] = collections.defaultdict(float)

    def append(self, record: TraceRecord) -> None:
        is_torch = record.key.backend == REFERENCE and record.key.op.startswith("aten.")
        name = f"{'torch' if is_torch else record.key.backend}{' (host fallback)' * record.fallback}"
        self.calls[name] += 1
        self.seconds[name] += record.seconds

    def report(self) -> None:
        if not self.calls:
            say(("No call reached a backend or a device.", "yellow"), err=True)
            return
        calls, seconds = self.calls.total(), sum(self.seconds.values()) or 1
        headings = ["backend", "calls", "share of calls", "total ms", "share of time"]
        rows = [
            [
                name,
                f"{n:,}",
                f"{n / calls:.1%}",
                f"{self.seconds[name] * 1e3:,.1f}",
                f"{self.seconds[name] / seconds:.1%}",
            ]
            for name, n in self.calls.most_common()
        ]
        say()
        print_table(headings, rows, right=headings[1:])


@contextlib.contextmanager
def _verifying(folder: Path, failures: list[VerificationError], is_torch: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        locate: Callable[[], str | None] = lambda: None  # noqa: E731
        if is_torch:
            locate = stack.enter_context(scripts.bridge(".aten.locating").locating())

        def stop(plan: Plan, tensors: Sequence[Any], error: VerificationError) -> None:
            call = Invocation(plan.analysis.op, tuple(tensors), plan.analysis.attrs).to(CPU)
            where = locate()
            say(("WRONG", "bold red"), f" {call.op.name}{f', in {where}' if where else ''}\n{call}\n{error}")
            say(_saved(call, plan.kernel.key.backend, folder))
            failures.append(error)
            # The script may catch an ordinary exception.
            raise SystemExit(1)

        verification.on_failure.append(stop)
        stack.callback(verification.on_failure.remove, stop)
        # Unlike an option, the variable reaches the script's threads too.
        stack.callback(settings._from_environment.cache_clear)
        stack.callback(os.environ.__setitem__, "PHIKERNELS_VERIFY", os.environ.get("PHIKERNELS_VERIFY", ""))
        os.environ["PHIKERNELS_VERIFY"] = "1"
        yield


def _saved(call: Invocation, backend: str, folder: Path) -> str:
    path = folder / f"{file_name(f'{call.op.name}-{backend}')}.npz"
    try:
        save_case(Case(call.op, call.tensors, call.attrs), path)
    except (OSError, PhiError) as error:
        return f"the case could not be saved: {error}"
    repeat = shlex.join(["phikernels", "check", "--backend", backend, "--cases", str(path)])
    return f"saved as {path}\nrepeat it with: {repeat}"
