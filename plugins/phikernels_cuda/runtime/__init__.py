"""Wraps CuPy: device arrays, streams, and compiling and launching the `.cu` files.

Its functions work on the current device and stream, which the dispatcher sets before it calls a kernel. It knows no
op, and imports nothing else of this plugin.
"""

from phikernels_cuda.runtime.arrays import (
    Array,
    address,
    bounded,
    cast,
    copy,
    download,
    empty,
    running_sum,
    stable_order,
    zeros,
)
from phikernels_cuda.runtime.devices import current_device
from phikernels_cuda.runtime.probe import problem
from phikernels_cuda.runtime.streams import Shared

__all__ = [
    "Array",
    "Shared",
    "address",
    "bounded",
    "cast",
    "copy",
    "current_device",
    "download",
    "empty",
    "problem",
    "running_sum",
    "stable_order",
    "zeros",
]
