"""The compiled loops, which do the arithmetic and check no index. They may import each other, `simd` and `runtime`.

Higher layers write `from phikernels_cpu import loops` and then use `loops.<file>.<name>` inside a function. A file is
imported on that first use, because importing it imports Numba.
"""

import importlib
from types import ModuleType

from phikernels_cpu.runtime.compiling import compiling


def __getattr__(name: str) -> ModuleType:
    # Tools such as `inspect` ask every module for names like `__wrapped__`.
    if name.startswith("_"):
        raise AttributeError(name)
    with compiling():
        return importlib.import_module(f"{__name__}.{name}")
