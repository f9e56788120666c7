"""Joins, splits and fills tensors. These only copy memory, so NumPy does the work and nothing is compiled."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from phikernels import Arg, Context, Tensor
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.registration import NUMBERS, kernel

EVERY_DTYPE = (*NUMBERS, "bool", "int8", "int16", "uint8", "uint16", "uint32", "uint64", "complex64", "complex128")


def _views_like(whole: Array, parts: Sequence[Array], axis: int) -> list[Array]:
    ends = list(itertools.accumulate(part.shape[axis] for part in parts))
    return np.split(whole, ends[:-1], axis)


def _copy_each(ctx: Context, targets: Sequence[Array], sources: Sequence[Array], size: int) -> None:
    threads.run_jobs(ctx, threads.thread_count(ctx, 2 * size), np.copyto, zip(targets, sources, strict=True))


@kernel("concat", dtypes=EVERY_DTYPE, inputs={"xs": Arg(strided=True)})
def concat(ctx: Context, xs: list[Tensor], *, axis: int) -> Array:
    out: Array = ctx.empty(ctx.outputs[0].shape, xs[0].dtype)
    parts = [x.data for x in xs]
    _copy_each(ctx, _views_like(out, parts, axis), parts, out.size)
    return out


@kernel("split", dtypes=EVERY_DTYPE, inputs={"x": Arg(strided=True)})
def split(ctx: Context, x: Tensor, *, sections: int | tuple[int, ...], axis: int) -> list[Array]:
    parts = [ctx.empty(part.shape, x.dtype) for part in ctx.outputs[0]]
    _copy_each(ctx, parts, _views_like(x.data, parts, axis), x.data.size)
    return parts


@kernel("full", dtypes=EVERY_DTYPE)
def full(ctx: Context, *, shape: tuple[int, ...], value: complex, dtype: np.dtype[Any]) -> Array:
    out: Array = ctx.empty(shape, dtype)
    out.fill(value)
    return out
