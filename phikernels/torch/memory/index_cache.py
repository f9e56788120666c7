"""Remembers the frozen copies of ordinary index tensors, on which backends keep sorted indexes and rulebooks.

A write through `.data` or NumPy changes neither a tensor's identity nor its `_version`, so the cache only offers
candidates, and the caller compares their content. Each step is one atomic operation on a dict: the cache needs no lock,
and so survives a fork.
"""

import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch

from phikernels.core import caches

MAX_ENTRIES = 64
# Entries whose torch tensors have all died. A few are kept for programs that compute the same indices on every step.
MAX_ORPHANS = 4
# The cache holds this many bytes, or this multiple of its largest entry if that is more: one step of any size fits.
LEAST_BUDGET = 16 * 2**20
BUDGET_MULTIPLE = 4
# Backends add to an entry after it is looked up, so it is measured later: at the next miss, or once this many wait.
MAX_UNMEASURED = 8
# How many tensors an entry remembers having been seen in.
MAX_SIGHTINGS = 4


class Entry:
    __slots__ = ("fingerprint", "index", "sightings", "size")

    def __init__(self, index: Any, fingerprint: Hashable) -> None:
        self.index, self.fingerprint, self.size = index, fingerprint, 0
        # Addresses and storages, which outlive the views that programs take anew on every step.
        self.sightings: list[tuple[int, weakref.ref[torch.UntypedStorage]]] = []


# The least recently used comes first.
entries: OrderedDict[Hashable, Entry] = OrderedDict()
_unmeasured: dict[Entry, None] = {}


def candidates(tensor: torch.Tensor, fingerprint: Hashable) -> tuple[list[Any], list[Any]]:
    """Return the index that was last seen in this tensor's memory, if any, and the similar ones, latest first."""
    here: list[Any] = []
    others, address, storage = [], tensor.data_ptr(), tensor.untyped_storage()
    for entry in reversed(list(entries.values())):
        if entry.fingerprint == fingerprint:
            for at, seen in () if here else entry.sightings:
                if at == address and seen() is storage:
                    here.append(entry.index)
                    break
            else:
                others.append(entry.index)
    return here, others


def note(index: Any, tensor: torch.Tensor, fingerprint: Hashable) -> None:
    """Record that `tensor` holds the content of a FrozenIndex."""
    key = id(index._frozen), index._tensor.dtype
    known = entries.pop(key, None)
    entry = entries[key] = known or Entry(index, fingerprint)
    sightings = [(tensor.data_ptr(), weakref.ref(tensor.untyped_storage()))]
    for at, seen in entry.sightings:
        if seen() is not None and at != sightings[0][0]:
            sightings.append((at, seen))
    entry.sightings = sightings[:MAX_SIGHTINGS]
    if not known or len(_unmeasured) >= MAX_UNMEASURED:
        _evict()
    _unmeasured[entry] = None


def _evict() -> None:
    for entry in _unmeasured.copy():
        _unmeasured.pop(entry, None)
        entry.size = caches.bytes_of(entry.index._frozen)
    sizes, orphans = {}, []
    for key, entry in list(entries.items()):
        sizes[key] = entry.size
        for _, seen in entry.sightings:
            if seen() is not None:
                break
        else:
            orphans.append(key)
    for key in {*orphans[:-MAX_ORPHANS], *list(sizes)[:-MAX_ENTRIES]}:
        entries.pop(key, None)
        del sizes[key]
    caches.evict(entries, sizes, max(LEAST_BUDGET, BUDGET_MULTIPLE * max(sizes.values(), default=0)))


def clear_cache() -> None:
    """Free the sorted indexes and rulebooks that are kept for ordinary tensors. A FrozenIndex keeps its own."""
    entries.clear()
    _unmeasured.clear()
