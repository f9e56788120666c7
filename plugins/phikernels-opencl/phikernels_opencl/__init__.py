"""The `opencl` place and backend. PyOpenCL is imported only when a device is first used."""

import importlib

import phikernels as phi
from phikernels_opencl import devices


@phi.hookimpl
def phikernels_places() -> list[phi.PlaceKind]:
    return [devices.OpenCL()]


@phi.hookimpl
def phikernels_backends() -> list[phi.Backend]:
    return [phi.Backend("opencl", place="opencl", priority=10, probe=devices.why_unavailable, api_version=1)]


@phi.hookimpl
def phikernels_load_kernels(backend: str) -> None:
    if backend == "opencl":
        for family in ("aten", "graph", "sequence"):
            importlib.import_module(f"{__name__}.{family}")
