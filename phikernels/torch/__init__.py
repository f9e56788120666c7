"""Every op as a torch function with autograd: `phikernels.torch.graph_send_recv(x, src, dst, pool_type="MEAN")`."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from phikernels import ops as _ops
from phikernels.registry.discovery import find_op as _find_op
from phikernels.torch.functions import function_for as _function_for
from phikernels.torch.indexes import FrozenIndex, clear_cache, freeze
from phikernels.torch.operands import Ragged, Sparse
from phikernels.torch.reductions import scatter, segment_csr

__all__ = ["FrozenIndex", "Ragged", "Sparse", "clear_cache", "freeze", "scatter", "segment_csr"]


def __getattr__(name: str) -> _Callable[..., _Any]:
    # For an unknown name this raises an AttributeError that suggests near ones.
    getattr(_ops, name)
    if name.startswith("__"):
        raise AttributeError(name)
    return _function_for(_find_op(name))


def __dir__() -> list[str]:
    return sorted({*__all__, *dir(_ops)})
