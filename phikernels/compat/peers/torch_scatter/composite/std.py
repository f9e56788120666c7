"""The standard deviation by an index."""

from phikernels.compat.absent import missing_names
from phikernels.torch.reductions import scatter_std

__all__ = ["scatter_std"]
__getattr__ = missing_names(__name__)
