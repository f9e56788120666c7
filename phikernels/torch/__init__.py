"""Every op as a torch function with autograd: `phikernels.torch.graph_send_recv(x, src, dst, pool_type="MEAN")`.

A call enters in `functions`. If torch has to see it, it goes through `schemas` to the kernels in `library`. `autograd`
makes it differentiable, and `kernel_calls` hands it to the dispatcher. Only this package may import torch.
"""

from phikernels.registry.tables import registry as _registry
from phikernels.torch import nn as nn
from phikernels.torch import reductions as _reductions
from phikernels.torch.functions import EVERY_OP as _EVERY_OP
from phikernels.torch.functions import dispatch
from phikernels.torch.functions import function_for as _function_for
from phikernels.torch.indexes import FrozenIndex, clear_cache, freeze
from phikernels.torch.operands import Ragged, Sparse
from phikernels.torch.reductions import *  # noqa: F403

__all__ = ["FrozenIndex", "Ragged", "Sparse", "clear_cache", "dispatch", "freeze"]
__all__ += _reductions.__all__

__getattr__ = _EVERY_OP.__getattr__


def __dir__() -> list[str]:
    return sorted({*__all__, "nn", *dir(_EVERY_OP)})


# A TorchScript function or an exported program may name an op before any Python code has asked for it.
for _op in list(_registry.ops.values()):
    _function_for(_op)
