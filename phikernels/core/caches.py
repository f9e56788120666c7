"""The framework's two kinds of cache: one bounded by its number of entries, and one bounded by bytes."""

import contextlib
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Every function that `cache` has decorated, by its full name.
CACHES: dict[str, Any] = {}

# The rulebooks of a U-Net take up to about 20 times the bytes of the sites that they are kept on.
BUDGET_MULTIPLE = 32
LEAST_BUDGET = 64 * 1024
# What a value costs beyond its arrays, so that values with no arrays cannot pile up.
ENTRY_BYTES = 512
# A forward pass and its backward pass may each need one value, however large.
ALWAYS_KEPT = 2


def cache(size: int, *, typed: bool = True) -> Callable[[F], F]:
    """Keep a function's `size` most recently used results. The key is its arguments, so it must read nothing else.

    Arguments of different types differ even if they are equal, unless `typed` is False, which halves the cost of a
    look-up. The members of a tuple are only compared.
    """

    def decorate(function: Any) -> Any:
        cached = CACHES[f"{function.__module__}.{function.__qualname__}"] = functools.lru_cache(size, typed)(function)
        return cached

    return decorate


def derived(kept: dict[Hashable, Any], key: Hashable, build: Callable[[], T], owner: Any) -> T:
    """Return a value that is derived from a frozen tensor, whose array is `owner` and whose values are `kept`."""
    recent: OrderedDict[Hashable, T] = kept.get(derived) or kept.setdefault(derived, OrderedDict())
    try:
        recent.move_to_end(key)
        return recent[key]
    except KeyError:
        pass
    value = recent.setdefault(key, build())
    if len(recent) > ALWAYS_KEPT:
        sizes = {each: ENTRY_BYTES + bytes_of(held, with_caches=False) for each, held in recent.copy().items()}
        evict(recent, sizes, max(BUDGET_MULTIPLE * bytes_of(owner), LEAST_BUDGET))
    return value


def evict(entries: dict[Any, Any], sizes: dict[Any, int], budget: int) -> None:
    """Drop the least recently used entries, which come first in `sizes`, until the others fit in `budget` bytes."""
    excess = sum(sizes.values()) - budget
    for key in list(sizes)[:-ALWAYS_KEPT]:
        if excess <= 0:
            break
        excess -= sizes[key]
        # Another thread may be evicting too.
        with contextlib.suppress(KeyError):
            del entries[key]


def bytes_of(value: Any, *, with_caches: bool = True) -> int:
    """Add up the arrays that `value` holds: in containers, in attributes, and in what is cached on its Tensors."""
    total, waiting, seen = 0, [value], set()
    while waiting:
        item = waiting.pop()
        if item is None or id(item) in seen or isinstance(item, (int, float, str)) or callable(item):
            continue
        seen.add(id(item))
        if hasattr(item, "_form"):
            waiting += [item._data, item._structure, item._cache if with_caches else None]
        elif isinstance(getattr(item, "dtype", None), np.dtype) and hasattr(item, "shape"):
            total += math.prod(item.shape) * item.dtype.itemsize
        elif isinstance(item, (tuple, list)):
            waiting += item
        else:
            waiting += list((item if isinstance(item, dict) else getattr(item, "__dict__", {})).values())
    return total
