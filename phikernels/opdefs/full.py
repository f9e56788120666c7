"""Makes a tensor from attributes alone."""

import cmath
import contextlib
import math
from typing import Any

import numpy as np

from phikernels.core.attributes import DataType, IntArray, Scalar
from phikernels.core.devices import CPU, Place
from phikernels.core.dtypes import DType, is_floating
from phikernels.core.limits import MAX_OUTPUT_ELEMENTS, require_within
from phikernels.core.metas import Meta
from phikernels.errors import InvalidArgumentError
from phikernels.registration import define_op

# NumPy's limit.
MAX_AXES = 64


def _as_stored(value: Any, dtype: DType) -> Any:
    """Return the Python number that an element of `dtype` holds after it is given `value`."""
    convert = bool if dtype.kind == "b" else complex if dtype.kind == "c" else float if is_floating(dtype) else int
    with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
        stored = np.array(convert(value if value.imag else value.real), dtype).item()
        if isinstance(stored, int) or cmath.isfinite(stored) or not cmath.isfinite(value):
            return stored
    raise InvalidArgumentError(f"value {value!r} does not fit in dtype {dtype}")


def _normalize(*, shape: tuple[int, ...], value: Any, dtype: DType, place: Place) -> dict[str, Any]:
    return {"value": _as_stored(value, dtype)}


@define_op(
    "full",
    normalize=_normalize,
    samples="phikernels.testing.samples.arrays:full",
    workloads="phikernels.testing.samples.arrays:full_workloads",
)
def full(*, shape: IntArray, value: Scalar, dtype: DataType = "float32", place: Place = CPU) -> Meta:
    """Make a tensor of `shape` and `dtype` on `place`, with `value` in every element.

    A value is rounded to a floating dtype, and truncated toward zero for an integer one. One that is out of the dtype's
    range is an error.
    """
    require_within("the number of axes in shape", len(shape), MAX_AXES)
    if any(extent < 0 for extent in shape):
        raise InvalidArgumentError(f"shape must have no negative extent, got {shape}")
    # An array with no elements still has strides, which must not overflow.
    require_within(f"the size of shape {shape}", math.prod(filter(None, shape)), MAX_OUTPUT_ELEMENTS)
    return Meta(shape, dtype)
