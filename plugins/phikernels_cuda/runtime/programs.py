"""Reads the kernel files, compiles each instance of one when it is first needed, and launches its kernels."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

import phikernels as phi
from phikernels_cuda.runtime import compiler
from phikernels_cuda.runtime.devices import LEAST_CAPABILITY, cupy

MAX_BLOCKS = 2**31 - 1

# launch(kernel's name, threads, *arguments)
Launch = Callable[..., None]


class Program:
    """One .cu file. An instance of it is compiled for each dtype and each combination of its `choices`.

    `name` is the file's path in the package, without the suffix. Its includes are named from there too.
    `is_used(dtype, *choices)` rules out the combinations that are never launched.
    """

    def __init__(
        self,
        name: str,
        dtypes: Sequence[str] = ("int32",),
        block: int = 256,
        *,
        least_capability: int = LEAST_CAPABILITY,
        is_used: Callable[..., bool] = lambda *instance: True,
        **choices: Sequence[int],
    ):
        self.name, self.dtypes, self.block, self.choices = name, dtypes, block, choices
        self.least_capability, self._is_used = least_capability, is_used

    def source(self, dtype: np.dtype[Any], *constants: int) -> str:
        named = {"ELEMENT": dtype.name, "ELEMENT_BYTES": dtype.itemsize, "BLOCK": self.block}
        named.update(zip(self.choices, map(int, constants), strict=True))
        return "".join(f"#define {name} {value}\n" for name, value in named.items()) + _text(f"{self.name}.cu")

    def sources(self) -> Iterator[str]:
        """Yield the text of every instance that can be launched."""
        instances = itertools.product(map(np.dtype, self.dtypes), *self.choices.values())
        return (self.source(*instance) for instance in instances if self._is_used(*instance))

    def __call__(self, dtype: Any = np.int32, *constants: int) -> Launch:
        """Return the launcher of one instance, on the current device."""
        return _launcher(self, cupy.cuda.runtime.getDevice(), np.dtype(dtype), constants)


def _read(name: str) -> str:
    return resources.files("phikernels_cuda").joinpath(name).read_text("utf-8")


def _text(name: str, included: set[str] | None = None) -> str:
    """Return a file with each include written out once, so that the text alone decides what is compiled."""
    seen = included or set()
    if name in seen:
        return ""
    seen.add(name)
    return re.sub(r'^#include "(.+)"$', lambda include: _text(include[1], seen), _read(name), flags=re.MULTILINE)


def constant(file: str, name: str) -> int:
    """Return the value of `constexpr int NAME = NUMBER;` in a kernel file, so that Python need not repeat it."""
    (value,) = re.findall(rf"constexpr int {name} = (\d+);", _read(file))
    return int(value)


def enumerators(file: str, name: str) -> tuple[str, ...]:
    """Return the members of `enum NAME { A, B };` in a kernel file, in the order of their values."""
    (members,) = re.findall(rf"enum {name} {{ ([\w, ]+) }};", _read(file))
    return tuple(members.split(", "))


WARP = constant("runtime/common.cuh", "WARP")


@functools.cache
def _launcher(program: Program, device: int, dtype: np.dtype[Any], constants: tuple[int, ...]) -> Launch:
    kernel_named = compiler.load(program.source(dtype, *constants))
    block = program.block

    def launch(name: str, threads: int, *arguments: Any) -> None:
        """Pass an int as an i64, a NamedTuple as the struct of its name, and a one-element NumPy array by value."""
        blocks = -(-threads // block)
        if blocks > MAX_BLOCKS:
            raise phi.InvalidArgumentError(f"the call is too large for a GPU: {name} would need {threads:,} threads")
        passed = list(arguments)
        for position, value in enumerate(arguments):
            if isinstance(value, int):
                passed[position] = np.int64(value)
            elif isinstance(value, tuple):
                passed[position] = _struct(value)
        # CuPy would turn a grid of no blocks into one block.
        if blocks:
            kernel_named(name)((blocks,), (block,), tuple(passed))

    return launch


@functools.cache
def _bytes_dtype(size: int) -> np.dtype[Any]:
    return np.dtype((np.void, size))


def _struct(members: tuple[Any, ...]) -> Any:
    """Pack a struct whose members have 8 bytes each. A tuple among them is an inner struct or an array."""
    words, waiting = [], list(members[::-1])
    while waiting:
        if isinstance(member := waiting.pop(), int):
            words.append(member)
        elif isinstance(member, tuple):
            waiting += member[::-1]
        elif isinstance(member, float):
            words.append(int(np.float64(member).view(np.int64)))
        else:
            words.append(0 if member is None else member.data.ptr)
    return np.array(words, np.int64).view(_bytes_dtype(8 * len(words)))


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two_from(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
