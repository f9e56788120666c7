"""Maps torch's index tensors to the frozen tensors on which backends keep sorted indexes and rulebooks.

A write through `.data` or NumPy changes neither a tensor's identity nor its `_version`, so the cache trusts only
content. Each step on it is one atomic operation on a dict: it needs no lock, and so survives a fork.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor, sealed, wrapped
from phikernels.tensors.eviction import bytes_of
from phikernels.torch import internals
from phikernels.torch.memory import devices
from phikernels.torch.memory.crossing import TORCH_DTYPES, is_integral, is_traced, to_phi, uncompiled

P, T = ParamSpec("P"), TypeVar("T")

MAX_ENTRIES = 64
# Entries whose torch tensors have all died. A few are kept for programs that compute the same indices on every step.
MAX_ORPHANS = 4
# The cache holds this many bytes, or this multiple of its largest entry if that is more: one step of any size fits.
LEAST_BUDGET = 16 * 2**20
BUDGET_MULTIPLE = 4
# A full cache always keeps this many of the latest entries, and drops first those unused for this many look-ups.
LATEST = 4
STALE_AFTER = 4 * MAX_ENTRIES
# Backends add to an entry after it is looked up, so it is measured later: at the next miss, or once this many wait.
MAX_UNMEASURED = 8
# A look-up compares a sample of this many elements with every entry, and the whole index with this many entries.
SAMPLE_SIZE = 64
MAX_COMPARED = 2
# Up to this many edges or ids on the host, finding an entry costs about as much as what the entry would save.
SMALL_INDEX = 16384


class FrozenIndex:
    """An immutable index tensor, made by `freeze`. What kernels derive from it is reused, and is freed with it."""

    def __init__(self, tensor: torch.Tensor, frozen: Tensor | None, grid: tuple[int, ...] | None = None) -> None:
        # Never handed out, since it may share the memory of `_frozen`.
        self._tensor = tensor
        # None for one made while torch was tracing, which is looked up by its content when it is used.
        self._frozen = frozen
        # The grid in which a kernel made these sites, so that they need no check.
        self._grid = grid

    @property
    def shape(self) -> torch.Size:
        return self._tensor.shape

    def thaw(self) -> torch.Tensor:
        """Return an ordinary tensor with the same content."""
        return remember(self, self._tensor.clone())

    def _as_phi_tensor(self) -> Tensor:
        return frozen_tensor(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (self._tensor.clone(),)

    def __repr__(self) -> str:
        return f"FrozenIndex({self._tensor!r})"


Index: TypeAlias = torch.Tensor | FrozenIndex


def freeze(index: Index) -> FrozenIndex:
    """Return an immutable copy of an integer tensor, which can be passed in its place as edges, ids or sites."""
    if isinstance(index, FrozenIndex):
        return index
    if not isinstance(index, torch.Tensor) or not is_integral(index):
        found = index.dtype if isinstance(index, torch.Tensor) else type(index).__name__
        raise InvalidArgumentError(f"freeze: index must be a torch tensor of integers, got {found}")
    if is_traced([index]):
        return FrozenIndex(index.clone(memory_format=torch.contiguous_format), None)
    return _frozen_copy(index)


def unwrap(part: Any) -> Any:
    """Return a FrozenIndex's torch tensor, for reading only, and anything else as it is."""
    return part._tensor if isinstance(part, FrozenIndex) else part


@uncompiled
def _frozen_copy(index: torch.Tensor) -> FrozenIndex:
    if index.is_cpu and index.dtype in TORCH_DTYPES:
        copy = to_phi(index, "an index").data.copy()
        # It outlives the call, and autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False):
            return FrozenIndex(torch.from_numpy(copy), sealed(wrapped(copy)))
    with devices.torch_stream(index.device):
        return wrap(to_phi(index, "an index").freeze(), index.dtype)


def wrap(frozen: Tensor, dtype: torch.dtype, grid: tuple[int, ...] | None = None) -> FrozenIndex:
    """Present a frozen tensor to torch in `dtype`."""

    def view() -> tuple[torch.Tensor, devices.Written | None]:
        with torch.inference_mode(False):
            tensor = from_dlpack(_Memory(frozen)).to(dtype)
        return tensor, None if tensor.is_cpu else devices.Written(tensor.device)

    tensor, written = frozen.cached((wrap, dtype), view)
    # The caller cannot know that this copy came from a cache, and may have been made on another stream.
    if written:
        written.wait()
    return FrozenIndex(tensor, frozen, grid)


class _Memory:
    """Exports a frozen tensor's own memory, where the tensor itself would export a copy."""

    def __init__(self, frozen: Tensor) -> None:
        self.frozen, self.__dlpack_device__ = frozen, frozen.__dlpack_device__

    def __dlpack__(self, **request: Any) -> Any:
        return kind_of(self.frozen.place).to_dlpack(self.frozen.data, **request)


def snapshot(index: Index) -> FrozenIndex:
    """Return what `index` holds now, with whatever kernels have derived from the same content."""
    return freeze(index) if is_traced([unwrap(index)]) else look_up(index)


def is_worth_caching(index: torch.Tensor) -> bool:
    """Say whether edges or ids should be looked up in the cache. Sites and offsets always are."""
    return not index.is_cpu or index.numel() > SMALL_INDEX


def derived(index: FrozenIndex, key: Hashable, build: Callable[[torch.Tensor], T]) -> T:
    """Return `build` of the index's content, and keep it on the index under `key`, within the index's budget."""
    if is_traced([index._tensor]) or index._frozen is None:
        return build(index._tensor)
    return _kept(index._frozen, (key, index._tensor.dtype), lambda: build(index._tensor), evictable=True)


