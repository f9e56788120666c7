"""Lends torch's OpenMP threads to kernels.

After each of torch's ops they spin for milliseconds, and a kernel's own threads would have to share cores with them.
"""

import ctypes
import functools
import operator
import os
from collections.abc import Callable

import torch

from phikernels.core.caches import cache
from phikernels.dispatcher import settings

_Work = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call = _Work(operator.call)
OMP_PAUSE_SOFT = 1

# torch puts its OpenMP library among the process's global symbols. GNU's, LLVM's and Intel's all have these two.
_process = ctypes.CDLL(None) if os.name == "posix" and torch.backends.openmp.is_available() else None
_parallel, _pause = (getattr(_process, name, None) for name in ("GOMP_parallel", "omp_pause_resource_all"))
if _parallel and _pause:
    _parallel.argtypes, _parallel.restype = (_Work, ctypes.py_object, ctypes.c_uint, ctypes.c_uint), None
    # GNU's library would wait for ever in a child, for threads that only the parent has. This ends them first.
    os.register_at_fork(before=functools.partial(_pause, OMP_PAUSE_SOFT))


def _on_each_thread(threads: int, work: Callable[[], None]) -> None:
    assert _parallel
    _parallel(_call, work, threads, 0)


def torch_options() -> settings.Settings:
    """Return the options in force, with torch's threads unless they name a number of their own."""
    return _with_threads(settings.current(), torch.get_num_threads())


@cache(256, typed=False)
def _with_threads(options: settings.Settings, threads: int) -> settings.Settings:
    team = functools.partial(_on_each_thread, threads) if _parallel and _pause else None
    return options if options.threads else settings.changed(options, threads=threads, team=team)
