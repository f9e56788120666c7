"""The one registry of ops, backends, kinds of place and kernels. It stores; `discovery` fills it from plugins."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from phikernels.devices import PlaceKind
from phikernels.entries import API_VERSION, Backend, Kernel, KernelKey, qualified_name, same_definition
from phikernels.errors import DuplicateKernelError, InvalidArgumentError, cause_of
from phikernels.interrupts import interrupts_held
from phikernels.schema import Op

# Held for every change and every decision. A call whose plan is already made does not take it.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit the lock from a thread that it does not have.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

ops: dict[str, Op] = {}
backends: dict[str, Backend] = {}
place_kinds: dict[str, PlaceKind] = {}
# The last kernel of a key serves it; those before it were overridden.
kernel_stacks: dict[KernelKey, tuple[Kernel, ...]] = {}
# The plugin that brought each backend and each kind of place.
backend_plugins: dict[str, str | None] = {}
place_plugins: dict[str, str | None] = {}

# Everything worked out from the tables above, dropped when they change.
derived: dict[Any, Any] = {}
_probed: dict[Backend, str | None] = {}


def add_op(op: Op) -> None:
    with lock:
        if (old := ops.get(op.name)) and not same_definition(old.body, op.body):
            raise InvalidArgumentError(f"the op {op.name} is already defined by {qualified_name(old.body)}")
        ops[op.name] = op
        derived.clear()


def add_backend(backend: Backend, plugin: str | None) -> None:
    if not isinstance(backend, Backend):
        raise InvalidArgumentError(f"backend must be a phikernels.Backend, got {backend!r}")
    if backend.api_version not in (None, API_VERSION):
        raise InvalidArgumentError(
            f"backend {backend.name} needs plugin API version {backend.api_version}, and this is version {API_VERSION}"
        )
    with lock:
        if (owner := backend_plugins.get(backend.name)) not in (None, plugin):
            raise InvalidArgumentError(f"the backend name {backend.name} is taken by the plugin {owner}")
        backends[backend.name], backend_plugins[backend.name] = backend, plugin
        derived.clear()


def add_place_kind(kind: PlaceKind, plugin: str | None) -> None:
    if not isinstance(kind, PlaceKind):
        raise InvalidArgumentError(f"a kind of place must be a phikernels.PlaceKind, got {kind!r}")
    with lock:
        for name in (kind.name, *kind.aliases):
            if name == "cpu" or place_plugins.get(name, plugin) != plugin:
                raise InvalidArgumentError(f"the place name {name} is taken")
            place_kinds[name], place_plugins[name] = kind, plugin
        derived.clear()


def add_kernels(kernels: Iterable[Kernel], override: bool) -> None:
    """Add all of `kernels`, or none."""
    with lock:
        stacks = {kernel.key: _stack_with(kernel, override) for kernel in kernels}
        kernel_stacks.update(stacks)
        derived.clear()


def _stack_with(kernel: Kernel, override: bool) -> tuple[Kernel, ...]:
    stack = kernel_stacks.get(kernel.key, ())
    renewed = tuple(kernel if same_definition(old.function, kernel.function) else old for old in stack)
    if override:
        return (*(old for old in renewed if old is not kernel), kernel)
    if stack and kernel not in renewed:
        raise DuplicateKernelError(
            f"{kernel.key} is already served by {qualified_name(stack[-1].function)}; "
            f"register {qualified_name(kernel.function)} with override=True to take its place"
        )
    return renewed or (kernel,)


def remove_kernels(unwanted: Callable[[Kernel], bool]) -> int:
    """Remove kernels, uncovering any that they overrode, and count them."""
    removed = 0
    with lock:
        for key, stack in list(kernel_stacks.items()):
            kept = tuple(kernel for kernel in stack if not unwanted(kernel))
            removed += len(stack) - len(kept)
            if kept:
                kernel_stacks[key] = kept
            else:
                del kernel_stacks[key]
        derived.clear()
    return removed


def remove_plugin(plugin: str) -> None:
    """Remove everything that a plugin brought, and any kernels that others hung on its ops and backends."""
    with lock:
        lost_ops = [name for name, op in ops.items() if op.plugin == plugin]
        lost_backends = [name for name, owner in backend_plugins.items() if owner == plugin]
        for name in lost_ops:
            del ops[name]
        for name in lost_backends:
            del backends[name], backend_plugins[name]
        for name in [name for name, owner in place_plugins.items() if owner == plugin]:
            del place_kinds[name], place_plugins[name]
        remove_kernels(lambda k: k.plugin == plugin or k.key.op in lost_ops or k.key.backend in lost_backends)


def active_kernels() -> list[Kernel]:
    with lock:
        return [stack[-1] for stack in kernel_stacks.values()]


def unavailable(backend: Backend) -> str | None:
    """Why a backend cannot run here, or None if it can."""
    with lock:
        if backend not in _probed:
            with interrupts_held():
                try:
                    _probed[backend] = (backend.probe() if backend.probe else None) or None
                except Exception as error:
                    _probed[backend] = cause_of(error)
        return _probed[backend]
