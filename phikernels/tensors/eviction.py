"""Bounds the evictable values on a frozen tensor by their size in bytes."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

# The rulebooks of a U-Net take up to about 20 times the bytes of the sites that they are kept on.
BUDGET_MULTIPLE = 32
LEAST_BUDGET = 64 * 1024
# What a value costs beyond its arrays, so that values with no arrays cannot pile up.
ENTRY_BYTES = 512
# A forward pass and its backward pass may each need one value, however large.
ALWAYS_KEPT = 2


def fetch(cache: dict[Hashable, Any], key: Hashable, build: Callable[[], T], owner: Any) -> T:
    """Return the value under `key`, building it if needed. `owner` is the array of the tensor that has `cache`."""
    recent: OrderedDict[Hashable, T] = cache.get(fetch) or cache.setdefault(fetch, OrderedDict())
    try:
        recent.move_to_end(key)
        return recent[key]
    except KeyError:
        pass
    value = recent.setdefault(key, build())
    if len(recent) > ALWAYS_KEPT:
        room = max(BUDGET_MULTIPLE * bytes_of(owner), LEAST_BUDGET)
        for age, (each, kept) in enumerate(reversed(list(recent.items()))):
            room -= ENTRY_BYTES + bytes_of(kept, with_caches=False)
            if room < 0 and age >= ALWAYS_KEPT:
                # Another thread may be evicting too.
                with contextlib.suppress(KeyError):
                    del recent[each]
    return value


def bytes_of(value: Any, *, with_caches: bool = True) -> int:
    """Add up the arrays that `value` holds: in containers, in attributes, and in what is cached on its Tensors."""
    total, waiting, seen = 0, [value], set()
    while waiting:
        item = waiting.pop()
        if item is None or id(item) in seen or isinstance(item, int | float | str) or callable(item):
            continue
        seen.add(id(item))
        if hasattr(item, "_form"):
            waiting += [item._data, item._structure, item._cache if with_caches else None]
        elif isinstance(getattr(item, "dtype", None), np.dtype) and hasattr(item, "shape"):
            total += math.prod(item.shape) * item.dtype.itemsize
        else:
            waiting += _parts(item)
    return total


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, tuple | list):
        return item
    return list((item if isinstance(item, dict) else getattr(item, "__dict__", {})).values())
