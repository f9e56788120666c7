"""The one registry of ops, backends, kinds of place and kernels. It only stores; `discovery` fills it from plugins."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from phikernels.core.devices import PlaceKind
from phikernels.core.interrupts import interrupts_held
from phikernels.errors import DuplicateKernelError, InvalidArgumentError, cause_of
from phikernels.registry.entries import (
    API_VERSION,
    COMPOSITE,
    Backend,
    Kernel,
    KernelKey,
    qualified_name,
    same_definition,
)
from phikernels.registry.schema import BUILT_IN_PREFIX, Op

# Each is told of the key of every kernel that is added.
KEY_LISTENERS: list[Callable[[KernelKey], None]] = []


class Definer(NamedTuple):
    """What defines the ops of a namespace on demand: a function of an op's name, or its "module:name"."""

    define: Callable[[str], object] | str
    plugin: str | None


class Registry:
    def __init__(self) -> None:
        # Held for every change and every decision. A call whose plan is already made does not take it.
        self.lock = threading.RLock()
        self.ops: dict[str, Op] = {}
        self.backends: dict[str, Backend] = {COMPOSITE.name: COMPOSITE}
        self.place_kinds: dict[str, PlaceKind] = {}
        # Oldest first. A kernel overrides the earlier ones of its variant.
        self.kernel_stacks: dict[KernelKey, tuple[Kernel, ...]] = {}
        self.definers: dict[str, Definer] = {}
        # Kernels for ops that are not defined yet, each with its `override`.
        self.waiting: list[tuple[Kernel, bool]] = []
        # The plugin that brought each backend and each kind of place.
        self.backend_plugins: dict[str, str | None] = {}
        self.place_plugins: dict[str, str | None] = {}
        # Goes up with every change. Whatever is worked out from the tables is cached with it among the arguments.
        self.revision = 0
        self._probed: dict[Backend, str | None] = {}

    def changed(self) -> None:
        """Put out of date everything that has been worked out from the tables."""
        with self.lock:
            self.revision += 1

    def op_named(self, name: str) -> Op | None:
        op = self.ops.get(name)
        if op is None and name.startswith(BUILT_IN_PREFIX):
            op = self.ops.get(name.removeprefix(BUILT_IN_PREFIX))
            return op if op and op.is_built_in else None
        return op

    def definer_of(self, name: str) -> Definer | None:
        namespace, dot, _ = name.partition(".")
        return self.definers.get(namespace) if dot else None

    def add_op(self, op: Op) -> None:
        with self.lock:
            old = self.ops.get(op.name)
            if old and same_definition(old.body, op.body):
                op.is_built_in = old.is_built_in
            elif old:
                raise InvalidArgumentError(
                    f"the op {op.name} is already defined by {qualified_name(old.body)}; "
                    f"put yours in a namespace, as in 'acme.{op.name.rpartition('.')[2]}'"
                )
            self.ops[op.name] = op
            self.changed()

    def add_backend(self, backend: Backend, plugin: str | None) -> None:
        if not isinstance(backend, Backend):
            raise InvalidArgumentError(f"backend must be a phikernels.Backend, got {backend!r}")
        if backend.api_version not in (None, API_VERSION):
            raise InvalidArgumentError(
                f"backend {backend.name} needs plugin API version {backend.api_version}, "
                f"and this is version {API_VERSION}"
            )
        with self.lock:
            if (owner := self.backend_plugins.get(backend.name)) not in (None, plugin):
                raise InvalidArgumentError(f"the backend name {backend.name} is taken by the plugin {owner}")
            self.backends[backend.name], self.backend_plugins[backend.name] = backend, plugin
            self.changed()

    def add_place_kind(self, kind: PlaceKind, plugin: str | None) -> None:
        if not isinstance(kind, PlaceKind):
            raise InvalidArgumentError(f"a kind of place must be a phikernels.PlaceKind, got {kind!r}")
        if not isinstance(getattr(kind, "name", None), str):
            raise InvalidArgumentError(f"the kind of place {type(kind).__name__} must set `name` to a string")
        with self.lock:
            names = (kind.name, *kind.aliases)
            for name in names:
                if name == "cpu" or self.place_plugins.get(name, plugin) != plugin:
                    raise InvalidArgumentError(f"the place name {name} is taken")
            self.place_kinds.update(dict.fromkeys(names, kind))
            self.place_plugins.update(dict.fromkeys(names, plugin))
            self.changed()

    def add_kernels(self, kernels: Iterable[Kernel], override: bool) -> None:
        """Add all of `kernels`, or none."""
        with self.lock:
            stacks = {kernel.key: self._stack_with(kernel, override) for kernel in kernels}
            self.kernel_stacks.update(stacks)
            self.changed()
            for listen, key in itertools.product(KEY_LISTENERS, stacks):
                listen(key)

    def _stack_with(self, kernel: Kernel, override: bool) -> tuple[Kernel, ...]:
        stack = self.kernel_stacks.get(kernel.key, ())
        rivals = [old for old in stack if old.variant == kernel.variant]
        renewed = tuple(
            kernel if old in rivals and same_definition(old.function, kernel.function) else old for old in stack
        )
        if override or not rivals:
            return (*(old for old in renewed if old is not kernel), kernel)
        if kernel not in renewed:
            variant = "" if kernel.variant is None else f", variant {kernel.variant},"
            raise DuplicateKernelError(
                f"{kernel.key}{variant} is already served by {qualified_name(rivals[-1].function)}; "
                f"register {qualified_name(kernel.function)} with override=True to take its place, "
                "or with a variant name of its own"
            )
        return renewed

    def remove_kernels(self, unwanted: Callable[[Kernel], bool]) -> int:
        """Remove kernels, uncovering any that they overrode, and count them."""
        with self.lock:
            removed = sum(unwanted(kernel) for kernel, _ in self.waiting)
            self.waiting[:] = [each for each in self.waiting if not unwanted(each[0])]
            for key, stack in list(self.kernel_stacks.items()):
                kept = tuple(kernel for kernel in stack if not unwanted(kernel))
                removed += len(stack) - len(kept)
                if kept:
                    self.kernel_stacks[key] = kept
                else:
                    del self.kernel_stacks[key]
            self.changed()
        return removed

    def remove_plugin(self, plugin: str) -> None:
        """Remove everything that a plugin brought, and any kernels that others registered for its ops and backends."""
        with self.lock:
            lost_ops = [name for name, op in self.ops.items() if op.plugin == plugin]
            lost_backends = [name for name, owner in self.backend_plugins.items() if owner == plugin]
            self.remove_kernels(lambda k: k.plugin == plugin or k.key.op in lost_ops or k.key.backend in lost_backends)
            for name in lost_ops:
                del self.ops[name]
            for name in lost_backends:
                del self.backends[name], self.backend_plugins[name]
            self.definers = {name: each for name, each in self.definers.items() if each.plugin != plugin}
            self.backends.setdefault(COMPOSITE.name, COMPOSITE)
            for name in [name for name, owner in self.place_plugins.items() if owner == plugin]:
                del self.place_kinds[name], self.place_plugins[name]
            self.changed()

    def in_line(self, key: KernelKey) -> list[Kernel]:
        """Return a key's kernels in the order in which they are tried. Each is followed by those that it overrides."""
        newest_first = self.kernel_stacks.get(key, ())[::-1]
        priorities = {kernel.variant: kernel.priority for kernel in reversed(newest_first)}
        return sorted(newest_first, key=lambda kernel: (-priorities[kernel.variant], kernel.variant or ""))

    def active_kernels(self) -> list[Kernel]:
        """Return every kernel that no other overrides."""
        with self.lock:
            newest = {(kernel.key, kernel.variant): kernel for stack in self.kernel_stacks.values() for kernel in stack}
            return list(newest.values())

    def unavailable(self, backend: Backend) -> str | None:
        """Return why a backend cannot run here, or None if it can."""
        with self.lock:
            if backend not in self._probed:
                with interrupts_held():
                    try:
                        self._probed[backend] = (backend.probe() if backend.probe else None) or None
                    except Exception as error:
                        self._probed[backend] = cause_of(error)
            return self._probed[backend]


registry = Registry()

if hasattr(os, "register_at_fork"):
    # A child must not inherit the lock from a thread that it does not have.
    lock = registry.lock
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
