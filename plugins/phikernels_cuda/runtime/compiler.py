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
CHECKSUM_BYTES = hashlib.sha256().digest_size
# Upgrades and other GPUs leave files that nothing will read again. Past this size the oldest are deleted.
MAX_STORED_BYTES = 256 * 2**20


def compile_source(source: str, architecture: str | None = None) -> bytes:
    """Compile for the current device, which opens a context on it, unless an `architecture` is given."""
    # Not cupy.RawModule, which always adds -ftz=true and so would treat subnormal float32 values as zeros. CuPy's own
    # disk cache is behind that class, which is why this module has one.
    binary: bytes = cupy.cuda.compiler.compile_using_nvrtc(source, COMPILE_OPTIONS, architecture)[0]
    return binary


def _cache_folder() -> Path:
    return Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))


def _stored(path: Path) -> bytes | None:
    """Read a binary, unless it is absent or damaged. The driver is given no length, and would read past a short one."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, binary = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return binary if hashlib.sha256(binary).digest() == checksum else None


def _store(path: Path, binary: bytes) -> None:
    # A folder that cannot be written costs only time. The rename keeps half a file from other processes.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, path.name).write_bytes(hashlib.sha256(binary).digest() + binary)
            Path(scratch, path.name).replace(path)
        room = MAX_STORED_BYTES
        for file in sorted(path.parent.glob("phikernels-*.kernels"), key=os.path.getmtime, reverse=True):
            room -= file.stat().st_size
            if room < 0:
                file.unlink()


def load(source: str) -> Callable[[str], Callable[[tuple[int], tuple[int], tuple[Any, ...]], None]]:
    """Compile `source` for the current device, unless CuPy's cache folder has it, and return its kernels by name."""
    cuda = cupy.cuda
    build = (source, COMPILE_OPTIONS, cuda.nvrtc.getVersion(), capability(current_device()))
    path = _cache_folder() / f"phikernels-{hashlib.sha256(repr(build).encode()).hexdigest()}.kernels"
    if (binary := _stored(path)) is None:
        binary = compile_source(source)
        _store(path, binary)
    module = cuda.Module()
    module.load(binary)
    return functools.cache(module.get_function)
