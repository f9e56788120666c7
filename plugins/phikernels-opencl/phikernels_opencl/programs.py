"""Builds the `.cl` files, once for each device and dtype, and launches their kernels."""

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
def _kernels(context: Any, family: str, dtype: str, pool_types: tuple[str, ...]) -> dict[str, Any]:
    import pyopencl

    value, total = C_TYPES[dtype]
    prelude = f"typedef {value} T;\ntypedef {total} Total;\nenum {{ {', '.join(pool_types)} }};"
    sources = [(resources.files(__package__) / f"{name}.cl").read_text(encoding="utf-8") for name in ("sums", family)]
    program = pyopencl.Program(context, "\n#line 1\n".join([prelude, *sources])).build()
    return {kernel.function_name: kernel for kernel in program.all_kernels()}


class Program:
    """One `.cl` file. Its kernels first take the number of work items, the width of a row and the pool type."""

    def __init__(self, family: str, pool_types: Sequence[str]) -> None:
        self.family, self.pool_types = family, tuple(pool_types)

    def launch(self, ctx: phi.Context, name: str, rows: int, x: phi.Tensor, pool_type: str, *arguments: Any) -> None:
        """Run a work item for each column of `x`, in each of `rows` rows."""
        width = math.prod(x.shape[1:])
        if not (items := rows * width):
            return
        leading = np.int64(items), np.int64(width), np.int32(self.pool_types.index(pool_type))
        with _launching:
            kernel = _kernels(ctx.stream.context, self.family, x.dtype.name, self.pool_types)[name]
            padded = -(-items // GROUP_SIZE) * GROUP_SIZE
            kernel(ctx.stream, (padded,), (GROUP_SIZE,), *leading, *map(_argument, arguments))


def _argument(value: Any) -> Any:
    """Return an array's buffer, which is null if it is empty or absent, or a scalar as it is."""
    if value is None or isinstance(value, np.generic):
        return value
    return (value.data if isinstance(value, phi.Tensor) else value).data
