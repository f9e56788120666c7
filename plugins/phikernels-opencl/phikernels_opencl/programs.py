"""Builds programs, once for each device, and launches their kernels."""

import functools
import math
import threading
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

import phikernels as phi

# The OpenCL types of a value and of a running total.
C_TYPES = {
    "float32": ("float", "float"),
    "float64": ("double", "double"),
    "int32": ("int", "long"),
    "int64": ("long", "long"),
}
# A fixed size, because some drivers compile a kernel again for each one.
GROUP_SIZE = 64

# A Kernel object holds its arguments, so two threads must not launch it at once.
_launching = threading.Lock()


@functools.cache
def source(family: str, dtype: str, declarations: str = "") -> str:
    """Return a `.cl` file after sums.cl, with `T` for the dtype."""
    value, total = C_TYPES[dtype]
    texts = [(resources.files(__package__) / f"{name}.cl").read_text(encoding="utf-8") for name in ("sums", family)]
    return "\n#line 1\n".join([f"typedef {value} T;\ntypedef {total} Total;\n{declarations}", *texts])


@functools.cache
def _kernels(context: Any, text: str) -> dict[str, Any]:
    import pyopencl

    return {kernel.function_name: kernel for kernel in pyopencl.Program(context, text).build().all_kernels()}


def launch(queue: Any, text: str, name: str, items: int, *arguments: Any) -> None:
    """Run a kernel of the program `text`. It takes the number of work items, and then the arguments."""
    if items:
        with _launching:
            kernel, padded = _kernels(queue.context, text)[name], -(-items // GROUP_SIZE) * GROUP_SIZE
            kernel(queue, (padded,), (GROUP_SIZE,), np.int64(items), *map(_argument, arguments))


class Program:
    """A `.cl` file of pooling kernels, which next take the width of a row and the pool type."""

    def __init__(self, family: str, pool_types: Sequence[str]) -> None:
        self.family, self.pool_types = family, tuple(pool_types)

    def launch(self, ctx: phi.Context, name: str, rows: int, x: phi.Tensor, pool_type: str, *arguments: Any) -> None:
        """Run a work item for each column of `x`, in each of `rows` rows."""
        width, pool = math.prod(x.shape[1:]), np.int32(self.pool_types.index(pool_type))
        text = source(self.family, x.dtype.name, f"enum {{ {', '.join(self.pool_types)} }};")
        launch(ctx.stream, text, name, rows * width, np.int64(width), pool, *arguments)


def _argument(value: Any) -> Any:
    """Return an array's buffer, which is null if it is empty or absent. Anything else is passed as it is."""
    value = value.data if isinstance(value, phi.Tensor) else value
    return value.data if hasattr(value, "base_data") else value
