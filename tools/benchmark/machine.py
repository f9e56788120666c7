"""What the machine can do at best: its float32 matrix product rate, and its read bandwidth."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from tools.benchmark.inputs import normal
from tools.benchmark.races import Limits, time_interleaved


def measure_limits(place: str, scale: float, rounds: int) -> Limits:
    """The best that NumPy, torch or CuPy reaches. Reading is a tall matrix times a vector, or its maximum."""
    side = int(2048 * scale ** (1 / 3)) * (1 if place == "cpu" else 4)
    square, tall = normal((side, side), np.float32), normal((int(40_000 * scale) + 1, 1024), np.float32)
    names = ["cupy"] if place != "cpu" else ["numpy", "torch"] if importlib.util.find_spec("torch") else ["numpy"]
    products: dict[str, Callable[[], Any]] = {}
    reads: dict[str, Callable[[], Any]] = {}
    for name in names:
        library = importlib.import_module(name)
        a, b = library.asarray(square), library.asarray(tall)
        products[name] = functools.partial(library.matmul, a, a, out=library.empty_like(a))
        reads |= {f"{name} product": functools.partial(library.matmul, b, b[0]), f"{name} maximum": b.max}
    fastest_product, fastest_read = (min(time_interleaved(each, place, rounds).values()) for each in (products, reads))
    return Limits(2 * side**3 / fastest_product, tall.nbytes / fastest_read)
