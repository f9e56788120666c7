"""`phikernels backends`."""

import contextlib
import platform
import re
import textwrap
import warnings
from collections.abc import Iterator
from importlib import metadata

import click

import phikernels as phi
from phikernels.cli.catalogue import backend_names, why_unavailable
from phikernels.cli.output import Cell, print_json, say
from phikernels.core.devices import CPU
from phikernels.dispatcher import settings
from phikernels.errors import cause_of
from phikernels.registry import discovery
from phikernels.registry.entries import COMPOSITE
from phikernels.registry.places import as_place, kind_of
from phikernels.registry.schema import Op
from phikernels.registry.tables import registry


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a list of {name, available, reason}, and run no kernel.")
def command(as_json: bool) -> None:
    """Show every backend, and whether it works here.

    Loads every plugin, gives the reason for each backend that is unavailable, and runs one kernel on each of the rest.
    """
    with warnings.catch_warnings():
        # The report itself gives each failure.
        warnings.simplefilter("ignore", phi.PluginWarning)
        reasons = {name: why_unavailable(name) for name in backend_names()}
    if as_json:
        print_json([{"name": name, "available": not reason, "reason": reason} for name, reason in reasons.items()])
        return
    for name, reason in reasons.items():
        say((name, "bold"), "  ", ("unavailable", "yellow") if reason else ("available", "green"))
        for label, fact in _facts(name, reason):
            say((f"  {label:9}", "dim"), fact)
        say()
    say((textwrap.fill(", ".join(_versions()), 100, break_on_hyphens=False), "dim"))


def _facts(name: str, reason: str | None) -> Iterator[tuple[str, Cell]]:
    if reason:
        yield "reason", reason
    by_name = {plugin.name: plugin for plugin in discovery.plugins()}
    if plugin := by_name.get(registry.backend_plugins.get(name) or "") or discovery.failed_backends().get(name):
        package = plugin.entry_point.dist
        yield "plugin", plugin.entry_point.value + (f", from {package.name} {package.version}" if package else "")
    if backend := registry.backends.get(name):
        kernels = phi.kernels(backend=name)
        where = "any place" if backend is COMPOSITE else f"{backend.place}, at priority {backend.priority}"
        yield "kernels", f"{len(kernels)} on {where}"
        if variants := sorted({kernel.variant for kernel in kernels if kernel.variant}):
            yield "variants", ", ".join(variants)
        if waiting := sorted({kernel.key.op for kernel, _ in registry.waiting if kernel.key.backend == name}):
            yield "waiting", f"for ops that are not installed: {', '.join(waiting)}"
        if not reason and (kernels or backend is not COMPOSITE):
            try:
                devices = [] if backend is COMPOSITE else _devices(as_place(backend.place))
                yield from (("device", device) for device in devices)
                yield "test", _computed(name)
            except Exception as error:
                yield "test", (f"FAILED: {cause_of(error)}", "red")


def _devices(place: phi.Place) -> list[str]:
    if place == CPU:
        return [f"cpu: {platform.machine()}, threads: {phi.Context(CPU, settings.current().threads).threads}"]
    return [f"{place.kind}:{number}: {name}" for number, name in enumerate(kind_of(place).device_names())]


def _computed(backend: str) -> str:
    """Run one of an op's sample calls on the backend, and say what was done. A wrong result raises."""
    keys = [kernel.key for kernel in phi.kernels(backend=backend)]
    for key in sorted(keys, key=lambda key: (_complexity(discovery.find_op(key.op)), key.dtype != "float32")):
        has_oracle = backend != "reference" and bool(phi.kernels(key.op, "reference", dtype=key.dtype))
        with phi.options(backends=[backend], verify=has_oracle):
            for tensors, attrs in discovery.find_op(key.op).sample_calls(key.dtype):
                winner = phi.explain(key.op, *tensors, **attrs).kernel
                if winner and winner.key.backend == backend:
                    phi.dispatch(key.op, *tensors, **attrs)
                    return f"ran {key.op} in {key.dtype}{', and agrees with reference' if has_oracle else ''}"
    return "not run: it takes no op's sample calls"


def _complexity(op: Op) -> int:
    """Count an op's parameters. The op with the fewest is likely to cost a backend least to compile."""
    return len(op.signature.parameters)


def _versions() -> Iterator[str]:
    """Python, and each installed package that a plugin names as a requirement, optional ones included."""
    yield f"python=={platform.python_version()}"
    packages = filter(None, (plugin.entry_point.dist for plugin in discovery.plugins()))
    names = {re.split(r"[^\w.-]", requirement)[0] for package in packages for requirement in package.requires or ()}
    for name in sorted(names):
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield f"{name}=={metadata.version(name)}"
