"""The compiled loops. Each module is imported on first use, because importing one imports Numba.

No loop checks an index: the dispatcher and the code that plans the work have done that.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from phikernels_cpu.threads import compiling

if TYPE_CHECKING:
    from phikernels_cpu.loops import conv, elementwise, graph, mode, pool, segments, sequence, sites, strips, windows

__all__ = ["conv", "elementwise", "graph", "mode", "pool", "segments", "sequence", "sites", "strips", "windows"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return compiling(lambda: importlib.import_module(f"{__name__}.{name}"))
