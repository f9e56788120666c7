"""Kernel files: their source text for each variant, and how their kernels are launched."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

import phikernels as phi
from phikernels_cuda.runtime import compiler
from phikernels_cuda.runtime.arrays import address
from phikernels_cuda.runtime.devices import current_device

WARP = 32
MAX_BLOCKS = 2**31 - 1

# launch(kernel's name, threads, *arguments)
Launch = Callable[..., None]


class Program:
    """One .cu file, which is compiled once for each dtype and each choice of its other constants.

    `name` is the file's path in the package, without the suffix. Its includes are named from there too.
    """

    def __init__(self, name: str, dtypes: Sequence[str] = ("int32",), block: int = 256, **choices: Sequence[int]):
        self.name, self.dtypes, self.block, self.choices = name, dtypes, block, choices

    def source(self, dtype: np.dtype[Any], *constants: int) -> str:
        named = {"ELEMENT": dtype.name, "ELEMENT_BYTES": dtype.itemsize, "BLOCK": self.block}
        named.update(zip(self.choices, map(int, constants), strict=True))
        return "".join(f"#define {name} {value}\n" for name, value in named.items()) + _text(f"{self.name}.cu")

    def sources(self) -> Iterator[str]:
        """Every variant that can be launched."""
        for constants in itertools.product(*self.choices.values()):
            yield from (self.source(np.dtype(dtype), *constants) for dtype in self.dtypes)

    def __call__(self, dtype: Any = np.int32, *constants: int) -> Launch:
        """The launcher of one variant, on the current device."""
        return _launcher(self, current_device(), np.dtype(dtype), constants)


def _text(name: str) -> str:
    """A file with its includes written out, so that the text alone decides what is compiled."""
    text = resources.files("phikernels_cuda").joinpath(name).read_text("utf-8")
    return re.sub(r'^#include "(.+)"$', lambda include: _text(include[1]), text, flags=re.MULTILINE)


@functools.cache
def _launcher(program: Program, device: int, dtype: np.dtype[Any], constants: tuple[int, ...]) -> Launch:
    kernel_named = compiler.load(program.source(dtype, *constants))

    def launch(name: str, threads: int, *arguments: Any) -> None:
        blocks = divide_up(threads, program.block)
        if blocks > MAX_BLOCKS:
            raise phi.InvalidArgumentError(f"the call is too large for a GPU: {name} would need {threads:,} threads")
        # CuPy would turn a grid of no blocks into one block.
        if blocks:
            kernel_named(name)((blocks,), (program.block,), tuple(map(_argument, arguments)))

    return launch


def _argument(value: Any) -> Any:
    """An int is passed as an i64, a tuple as a struct of 8-byte members, and a NumPy array of one element by value."""
    if isinstance(value, int):
        return np.int64(value)
    if isinstance(value, tuple):
        return np.array([_word(member) for member in value], np.int64).view(f"V{8 * len(value)}")
    return value


def _word(member: Any) -> int:
    if isinstance(member, int):
        return member
    if isinstance(member, float):
        return int(np.float64(member).view(np.int64))
    return 0 if member is None else address(member)


def divide_up(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two_from(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
