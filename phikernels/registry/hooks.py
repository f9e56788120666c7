"""The hooks that a plugin may implement."""

from collections.abc import Callable, Iterable
from typing import Any

import pluggy

from phikernels.core.devices import PlaceKind
from phikernels.registry.entries import Backend

hookspec = pluggy.HookspecMarker("phikernels")
hookimpl = pluggy.HookimplMarker("phikernels")


@hookspec
def phikernels_backends() -> Iterable[Backend] | None:
    """The plugin's backends. Every program asks, so import nothing heavy here."""


@hookspec
def phikernels_places() -> Iterable[PlaceKind] | None:
    """The kinds of place that the plugin adds."""


@hookspec
def phikernels_ops() -> Iterable[Callable[..., Any]] | None:
    """Define the plugin's ops, usually by importing the module that calls `define_op`."""


@hookspec
def phikernels_load_kernels(backend: str) -> None:
    """Register the plugin's kernels for the named backend, which is now a candidate or being listed."""
