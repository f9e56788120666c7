"""The most frequent value along an axis."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_reference.common import NUMBERS, Array, kernel, wide


@kernel("mode", dtypes=NUMBERS)
def mode(ctx: Context, x: Tensor, *, axis: int, keepdim: bool) -> tuple[Array, Array]:
    """Sort each lane, and take the end of its first longest run."""
    # With no lanes, the axis may be of any length, and nothing should be made to that length.
    if not x.data.size:
        return np.empty(ctx.outputs[0].shape, x.dtype), np.empty(ctx.outputs[1].shape, np.int64)
    lanes = np.moveaxis(np.atleast_1d(wide(x)), axis, -1)
    # A stable sort ends each run on its last occurrence, and puts the NaNs after every number.
    order = np.argsort(lanes, kind="stable")
    ordered = np.take_along_axis(lanes, order, -1)
    positions = np.arange(lanes.shape[-1])
    starts_run = np.ones(lanes.shape, bool)
    starts_run[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    run_lengths = positions - np.maximum.accumulate(np.where(starts_run, positions, 0), axis=-1)
    winners = np.take_along_axis(order, run_lengths.argmax(axis=-1, keepdims=True), -1)

    indices = np.moveaxis(winners, -1, axis).astype(np.int64)
    values = np.take_along_axis(np.atleast_1d(x.data), indices, axis)
    return values.reshape(ctx.outputs[0].shape), indices.reshape(ctx.outputs[1].shape)


@kernel("mode_grad", dtypes=NUMBERS)
def mode_grad(ctx: Context, x: Tensor, indices: Tensor, out_grad: Tensor, *, axis: int, keepdim: bool) -> Array:
    x_grad: Array = ctx.zeros(x.shape, x.dtype)
    kept = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    # One index for each lane, so writes cannot collide.
    np.put_along_axis(np.atleast_1d(x_grad), indices.data.reshape(kept), out_grad.data.reshape(kept), axis)
    return x_grad
