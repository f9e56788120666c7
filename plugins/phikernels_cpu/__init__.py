"""The `cpu` backend: Numba, with explicit vectors and threads.

Each module here registers the kernels of one family of ops, and is found by listing this folder. A family may import
`primitives`, `loops` and `runtime`, but never another family, and it imports no Numba until a kernel runs.
"""

import importlib
import pkgutil

import numpy as np

import phikernels as phi
from phikernels_cpu import loops


def _probe() -> str | None:
    try:
        import numba
    except Exception as error:
        return f"Numba does not load ({type(error).__name__}: {error}); try `pip install --upgrade numba`"
    return "NUMBA_DISABLE_JIT is set" if vars(numba.config)["DISABLE_JIT"] else None


def _precompile() -> None:
    # Only calls that are large enough for several threads run this loop.
    loops.segments.balance(np.zeros(1, np.int64), 0, np.zeros(1, np.int64), 0)
    loops.strips.compile_other_widths()


@phi.hookimpl
def phikernels_backends() -> list[phi.Backend]:
    return [phi.Backend("cpu", place="cpu", priority=10, probe=_probe, api_version=1, precompile=_precompile)]


@phi.hookimpl
def phikernels_load_kernels(backend: str) -> None:
    if backend == "cpu":
        for module in pkgutil.iter_modules(__path__):
            if not module.ispkg:
                importlib.import_module(f"{__name__}.{module.name}")
