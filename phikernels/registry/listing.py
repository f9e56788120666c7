"""Lists what is registered, loading every plugin to find out."""

import fnmatch
from typing import Any

from phikernels.core.dtypes import as_dtype
from phikernels.core.layouts import Layout, as_layout, serving
from phikernels.registry import discovery
from phikernels.registry.entries import REFERENCE, Kernel, KernelKey
from phikernels.registry.tables import registry


def load_everything() -> None:
    with registry.lock:
        discovery.plugins()
        for name in list(registry.backends):
            discovery.load_kernels(name)


def kernels(
    op: str | None = None, backend: str | None = None, layout: Layout | str | None = None, dtype: Any = None
) -> list[Kernel]:
    """List the registered kernels, sorted by key and variant, even those that cannot run here.

    `op` may be a glob. A dense `layout` also finds the kernels registered for `Layout.ANY`. For an op that is
    defined on demand, `reference` is listed only if another backend has a kernel too, or if `op` is its very name.
    """
    layouts = tuple(Layout) if layout is None else serving(as_layout(layout))
    wanted_dtype = None if dtype is None else as_dtype(dtype)

    def is_wanted(key: KernelKey) -> bool:
        return (op is None or fnmatch.fnmatchcase(key.op, op)) and backend in (None, key.backend)

    load_everything()
    if op is None and backend is None:
        # Defining their ops may import a large library, which the list of everything should not wait for.
        active = registry.active_kernels() + [each for each, _ in registry.waiting if registry.definer_of(each.key.op)]
    else:
        discovery.define_awaited(is_wanted)
        active = registry.active_kernels()
    listed = {op, *(kernel.key.op for kernel in active if kernel.key.backend != REFERENCE)}
    found = [
        kernel
        for kernel in active
        if is_wanted(kernel.key)
        and (kernel.key.op in listed or not registry.definer_of(kernel.key.op))
        and kernel.key.layout in layouts
        and (wanted_dtype is None or kernel.key.dtype == wanted_dtype)
    ]
    return sorted(found, key=lambda kernel: (*map(str, kernel.key), kernel.variant or ""))
