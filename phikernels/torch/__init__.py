"""Every op as a torch function with autograd: `phikernels.torch.graph_send_recv(x, src, dst, pool_type="MEAN")`.

A call enters in `functions`. Dense tensors on the host take the short route in `direct`. A call that torch has to see
goes through `schemas` to the operators in `library`. `autograd` makes a call differentiable, and `kernel_calls` hands
it to the dispatcher. Only this package may import torch.
"""

import contextlib as _contextlib
import typing as _typing

from phikernels.registry.tables import registry as _registry
from phikernels.torch import functions as _functions
from phikernels.torch import nn as nn
from phikernels.torch import reductions as _reductions
from phikernels.torch.memory.indexes import FrozenIndex, clear_cache, freeze
from phikernels.torch.memory.operands import Ragged, Sparse
from phikernels.torch.reductions import scatter as scatter
from phikernels.torch.reductions import segment_csr as segment_csr

if _typing.TYPE_CHECKING:
    from phikernels.torch.functions import dispatch as dispatch
    from phikernels.torch.reductions import *  # noqa: F403

# These came after the first release, so a plugin's op that has one of their names keeps it.
_NEWER = {"dispatch": _functions.dispatch} | {name: getattr(_reductions, name) for name in _reductions.__all__}

__all__ = ["FrozenIndex", "Ragged", "Sparse", "clear_cache", "dispatch", "freeze"]
__all__ += _reductions.__all__


def __getattr__(name: str) -> _typing.Any:
    return _NEWER[name] if name in _NEWER and name not in _registry.ops else _functions.EVERY_OP.__getattr__(name)


def __dir__() -> list[str]:
    return sorted({*__all__, "nn", *dir(_functions.EVERY_OP)})


# A TorchScript function or an exported program may name an op before any Python code has asked for it.
for _op in list(_registry.ops.values()):
    # If torch refuses one plugin's op, the error is raised again when that op is used.
    with _contextlib.suppress(RuntimeError):
        _functions.function_for(_op)
