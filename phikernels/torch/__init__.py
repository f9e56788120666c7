"""Every op as a torch function with autograd: `phikernels.torch.graph_send_recv(x, src, dst, pool_type="MEAN")`.

A call enters in `functions`, which asks `modes` what torch is doing with it. An eager call goes to `memory`, which
hands it to the dispatcher. `grad` wraps that for autograd and torch.func, and `operators` for whatever records a graph.
"""

import contextlib as _contextlib
import typing as _typing

from phikernels.registry.tables import registry as _registry
from phikernels.torch import functions as _functions
from phikernels.torch import nn as nn
from phikernels.torch import reductions as _reductions
from phikernels.torch.aten.device import use_device
from phikernels.torch.aten.enabling import enable
from phikernels.torch.functions import dispatch
from phikernels.torch.memory.index_cache import clear_cache
from phikernels.torch.memory.indexes import FrozenIndex, freeze
from phikernels.torch.memory.operands import Ragged, Sparse
from phikernels.torch.plain.backend import register_plain_backend
from phikernels.torch.plain.forms import register_plain_form
from phikernels.torch.plain.programs import portable
from phikernels.torch.reductions import *  # noqa: F403

__all__ = ["FrozenIndex", "Ragged", "Sparse", "clear_cache", "dispatch", "enable", "freeze", "use_device"]
__all__ += ["portable", "register_plain_backend", "register_plain_form"]
__all__ += _reductions.__all__


def __getattr__(name: str) -> _typing.Any:
    return _functions._member(_registry.revision, "", name)


def __dir__() -> list[str]:
    return sorted({*__all__, "nn", *dir(_functions.EVERY_OP)})


# A TorchScript function or an exported program may name an op before any Python code has asked for it.
for _op in list(_registry.ops.values()):
    # If torch refuses one plugin's op, the error is raised again when that op is used.
    with _contextlib.suppress(RuntimeError):
        _functions.function_for(_op)
