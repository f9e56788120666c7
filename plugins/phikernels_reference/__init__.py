"""The `reference` backend: plain NumPy, written to be read. It is the oracle for every other backend."""

import importlib
import pkgutil

import phikernels as phi

PACKAGES = {"reference": __name__, "composite": f"{__name__}.composite"}


@phi.hookimpl
def phikernels_backends() -> list[phi.Backend]:
    return [phi.Backend("reference", place="cpu", priority=0, api_version=1)]


@phi.hookimpl
def phikernels_load_kernels(backend: str) -> None:
    if backend in PACKAGES:
        package = importlib.import_module(PACKAGES[backend])
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
