"""The `cuda` backend and the place `gpu`: CUDA kernels, compiled on first use and launched through CuPy.

Each op family is one `.py` file here, beside the `.cu` file that it launches, and every such file is loaded without
being listed. A family, like `place.py`, may import `primitives` and `runtime`, but never another family.
"""

import importlib
import pkgutil

import phikernels as phi
from phikernels_cuda import runtime
from phikernels_cuda.place import GPU


@phi.hookimpl
def phikernels_backends() -> list[phi.Backend]:
    return [phi.Backend("cuda", place="gpu", priority=10, probe=runtime.problem, api_version=1)]


@phi.hookimpl
def phikernels_places() -> list[phi.PlaceKind]:
    return [GPU]


@phi.hookimpl
def phikernels_load_kernels(backend: str) -> None:
    if backend == "cuda":
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
