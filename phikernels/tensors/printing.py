"""Writes an array's values for a `repr`, in a bounded length."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Beyond this many elements, only the ends of each axis are shown.
SHOWN = 216
ENDS = 3


def excerpt(values: NDArray[Any], prefix: str) -> str:
    """Format the values as NumPy does, with each line after the first indented to follow `prefix`."""
    if math.prod(min(extent, 2 * ENDS) for extent in values.shape) > SHOWN:
        # NumPy shortens only long axes, and many short ones would fill the screen.
        first, last = (", ".join(map(str, part)) for part in (values.flat[:ENDS], values.flat[-ENDS:]))
        return f"[{first}, ..., {last}]"
    return np.array2string(values, separator=", ", prefix=prefix, threshold=SHOWN, edgeitems=ENDS)
