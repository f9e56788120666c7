"""Index tensors that cannot change, and the way from an ordinary tensor to the frozen one with its content."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from phikernels.errors import InvalidArgumentError
from phikernels.tensors.base import Tensor
from phikernels.torch import internals
from phikernels.torch.memory import devices, index_cache, per_trace
from phikernels.torch.memory.crossing import is_integral, phi_dtype, shared, to_phi
from phikernels.torch.modes import is_traced, uncompiled

T = TypeVar("T")

# A look-up on the host compares a sample of this many elements with every entry, and all of them with two entries.
SAMPLE_SIZE = 64
MAX_COMPARED = 2
# A device cannot be sampled without a wait, so there it compares with more entries, and waits once for all of them.
MAX_COMPARED_ON_DEVICE = 8
# Up to this many edges or ids on the host, finding an entry costs about as much as what the entry would save.
SMALL_INDEX = 16384


class FrozenIndex:
    """An immutable index tensor, made by `freeze`. What kernels derive from it is reused, and is freed with it."""

    def __init__(self, tensor: torch.Tensor, frozen: Tensor | None, grid: tuple[int, ...] | None = None) -> None:
        # Never handed out, since it may share the memory of `_frozen`.
        self._tensor = tensor
        # None for one made while torch was tracing, which is looked up by its content when it is used.
        self._frozen = frozen
        # A grid in which these are known to be distinct sites, so that they need no check.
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
    with devices.torch_stream(index.device):
        return wrap(to_phi(index, "an index").freeze(), index.dtype)


def wrap(frozen: Tensor, dtype: torch.dtype, grid: tuple[int, ...] | None = None) -> FrozenIndex:
    """Present a frozen tensor to torch in `dtype`. On a device, call it within `torch_stream`."""
    content = frozen if frozen._form.meta.dtype == phi_dtype(dtype) else frozen.astype(phi_dtype(dtype))
    # Reading `data` orders this stream after the one that wrote it. The caller cannot know that it came from a cache.
    _ = content.data
    return FrozenIndex(content.cached(wrap, functools.partial(_viewed, content)), frozen, grid)


def _viewed(frozen: Tensor) -> torch.Tensor:
    # It outlives the call, and autograd refuses tensors that were made in inference mode.
    with torch.inference_mode(False):
        return shared(frozen)


def snapshot(index: Index) -> FrozenIndex:
    """Return what `index` holds now, with whatever kernels have derived from the same content."""
    return freeze(index) if is_traced([unwrap(index)]) else look_up(index)


def is_worth_caching(index: torch.Tensor) -> bool:
    """Say whether edges or ids should be looked up in the cache. Sites and offsets always are."""
    return not index.is_cpu or index.numel() > SMALL_INDEX


_kept = uncompiled(Tensor.cached)


def per_index(build: Callable[..., T]) -> Callable[..., T]:
    """Keep `build(content, *arguments)` on a FrozenIndex, within its budget. The arguments are the key."""

    def cached(index: FrozenIndex, /, *arguments: Any) -> T:
        if index._frozen is None or is_traced([index._tensor]):
            return per_trace.kept(index._tensor, (build, arguments), lambda: build(index._tensor, *arguments))
        key = build, index._tensor.dtype, *arguments
        return _kept(index._frozen, key, functools.partial(build, index._tensor, *arguments), evictable=True)

    return cached


@uncompiled
def look_up(index: Index) -> FrozenIndex:
    """Do as `snapshot`, for an index that is known to have memory."""
    if isinstance(index, FrozenIndex) and index._frozen is not None:
        return index
    tensor = internals.unwrap_if_dead(unwrap(index))
    if not tensor.is_cpu:
        devices.refuse_capture(tensor.device)
    elements = to_phi(tensor, "an index")._data if tensor.is_cpu else None
    fingerprint = _fingerprint(tensor, elements)
    here, others = index_cache.candidates(tensor, fingerprint)
    if elements is None:
        with devices.torch_stream(tensor.device):
            found = _equal_on_device(here, tensor) or _equal_on_device(others[:MAX_COMPARED_ON_DEVICE], tensor)
    else:
        found = _equal_on_host([*here, *others][:MAX_COMPARED], elements)
    found = found or _frozen_copy(tensor)
    index_cache.note(found, tensor, fingerprint)
    return found


def frozen_tensor(index: Index) -> Tensor:
    """Return the frozen Tensor that kernels get for an index."""
    frozen = index._frozen if type(index) is FrozenIndex else None
    return frozen_tensor(look_up(index)) if frozen is None else frozen


def _fingerprint(tensor: torch.Tensor, elements: Any) -> Hashable:
    """Return something that equal indexes share. `elements` is the tensor as a NumPy array, if it is on the host."""
    sample = None if elements is None else elements.flat[:: elements.size // SAMPLE_SIZE | 1].tobytes()
    return sample, tensor.shape, tensor.dtype, tensor.device


def _equal_on_host(candidates: list[FrozenIndex], elements: Any) -> FrozenIndex | None:
    # NumPy's comparison is vectorised, and wakes none of torch's threads to spin beside those of the kernel.
    for kept in candidates:
        if np.array_equal(frozen_tensor(kept)._data, elements):
            return kept
    return None


def _equal_on_device(candidates: list[FrozenIndex], tensor: torch.Tensor) -> FrozenIndex | None:
    if not candidates:
        return None
    contents = [wrap(frozen_tensor(kept), tensor.dtype)._tensor for kept in candidates]
    if tensor.device in devices.EXTRA:
        # Its backend may have no kernel to compare them with.
        tensor, contents = tensor.cpu(), [each.cpu() for each in contents]
    verdicts = torch.stack([(each == tensor).all() for each in contents]).tolist()
    return candidates[verdicts.index(True)] if True in verdicts else None


def remember(index: FrozenIndex, copy: torch.Tensor) -> torch.Tensor:
    """Let `copy`, which is about to be handed out, lead back to `index` and to what is kept on it."""
    if index._frozen is not None and not is_traced([copy]):
        _note(index, copy)
    return copy


def lasting_copy(index: FrozenIndex, transposed: bool = False) -> torch.Tensor:
    """Do as `thaw`, for a copy that is stored where `index` is, and so may outlive a transform or inference mode."""
    own = index._tensor
    is_in_graph = torch.compiler.is_dynamo_compiling() or (index._frozen is None and is_traced([own]))
    with contextlib.nullcontext() if is_in_graph else internals.outside_transforms():
        return remember(index, (own.T if transposed else own).clone(memory_format=torch.contiguous_format))


def hand_out(index: FrozenIndex) -> torch.Tensor:
    """Do as `thaw`, for an index that is known to have memory."""
    copy = index._tensor.clone()
    _note(index, copy)
    return copy


@uncompiled
def _note(index: FrozenIndex, copy: torch.Tensor) -> None:
    own = index._tensor
    index_cache.note(index, copy, _fingerprint(own, to_phi(own, "an index")._data if own.is_cpu else None))
