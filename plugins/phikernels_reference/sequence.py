"""Pooling over the sequences of a ragged tensor."""

import numpy as np

from phikernels import Context, Layout, Tensor
from phikernels_reference.common import Array, kernel, reduce_rows, rows_of, wide


def _sequences(x: Tensor) -> tuple[Array, Array, Array]:
    """The offsets, each sequence's length, and each row's sequence."""
    offsets = x.offsets.data
    lengths = np.diff(offsets)
    return offsets, lengths, np.repeat(np.arange(len(lengths)), lengths)


def _divisors(lengths: Array, pooltype: str) -> Array:
    return {"SUM": np.ones(len(lengths)), "AVERAGE": lengths, "SQRT": np.sqrt(lengths)}[pooltype][:, None]


def _end_rows(offsets: Array, pooltype: str) -> Array:
    return (offsets[:-1] if pooltype == "FIRST" else offsets[1:] - 1)[:, None]


@kernel("sequence_pool", Layout.RAGGED)
def sequence_pool(
    ctx: Context, x: Tensor, *, pooltype: str, pad_value: float, is_test: bool
) -> tuple[Array, Array | None]:
    shape, max_index = ctx.outputs[0].shape, None
    # Rows with no elements take no memory, however many there are, and numbering them would.
    if 0 in shape:
        return np.empty(shape, x.dtype), ctx.outputs[1] and np.empty(shape, np.int32)
    rows = rows_of(wide(x))
    offsets, lengths, owners = _sequences(x)
    count, row_numbers = len(lengths), np.arange(len(rows))[:, None]

    if pooltype == "MAX":
        pooled = reduce_rows(np.maximum, rows, owners, count)
        wins = (rows == pooled[owners]) | np.isnan(rows)
        first_win = reduce_rows(np.minimum, np.where(wins, row_numbers, len(rows)), owners, count)
        first_win[lengths == 0] = -1
        max_index = None if is_test else first_win.astype(np.int32).reshape(shape)
    elif pooltype in ("FIRST", "LAST"):
        pooled = np.empty((count, rows.shape[1]))
        pooled[lengths > 0] = rows[_end_rows(offsets, pooltype)[lengths > 0, 0]]
    else:
        pooled = reduce_rows(np.add, rows, owners, count) / _divisors(lengths, pooltype)
    pooled[lengths == 0] = pad_value
    return pooled.astype(x.dtype).reshape(shape), max_index


@kernel("sequence_pool_grad", Layout.RAGGED)
def sequence_pool_grad(ctx: Context, x: Tensor, out_grad: Tensor, max_index: Tensor | None, *, pooltype: str) -> Array:
    if not x.data.size:
        return np.empty(x.shape, x.dtype)
    grad = rows_of(wide(out_grad))
    offsets, lengths, owners = _sequences(x)
    x_grad: Array
    if pooltype in ("SUM", "AVERAGE", "SQRT"):
        x_grad = (grad / _divisors(lengths, pooltype))[owners]
    else:
        chosen = (
            rows_of(max_index.data) if max_index is not None and pooltype == "MAX" else _end_rows(offsets, pooltype)
        )
        x_grad = np.where(chosen[owners] == np.arange(len(owners))[:, None], grad[owners], 0)
    return x_grad.astype(x.dtype).reshape(x.shape)
