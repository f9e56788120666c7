"""Runs message passing on the fused ops, with no code for any one layer.

PyG's gather returns `Messages`, which are not computed yet, and its `scatter` hands them to one op. TorchScript and
torch.compile never reach the gather that is replaced here.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric import Index, utils
from torch_geometric.nn import MessagePassing

from phikernels.torch import internals
from phikernels.torch.reductions import fused, messages
from phikernels.torch.reductions.arguments import SEGMENT_REDUCTIONS
from phikernels.torch.reductions.scripting import scripted_as

from .exposure import exposes_messages

# Fusing has a fixed cost, and one for each node that is about that of this many edges. The values on the other edges
# must make up for both.
EDGES_PER_NODE = 2
LEAST_VALUES = 2**21
# With narrower rows, sorting the edges costs more than fusing saves.
LEAST_WIDTH = 8
LEAST_SCORES = 2**17

_select, _scatter, _softmax = MessagePassing._index_select_safe, utils.scatter, utils.softmax


def _ordinary(index: Any) -> Any:
    return index.as_tensor() if type(index) is Index else index


def select(self: Any, src: Tensor, index: Tensor) -> Any:
    if not internals.is_jit_tracing() and isinstance(src, Tensor) and src.ndim > 1:
        edges, width = index.numel(), src.shape[1:].numel()
        fuses = (edges - EDGES_PER_NODE * len(src)) * width >= LEAST_VALUES and width >= LEAST_WIDTH
        # torch is slow to add up the gradient of narrow rows, such as attention's scores.
        is_narrow = width < LEAST_WIDTH and edges * width >= LEAST_SCORES and src.requires_grad
        if (fuses or is_narrow) and self.node_dim in (0, -src.ndim) and messages.is_plain(src, _ordinary(index)):
            if fuses and not exposes_messages(self):
                return messages.gather(src, _ordinary(index), functools.partial(_select, self))
            if is_narrow and (rows := fused.rows(src, _ordinary(index))) is not None:
                return rows
    return _select(self, src, index)


def scatter(src: Tensor, index: Tensor, dim: int = 0, dim_size: int | None = None, reduce: str = "sum") -> Any:
    if type(src) is messages.Messages and dim in (0, -src.ndim) and reduce in SEGMENT_REDUCTIONS and _is_size(dim_size):
        out = fused.reduce(src, _ordinary(index), dim_size, SEGMENT_REDUCTIONS[reduce])  # type: ignore[arg-type]
        if out is not None:
            return out
    return _scatter(src, index, dim, dim_size, reduce)


def _is_size(size: Any) -> bool:
    return type(size) is int and size >= 0


def softmax(
    src: Tensor, index: Tensor | None = None, ptr: Tensor | None = None, num_nodes: int | None = None, dim: int = 0
) -> Any:
    ids = _ordinary(index)
    is_by_index = ptr is None and dim == 0 and messages.is_plain(src, ids) and _is_size(num_nodes)
    if is_by_index and src.numel() >= LEAST_SCORES and src.shape[:1] == ids.shape and src.itemsize >= 4:
        out = fused.softmax(src, ids, num_nodes)  # type: ignore[arg-type]
        if out is not None:
            return out
    return _softmax(src, index, ptr, num_nodes, dim)


def _replace(original: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Put `function` in each of PyG's modules that has imported `original`."""
    scripted_as(original, function)
    # This also copies the original's own form for TorchScript, if it has one.
    functools.update_wrapper(function, original)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch_geometric" and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, function)


def apply() -> None:
    MessagePassing._index_select_safe = select
    _replace(_scatter, scatter)
    _replace(_softmax, softmax)
