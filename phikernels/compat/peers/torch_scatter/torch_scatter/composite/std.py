"""The standard deviation by an index."""

from phikernels.compat.absent import missing_names
from phikernels.torch import reductions
from phikernels.torch.reductions import plain
from phikernels.torch.reductions.scripting import recorded_as

__all__ = ["scatter_std"]
__getattr__ = missing_names(__name__)

scatter_std = recorded_as(plain.scatter_std)(reductions.scatter_std)
