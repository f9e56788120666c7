"""Joins, splits and fills tensors. CuPy copies between views, and one kernel fills memory of any dtype."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from phikernels import Arg, Context, Tensor
from phikernels_cuda.primitives.common import NUMBERS, kernel
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, divide_up

PROGRAM = Program("arrays")
EVERY_DTYPE = (*NUMBERS, "bool", "int8", "int16", "uint8", "uint16", "uint32", "uint64", "complex64", "complex128")


class Filling(NamedTuple):
    out: Array
    bytes: int
    # The value's bytes, repeated to make 16.
    pattern: tuple[int, ...]


def _views_like(whole: Array, parts: Sequence[Array], axis: int) -> Iterator[tuple[Array, Array]]:
    """Yield each part that has elements, with the view of `whole` that corresponds to it."""
    start = 0
    for part in parts:
        stop = start + part.shape[axis]
        if part.size:
            yield part, whole[*[slice(None)] * axis, start:stop]
        start = stop


@kernel("concat", dtypes=EVERY_DTYPE, inputs={"xs": Arg(strided=True)})
def concat(ctx: Context, xs: list[Tensor], *, axis: int) -> Array:
    out = ctx.empty(ctx.outputs[0].shape, xs[0].dtype)
    for part, view in _views_like(out, [x.data for x in xs], axis):
        view[...] = part
    return out


@kernel("split", dtypes=EVERY_DTYPE, inputs={"x": Arg(strided=True)})
def split(ctx: Context, x: Tensor, *, sections: int | tuple[int, ...], axis: int) -> list[Array]:
    parts = [ctx.empty(part.shape, x.dtype) for part in ctx.outputs[0]]
    for part, view in _views_like(x.data, parts, axis):
        part[...] = view
    return parts


@kernel("full", dtypes=EVERY_DTYPE)
def full(ctx: Context, *, shape: tuple[int, ...], value: complex, dtype: np.dtype[Any]) -> Array:
    out, pattern = ctx.empty(shape, dtype), np.full(16 // dtype.itemsize, value, dtype).view(np.int64)
    PROGRAM()("fill", divide_up(out.nbytes, 16), Filling(out, out.nbytes, tuple(pattern.tolist())))
    return out
