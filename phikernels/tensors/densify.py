"""Dense NumPy forms of sparse and ragged values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phikernels.core.limits import MAX_OUTPUT_ELEMENTS, require_within
from phikernels.errors import InvalidArgumentError
from phikernels.tensors.sites import find_repeat


def scatter_sites(values: NDArray[Any], sites: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    # They may have been built with check=False, and NumPy would wrap a negative coordinate.
    if repeat := find_repeat(sites, shape[: len(sites)]):
        raise InvalidArgumentError(f"indices: {repeat}")
    dense = np.zeros(within_limit(shape), values.dtype)
    dense[tuple(sites)] = values
    return dense


def pad_sequences(values: NDArray[Any], levels: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """One more axis for each level, padded with zeros to that level's longest sequence."""
    for offsets in reversed(levels):
        lengths = np.diff(offsets)
        padded = np.zeros(within_limit(padded_shape(values, offsets)), values.dtype)
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
        values = padded
    return values


def padded_shape(values: Any, offsets: NDArray[Any]) -> tuple[int, ...]:
    return (len(offsets) - 1, int(np.diff(offsets).max(initial=0)), *values.shape[1:])


def within_limit(shape: tuple[int, ...]) -> tuple[int, ...]:
    require_within(f"to_dense: the size of shape {shape}", math.prod(shape), MAX_OUTPUT_ELEMENTS)
    return shape
