"""Lists what is registered, loading every plugin to find out."""

import fnmatch
from typing import Any

from phikernels.core.dtypes import as_dtype
from phikernels.core.layouts import Layout, as_layout, serving
from phikernels.registry import discovery
from phikernels.registry.entries import Kernel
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

    `op` may be a glob. A dense `layout` also finds the kernels registered for `Layout.ANY`.
    """
    layouts = tuple(Layout) if layout is None else serving(as_layout(layout))
    wanted_dtype = None if dtype is None else as_dtype(dtype)
    load_everything()
    found = [
        kernel
        for kernel in registry.active_kernels()
        if (op is None or fnmatch.fnmatchcase(kernel.key.op, op))
        and backend in (None, kernel.key.backend)
        and kernel.key.layout in layouts
        and (wanted_dtype is None or kernel.key.dtype == wanted_dtype)
    ]
    return sorted(found, key=lambda kernel: (*map(str, kernel.key), kernel.variant or ""))
