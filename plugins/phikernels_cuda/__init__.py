"""The `cuda` backend and the place `gpu`: CUDA kernels, compiled on first use and launched through CuPy."""

import importlib
import pkgutil

import phikernels as phi
from phikernels_cuda import runtime


@phi.hookimpl
def phikernels_backends() -> list[phi.Backend]:
    return [phi.Backend("cuda", place="gpu", priority=10, probe=runtime.problem, api_version=1)]


@phi.hookimpl
def phikernels_places() -> list[phi.PlaceKind]:
    return [runtime.GPU]


@phi.hookimpl
def phikernels_load_kernels(backend: str) -> None:
    if backend == "cuda":
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
