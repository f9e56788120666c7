"""Memory, element types, threads and streams, between torch and phikernels."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.dlpack import from_dlpack

from phikernels.core.devices import CPU
from phikernels.core.dtypes import DType, as_dtype
from phikernels.dispatcher import settings
from phikernels.registry import places
from phikernels.tensors.base import Tensor, as_tensor, packed

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """Keeps torch.compile out of a function that touches memory or plans."""
    disabled: F = torch.compiler.disable(function)
    return disabled


def is_traced(tensors: Iterable[Any]) -> bool:
    """Whether torch has to see each op: it is recording them, or a tensor has no ordinary memory to share."""
    if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or torch._C._is_tracing():
        return True
    return any(
        isinstance(tensor, torch.Tensor) and (type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta)
        for tensor in tensors
    )


def is_integral(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


@functools.cache
def phi_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def to_phi(tensor: torch.Tensor, name: str) -> Tensor:
    # DLPack has no word for a view that torch negates or conjugates lazily.
    return as_tensor(tensor.detach().resolve_neg().resolve_conj(), name)


def to_torch(values: Tensor) -> torch.Tensor:
    """A contiguous tensor that the caller may write: the same memory, unless a backend keeps it in a plan."""
    if values.place is CPU and not values.data.flags.writeable:
        values = values.freeze()
    # A frozen tensor exports a copy.
    return from_dlpack(packed(values))


def torch_threads() -> contextlib.AbstractContextManager[None]:
    """The context in which kernels use as many threads as torch, unless the options name a number."""
    return settings.options(threads=settings.current().threads or torch.get_num_threads())


def torch_stream(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """The context in which work on `device` joins torch's current stream."""
    return _cuda_stream(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def _cuda_stream(device: torch.device) -> Iterator[None]:
    handle = torch.cuda.current_stream(device).cuda_stream
    # torch exports a tensor only while its device is the current one.
    with torch.cuda.device(device), places.kind_named("gpu").using_stream(device.index, handle):
        yield
