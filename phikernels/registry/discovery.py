"""Finds plugins by entry point and loads them, each as a transaction."""

import contextlib
import functools
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import metadata

import pluggy

from phikernels.core.interrupts import interrupts_held
from phikernels.errors import (
    BackendUnavailableError,
    InvalidArgumentError,
    PluginWarning,
    UnknownOpError,
    cause_of,
    suggest,
)
from phikernels.registry import hooks
from phikernels.registry.entries import Backend, KernelKey
from phikernels.registry.schema import Op
from phikernels.registry.tables import Definer, registry


@dataclass(eq=False)
class Plugin:
    name: str
    entry_point: metadata.EntryPoint
    # Each plugin has a manager of its own, so that a hook's failure has one author.
    manager: pluggy.PluginManager | None = None
    # Why nothing of it is in the registry.
    failure: str | None = None
    declared_backends: list[str] = field(default_factory=list)
    loaded_backends: set[str] = field(default_factory=set)


# Guarded by the registry's lock: the plugins whose code is running, innermost last, the backends whose kernels are
# being loaded, and the failures that nobody has been told of yet.
_running: list[Plugin] = []
_loading: set[str] = set()
_unannounced: list[Plugin] = []
# Who owns what is registered now, innermost last: each running plugin, and the plugin of each running definer.
_owners: list[str | None] = []


class MissingLibraryError(UnknownOpError):
    """The op's namespace needs a library that is not installed."""


def entry_points() -> list[metadata.EntryPoint]:
    """Return the entry points of each distribution, from the first folder on the path that has any for it.

    `metadata.entry_points` takes the first folder of any kind, even the empty one that an upgrade may leave behind.
    """
    found: dict[str, metadata.EntryPoints] = {}
    for distribution in metadata.distributions():
        if points := distribution.entry_points.select(group="phikernels"):
            found.setdefault(re.sub(r"[-_.]+", "-", distribution.name or "").lower(), points)
    return [point for points in found.values() for point in points]


@functools.cache
def _installed() -> list[Plugin]:
    """Our own plugins come first, so that in any collision the newcomer is the one that fails."""
    disabled = {name.strip().lower() for name in os.environ.get("PHIKERNELS_DISABLE_PLUGINS", "").split(",")}
    only_ours = not disabled.isdisjoint({"1", "true", "all"})
    found: dict[str, Plugin] = {}
    for point in sorted(entry_points(), key=lambda p: (not _is_ours(p), p.name)):
        plugin = Plugin(f"{point.name} ({point.value})" if point.name in found else point.name, point)
        if point.name.lower() in disabled or (only_ours and not _is_ours(point)):
            plugin.failure = "disabled by PHIKERNELS_DISABLE_PLUGINS"
        found[plugin.name] = plugin
    return list(found.values())


def _is_ours(point: metadata.EntryPoint) -> bool:
    return point.dist is not None and point.dist.name == "phikernels"


def missing_entry_points() -> str | None:
    """Explain the absence of the built-in backends, if the packages were copied or bundled without their metadata."""
    if any(_is_ours(plugin.entry_point) for plugin in _installed()):
        return None
    return (
        "the entry points of phikernels are missing, so its backends cannot be found. Install it with pip, or copy its "
        ".dist-info folder along with its packages"
    )


def running_plugin() -> str | None:
    """The plugin that is loading on this thread, which owns whatever is registered now."""
    with registry.lock:
        return _owners[-1] if _owners else None


@contextlib.contextmanager
def _owned_by(plugin: str | None) -> Iterator[None]:
    _owners.append(plugin)
    try:
        yield
    finally:
        _owners.pop()


@contextlib.contextmanager
def _transaction(plugin: Plugin) -> Iterator[None]:
    _running.append(plugin)
    try:
        with _owned_by(plugin.name):
            yield
    except (Exception, SystemExit) as error:
        plugin.failure = plugin.failure or cause_of(error)
        _unannounced.append(plugin)
    finally:
        _running.pop()
        if plugin.failure:
            registry.remove_plugin(plugin.name)
    # Never inside another plugin's transaction, which a warning turned into an error would fail too.
    while _unannounced and not _running:
        failed = _unannounced.pop(0)
        warnings.warn(f"the plugin {failed.name} failed to load: {failed.failure}", PluginWarning, stacklevel=1)


def fail(name: str, error: Exception) -> None:
    """Remove a loaded plugin, as if it had raised this error while it was loading."""
    with _transaction(next(plugin for plugin in _installed() if plugin.name == name)):
        raise error


def _is_half_imported(plugin: Plugin) -> bool:
    """Whether the program is importing the plugin's module itself, so that its hooks may not exist yet."""
    spec = getattr(sys.modules.get(plugin.entry_point.module), "__spec__", None)
    return getattr(spec, "_initializing", False)


def _is_pending(plugin: Plugin) -> bool:
    return plugin.manager is None and plugin.failure is None


