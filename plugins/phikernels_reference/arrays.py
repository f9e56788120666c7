"""Joins, splits and fills tensors."""

from typing import Any

import numpy as np

from phikernels import Context, Tensor
from phikernels_reference.common import NUMBERS, Array, kernel

EVERY_DTYPE = (*NUMBERS, "bool", "int8", "int16", "uint8", "uint16", "uint32", "uint64", "complex64", "complex128")


@kernel("concat", dtypes=EVERY_DTYPE)
def concat(ctx: Context, xs: list[Tensor], *, axis: int) -> Array:
    return np.concatenate([x.data for x in xs], axis)


@kernel("split", dtypes=EVERY_DTYPE)
def split(ctx: Context, x: Tensor, *, sections: int | tuple[int, ...], axis: int) -> list[Array]:
    ends = np.cumsum([part.shape[axis] for part in ctx.outputs[0]])
    return [part.copy() for part in np.split(x.data, ends[:-1], axis)]


@kernel("full", dtypes=EVERY_DTYPE)
def full(ctx: Context, *, shape: tuple[int, ...], value: complex, dtype: np.dtype[Any]) -> Array:
    return np.full(shape, value, dtype)
