"""The softmax by an index."""

from phikernels.compat.absent import missing_names
from phikernels.torch.reductions import scatter_log_softmax, scatter_softmax

__all__ = ["scatter_log_softmax", "scatter_softmax"]
__getattr__ = missing_names(__name__)
