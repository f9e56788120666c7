"""The most frequent value along an axis."""

import math
from typing import NamedTuple

import numpy as np

from phikernels import Context, Tensor
from phikernels_cuda import runtime
from phikernels_cuda.primitives.common import NUMBERS, kernel
from phikernels_cuda.primitives.segments import Reducer, Segments
from phikernels_cuda.runtime import Array
from phikernels_cuda.runtime.programs import Program, constant, divide_up, power_of_two_from

PROGRAM = Program("mode", NUMBERS, WIDE=(False,))
PER_THREAD, CANDIDATE_BYTES = constant("mode.cu", "PER_THREAD"), constant("mode.cu", "CANDIDATE_BYTES")


class Lanes(NamedTuple):
    number: int
    length: int
    inner: int


def _lanes(x: Tensor, axis: int) -> Lanes:
    shape = x.shape or (1,)
    return Lanes(math.prod(shape) // shape[axis], shape[axis], math.prod(shape[axis + 1 :]))


@kernel("mode", dtypes=NUMBERS)
def mode(ctx: Context, x: Tensor, *, axis: int, keepdim: bool) -> tuple[Array, Tensor]:
    values, indices = (ctx.empty(each.shape, each.dtype) for each in ctx.outputs)
    lanes, launch = _lanes(x, axis), PROGRAM(x.dtype, False)
    team = power_of_two_from(divide_up(lanes.length, PER_THREAD))
    if team <= PROGRAM.block:
        launch("short_modes", lanes.number * team, lanes, x.data, team, values, indices)
    else:
        slots = 2 * lanes.length
        tables, offsets = runtime.zeros((lanes.number, slots, 2), np.int32), runtime.zeros(lanes.number + 1, np.int64)
        stretches = lanes.number * divide_up(lanes.length, PER_THREAD * PROGRAM.block)
        launch("tally_long_lanes", stretches * PROGRAM.block, lanes, x.data, slots, tables, offsets)
        segments = Segments(offsets, lanes.number * slots, slots)
        Reducer(launch, 1).reduce("long_modes", segments, CANDIDATE_BYTES, lanes, x.data, tables, values, indices)
    return values, ctx.frozen(indices, within=range(lanes.length))


@kernel("mode_grad", dtypes=NUMBERS)
def mode_grad(ctx: Context, x: Tensor, indices: Tensor, out_grad: Tensor, *, axis: int, keepdim: bool) -> Array:
    lanes, x_grad = _lanes(x, axis), ctx.zeros(x.shape, x.dtype)
    picked = runtime.cast(indices.data, np.int64)
    PROGRAM(x.dtype, False)("mode_grad", lanes.number, lanes, picked, out_grad.data, x_grad)
    return x_grad