_kept = uncompiled(Tensor.cached)


def per_index(build: Callable[Concatenate[torch.Tensor, P], T]) -> Callable[Concatenate[FrozenIndex, P], T]:
    """Keep `build(content, *arguments)` on a FrozenIndex, within its budget. The arguments are the key."""

    def cached(index: FrozenIndex, /, *arguments: Any) -> T:
        if index._frozen is None or is_traced([index._tensor]):
            return build(index._tensor, *arguments)  # type: ignore[call-arg]
        key = build, index._tensor.dtype, *arguments
        return _kept(index._frozen, key, functools.partial(build, index._tensor, *arguments), evictable=True)

    return cached


@dataclass(eq=False)
class _Entry:
    index: FrozenIndex
    fingerprint: Hashable
    # Where this content has been seen. Storages outlive the views that programs take anew on every step.
    storages: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    last_used: int = 0
    size: int = 0
    is_reused: bool = False


_entries: dict[tuple[Tensor | None, torch.dtype], _Entry] = {}
_unmeasured: dict[_Entry, None] = {}
_clock = itertools.count(1)


@uncompiled
def look_up(index: Index) -> FrozenIndex:
    """Do as `snapshot`, for an index that is known to have memory."""
    if isinstance(index, FrozenIndex) and index._frozen is not None:
        return index
    tensor = internals.unwrap_if_dead(unwrap(index))
    if not tensor.is_cpu:
        devices.refuse_capture(tensor.device)
    storage, fingerprint = tensor.untyped_storage(), _fingerprint(tensor)
    candidates = [entry for entry in _entries.copy().values() if entry.fingerprint == fingerprint]
    candidates.sort(key=lambda entry: (storage in entry.storages, entry.last_used), reverse=True)
    equal = (entry.index for entry in candidates[:MAX_COMPARED] if _equal(entry.index, tensor))
    found = next(equal, None) or _frozen_copy(tensor)
    _note(found, tensor, fingerprint)
    return found


def frozen_tensor(index: Index) -> Tensor:
    """Return the frozen Tensor that kernels get for an index."""
    frozen = index._frozen if isinstance(index, FrozenIndex) else None
    return frozen_tensor(look_up(index)) if frozen is None else frozen


def _fingerprint(tensor: torch.Tensor) -> Hashable:
    """Return something that equal indexes share. A sample from a device would make the host wait."""
    sample = None
    if tensor.is_cpu:
        elements = to_phi(tensor, "an index").data
        sample = elements.flat[:: elements.size // SAMPLE_SIZE | 1].tobytes()
    return sample, tensor.shape, tensor.dtype, tensor.device


def _equal(kept: FrozenIndex, tensor: torch.Tensor) -> bool:
    # NumPy's comparison is vectorised, and wakes none of torch's threads to spin beside those of the kernel.
    if tensor.is_cpu:
        return np.array_equal(frozen_tensor(kept).data, to_phi(tensor, "an index").data)
    return torch.equal(wrap(frozen_tensor(kept), tensor.dtype)._tensor, tensor)


def remember(index: FrozenIndex, copy: torch.Tensor) -> torch.Tensor:
    """Let `copy`, which is about to be handed out, lead back to `index` and to what is kept on it."""
    if not is_traced([copy]) and index._frozen is not None:
        _note(index, copy)
    return copy


def hand_out(index: FrozenIndex) -> torch.Tensor:
    """Do as `thaw`, for an index that is known to have memory."""
    copy = index._tensor.clone()
    _note(index, copy)
    return copy


@uncompiled
def _note(index: FrozenIndex, tensor: torch.Tensor, fingerprint: Hashable = None) -> None:
    key = index._frozen, index._tensor.dtype
    known = _entries.get(key)
    entry = known or _Entry(index, fingerprint or _fingerprint(index._tensor))
    entry.storages.add(tensor.untyped_storage())
    entry.last_used, entry.is_reused = next(_clock), bool(known)
    _entries[key] = entry
    if not known or len(_unmeasured) >= MAX_UNMEASURED:
        _evict()
    _unmeasured[entry] = None


def _evict() -> None:
    for entry in _unmeasured.copy():
        _unmeasured.pop(entry, None)
        entry.size = bytes_of(entry.index._frozen)
    newest_first = sorted(_entries.copy().items(), key=lambda item: item[1].last_used, reverse=True)
    room = max([LEAST_BUDGET, *(BUDGET_MULTIPLE * entry.size for _, entry in newest_first)])
    kept, old_orphans = 0, [entry for _, entry in newest_first if not entry.storages][MAX_ORPHANS:]
    for key, entry in _by_worth(newest_first):
        if kept == MAX_ENTRIES or entry.size > room or entry in old_orphans:
            _entries.pop(key, None)
        else:
            kept, room = kept + 1, room - entry.size


def _by_worth(newest_first: list[tuple[Any, _Entry]]) -> list[tuple[Any, _Entry]]:
    """Order the entries from the last to be dropped to the first.

    Of those that were never reused, the oldest stay. A program that cycles through more indexes than fit then still
    finds some of them, and its misses reuse a little memory that is in the processor's cache.
    """
    latest, others = newest_first[:LATEST], newest_first[LATEST:]
    recent = [item for item in others if latest[0][1].last_used - item[1].last_used <= STALE_AFTER]
    reused = [item for item in recent if item[1].is_reused]
    never_reused = [item for item in reversed(recent) if not item[1].is_reused]
    return [*latest, *reused, *never_reused, *others[len(recent) :]]


def clear_cache() -> None:
    """Free the sorted indexes and rulebooks that are kept for ordinary tensors. A FrozenIndex keeps its own."""
    _entries.clear()
    _unmeasured.clear()
