"""Compiles a loop for the arguments that it meets, once, and keeps the result on disk."""

import enum
import functools
import pickle
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.misc.appdirs import AppDirs
from numpy import ndarray

from phikernels import DiskCache
from phikernels_cpu.runtime.compiling import announcing, compiling
from phikernels_cpu.simd.fingerprints import fingerprint
from phikernels_cpu.simd.kinds import Pointer, Strip, element_type
from phikernels_cpu.simd.pipeline import LoopCompiler

F = TypeVar("F", bound=Callable[..., Any])

# Loops allocate nothing, so they need no reference counts.
OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "pipeline_class": LoopCompiler,
}


def inlined(function: F) -> F:
    """Mark a helper that loops call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function))


class Loop:
    """A function that runs compiled, without the GIL.

    Arrays arrive as Pointers. Their dtypes, and the values of Strips, enums and Nones, are fixed by compiling.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        return (self._compiled.get(_variant(arguments)) or self._for(arguments))(*arguments)

    def over_range(self, *arguments: Any) -> Callable[[int, int], Any]:
        """Return the loop with all its arguments but the last two, `first` and `last`."""
        whole = (*arguments, 0, 0)
        return functools.partial(self._compiled.get(_variant(whole)) or self._for(whole), *arguments)

    def compiled_for(self, signature: tuple[Any, ...]) -> Callable[..., Any]:
        """Return the machine code for these Numba types, loading or compiling it the first time."""
        with compiling():
            if (self, signature) not in variants:
                variants[self, signature] = _load_or_compile(self.function, signature)

        return variants[self, signature]

    def _for(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        key = _variant(arguments)
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled[key] = self.compiled_for(tuple(map(_numba_type, arguments)))
        return compiled


# Every variant that this process has used. Dtypes, Nones and strips bound their number; sizes play no part.
variants: dict[tuple[Loop, tuple[Any, ...]], Callable[..., Any]] = {}


def _variant(arguments: tuple[Any, ...]) -> Hashable:
    """Return what the arguments' `_numba_type` depends on, in a form that is quick to compare."""
    parts: list[object] = []
    # The members of a tuple join the end of the list.
    waiting = list(arguments)
    for argument in waiting:
        kind = type(argument)
        if kind is int or argument is None:
            parts.append(kind)
        elif kind is ndarray:
            assert argument.flags.c_contiguous
            parts.append(argument.dtype.num)
        elif isinstance(argument, tuple):
            parts += kind, len(argument)
            waiting += argument
        else:
            parts.append(argument.name if kind is Strip or isinstance(argument, enum.Enum) else kind)
    return tuple(parts)


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, ndarray):
        return Pointer(element_type(argument.dtype))
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types(list(map(_numba_type, argument)), type(argument))
    if isinstance(argument, enum.IntEnum):
        return types.IntegerLiteral(argument.value)
    return argument if isinstance(argument, types.Type) else numba.typeof(argument)


@functools.cache
def disk_cache() -> DiskCache:
    """Return the cache, in the folders that Numba's own would use."""
    named = [Path(numba.config.CACHE_DIR)] if numba.config.CACHE_DIR else []
    # A bundled application may be unpacked into a new folder for every run.
    beside_source = [] if getattr(sys, "frozen", False) else [Path(__file__).parents[1] / "__pycache__"]
    users = Path(AppDirs(appname="numba", appauthor=False).user_cache_dir)
    return DiskCache([folder / "phikernels" for folder in (*named, *beside_source, users)])


def _load_or_compile(function: Any, signature: tuple[Any, ...]) -> Any:
    # Numba's own cache is keyed by the source's path, misses edits to helpers in other files, and ignores a folder
    # that it cannot write to. So only its way of serialising a result is used here.
    name = f"{function.__name__}_{fingerprint(function, signature)}"
    if saved := disk_cache().load(name):
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(saved)).entry_point
    with announcing(function.__name__):
        result = _compile(function, signature, name)
    disk_cache().save(name, serialize.dumps(result._reduce()))
    return result.entry_point


def _compile(function: Any, signature: tuple[Any, ...], name: str) -> Any:
    # Code from many processes is loaded side by side, so each variant's symbols need a name of their own.
    variant = FunctionType(function.__code__, function.__globals__, name)
    variant.__qualname__ = name
    dispatcher = numba.njit(**OPTIONS)(variant)
    dispatcher.compile(signature)
    return dispatcher.overloads[signature]


def assembly(loop: Loop, signature: tuple[Any, ...]) -> str:
    """Compile one of `variants` afresh, and return its assembly code."""
    with compiling():
        return str(_compile(loop.function, signature, loop.function.__name__).library.get_asm_str())
