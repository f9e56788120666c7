"""Compiles CUDA source with NVRTC, and keeps the result on disk."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phikernels import DiskCache
from phikernels_cuda.runtime.devices import capability, cupy, current_device

COMPILE_OPTIONS = ("--std=c++17",)


def compile_source(source: str, architecture: str | None = None) -> bytes:
    """Compile for the current device, which opens a context on it, unless an `architecture` is given."""
    # Not cupy.RawModule, which always adds -ftz=true and so would treat subnormal float32 values as zeros. CuPy's own
    # disk cache is behind that class, so the framework's is used.
    binary: bytes = cupy.cuda.compiler.compile_using_nvrtc(source, COMPILE_OPTIONS, architecture)[0]
    return binary


def _disk_cache() -> DiskCache:
    cupys = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    return DiskCache([Path(cupys, "phikernels")])


def load(source: str) -> Callable[[str], Callable[[tuple[int], tuple[int], tuple[Any, ...]], None]]:
    """Compile `source` for the current device, unless CuPy's cache folder has it, and return its kernels by name."""
    cuda = cupy.cuda
    build = (source, COMPILE_OPTIONS, cuda.nvrtc.getVersion(), capability(current_device()))
    disk, name = _disk_cache(), hashlib.sha256(repr(build).encode()).hexdigest()
    if (binary := disk.load(name)) is None:
        binary = compile_source(source)
        disk.save(name, binary)
    module = cuda.Module()
    module.load(binary)
    return functools.cache(module.get_function)
