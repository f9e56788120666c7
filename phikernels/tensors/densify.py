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
    dense = _zeros(shape, values)
    dense[tuple(sites)] = values
    return dense


def pad_sequences(values: NDArray[Any], levels: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """One more axis for each level, padded with zeros to that level's longest sequence."""
    for offsets in reversed(levels):
        lengths = np.diff(offsets)
        longest = int(lengths.max(initial=0))
        padded = _zeros((len(lengths), longest, *values.shape[1:]), values)
        padded[np.arange(longest) < lengths[:, None]] = values
        values = padded
    return values


def _zeros(shape: tuple[int, ...], like: NDArray[Any]) -> NDArray[Any]:
    require_within(f"to_dense: the size of shape {shape}", math.prod(shape), MAX_OUTPUT_ELEMENTS)
    return np.zeros(shape, like.dtype)
