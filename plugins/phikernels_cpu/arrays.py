"""Joins, splits and fills tensors. These only copy memory, so NumPy does the work and nothing is compiled."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from phikernels import Arg, Context, Tensor
from phikernels_cpu.runtime import threads
from phikernels_cpu.runtime.arrays import Array
from phikernels_cpu.runtime.registration import NUMBERS, kernel

EVERY_DTYPE = (*NUMBERS, "bool", "int8", "int16", "uint8", "uint16", "uint32", "uint64", "complex64", "complex128")
# Threads that copy parts of fewer elements than this mostly wait for the interpreter.
SMALLEST_SHARED_PART = 2**16


def _views_like(whole: Array, parts: Sequence[Array], axis: int) -> Iterator[Array]:
    ends = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return (whole[*[slice(None)] * axis, start:stop] for start, stop in itertools.pairwise(ends))


def _thread_count(ctx: Context, whole: Array, parts: Sequence[Array]) -> int:
    return threads.thread_count(ctx, 2 * whole.size) if whole.size >= SMALLEST_SHARED_PART * len(parts) else 1


@kernel("concat", dtypes=EVERY_DTYPE, inputs={"xs": Arg(strided=True)})
def concat(ctx: Context, xs: list[Tensor], *, axis: int) -> Array:
    out: Array = ctx.empty(ctx.outputs[0].shape, xs[0].dtype)
    parts = [x.data for x in xs]
    if (count := _thread_count(ctx, out, parts)) == 1:
        return np.concatenate(parts, axis, out=out)
    threads.run_jobs(ctx, count, np.copyto, zip(_views_like(out, parts, axis), parts, strict=True))
    return out


@kernel("split", dtypes=EVERY_DTYPE, inputs={"x": Arg(strided=True)})
def split(ctx: Context, x: Tensor, *, sections: int | tuple[int, ...], axis: int) -> list[Array]:
    parts = [ctx.empty(part.shape, x.dtype) for part in ctx.outputs[0]]
    copies = zip(parts, _views_like(x.data, parts, axis), strict=True)
    threads.run_jobs(ctx, _thread_count(ctx, x.data, parts), np.copyto, copies)
    return parts


@kernel("full", dtypes=EVERY_DTYPE)
def full(ctx: Context, *, shape: tuple[int, ...], value: complex, dtype: np.dtype[Any]) -> Array:
    out: Array = ctx.empty(shape, dtype)
    out.fill(value)
    return out
