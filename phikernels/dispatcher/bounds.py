"""Checks index arguments against their ranges, so that no kernel has to."""

import numpy as np

from phikernels.core.devices import CPU
from phikernels.core.dtypes import can_index
from phikernels.core.host import HOST
from phikernels.errors import InvalidArgumentError, OutOfRangeError
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor

# The key under which a frozen index keeps bounds on its least and greatest element.
EXTREMES = object()


def check_range(name: str, index: Tensor, valid: range) -> None:
    """Raise unless every element is in `valid`. A frozen index is read only once, whatever ranges it meets later."""
    data, form = index._data, index._form
    if form.meta.dtype.kind not in "iu" and not can_index(form.meta.dtype, data.shape):
        raise InvalidArgumentError(f"{name} must be integers, got {index.dtype}")
    if 0 in data.shape:
        return
    kept = index._cache
    if kept is None or (extremes := kept.get(EXTREMES)) is None:
        extremes = HOST.extremes(data) if form.place is CPU else kind_of(form.place).extremes(index.data)
        if kept is not None:
            kept[EXTREMES] = extremes
    least, greatest = extremes
    if least < valid.start or greatest >= valid.stop:
        values = index.values.numpy()
        # There may be none, if the place gave looser bounds than the true extremes.
        for position in map(tuple, np.argwhere((values < valid.start) | (values >= valid.stop))[:1]):
            where = f"{name}[{', '.join(map(str, position))}]" if position else name
            raise OutOfRangeError(f"{where} is {values[position]}, out of the range [{valid.start}, {valid.stop})")
