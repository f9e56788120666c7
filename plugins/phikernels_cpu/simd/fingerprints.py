"""Describes everything that a loop's machine code depends on, so that the disk cache can be keyed by it.

The description is taken from bytecode. It is the same wherever the package is installed, it ignores comments and line
numbers, and it exists in a bundled application that has no source files.
"""

import enum
import functools
import hashlib
import sys
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
from numba.extending import is_jitted

from phikernels_cpu.simd import builtins, conversions, entry, kinds, pipeline, target, vectors


def fingerprint(function: FunctionType, signature: tuple[Any, ...]) -> str:
    """Digest a loop, the helpers and constants that it names, its argument types, the compiler and the processor."""
    tools = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, target.DESCRIPTION)
    fields = [getattr(kind, "fields", None) for kind in signature]
    return _digest((_function(function), signature, fields, _LANGUAGE, tools))


def _digest(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:24]


@functools.cache
def _function(function: FunctionType) -> str:
    code, known = function.__code__, function.__globals__
    return _digest((_constant(code), [_global(known[name]) for name in code.co_names if name in known]))


def _global(value: Any) -> Any:
    if is_jitted(value):
        return _function(value.py_func)
    if isinstance(value, enum.EnumType):
        return value.__members__
    if not callable(value) and not isinstance(value, ModuleType):
        return value
    # An instruction or a class of ours stands for the whole file that defines it.
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return _module(home) if home.startswith("phikernels_cpu.") else home, value.__name__


@functools.cache
def _module(name: str) -> str:
    # Not the module's own loader: pytest installs one that cannot return code.
    spec: Any = PathFinder.find_spec(name, sys.modules[name.rpartition(".")[0]].__path__)
    return _digest(_constant(spec.loader.get_code(name)))


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames, list(map(_constant, value.co_consts))
    # A set's order changes from one process to the next.
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


# The types, the operators and the compiler's options, which a loop uses without naming them. They are read now, since
# an upgrade may replace the files while this process runs.
_LANGUAGE = [
    _module(f"{__package__}.compiler"),
    *map(_global, (builtins, conversions, entry, kinds, pipeline, target, vectors)),
]
