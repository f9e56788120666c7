"""The softmax by an index."""

from phikernels.compat.absent import missing_names
from phikernels.torch import reductions
from phikernels.torch.reductions import plain
from phikernels.torch.reductions.scripting import recorded_as

__all__ = ["scatter_log_softmax", "scatter_softmax"]
__getattr__ = missing_names(__name__)

scatter_log_softmax = recorded_as(plain.scatter_log_softmax)(reductions.scatter_log_softmax)
scatter_softmax = recorded_as(plain.scatter_softmax)(reductions.scatter_softmax)
