"""Lends torch's OpenMP threads to kernels.

After each of torch's ops they spin for milliseconds, and a kernel's own threads would have to share cores with them.
"""

import ctypes
import functools
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from phikernels.core.caches import cache
from phikernels.dispatcher import settings

_Work = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call = _Work(operator.call)
OMP_PAUSE_SOFT = 1
# Linux's flag for a process that was forked and has started no other program, and its place in the process's status.
FORKED, FLAGS_FIELD = 0x40, 6


def _openmp() -> Any:
    """Return torch's OpenMP library, which is among the process's global symbols, if its threads are safe to use.

    In a forked child, GNU's library waits for ever for threads that only the parent has. So they are ended before
    each fork, and a child that was forked before this file was imported does without them.
    """
    status = Path("/proc/self/stat")
    if not status.exists() or int(status.read_bytes().rpartition(b")")[2].split()[FLAGS_FIELD]) & FORKED:
        return None
    library = ctypes.CDLL(None)
    if not (hasattr(library, "GOMP_parallel_start") and hasattr(library, "omp_pause_resource_all")):
        return None
    library.GOMP_parallel_start.argtypes = _Work, ctypes.py_object, ctypes.c_uint
    os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, OMP_PAUSE_SOFT))
    return library


_library = _openmp()


def _on_each_thread(threads: int, work: Callable[[], None]) -> None:
    # With the single call `GOMP_parallel`, this thread would work inside a callback, where ctypes drops a Ctrl-C.
    try:
        _library.GOMP_parallel_start(_call, work, threads)
        work()
    finally:
        _library.GOMP_parallel_end()


def torch_options() -> settings.Settings:
    """Return the options in force, with torch's threads unless they name another number."""
    return _with_threads(settings.current(), torch.get_num_threads())


@cache(256, typed=False)
def _with_threads(options: settings.Settings, threads: int) -> settings.Settings:
    team = functools.partial(_on_each_thread, threads) if _library else None
    return settings.changed(options, threads=threads, team=team) if options.threads in (None, threads) else options
