"""The `reference` backend: plain NumPy, written to be read. It is the oracle for every other backend."""

import importlib
import pkgutil

import phikernels as phi


@phi.hookimpl
def phikernels_backends() -> list[phi.Backend]:
    return [phi.Backend("reference", place="cpu", priority=0, api_version=1)]


@phi.hookimpl
def phikernels_load_kernels(backend: str) -> None:
    if backend == "reference":
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}")
