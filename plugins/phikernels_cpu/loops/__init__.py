"""The compiled loops, which do the arithmetic and check no index. They may import each other, `simd` and `runtime`.

Higher layers write `from phikernels_cpu import loops` and then use `loops.<file>.<name>` inside a function. A file is
imported on that first use, because importing it imports Numba.
"""

import importlib.util
from types import ModuleType

from phikernels_cpu.runtime.compiling import compiling


def __getattr__(name: str) -> ModuleType:
    # `pickle` and `inspect` ask every module for names that it may not have.
    if not name.isidentifier() or importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(name)
    with compiling():
        return importlib.import_module(f"{__name__}.{name}")
