"""The options that `check`, `bench` and `tune` share."""

import math
from collections.abc import Sequence

import click

from phikernels.cli.catalogue import backend_names
from phikernels.errors import BackendUnavailableError
from phikernels.testing.availability import why_unavailable
from phikernels.testing.conformance import MAX_TIMEOUT, TIMEOUT


def not_nan(ctx: click.Context, parameter: click.Parameter, number: float) -> float:
    if math.isnan(number):
        raise click.BadParameter("nan is not a number.")
    return number


backends = click.option("--backend", "backends", metavar="B", multiple=True, help="Only this backend. May be repeated.")
op = click.option("--op", metavar="GLOB", default="*", help="Only the ops that match, such as 'sparse_*'.")
timeout = click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(0, MAX_TIMEOUT),
    default=TIMEOUT,
    callback=not_nan,
    help=f"A kernel that takes longer has hung. With 0, kernels run in this process.  [default: {TIMEOUT:g}]",
)


def runnable(named: Sequence[str], timeout: float) -> list[str]:
    """Return the named backends, which must all be available, or else every backend that can run here."""
    reasons = {name: why_unavailable(name, timeout) for name in named or backend_names()}
    for name in named:
        if reasons[name]:
            raise BackendUnavailableError(f"{name} is unavailable: {reasons[name]}")
    return [name for name, reason in reasons.items() if not reason]
