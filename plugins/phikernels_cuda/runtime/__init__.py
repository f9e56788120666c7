"""Wraps CuPy: device arrays, streams, and compiling and launching the `.cu` files.

Its functions work on the current device and stream, which the dispatcher sets before it calls a kernel. It knows no
op, and imports nothing else of this plugin.
"""

from phikernels_cuda.runtime.arrays import (
    Array,
    address,
    cast,
    copy,
    cumulative,
    download,
    empty,
    running_sum,
    sorted_copy,
    stable_order,
    zeros,
)
from phikernels_cuda.runtime.devices import current_device
from phikernels_cuda.runtime.probe import problem
from phikernels_cuda.runtime.readback import Readback
from phikernels_cuda.runtime.scopes import on_device
from phikernels_cuda.runtime.streams import Shared, is_capturing

__all__ = [
    "Array",
    "Readback",
    "Shared",
    "address",
    "cast",
    "copy",
    "cumulative",
    "current_device",
    "download",
    "empty",
    "is_capturing",
    "on_device",
    "problem",
    "running_sum",
    "sorted_copy",
    "stable_order",
    "zeros",
]
