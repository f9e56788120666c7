"""Softmax within groups of rows."""

import numpy as np

from phikernels import Context, Tensor
from phikernels_reference.common import Array, kernel, reduce_rows, wide


def _of_own_segment(reduction: np.ufunc, rows: Array, segment_ids: Tensor) -> Array:
    """For each row, the reduction over its segment."""
    present, segments = np.unique(segment_ids.data, return_inverse=True)
    per_row: Array = reduce_rows(reduction, rows, segments, len(present))[segments]
    return per_row


@kernel("segment_softmax")
def segment_softmax(ctx: Context, x: Tensor, segment_ids: Tensor, *, num_segments: int) -> Array:
    scores = wide(x)
    weights: Array = np.exp(scores - _of_own_segment(np.maximum, scores, segment_ids))
    weights /= _of_own_segment(np.add, weights, segment_ids)
    return weights.astype(x.dtype)


@kernel("segment_softmax_grad")
def segment_softmax_grad(
    ctx: Context, out: Tensor, segment_ids: Tensor, out_grad: Tensor, *, num_segments: int
) -> Array:
    weights, grad = wide(out), wide(out_grad)
    grad -= _of_own_segment(np.add, weights * grad, segment_ids)
    grad *= weights
    return grad.astype(out.dtype)


@kernel("segment_softmax_grad_grad")
def segment_softmax_grad_grad(
    ctx: Context, out: Tensor, segment_ids: Tensor, out_grad: Tensor, x_grad_grad: Tensor, *, num_segments: int
) -> tuple[Array, Array]:
    weights, grad, change = wide(out), wide(out_grad), wide(x_grad_grad)
    mean_grad, mean_change = (_of_own_segment(np.add, weights * each, segment_ids) for each in (grad, change))
    of_out, of_out_grad = change * (grad - mean_grad) - grad * mean_change, weights * (change - mean_change)
    return of_out.astype(out.dtype), of_out_grad.astype(out.dtype)
