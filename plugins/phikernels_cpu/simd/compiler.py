"""Compiles a loop for the arguments that it meets, once, and keeps the result on disk."""

import enum
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core import event

from phikernels_cpu.runtime.threads import compiling
from phikernels_cpu.simd import target
from phikernels_cpu.simd.kinds import Pointer, element_type

F = TypeVar("F", bound=Callable[..., Any])

# Loops allocate nothing, so they need no reference counts.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def inlined(function: F) -> F:
    """A helper that loops call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function))


class Loop:
    """A function that runs compiled, without the GIL.

    Arrays arrive as Pointers. Their dtypes, and the values of Strips, enums and Nones, are fixed by compiling.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self._for(arguments)(*arguments)

    def over_range(self, *arguments: Any) -> Callable[[int, int], Any]:
        """The loop with all its arguments but the last two, `first` and `last`."""
        return functools.partial(self._for((*arguments, 0, 0)), *arguments)

    def _for(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        key = tuple(map(_variant, arguments))
        if key not in self._compiled:
            compiling(lambda: self._add(key, arguments))
        return self._compiled[key]

    def _add(self, key: Hashable, arguments: tuple[Any, ...]) -> None:
        # Another thread may have got there while this one waited for its turn.
        if key not in self._compiled:
            self._compiled[key] = _compile(self._function, tuple(map(_numba_type, arguments)))


def _variant(argument: Any) -> Any:
    """What `_numba_type` depends on, in a form that is quick to compare."""
    kind = type(argument)
    if kind is np.ndarray:
        assert argument.flags.c_contiguous
        return argument.dtype.num
    if kind is int or argument is None:
        return kind
    if isinstance(argument, tuple):
        return (kind, *map(_variant, argument))
    return argument.name if isinstance(argument, enum.Enum | types.Type) else kind


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return Pointer(element_type(argument.dtype))
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types(list(map(_numba_type, argument)), type(argument))
    if isinstance(argument, enum.IntEnum):
        return types.IntegerLiteral(argument.value)
    return argument if isinstance(argument, types.Type) else numba.typeof(argument)


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _compile(function: Callable[..., Any], signature: tuple[Any, ...]) -> Callable[..., Any]:
    # Numba names its cache files after the function. It numbers a function's variants as they come, so two processes
    # can give one number to different code, and it does not notice edits to helpers in other files. A name that
    # spells out everything that the code depends on avoids both.
    identity = repr((signature, target.DESCRIPTION, numba.__version__, _source_digest()))
    name = f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    variant = FunctionType(function.__code__, function.__globals__, name)
    variant.__qualname__ = name

    def build(cache: bool) -> Callable[..., Any]:
        return cast(Callable[..., Any], numba.njit(nogil=True, cache=cache, **OPTIONS)(variant).compile(signature))

    with event.install_listener("numba:compile", _Progress(function.__name__)):
        try:
            return build(cache=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            # The cache has nowhere to live, no room, or a damaged file.
            return build(cache=False)


class _Progress(event.Listener):
    """Says what is being compiled: on a terminal in a line that vanishes, and in a log only the first time."""

    has_spoken = False

    def __init__(self, name: str) -> None:
        self.message = f"phikernels: compiling {name} for this processor; later runs load it from disk"
        self.depth = 0

    def on_start(self, _: Any) -> None:
        self.depth += 1
        if self.depth == 1 and _on_terminal():
            print(self.message, end="\r", file=sys.stderr, flush=True)
        elif sys.stderr and not _on_terminal() and not _Progress.has_spoken:
            _Progress.has_spoken = True
            print(
                "phikernels: compiling cpu kernels as they are needed; later runs load them from disk", file=sys.stderr
            )

    def on_end(self, _: Any) -> None:
        self.depth -= 1
        if self.depth == 0 and _on_terminal():
            print(" " * len(self.message), end="\r", file=sys.stderr, flush=True)


def _on_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())
