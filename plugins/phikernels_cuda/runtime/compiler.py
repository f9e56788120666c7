"""Compiles CUDA source with NVRTC, and keeps the result on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from phikernels_cuda.runtime.devices import capability, cupy, current_device

COMPILE_OPTIONS = ("--std=c++17",)


def compile_source(source: str) -> bytes:
    # Not cupy.RawModule, which always adds -ftz=true and so would treat subnormal float32 values as zeros.
    binary: bytes = cupy().cuda.compiler.compile_using_nvrtc(source, COMPILE_OPTIONS)[0]
    return binary


def _cache_folder() -> Path:
    return Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))


def load(source: str) -> Callable[[str], Callable[[tuple[int], tuple[int], tuple[Any, ...]], None]]:
    """Compile `source` for the current device, unless CuPy's cache folder has it. Returns its kernels by name."""
    cuda = cupy().cuda
    build = (source, COMPILE_OPTIONS, cuda.nvrtc.getVersion(), capability(current_device()))
    path = _cache_folder() / f"phikernels-{hashlib.sha256(repr(build).encode()).hexdigest()}.cubin"
    try:
        binary = path.read_bytes()
    except OSError:
        binary = compile_source(source)
        # A folder that cannot be written costs only time. The rename keeps half a file from other processes.
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_bytes(binary)
            Path(scratch, path.name).replace(path)
    module = cuda.Module()
    module.load(binary)
    return functools.cache(module.get_function)
