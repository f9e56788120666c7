"""Maps torch's index tensors to the frozen tensors on which backends keep their plans.

A write through `.data` or NumPy changes neither a tensor's identity nor its `_version`, so the cache trusts only
content. Each step on it is one atomic operation on a dict: it needs no lock, and so survives a fork.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from phikernels.errors import InvalidArgumentError
from phikernels.registry.places import kind_of
from phikernels.tensors.base import Tensor
from phikernels.torch.crossing import is_integral, is_traced, to_phi, torch_stream, uncompiled

T = TypeVar("T")

MAX_ENTRIES = 64
# Entries whose torch tensors have all died. A few are kept for programs that compute the same indices on every step.
MAX_ORPHANS = 4


class FrozenIndex:
    """An immutable index tensor, made by `freeze`. Its plans are reused with no comparison, and die with it."""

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
        """An ordinary tensor with the same content."""
        return remember(self, self._tensor.clone())

    def __reduce__(self) -> tuple[Any, ...]:
        return freeze, (self._tensor.clone(),)

    def __repr__(self) -> str:
        return f"FrozenIndex({self._tensor!r})"


Index: TypeAlias = torch.Tensor | FrozenIndex


def freeze(index: Index) -> FrozenIndex:
    """An immutable copy of an integer tensor, which stands for it as edges, ids, offsets or sites."""
    if isinstance(index, FrozenIndex):
        return index
    if not isinstance(index, torch.Tensor) or not is_integral(index):
        found = index.dtype if isinstance(index, torch.Tensor) else type(index).__name__
        raise InvalidArgumentError(f"freeze: index must be a torch tensor of integers, got {found}")
    if is_traced([index]):
        return FrozenIndex(index.clone(memory_format=torch.contiguous_format), None)
    return _frozen_copy(index)


def unwrap(part: Any) -> Any:
    """A FrozenIndex's torch tensor, for reading only; anything else as it is."""
    return part._tensor if isinstance(part, FrozenIndex) else part


@uncompiled
def _frozen_copy(index: torch.Tensor) -> FrozenIndex:
    with torch_stream(index.device):
        return wrap(to_phi(index, "an index").freeze(), index.dtype)


def wrap(frozen: Tensor, dtype: torch.dtype, grid: tuple[int, ...] | None = None) -> FrozenIndex:
    """A frozen tensor, as torch sees it in `dtype`."""

    def view() -> torch.Tensor:
        # It outlives the call, and autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False):
            tensor = from_dlpack(_Memory(frozen)).to(dtype)
        if tensor.is_cuda:
            # Once for each index, since a later call may read it from another stream.
            torch.cuda.current_stream(tensor.device).synchronize()
        return tensor

    return FrozenIndex(frozen.cached((wrap, dtype), view), frozen, grid)


class _Memory:
    """Exports a frozen tensor's own memory, where the tensor itself would export a copy."""

    def __init__(self, frozen: Tensor) -> None:
        self.frozen, self.__dlpack_device__ = frozen, frozen.__dlpack_device__

    def __dlpack__(self, **request: Any) -> Any:
        return kind_of(self.frozen.place).to_dlpack(self.frozen.data, **request)


def snapshot(index: Index) -> FrozenIndex:
    """What `index` holds now, with any plans that were built for the same content."""
    return freeze(index) if is_traced([unwrap(index)]) else look_up(index)


def derived(index: FrozenIndex, key: Hashable, build: Callable[[torch.Tensor], T]) -> T:
    """`build` of the index's content, kept under `key` with its plans."""
    if is_traced([index._tensor]) or index._frozen is None:
        return build(index._tensor)
    return _kept(index._frozen, (key, index._tensor.dtype), lambda: build(index._tensor))


_kept = uncompiled(Tensor.cached)


@dataclass(eq=False)
class _Entry:
    index: FrozenIndex
    # Where this content has been seen. Storages outlive the views that programs take anew on every step.
    storages: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    last_used: int = 0


_entries: dict[tuple[int, torch.dtype], _Entry] = {}
_clock = itertools.count(1)


@uncompiled
def look_up(index: Index) -> FrozenIndex:
    """`snapshot`, for an index that is known to have memory."""
    if isinstance(index, FrozenIndex) and index._frozen is not None:
        return index
    tensor = unwrap(index)
    storage, form = tensor.untyped_storage(), _form(tensor)
    candidates = [entry for entry in _entries.copy().values() if _form(entry.index._tensor) == form]
    candidates.sort(key=lambda entry: (storage in entry.storages, entry.last_used), reverse=True)
    equal = (entry.index for entry in candidates if _equal(entry.index._tensor, tensor))
    found = next(equal, None) or _frozen_copy(tensor)
    _note(found, tensor)
    return found


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    # NumPy's comparison is vectorised, and wakes none of torch's threads to spin beside those of the kernel.
    if first.is_cpu:
        return np.array_equal(np.from_dlpack(first), to_phi(second, "an index").data)
    return torch.equal(first, second)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def remember(index: FrozenIndex, copy: torch.Tensor) -> torch.Tensor:
    """Keep the plans of `index` within reach for as long as `copy`, which is about to be handed out, lives."""
    if not is_traced([copy]) and index._frozen is not None:
        _note(index, copy)
    return copy


def hand_out(index: FrozenIndex) -> torch.Tensor:
    """`thaw`, for an index that is known to have memory."""
    copy = index._tensor.clone()
    _note(index, copy)
    return copy


@uncompiled
def _note(index: FrozenIndex, tensor: torch.Tensor) -> None:
    key = id(index._frozen), index._tensor.dtype
    known = _entries.get(key)
    entry = known or _Entry(index)
    entry.storages.add(tensor.untyped_storage())
    entry.last_used = next(_clock)
    if not known:
        _entries[key] = entry
        _evict()


def _evict() -> None:
    newest_first = sorted(_entries.copy().items(), key=lambda item: item[1].last_used, reverse=True)
    orphans = [item for item in newest_first if not item[1].storages]
    for key, _ in newest_first[MAX_ENTRIES:] + orphans[MAX_ORPHANS:]:
        _entries.pop(key, None)


def clear_cache() -> None:
    """Let go of the plans that are kept for ordinary index tensors. Those of a FrozenIndex stay with it."""
    _entries.clear()
