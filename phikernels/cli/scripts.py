"""What `run` and `record` share: running a user's script, with torch's operators on a backend or a device."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType

import click

from phikernels.core.programs import Program
from phikernels.registry.discovery import find_backend

backend = click.option("--backend", metavar="B", help="Serve torch's operators with this backend's kernels.")
device = click.option("--device", metavar="D", help="Make this place a device of torch, for `model.to(D)`.")
is_module = click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for `python -m`.")


def bridge(module: str = "") -> ModuleType:
    """Import a module of the PyTorch bridge, which the other commands do without."""
    try:
        return importlib.import_module(f"phikernels.torch{module}")
    except ImportError as error:
        raise click.UsageError(f"this needs PyTorch, which cannot be imported: {error}") from None


@contextlib.contextmanager
def torch_on(backend: str | None, device: str | None, *, shows_host: bool) -> Iterator[None]:
    """With `shows_host`, traces and watchers also see the calls that torch computes on CPU tensors."""
    if backend is not None:
        find_backend(backend)
    with contextlib.ExitStack() as stack:
        if device is not None:
            bridge().use_device(device)
        if shows_host:
            stack.enter_context(bridge(".aten.enabling").observed())
        if backend is not None:
            stack.enter_context(bridge().enable(backend))
        yield


def status_of(program: Program) -> int:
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
