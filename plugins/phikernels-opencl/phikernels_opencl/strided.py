"""Computes a C expression for each element of strided arrays, which are broadcast against the result."""

import functools
import math
from typing import Any

import numpy as np

from phikernels_opencl import programs

C_TYPES = {"float32": "float", "int32": "int", "int64": "long", "bool": "uchar"}
# A shape and its strides each travel as one long8.
MAX_AXES = 8

SOURCE = """
long position(long item, int axes, long8 shape, long8 strides) {{
    long found = 0;
    for (int axis = axes - 1; axis >= 0; --axis) {{
        found += item % ((long *)&shape)[axis] * ((long *)&strides)[axis];
        item /= ((long *)&shape)[axis];
    }}
    return found;
}}

kernel void fill(long items, int axes, long8 shape, {parameters}) {{
    const long item = get_global_id(0);
    if (item >= items) return;
    {loads}
    out_data[out_start + position(item, axes, shape, out_strides)] = ({cast})({expression});
}}
"""


def can_fill(*arrays: Any) -> bool:
    return all(each.dtype.name in C_TYPES and len(each.shape) <= MAX_AXES for each in arrays)


def fill(out: Any, expression: str, **operands: Any) -> Any:
    """Set `out` to an expression of the operands, which are arrays or NumPy scalars, and of the element's `item`."""
    named = {"out": out, **operands}
    types = tuple((name, each.dtype.name, isinstance(each, np.generic)) for name, each in named.items())
    arguments = [np.int32(out.ndim), _long8(out.shape)]
    for each in named.values():
        arguments += [each] if isinstance(each, np.generic) else [*start_of(each), _long8(strides_of(each, out.ndim))]
    programs.launch(out.queue, _source(expression, types), "fill", math.prod(out.shape), *arguments)
    return out


def start_of(array: Any) -> tuple[Any, np.int64]:
    """Return an array's buffer, and the position of its first element there."""
    return array.base_data, np.int64(array.offset // array.dtype.itemsize)


def strides_of(array: Any, axes: int) -> list[np.int64]:
    """Return the strides in elements, as they are once the array is broadcast to this many axes."""
    own = [0 if n == 1 else step // array.dtype.itemsize for n, step in zip(array.shape, array.strides, strict=True)]
    return [np.int64(each) for each in [0] * (axes - len(own)) + own]


def _long8(values: Any) -> Any:
    return np.array([*values, *[0] * (MAX_AXES - len(values))], np.int64)


@functools.cache
def _source(expression: str, types: tuple[tuple[str, str, bool], ...]) -> str:
    parameters, loads = [], []
    for name, dtype, is_scalar in types:
        kind = C_TYPES[dtype]
        array = f"global {kind} *{name}_data, long {name}_start, long8 {name}_strides"
        parameters.append(f"{kind} {name}" if is_scalar else array)
        if not is_scalar and name != "out":
            loads.append(
                f"const {kind} {name} = {name}_data[{name}_start + position(item, axes, shape, {name}_strides)];"
            )
    cast = "bool" if types[0][1] == "bool" else C_TYPES[types[0][1]]
    return SOURCE.format(parameters=", ".join(parameters), loads="\n    ".join(loads), cast=cast, expression=expression)