def plugins() -> list[Plugin]:
    """Every installed plugin, with its backends, places and ops declared. Kernels wait for `load_kernels`."""
    with registry.lock:
        for plugin in _installed():
            if _is_pending(plugin) and plugin not in _running and not _is_half_imported(plugin):
                with interrupts_held(), _transaction(plugin):
                    _declare(plugin)
        return _installed()


def all_declared() -> bool:
    """False while some plugin is still being imported, and may yet declare a backend."""
    return not any(map(_is_pending, plugins()))


def is_settled() -> bool:
    """Whether a decision made now may be kept: no plugin is part of the way through adding to the registry."""
    with registry.lock:
        return all_declared() and not _running


def _declare(plugin: Plugin) -> None:
    manager = pluggy.PluginManager("phikernels")
    manager.add_hookspecs(hooks)
    manager.register(plugin.entry_point.load(), plugin.name)
    manager.check_pending()
    plugin.declared_backends.clear()
    for backends in manager.hook.phikernels_backends():
        for backend in backends:
            if isinstance(backend, Backend):
                plugin.declared_backends.append(backend.name)
            registry.add_backend(backend, plugin.name)
    for kinds in manager.hook.phikernels_places():
        for kind in kinds:
            registry.add_place_kind(kind, plugin.name)
    manager.hook.phikernels_ops()
    plugin.manager = manager


def load_kernels(backend: str) -> None:
    """Let each plugin register its kernels for a backend, once, starting with the backend's own."""
    with registry.lock:
        # Each `register_kernel` in a hook comes back here, and must not start the next plugin ahead of its turn.
        if backend in _loading:
            return
        try:
            _loading.add(backend)
            for plugin in sorted(plugins(), key=lambda plugin: backend not in plugin.declared_backends):
                if plugin.manager is not None and not plugin.failure and backend not in plugin.loaded_backends:
                    with interrupts_held(), _transaction(plugin):
                        plugin.manager.hook.phikernels_load_kernels(backend=backend)
                        # Only now, so that a load that Ctrl-C cut short is taken up again.
                        plugin.loaded_backends.add(backend)
        finally:
            _loading.discard(backend)


def failed_backends() -> dict[str, Plugin]:
    """The backends that failed plugins would have brought. One that got no further stands under its own name."""
    failed = {}
    for plugin in plugins():
        if plugin.failure:
            names = [name for name in plugin.declared_backends if name not in registry.backends]
            failed.update(dict.fromkeys(names or [plugin.name], plugin))
    return failed


def find_op(name: str) -> Op:
    if not isinstance(name, str):
        raise UnknownOpError(f"an op's name must be a string, got {name!r}")
    with registry.lock:
        op = registry.op_named(name)
        if op is None:
            plugins()
            op = registry.op_named(name)
        if op is None and (definer := registry.definer_of(name)):
            _define(name, definer)
            op = registry.op_named(name)
        if op is None:
            raise UnknownOpError(f"unknown op {name!r}; {_advice_on_op(name)}")
        return op


def _define(name: str, definer: Definer) -> None:
    with interrupts_held(), _owned_by(definer.plugin):
        try:
            (pkgutil.resolve_name(definer.define) if isinstance(definer.define, str) else definer.define)(name)
        except ImportError as error:
            raise MissingLibraryError(f"the op {name} cannot be defined here: {error}") from error


def define_awaited(is_wanted: Callable[[KernelKey], bool]) -> None:
    """Define the on-demand ops that wanted kernels wait for. Without the ops' library, the kernels go on waiting."""
    with registry.lock:
        awaited = {kernel.key.op: kernel for kernel, _ in registry.waiting if is_wanted(kernel.key)}
        for name in filter(registry.definer_of, awaited):
            try:
                find_op(name)
            except MissingLibraryError:
                pass
            except UnknownOpError as error:
                # Another release of the library may have the op, so the plugin keeps its other kernels.
                registry.waiting[:] = [each for each in registry.waiting if each[0].key.op != name]
                warnings.warn(f"the kernel {awaited[name]} is not used: {error}", PluginWarning, stacklevel=1)


def _advice_on_op(name: str) -> str:
    for op in registry.ops.values():
        if name in op.known_as:
            return f"here it is named {op.name}"
        if op.grad and name.removesuffix("_grad") in op.known_as:
            return f"here it is named {op.grad}"
    return suggest(name, registry.ops)


def find_backend(name: str) -> Backend:
    """The named backend, with its kernels loaded."""
    with registry.lock:
        plugins()
        if name in registry.backends:
            load_kernels(name)
        if name in registry.backends:
            return registry.backends[name]
        if plugin := failed_backends().get(name):
            raise BackendUnavailableError(f"the backend {name} did not load: {plugin.failure}")
        advice = missing_entry_points() or suggest(name, registry.backends)
        raise InvalidArgumentError(f"unknown backend {name!r}; {advice}")
